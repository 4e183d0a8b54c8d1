"""`refine` corrects corrupted masks, and leaves correct masks unchanged however unusual they are."""

import csv
import shutil

import nibabel
import numpy as np
import pytest
from scipy.ndimage import affine_transform, binary_erosion, center_of_mass, distance_transform_edt, rotate

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.data.phantoms import LABELS, SPACING, generate_phantom
from nnunet_mlm.io.files import write_json
from tests.helpers import hash_files, read_voxels, save_reoriented, save_voxels

LIVER, SPLEEN, RIGHT_KIDNEY, LEFT_KIDNEY = (LABELS[name] for name in ("liver", "spleen", "right_kidney", "left_kidney"))
VOXEL_ML = SPACING**3 / 1000
# Axes: superior, posterior, left. The padding leaves room for a pelvis and for rotations.
REFERENCE = np.pad(generate_phantom("CT", np.random.default_rng(9))[1], ((24, 4), (6, 6), (2, 2)))
INDICES = np.indices(REFERENCE.shape)


def assign_label(mask, label, labels=REFERENCE):
    return np.where(mask, label, labels).astype(np.uint8)


def get_centroid(label):
    return np.array(center_of_mass(label == REFERENCE))


def make_ball(center, radius):
    return np.linalg.norm(np.moveaxis(INDICES, 0, -1) - center, axis=-1) < radius


def transform_organ(label, *, scale=1.0, shift=(0, 0, 0), keep_original=False):
    center = get_centroid(label)
    mask = affine_transform(
        np.uint8(label == REFERENCE), np.ones(3) / scale, center - (center + shift) / scale, order=0
    )
    others = REFERENCE if keep_original else assign_label(label == REFERENCE, 0)
    return assign_label((mask > 0) & (others == 0), label, others)


def select_superior_region(label, fraction=0.5):
    return (label == REFERENCE) & (INDICES[0] >= np.quantile(INDICES[0][label == REFERENCE], 1 - fraction))


def keep_every_fifth_slice(labels, fill_value=0):
    return assign_label(np.arange(len(labels))[:, None, None] % 5 > 0, fill_value, labels)


def add_stray_voxel(labels):
    labels = labels.copy()
    labels[1, 2, 3] = LIVER
    return labels


def run_refine(directory, labels, prior, *, spacing=SPACING, names=LABELS):
    """Refine one mask. Returns the output (None if the file is byte-identical) and the rows of `edits.csv`."""
    path = save_voxels(labels, directory / "masks" / "case.nii.gz", spacing)
    changed = nnunet_mlm.refine(path.parent, prior=prior, out=directory / "out", labels=names)
    output = directory / "out" / path.name
    is_identical = output.read_bytes() == path.read_bytes()
    assert changed == ([] if is_identical else ["case"])
    rows = list(csv.DictReader((directory / "out" / "edits.csv").read_text().splitlines()))
    return None if is_identical else read_voxels(output), rows


STRAY = make_ball(get_centroid(LEFT_KIDNEY) + np.array([0, -18, 0]), 2.2)
CAVITY = make_ball(get_centroid(LIVER), 3)
SWAPPED = assign_label(select_superior_region(LEFT_KIDNEY), RIGHT_KIDNEY)


@pytest.mark.parametrize(
    ("labels", "organ", "reason"),
    [
        pytest.param(np.rot90(REFERENCE, 2, (1, 2)), "", "mirrored, or rotated", id="prone"),
        pytest.param(np.rot90(REFERENCE, 1, (1, 2)), "", "mirrored, or rotated", id="lateral decubitus"),
        pytest.param(rotate(REFERENCE, 30, (1, 2), order=0), "", "mirrored, or rotated", id="30 degrees"),
        pytest.param(REFERENCE[:, :, ::-1], "", "mirrored, or rotated", id="situs inversus"),
        pytest.param(keep_every_fifth_slice(REFERENCE), "", "only some slices", id="sparse"),
        pytest.param(transform_organ(LEFT_KIDNEY, scale=1.3), "left_kidney", "volume", id="enlarged"),
        pytest.param(transform_organ(LIVER, scale=0.7), "liver", "volume", id="shrunken"),
        pytest.param(transform_organ(LEFT_KIDNEY, shift=(-20, -6, -4)), "left_kidney", "centroid", id="pelvic"),
        pytest.param(assign_label(select_superior_region(LIVER, 0.65), 0), "liver", "volume", id="resected"),
        pytest.param(
            transform_organ(RIGHT_KIDNEY, shift=(-20, -10, 0), keep_original=True),
            "right_kidney",
            "additional component",
            id="transplant",
        ),
    ],
)
def test_an_out_of_distribution_case_is_unchanged_and_named(phantom_assets, tmp_path, capsys, labels, organ, reason):
    # A case within the distribution would lose the stray voxel.
    output, rows = run_refine(tmp_path, add_stray_voxel(labels), phantom_assets.prior)
    assert output is None
    (row,) = (row for row in rows if row["organ"] == organ)
    assert (row["case"], row["action"]) == ("case", "unchanged")
    assert reason in row["reason"]
    assert row["reason"] in capsys.readouterr().out


