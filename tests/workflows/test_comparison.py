import csv
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.data.phantoms import LABELS, SHAPE, SPACING
from nnunet_mlm.io.files import write_json
from tests.helpers import read_voxels, save_voxels
from tests.workflows.test_scoring import generate_labels


@pytest.fixture
def directories(phantom_assets, tmp_path):
    """The reference masks shifted by one voxel, and unshifted with other label values."""
    for path in (phantom_assets.mr / "labelsTr").iterdir():
        save_voxels(np.roll(read_voxels(path), 1, 0), tmp_path / "moved" / path.name)
        save_voxels(np.array([0, 4, 3, 2, 1], np.uint8)[read_voxels(path)], tmp_path / "exact" / path.name)
    shutil.copy(phantom_assets.mr / "dataset.json", tmp_path / "moved")
    labels = {"background": 0, "kidney_left": 1, "kidney_right": 2, "Spleen": 3, "Liver": 4}
    write_json(tmp_path / "exact" / "dataset.json", {"labels": labels})
    return {name: tmp_path / name for name in ("moved", "exact")}


def test_metrics_and_paired_changes_are_written_to_the_csv_files_and_the_report(phantom_assets, directories, tmp_path):
    result = nnunet_mlm.compare(directories, reference=phantom_assets.mr / "labelsTr", out=tmp_path / "out")
    assert result.metrics["exact"]["mr_00"]["liver"] == (1, 1, 0)
    assert result.metrics["moved"]["mr_00"]["liver"].hd95 == 6
    assert result.compute_verdict() == ("helped", "exact is better than moved.")
    assert len((tmp_path / "out" / "metrics.csv").read_text().splitlines()) == 1 + 2 * 5 * 4
    rows = list(csv.DictReader((tmp_path / "out" / "summary.csv").read_text().splitlines()))
    moved, exact = (row for row in rows if (row["organ"], row["metric"]) == ("liver", "dice"))
    assert float(exact["change"]) == pytest.approx(1 - float(moved["mean"]), abs=1e-5)
    assert 0 < float(exact["change_low"]) < float(exact["change"]) < float(exact["change_high"])
    assert "exact is better than moved." in (tmp_path / "out" / "report.html").read_text()
    with pytest.raises(InputError, match="--overwrite"):
        nnunet_mlm.compare(directories, reference=phantom_assets.mr / "labelsTr", out=tmp_path / "out")


def test_one_reference_mask_gives_an_unclear_result(phantom_assets, directories, tmp_path):
    save_voxels(read_voxels(phantom_assets.mr / "labelsTr" / "mr_02.nii.gz"), tmp_path / "few" / "mr_02.nrrd")
    result = nnunet_mlm.compare(
        directories, reference=tmp_path / "few", labels=phantom_assets.mr / "dataset.json", out=tmp_path
    )
    assert (result.mean_dice("exact"), result.compute_verdict()[0]) == (1, "unclear")


def test_masks_without_names_are_not_matched_by_value(phantom_assets, directories):
    (directories["exact"] / "dataset.json").unlink()
    with pytest.raises(InputError, match=r"exact has no dataset\.json.*\(1, 2, 3, 4\) of mr_00.*--labels exact:"):
        nnunet_mlm.compare(directories, reference=phantom_assets.mr / "labelsTr")
    (directories["moved"] / "dataset.json").unlink()
    with pytest.raises(InputError, match=r"moved has no dataset\.json.*\n.*exact has no dataset\.json"):
        nnunet_mlm.compare({"exact": directories["exact"]}, reference=directories["moved"])


def test_labels_without_a_prefix_report_the_directories_that_keep_their_names(phantom_assets, directories, capsys):
    (directories["moved"] / "dataset.json").unlink()
    result = nnunet_mlm.compare(directories, reference=phantom_assets.mr / "labelsTr", labels=LABELS)
    assert result.mean_dice("exact") == 1
    (notice,) = capsys.readouterr().out.splitlines()
    assert notice.startswith(f"{directories['exact']} keeps the names from")


def test_a_stale_dataset_json_is_replaced_only_by_labels_with_its_prefix(phantom_assets, directories):
    shutil.copy(phantom_assets.mr / "dataset.json", directories["exact"])
    options, text = {"reference": phantom_assets.mr / "labelsTr"}, "left_kidney=1,right_kidney=2,spleen=3,liver=4"
    with pytest.raises(InputError, match=r"--labels differs .*exact/dataset\.json.* --labels exact:"):
        nnunet_mlm.compare(directories, labels=text, **options)
    labels = [f"exact:{text}", f"reference:{phantom_assets.mr / 'dataset.json'}"]
    assert nnunet_mlm.compare(directories, labels=labels, **options).mean_dice("exact") == 1
    with pytest.raises(InputError, match="one of: reference, moved, exact"):
        nnunet_mlm.compare(directories, labels=f"exakt:{text}", **options)


def test_labels_that_agree_with_every_directory_select_organs(phantom_assets, directories):
    options = {"reference": phantom_assets.mr / "labelsTr", "labels": "liver=1,unnamed_labels=skip"}
    assert list(nnunet_mlm.compare({"moved": directories["moved"]}, **options).get_scores("moved")["mr_00"]) == [
        "liver"
    ]


