"""How commands find the meaning of a mask's label values."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.data.masks import MaskDataset
from nnunet_mlm.data.phantoms import LABELS
from nnunet_mlm.io.files import write_json
from nnunet_mlm.nnunet.labeled_dataset import LabeledDataset
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.prior.metadata import PriorMetadata
from nnunet_mlm.workflows.mask_inputs import MaskInputs
from tests.helpers import adapt, read_voxels, save_voxels
from tests.workflows.test_scoring import generate_labels

ORGANS = {name: value for name, value in LABELS.items() if value}
REVERSED = {name: 5 - value for name, value in ORGANS.items()}
KIDNEY_MAP = {"left_kidney": "kidney", "right_kidney": "kidney"}


def compute_scores(directory, prior, **options):
    return {(row.case, row.organ): row.score for row in nnunet_mlm.score(directory, prior=prior, **options)}


def build_mask(values):
    """Return the phantom with each organ under its entry in `values`, and without the other organs."""
    return np.array([values.get(name, 0) for name in LABELS], np.uint8)[generate_labels()]


def save_with_header_names(path, values, names=None):
    """Save the phantom with names in its header, as TotalSegmentator or 3D Slicer does."""
    save_voxels(build_mask(values), path)
    pairs = (names or values).items()
    if path.suffix == ".nrrd":
        image = sitk.ReadImage(path)
        for index, (name, value) in enumerate(pairs):
            image.SetMetaData(f"Segment{index}_Name", name)
            image.SetMetaData(f"Segment{index}_LabelValue", str(value))
        sitk.WriteImage(image, path)
    else:
        table = "".join(f'<Label Key="{value}" Red="1.0"><![CDATA[{name}]]></Label>' for name, value in pairs)
        xml = (
            '<?xml version="1.0" encoding="UTF-8"?> <CaretExtension><VolumeInformation Index="0">'
            f"<LabelTable>{table}</LabelTable></VolumeInformation></CaretExtension>\n   "
        )
        image = nibabel.load(path)
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension(0, xml.encode()))
        nibabel.Nifti1Image(np.asarray(image.dataobj), None, image.header).to_filename(path)


def save_organ_files(directory, names=None):
    for name, value in (names or ORGANS).items():
        save_voxels((generate_labels() == value).astype(np.uint8), directory / f"{name}.nii.gz")
    return directory


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    save_voxels(generate_labels(), directory / "a.nii.gz")
    write_json(directory / "dataset.json", {"labels": LABELS})
    return directory


@pytest.fixture(scope="module")
def expected_scores(phantom_assets, reference):
    return compute_scores(reference, phantom_assets.prior)


@pytest.fixture(scope="module")
def kidney_dataset(phantom_assets, tmp_path_factory):
    """Masks with both kidneys under one label, and no other organ."""
    directory = tmp_path_factory.mktemp("kidney")
    for path in (phantom_assets.ct / "labelsTr").iterdir():
        save_voxels((read_voxels(path) > 2).astype(np.uint8), directory / "labelsTr" / path.name)
    write_json(directory / "dataset.json", {"labels": {"kidney": 1}})
    return directory


@pytest.fixture(scope="module")
def kidney_prior(phantom_assets, kidney_dataset):
    return nnunet_mlm.train_prior(
        kidney_dataset, kidney_dataset / "prior.safetensors", recipe=phantom_assets.recipe, steps=60
    )


def test_masks_without_names_are_rejected(phantom_assets, tmp_path):
    save_voxels(build_mask(REVERSED), tmp_path / "masks" / "a.nii.gz")
    for command in (nnunet_mlm.score, nnunet_mlm.refine):
        with pytest.raises(InputError, match=r"\(1, 2, 3, 4\) of a.nii.gz.*--labels"):
            command(tmp_path / "masks", prior=phantom_assets.prior, out=tmp_path / "out")
    save_voxels(build_mask({"spleen": 1}), tmp_path / "masks" / "a.nii.gz")
    with pytest.raises(InputError, match=r"\(1\) of a.nii.gz"):
        compute_scores(tmp_path / "masks", phantom_assets.prior)


def test_the_labels_option_overrides_dataset_json_and_header(phantom_assets, expected_scores, tmp_path):
    save_with_header_names(tmp_path / "a.nii.gz", REVERSED, names=ORGANS)
    write_json(tmp_path / "dataset.json", {"labels": LABELS})
    assert compute_scores(tmp_path, phantom_assets.prior, labels=REVERSED) == pytest.approx(expected_scores)
    assert MaskInputs.open(tmp_path, phantom_assets.prior, REVERSED, {}).dataset_json is None
    assert MaskInputs.open(tmp_path, phantom_assets.prior, None, {}).dataset_json == tmp_path / "dataset.json"


def test_dataset_json_names_match_in_any_spelling_or_through_the_organ_map(phantom_assets, expected_scores, tmp_path):
    save_voxels(build_mask(REVERSED), tmp_path / "a.nii.gz")
    write_json(tmp_path / "dataset.json", {"labels": {"Leber": 4, "spleen": 3, "KidneyRight": 2, "kidney_l": 1}})
    scores = compute_scores(tmp_path, phantom_assets.prior, organ_map={"Leber": "liver"})
    assert [organ for _, organ in scores] == ["kidney_l", "KidneyRight", "spleen", "Leber"]
    assert list(scores.values())[::-1] == pytest.approx(list(expected_scores.values()))


def test_unnamed_values_are_rejected_unless_skipped(phantom_assets, tmp_path):
    save_voxels(generate_labels(), tmp_path / "a.nii.gz")
    with pytest.raises(InputError, match=r"a.nii.gz holds .* --labels does not name: 2, 3, 4.*unnamed_labels=skip"):
        compute_scores(tmp_path, phantom_assets.prior, labels="liver=1")
    assert list(compute_scores(tmp_path, phantom_assets.prior, labels="liver=1,unnamed_labels=skip")) == [
        ("a", "liver")
    ]


@pytest.mark.parametrize("extension", [".nii.gz", ".seg.nrrd"])
def test_header_names_are_read_file_by_file(phantom_assets, reference, expected_scores, tmp_path, extension):
    save_with_header_names(tmp_path / f"a{extension}", REVERSED)
    save_with_header_names(tmp_path / f"b{extension}", {"spleen": 1, "liver": 9})
    save_with_header_names(tmp_path / f"c{extension}", {}, names={"aorta": 1})
    scores = compute_scores(tmp_path, phantom_assets.prior)
    assert {key: scores[key] for key in expected_scores} == pytest.approx(expected_scores)
    assert min(scores["b", "liver"], scores["b", "spleen"]) > 0.7
    assert scores["b", "left_kidney"] == scores["c", "liver"] == 0
    assert nnunet_mlm.compare({"model": tmp_path}, reference=reference).mean_dice("model") == 1
    assert nnunet_mlm.refine(tmp_path, prior=phantom_assets.prior, out=tmp_path / "out") == []


def test_default_segment_names_are_ignored(phantom_assets, tmp_path):
    save_with_header_names(tmp_path / "a.seg.nrrd", {"liver": 1, "spleen": 2}, names={"liver": 1, "Segment_2": 2})
    with pytest.raises(InputError, match=r"the header of .*a.seg.nrrd does not name: 2"):
        compute_scores(tmp_path, phantom_assets.prior)


def test_a_malformed_header_table_is_rejected(phantom_assets, tmp_path):
    save_with_header_names(tmp_path / "a.nii.gz", ORGANS, names={"liver": "<"})
    with pytest.raises(InputError, match=r"a.nii.gz: the label table"):
        compute_scores(tmp_path, phantom_assets.prior)


def test_a_header_that_contradicts_dataset_json_is_rejected_unless_skipped(phantom_assets, expected_scores, tmp_path):
    masks = tmp_path / "labelsTr"
    save_with_header_names(masks / "a.nii.gz", ORGANS, names=REVERSED)
    write_json(tmp_path / "dataset.json", {"labels": LABELS})
    message = r"a.nii.gz and .*dataset.json name values differently: 1 \(left_kidney or liver\)"
    with pytest.raises(InputError, match=message):
        compute_scores(masks, phantom_assets.prior)
    with pytest.raises(InputError, match=message):
        nnunet_mlm.train_prior(tmp_path, tmp_path / "prior", steps=1)
    write_json(tmp_path / "dataset.json", {"labels": LABELS, "header_labels": "skip"})
    assert compute_scores(masks, phantom_assets.prior) == pytest.approx(expected_scores)


def test_a_one_organ_prior_names_binary_masks(kidney_prior, tmp_path):
    for case, value in (("a", 1), ("b", 255), ("c", 0)):
        save_voxels((generate_labels() > 2) * np.uint8(value), tmp_path / f"{case}.nii.gz")
    scores = compute_scores(tmp_path, kidney_prior)
    assert scores["a", "kidney"] == scores["b", "kidney"] > scores["c", "kidney"] == 0
    save_voxels(build_mask({"liver": 2}), tmp_path / "c.nii.gz")
    with pytest.raises(InputError, match=r"\(1, 2, 255\)"):
        compute_scores(tmp_path, kidney_prior)


@pytest.mark.parametrize(
    "options", [{"labels": LABELS, "organ_map": KIDNEY_MAP}, {"labels": "liver=1,spleen=2,kidney=3,kidney=4"}]
)
def test_two_labels_are_one_organ_of_the_prior_and_refine_keeps_both(kidney_prior, tmp_path, options):
    save_voxels((generate_labels() > 2).astype(np.uint8), tmp_path / "merged" / "a.nii.gz")
    with_stray_voxel = generate_labels()
    with_stray_voxel[30, 2, 3] = 4
    masks = save_voxels(generate_labels(), tmp_path / "separate" / "a.nii.gz").parent
    assert compute_scores(masks, kidney_prior, **options) == compute_scores(tmp_path / "merged", kidney_prior)
    save_voxels(with_stray_voxel, masks / "a.nii.gz")
    assert nnunet_mlm.refine(masks, prior=kidney_prior, out=tmp_path / "out", **options) == ["a"]
    assert np.array_equal(read_voxels(tmp_path / "out" / "a.nii.gz"), generate_labels())


def test_an_added_voxel_takes_the_value_of_the_nearest_label(kidney_prior, reference):
    case = MaskInputs.open(reference, kidney_prior, None, KIDNEY_MAP).read_case("a")
    edited = case.merge_values().labels
    edited[10, 25, 0] = edited[10, 25, -1] = 3
    assert case.restore_values(edited)[10, 25, [0, -1]].tolist() == [3, 4]


def test_one_label_cannot_match_two_organs_of_a_prior_or_model(phantom_assets, kidney_dataset, kidney_prior, tmp_path):
    with pytest.raises(InputError, match="one label cannot be split"):
        compute_scores(kidney_dataset / "labelsTr", phantom_assets.prior, organ_map=KIDNEY_MAP)
    with pytest.raises(InputError, match="one label cannot train several outputs"):
        LabeledDataset.inspect(kidney_dataset, SourceModel.load(phantom_assets.source), KIDNEY_MAP)
    with pytest.raises(InputError, match="must match one to one"):
        adapt(phantom_assets, tmp_path / "out", prior=kidney_prior, organ_map=KIDNEY_MAP)


def test_several_labels_of_source_data_train_one_output(phantom_assets, tmp_path):
    dataset = shutil.copytree(phantom_assets.ct, tmp_path / "dataset")
    write_json(dataset / "dataset.json", {"labels": LABELS | {"tumor": 5}})
    data = LabeledDataset.inspect(
        dataset, SourceModel.load(phantom_assets.source), {"tumor": "liver", "liver": "liver"}
    )
    assert data.value_mapping == {1: 1, 2: 2, 3: 3, 4: 4, 5: 1}


def test_training_data_with_unnamed_values_is_rejected_unless_skipped(phantom_assets, tmp_path):
    dataset, source = shutil.copytree(phantom_assets.ct, tmp_path / "dataset"), SourceModel.load(phantom_assets.source)
    labels = {"liver": 1, "spleen": 2, "aorta": 3}
    write_json(dataset / "dataset.json", {"labels": labels})
    for read_dataset in (
        lambda: nnunet_mlm.train_prior(dataset, tmp_path / "prior", steps=1),
        lambda: adapt(phantom_assets, tmp_path / "out", prior=None, masks=dataset),
        lambda: LabeledDataset.inspect(dataset, source),
        lambda: LabeledDataset.inspect_new_organs(dataset, source, {}),
    ):
        with pytest.raises(InputError, match=r'ct_00.nii.gz holds .* does not name: 4.*"unnamed_labels": "skip"'):
            read_dataset()
    write_json(dataset / "dataset.json", {"labels": labels, "unnamed_labels": "skip"})
    assert PriorMetadata.from_dataset(dataset, load_recipe()).names == list(labels)


def test_training_masks_of_one_organ_can_hold_255(kidney_dataset, tmp_path):
    dataset = shutil.copytree(kidney_dataset, tmp_path / "dataset")
    for path in (dataset / "labelsTr").iterdir():
        save_voxels(read_voxels(path) * 255, path)
    assert (
        PriorMetadata.from_dataset(dataset, load_recipe()).organs
        == PriorMetadata.from_dataset(kidney_dataset, load_recipe()).organs
    )


def test_one_file_per_organ_is_one_case(phantom_assets, reference, expected_scores, tmp_path):
    directory = save_organ_files(tmp_path / "cases" / "a")
    save_voxels((generate_labels() > 0).astype(np.uint8), directory / "viscera.nii.gz")  # Overlaps every organ.
    for path in (directory, directory.parent):
        assert compute_scores(path, phantom_assets.prior) == pytest.approx(expected_scores)
    renamed = shutil.copytree(directory, tmp_path / "segmentations")
    result = nnunet_mlm.compare(
        {"flat": renamed, "nested": directory.parent}, reference=reference, out=tmp_path / "out"
    )
    assert result.get_scores("flat") == result.get_scores("nested") == {"a": dict.fromkeys(ORGANS, 1)}
    assert nnunet_mlm.compare({"model": reference}, reference=renamed).mean_dice("model") == 1


def test_one_file_per_organ_is_never_several_cases(phantom_assets, kidney_prior, tmp_path):
    masks = save_organ_files(tmp_path / "labelsTr")
    assert list(compute_scores(masks, kidney_prior, organ_map=KIDNEY_MAP)) == [("labelsTr", "kidney")]
    with pytest.raises(InputError, match="no organ in common"):
        compute_scores(save_organ_files(tmp_path / "de", {"Leber": 1, "Milz": 2, "Niere": 3}), kidney_prior)
    with pytest.raises(InputError, match="--labels cannot apply"):
        compute_scores(masks, phantom_assets.prior, labels="spleen=1")
    with pytest.raises(InputError, match="look like the organs of one case"):
        compute_scores(save_organ_files(tmp_path / "flat", {"p1_liver": 1, "p1_spleen": 2}), kidney_prior)
    write_json(tmp_path / "dataset.json", {"labels": {"spleen": 1}})
    with pytest.raises(InputError, match=r"is an organ that .*dataset.json does not name"):
        nnunet_mlm.train_prior(tmp_path, tmp_path / "prior", steps=1)
    save_voxels(generate_labels(), masks / "all.nii.gz")
    with pytest.raises(InputError, match=r"all.nii.gz holds several values"):
        compute_scores(masks, phantom_assets.prior)


def test_one_file_per_organ_is_refined_and_trained_on(phantom_assets, tmp_path):
    directory, labels = save_organ_files(tmp_path / "cases" / "a"), generate_labels()
    save_voxels((labels > 0).astype(np.uint8), directory / "viscera.nii.gz")
    (mask,) = MaskDataset.find(directory.parent).read().values()
    assert [mask.get_organ(index).sum() for index in range(5)] == [*np.bincount(labels.ravel())[[4, 1, 3, 2]], 0]

    spleen = labels == 2
    spleen[1:3, 1:3, 1:3] = True
    save_voxels(spleen * np.uint8(255), directory / "spleen.nii.gz")
    assert nnunet_mlm.refine(directory.parent, prior=phantom_assets.prior, out=tmp_path / "out") == ["a"]
    assert np.array_equal(read_voxels(tmp_path / "out/a/spleen.nii.gz"), (labels == 2) * 255)
    for name in ("liver.nii.gz", "viscera.nii.gz"):
        assert (tmp_path / "out/a" / name).read_bytes() == (directory / name).read_bytes()


def test_numbered_files_named_after_one_organ_are_cases(kidney_prior, tmp_path):
    save_organ_files(tmp_path, {"kidney_1": 3, "kidney_2": 4})
    assert list(compute_scores(tmp_path, kidney_prior)) == [("kidney_1", "kidney"), ("kidney_2", "kidney")]
