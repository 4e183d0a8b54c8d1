"""The source's own normalization, folds and mirroring are kept unless adaptation beats them."""

import shutil

import numpy as np
import pytest
import torch

from nnunet_mlm import InputError
from nnunet_mlm.adaptation.model_selection import ModelSelector
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.nnunet.baseline import predict_stock
from nnunet_mlm.nnunet.checkpoints import read_checkpoint
from nnunet_mlm.nnunet.model_directory import check_shared_plans
from nnunet_mlm.nnunet.normalization import WindowFit, classify_scan
from nnunet_mlm.nnunet.source_model import SourceModel
from tests.helpers import adapt, copy_first_scan, read_voxels, save_voxels

SOFT_TISSUE = {"min": -125, "percentile_00_5": -30, "percentile_99_5": 240}
UNSIGNED = {key: value + 1024 for key, value in SOFT_TISSUE.items()}


def read_scan(dataset):
    return read_voxels(min((dataset / "imagesTr").iterdir()))


def crop_to_liver(phantom_assets):
    indices = np.nonzero(read_voxels(phantom_assets.ct / "labelsTr/ct_00.nii.gz") == 1)
    return read_scan(phantom_assets.ct)[tuple(slice(int(axis.mean()) - 5, int(axis.mean()) + 5) for axis in indices)]


def get_schemes(model):
    return read_json(model / "plans.json")["configurations"]["3d_small"]["normalization_schemes"]


def assert_predicts_as_stock(out, source, images, source_folds=("all",), exported_folds=("all",)):
    predict_stock(source, images, out / "stock", *source_folds)
    predict_stock(out / "model", images, out / "exported", *exported_folds)
    for path in (out / "stock").glob("*.nii.gz"):
        assert read_voxels(path).any()
        assert (read_voxels(out / "predictions" / path.name) == read_voxels(path)).mean() > 0.999, path.name
        # Stock prediction tiles the exported model's reoriented scans from the other side.
        assert (read_voxels(out / "exported" / path.name) == read_voxels(path)).mean() > 0.99, path.name


def test_scans_are_classified_by_the_sources_window(phantom_assets, tmp_path):
    ct, mr = read_scan(phantom_assets.ct), read_scan(phantom_assets.mr)
    for name, scan, window, expected in [
        ("ct", ct, SOFT_TISSUE, WindowFit.FITS),
        ("unsigned", ct + 1024, UNSIGNED, WindowFit.FITS),
        ("ct for unsigned", ct, UNSIGNED, WindowFit.DOES_NOT_FIT),
        ("unsigned for ct", ct + 1024, SOFT_TISSUE, WindowFit.DOES_NOT_FIT),
        ("mr for unsigned", mr, UNSIGNED, WindowFit.DOES_NOT_FIT),
        ("8-bit mr", mr / 3, SOFT_TISSUE, WindowFit.DOES_NOT_FIT),
        ("mr", 4 * mr, SOFT_TISSUE, WindowFit.DOES_NOT_FIT),
        ("tiny values", mr * 1e-6, SOFT_TISSUE, WindowFit.DOES_NOT_FIT),
        ("crop", crop_to_liver(phantom_assets).clip(min=0), SOFT_TISSUE, WindowFit.UNDECIDED),
    ]:
        path = save_voxels(scan, tmp_path / f"{name}.nii")
        assert classify_scan(path, window, is_hounsfield=(scan < -80).mean() > 0.05) == expected, name


@pytest.mark.parametrize("steps", [0, 2])
def test_a_source_trained_on_unsigned_ct_keeps_its_window(phantom_assets, tmp_path, steps):
    source = shutil.copytree(phantom_assets.source, tmp_path / "source")
    plans = read_json(source / "plans.json")
    window = plans["foreground_intensity_properties_per_channel"]["0"]
    window |= {key: value + 1024 for key, value in window.items() if key != "std"}
    write_json(source / "plans.json", plans)
    images = save_voxels(read_scan(phantom_assets.ct) + 1024, tmp_path / "scans/ct.nii.gz").parent
    (images / "ct.nii.gz").rename(images / "ct_0000.nii.gz")
    out = adapt(phantom_assets, tmp_path / "out", source=source, images=images, steps=steps)
    assert get_schemes(out / "model") == ["CTNormalization"]
    assert_predicts_as_stock(out, source, images)


