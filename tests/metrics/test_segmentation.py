import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from scipy.ndimage import binary_erosion, gaussian_filter

from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.metrics.segmentation import MaskPair, _extract_surface, compute_organ_means, score_directory
from tests.helpers import save_reoriented


def test_dice_matches_nnunet_with_labels_matched_by_name(phantom_assets, tmp_path):
    reference, prediction = (phantom_assets.mr / "labelsTr" / f"mr_0{case}.nii.gz" for case in (0, 1))
    expected = compute_metrics(str(reference), str(prediction), SimpleITKIO(), [1, 2, (1, 2)], 3)["metrics"]
    sitk.WriteImage(sitk.ChangeLabel(sitk.ReadImage(prediction), {1: 2, 2: 1}), tmp_path / "mr_00.nrrd")
    save_reoriented(tmp_path / "mr_00.nrrd", tmp_path / "mr_00.nrrd", "SAR")
    predicted_labels = LabelSet({}, {"Spleen": [1], "Liver": [2], "Both": [1, 2]})
    reference_labels = LabelSet({}, {"liver": [1], "spleen": [2], "both": [1, 2]}, ignore=3)
    dice = {name: expected[key]["Dice"] for name, key in (("Liver", 1), ("Spleen", 2), ("Both", (1, 2)))}
    assert score_directory(tmp_path, predicted_labels, reference.parent, reference_labels) == {
        "mr_00": pytest.approx(dice)
    }


def test_score_directory_scores_the_union_of_merged_organs(phantom_assets):
    masks, kidney = phantom_assets.mr / "labelsTr", LabelSet({"kidney": 3}, {"kidney": [3, 4]})
    aliases = {"left_kidney": "kidney", "right_kidney": "kidney"}
    scores = score_directory(masks, LabelSet.read(phantom_assets.mr / "dataset.json"), masks, kidney, aliases)
    assert scores["mr_00"] == {"right_kidney": 1, "left_kidney": 1}


def test_nan_scores_are_excluded_from_organ_means():
    assert compute_organ_means({"a": {"kidney": float("nan")}, "b": {"kidney": 0.5}}) == {"kidney": 0.5}


def test_surface_distances_are_in_millimeters():
    first, second = np.zeros((2, 6, 5, 5), bool)
    first[1], second[3] = True, True
    pair = MaskPair(first, second, np.array([2.5, 1, 1]), diagonal_mm=17)
    assert pair.compute_surface_metrics(tolerance=5) == (1, 5)
    assert pair.compute_surface_metrics(tolerance=4.9) == (0, 5)
    assert pair._replace(predicted=first & False).compute_surface_metrics(5) == (0, 17)
    assert pair._replace(reference=first & False).compute_surface_metrics(5) == (0, 17)
    assert np.isnan(pair._replace(predicted=first & False, reference=first & False).compute_surface_metrics(5)).all()


@pytest.mark.parametrize("spacing", [(1, 1, 1), (2.5, 0.7, 0.8)])
@pytest.mark.parametrize("seed", range(3))
def test_surface_dice_and_hd95_match_monai(spacing, seed):
    metrics = pytest.importorskip("monai.metrics")
    masks = gaussian_filter(np.random.default_rng(seed).normal(size=(2, 20, 24, 28)), (0, 3, 3, 3)) > 0
    predicted, reference = torch.from_numpy(masks)[:, None, None]
    options = {"include_background": True, "spacing": spacing}
    expected = (
        metrics.compute_surface_dice(predicted, reference, [2], **options).item(),
        metrics.compute_hausdorff_distance(predicted, reference, percentile=95, **options).item(),
    )
    pair = MaskPair(*masks, np.array(spacing), diagonal_mm=100)
    assert pair.compute_surface_metrics(tolerance=2) == pytest.approx(expected, rel=1e-5)


@given(arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=7)))
def test_the_surface_is_the_mask_minus_its_erosion(holes):
    assert np.array_equal(_extract_surface(~holes), ~holes & ~binary_erosion(~holes))