def test_a_child_is_unchanged_and_named(phantom_assets, tmp_path):
    output, (row,) = run_refine(
        tmp_path, assign_label(STRAY, LEFT_KIDNEY), phantom_assets.prior, spacing=0.65 * SPACING
    )
    assert output is None
    assert "4 of 4 organs" in row["reason"]


@pytest.mark.parametrize("prior_name", ["prior", "paper_prior"])
@pytest.mark.parametrize(
    "labels",
    [
        pytest.param(REFERENCE, id="typical"),
        pytest.param(np.zeros_like(REFERENCE), id="empty"),
        pytest.param(assign_label(REFERENCE == LEFT_KIDNEY, 0), id="nephrectomy"),
        pytest.param(assign_label(select_superior_region(LEFT_KIDNEY, 0.3), 0), id="partial nephrectomy"),
        pytest.param(REFERENCE[: int(get_centroid(LIVER)[0])], id="cropped"),
        pytest.param(
            assign_label(make_ball(get_centroid(SPLEEN) + np.array([-3, -13, -3]), 1.8), SPLEEN), id="accessory"
        ),
        pytest.param(assign_label(make_ball(get_centroid(LIVER), 1.5), 0), id="cyst"),
        pytest.param(assign_label(distance_transform_edt(REFERENCE != LEFT_KIDNEY) < 1.5, LEFT_KIDNEY), id="swollen"),
        pytest.param(np.array([0, 1, 2, 4, 3], np.uint8)[REFERENCE], id="whole kidneys exchanged"),
    ],
)
def test_a_mask_without_topological_errors_is_unchanged(phantom_assets, tmp_path, labels, prior_name):
    assert run_refine(tmp_path, labels, getattr(phantom_assets, prior_name))[0] is None


@pytest.mark.parametrize(
    ("labels", "organ", "action", "new_organ"),
    [
        pytest.param(SWAPPED, "right_kidney", "relabeled", "left_kidney", id="half swapped"),
        pytest.param(
            assign_label(select_superior_region(RIGHT_KIDNEY, 0.7), LEFT_KIDNEY),
            "left_kidney",
            "relabeled",
            "right_kidney",
            id="mostly swapped",
        ),
        pytest.param(
            assign_label(select_superior_region(SPLEEN), LIVER), "liver", "relabeled", "spleen", id="spleen as liver"
        ),
        pytest.param(assign_label(STRAY, LEFT_KIDNEY), "left_kidney", "removed", "", id="stray"),
        pytest.param(assign_label(CAVITY, 0), "liver", "filled", "", id="cavity"),
    ],
)
def test_an_error_is_corrected_and_listed(phantom_assets, tmp_path, capsys, labels, organ, action, new_organ):
    output, (row,) = run_refine(tmp_path, labels, phantom_assets.prior)
    assert np.array_equal(output, REFERENCE)
    volume = np.count_nonzero(labels != REFERENCE) * VOXEL_ML
    assert float(row.pop("volume_ml")) == pytest.approx(volume)
    assert row == {"case": "case", "organ": organ, "action": action, "new_organ": new_organ, "reason": ""}
    assert f"case: {organ}: {action} {volume:.1f} mL" in capsys.readouterr().out


def test_an_mlm_prior_corrects_a_swap(phantom_assets, tmp_path):
    assert np.array_equal(run_refine(tmp_path, SWAPPED, phantom_assets.paper_prior)[0], REFERENCE)


def test_an_unusual_organ_is_unchanged_while_another_is_corrected(phantom_assets, tmp_path):
    expected = add_stray_voxel(transform_organ(LIVER, scale=0.7))
    output, rows = run_refine(tmp_path, assign_label(STRAY, LEFT_KIDNEY, expected), phantom_assets.prior)
    assert np.array_equal(output, expected)
    assert [(row["organ"], row["action"]) for row in rows] == [("left_kidney", "removed"), ("liver", "unchanged")]


def test_a_cavity_around_a_lesion_is_not_filled(phantom_assets, tmp_path):
    labels = assign_label(binary_erosion(CAVITY, iterations=2), 5, assign_label(CAVITY, 0))
    assert run_refine(tmp_path, labels, phantom_assets.prior, names=LABELS | {"tumor": 5})[0] is None