def test_a_tight_crop_among_cts_does_not_change_their_normalization(phantom_assets, tmp_path):
    images = copy_first_scan(phantom_assets.ct, tmp_path / "scans")
    save_voxels(crop_to_liver(phantom_assets), images / "crop_0000.nii.gz", spacing=12)
    out = adapt(phantom_assets, tmp_path / "out", images=images, steps=0)
    assert get_schemes(out / "model") == ["CTNormalization"]


def test_a_directory_of_ct_and_mr_is_refused_with_both_groups(phantom_assets, tmp_path):
    images = copy_first_scan(phantom_assets.ct, tmp_path / "scans")
    for case in ("mr_00", "mr_01"):
        shutil.copy(phantom_assets.mr / f"imagesTr/{case}_0000.nii.gz", images)
    with pytest.raises(InputError, match=r"CT scale: ct_00\n.*another scale.*: mr_00, mr_01"):
        adapt(phantom_assets, tmp_path / "out", images=images)
    assert not (tmp_path / "out").exists()


def test_a_kept_source_retains_its_normalization_folds_and_mirroring(phantom_assets, tmp_path, monkeypatch):
    source = shutil.copytree(phantom_assets.source, tmp_path / "source")
    checkpoint = read_checkpoint(source / "fold_all/checkpoint_final.pth") | {"inference_allowed_mirroring_axes": (0,)}
    shutil.rmtree(source / "fold_all")
    for fold, bias in enumerate([0, 3]):  # The second fold favors the background.
        weights = {
            name: weight + bias * (torch.arange(len(weight)) == 0)
            if "seg_layers" in name and weight.ndim == 1
            else weight
            for name, weight in checkpoint["network_weights"].items()
        }
        (source / f"fold_{fold}").mkdir()
        torch.save(checkpoint | {"network_weights": weights}, source / f"fold_{fold}/checkpoint_final.pth")
    # CT that is misclassified as another modality is z-scored, and the unchanged source must then win.
    monkeypatch.setattr("nnunet_mlm.nnunet.target_dataset.select_ct_channels", lambda *_, default: [False])
    images = copy_first_scan(phantom_assets.ct, tmp_path / "scans")
    out = adapt(phantom_assets, tmp_path / "out", source=source, images=images, source_orientation="LPS")

    assert "Kept the source model" in (out / "report.html").read_text()
    assert get_schemes(out / "model") == ["CTNormalization"]
    assert_predicts_as_stock(out, source, images, source_folds=(0, 1), exported_folds=(0, 1))
    assert len(SourceModel.load(out / "model").other_folds) == 1


def test_the_source_is_scored_under_its_own_normalization(phantom_assets, tmp_path, monkeypatch):
    scores, select_step = [], ModelSelector.select_step

    def record_scores(self, source_score):
        scores.extend([source_score, self.scores[0]])
        return select_step(self, source_score)

    monkeypatch.setattr(ModelSelector, "select_step", record_scores)
    adapt(phantom_assets, tmp_path / "out", images=copy_first_scan(phantom_assets.mr, tmp_path / "scans"), steps=0)
    assert abs(scores[0] - scores[1]) > 0.01


def test_a_fold_never_changes_the_normalization_of_a_finished_one(tmp_path):
    def create_plans(scheme):
        return {"configurations": {"3d": {"normalization_schemes": [scheme]}}}

    write_json(tmp_path / "plans.json", create_plans("ZScoreNormalization"))
    write_json(tmp_path / "fold_0/checkpoint_final.pth", {})
    check_shared_plans(tmp_path / "fold_1", create_plans("ZScoreNormalization"))
    with pytest.raises(InputError, match="another normalization than fold_0"):
        check_shared_plans(tmp_path / "fold_1", create_plans("CTNormalization"))