@pytest.mark.parametrize("named", [[], ["model"], ["reference"], ["model", "reference"]])
def test_binary_masks_match_whether_they_hold_1_or_255(tmp_path, named):
    for name, value in (("model", 1), ("reference", 255)):
        save_voxels((generate_labels() == 1) * np.uint8(value), tmp_path / name / "a.nii.gz")
        if name in named:
            write_json(tmp_path / name / "dataset.json", {"labels": {"liver": 1}})
    result = nnunet_mlm.compare({"model": tmp_path / "model"}, reference=tmp_path / "reference")
    assert result.get_scores("model") == {"a": {"liver" if named else "foreground": 1}}


def test_a_binary_mask_without_names_is_rejected_beside_several_organs(phantom_assets, tmp_path):
    save_voxels((generate_labels() == 2).astype(np.uint8), tmp_path / "mr_00.nii.gz")
    with pytest.raises(InputError, match=r"\(1\) of mr_00"):
        nnunet_mlm.compare({"model": tmp_path}, reference=phantom_assets.mr / "labelsTr")


def test_an_unnamed_value_is_rejected_once_for_all_models(phantom_assets, directories):
    write_json(directories["moved"] / "dataset.json", {"labels": {"liver": 1, "spleen": 2}})
    models = {"first": directories["exact"], "second": phantom_assets.mr / "labelsTr"}
    with pytest.raises(InputError, match=r"mr_00.nii.gz holds .*moved/dataset.json does not name: 3, 4") as error:
        nnunet_mlm.compare(models, reference=directories["moved"])
    assert len(str(error.value).splitlines()) == 5


@pytest.mark.parametrize("reference", ["merged", "separate"])
def test_organs_that_one_directory_merges_are_merged_in_all(tmp_path, reference):
    directories = {name: tmp_path / name for name in ("merged", "separate")}
    save_voxels(np.minimum(generate_labels(), 3), directories["merged"] / "a.nii.gz")
    write_json(directories["merged"] / "dataset.json", {"labels": {"liver": 1, "spleen": 2, "kidney": 3}})
    save_voxels(generate_labels(), directories["separate"] / "a.nii.gz")
    write_json(directories["separate"] / "dataset.json", {"labels": LABELS})
    organ_map = {"left_kidney": "kidney", "right_kidney": "kidney"}
    result = nnunet_mlm.compare(directories, reference=tmp_path / reference, organ_map=organ_map, out=tmp_path / "out")
    for model in directories:
        assert result.get_scores(model) == {"a": {"liver": 1, "spleen": 1, "kidney": 1}}


def test_a_pair_that_links_no_two_directories_is_rejected(phantom_assets, directories):
    write_json(directories["exact"] / "dataset.json", {"labels": {"links": 1, "rechts": 2, "spleen": 3, "liver": 4}})
    with pytest.raises(InputError, match="links=rechts has no effect"):
        nnunet_mlm.compare(directories, reference=phantom_assets.mr / "labelsTr", organ_map={"links": "rechts"})


def test_a_missed_organ_worsens_the_mean_hd95(phantom_assets, directories, tmp_path):
    missing = shutil.copytree(directories["moved"], tmp_path / "missing")
    labels = read_voxels(missing / "mr_00.nii.gz")
    save_voxels(labels * (labels != 1), missing / "mr_00.nii.gz")
    result = nnunet_mlm.compare(
        {"moved": directories["moved"], "missing": missing}, reference=phantom_assets.mr / "labelsTr"
    )
    moved, missed = (row for row in result.compute_summaries() if (row.organ, row.metric) == ("liver", "hd95"))
    assert (moved.mean, missed.cases) == (6, 5)
    assert missed.mean == pytest.approx((4 * 6 + SPACING * np.linalg.norm(SHAPE)) / 5)


def test_a_model_that_lacks_a_case_is_rejected(phantom_assets, directories):
    (directories["exact"] / "mr_03.nii.gz").unlink()
    with pytest.raises(InputError, match="exact lacks mr_03"):
        nnunet_mlm.compare(directories, reference=phantom_assets.mr / "labelsTr")


def test_the_same_array_at_another_position_is_compared_in_world_coordinates(phantom_assets, directories, capsys):
    path = directories["exact"] / "mr_03.nii.gz"

    def compare_with_geometry(origin, angle=0):
        image = sitk.ReadImage(path)
        image.SetOrigin(origin)
        image.SetDirection(sitk.VersorTransform((0, 0, 1), np.radians(angle)).GetMatrix())
        sitk.WriteImage(image, path)
        return nnunet_mlm.compare(directories, reference=phantom_assets.mr / "labelsTr")

    result = compare_with_geometry((0, 0, SPACING))
    assert result.metrics["exact"]["mr_03"] == result.metrics["moved"]["mr_03"]
    assert capsys.readouterr().out == "exact: resampled onto the reference's grid by nearest neighbor: mr_03\n"
    assert compare_with_geometry((0, 0, 0), angle=30).compute_case_dice("exact")["mr_03"] < 0.3
    with pytest.raises(InputError, match=r"mr_03.*overlap"):
        compare_with_geometry((1000, 0, 0))


def test_a_cropped_prediction_on_a_finer_grid_scores_as_the_original(phantom_assets, directories, tmp_path):
    path = directories["exact"] / "mr_03.nii.gz"
    finer = sitk.Expand(sitk.ReadImage(path), [3, 3, 3], sitk.sitkNearestNeighbor)
    sitk.WriteImage(sitk.DICOMOrient(finer[6:, 3:], "SAR"), path)
    result = nnunet_mlm.compare(
        directories, reference=phantom_assets.mr / "labelsTr", images=phantom_assets.mr / "imagesTr", out=tmp_path
    )
    assert result.mean_dice("exact") == 1
    assert "exact: resampled" in (tmp_path / "report.html").read_text()