def test_components_that_can_join_outside_the_scan_are_kept(phantom_assets, tmp_path):
    start = round(get_centroid(LEFT_KIDNEY)[0])
    labels = assign_label(make_ball(get_centroid(LEFT_KIDNEY) + np.array([0, -18, 0]), 1.2), LEFT_KIDNEY)
    assert run_refine(tmp_path / "whole", labels, phantom_assets.prior)[0] is not None
    assert run_refine(tmp_path / "cropped", labels[start:], phantom_assets.prior)[0] is None


def test_a_transplant_that_the_scan_truncates_is_kept(phantom_assets, tmp_path):
    labels = transform_organ(RIGHT_KIDNEY, shift=(-20, -10, 0), keep_original=True)
    assert run_refine(tmp_path, labels[int(get_centroid(RIGHT_KIDNEY)[0]) - 17 :], phantom_assets.prior)[0] is None


def test_a_prior_from_sparse_labels_changes_nothing(phantom_assets, tmp_path):
    for path in (phantom_assets.ct / "labelsTr").iterdir():
        save_voxels(keep_every_fifth_slice(read_voxels(path), 5), tmp_path / "sparse" / "labelsTr" / path.name)
    write_json(tmp_path / "sparse" / "dataset.json", {"labels": LABELS | {"ignore": 5}})
    prior = nnunet_mlm.train_prior(tmp_path / "sparse", tmp_path / "prior", recipe=phantom_assets.recipe, steps=20)
    for name, labels in {"dense": add_stray_voxel(REFERENCE), "sparse": keep_every_fifth_slice(REFERENCE, 5)}.items():
        output, (row,) = run_refine(tmp_path / name, labels, prior, names=LABELS | {"ignore": 5})
        assert output is None
        assert (row["organ"], row["action"]) == ("", "unchanged")


def test_a_barely_trained_prior_changes_nothing(phantom_assets, tmp_path):
    prior = nnunet_mlm.train_prior(phantom_assets.ct, tmp_path / "prior", recipe=phantom_assets.recipe, steps=2)
    output, (row,) = run_refine(tmp_path, add_stray_voxel(REFERENCE), prior)
    assert output is None
    assert "reconstruction" in row["reason"]


def test_refine_keeps_good_masks_unknown_labels_and_headers(phantom_assets, tmp_path):
    masks = shutil.copytree(phantom_assets.mr / "labelsTr", tmp_path / "masks")
    edited = add_stray_voxel(REFERENCE)
    edited[3, 2, 40], edited[40:42, 24:26, 16:18] = 9, 9
    image = nibabel.load(save_voxels(edited, masks / "edited.nii.gz"))
    image.header["descrip"] = b"kept"
    nibabel.Nifti1Image(edited.T, image.affine, image.header).to_filename(masks / "edited.nii.gz")
    before, options = hash_files(masks), {"prior": phantom_assets.prior, "labels": LABELS | {"stent": 9}}

    assert nnunet_mlm.refine(masks, out=tmp_path / "out", **options) == ["edited"]
    edited[1, 2, 3] = 0
    assert np.array_equal(read_voxels(tmp_path / "out" / "edited.nii.gz"), edited)
    assert nibabel.load(tmp_path / "out" / "edited.nii.gz").header["descrip"] == b"kept"
    after = hash_files(tmp_path / "out")
    assert [path.name for path in before if before[path] != after[tmp_path / "out" / path.name]] == ["edited.nii.gz"]
    with pytest.raises(InputError, match="--overwrite"):
        nnunet_mlm.refine(masks, out=tmp_path / "out", **options)
    with pytest.raises(InputError, match="the masks themselves"):
        nnunet_mlm.refine(masks, out=masks, overwrite=True, **options)
    assert hash_files(masks) == before


def test_an_existing_edits_file_is_not_replaced(phantom_assets, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "edits.csv").write_text("notes")
    with pytest.raises(InputError, match=r"edits\.csv"):
        run_refine(tmp_path, REFERENCE, phantom_assets.prior)
    assert (tmp_path / "out" / "edits.csv").read_text() == "notes"


def test_invalid_masks_are_listed_at_once_and_nothing_is_written(phantom_assets, tmp_path):
    save_reoriented(phantom_assets.mr / "labelsTr" / "mr_00.nii.gz", tmp_path / "masks" / "good.nrrd", "LPS")
    shutil.copy(phantom_assets.mr / "imagesTr" / "mr_00_0000.nii.gz", tmp_path / "masks" / "scan.nii.gz")
    truncated = save_voxels(REFERENCE, tmp_path / "masks" / "cut.nii.gz")
    truncated.write_bytes(truncated.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"cut.nii.gz is cut short.*\n.*scan.nii.gz .* not whole numbers"):
        nnunet_mlm.refine(tmp_path / "masks", prior=phantom_assets.prior, out=tmp_path / "out", labels=LABELS)
    assert not hash_files(tmp_path / "out")
