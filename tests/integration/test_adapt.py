"""`adapt`, which takes directories and needs none of nnU-Net's environment variables."""

import os
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_mlm import InputError
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.nnunet.adaptation_trainer import nnUNetTrainerMLMAdapt
from nnunet_mlm.prior.serialization import read_metadata
from tests import helpers
from tests.helpers import (
    are_weights_equal,
    copy_first_scan,
    hash_files,
    read_voxels,
    read_weights,
    save_reoriented,
    save_voxels,
)


def adapt(phantom_assets, out, **changes):
    return helpers.adapt(phantom_assets, out, **{"prior": phantom_assets.paper_prior, "recipe": "paper"} | changes)


def test_inputs_and_the_environment_are_unchanged(phantom_assets, tmp_path):
    before, variables = hash_files(phantom_assets.directory), dict(os.environ)
    out = adapt(phantom_assets, tmp_path / "out")
    assert hash_files(phantom_assets.directory) == before
    assert {name for name in os.environ if name.startswith("nnUNet")} <= set(variables)
    expected_labels = read_json(phantom_assets.source / "dataset.json")["labels"]
    assert read_json(out / "predictions" / "dataset.json")["labels"] == expected_labels


def test_a_result_is_replaced_only_with_overwrite(phantom_assets, tmp_path):
    images = copy_first_scan(phantom_assets.mr, tmp_path / "scans")
    fold = adapt(phantom_assets, tmp_path, images=images) / "model" / "fold_all"
    first = hash_files(tmp_path)
    first_weights = read_weights(fold)
    adapt(phantom_assets, tmp_path, images=images)
    with pytest.raises(InputError, match="--overwrite"):
        adapt(phantom_assets, tmp_path, images=images, seed=1)
    with pytest.raises(InputError, match="one of this run's inputs"):
        adapt(phantom_assets, tmp_path, images=images, source=tmp_path / "model", overwrite=True)
    assert hash_files(tmp_path) == first
    adapt(phantom_assets, tmp_path, images=images, seed=1, overwrite=True)
    assert not are_weights_equal(read_weights(fold), first_weights)


def test_a_scan_that_changed_since_an_interruption_is_preprocessed_again(phantom_assets, tmp_path, monkeypatch):
    images = copy_first_scan(phantom_assets.ct, tmp_path / "scans")
    staged_predictions = []

    def interrupt_report(self, staging, true_dice):
        staged_predictions.append(read_voxels(staging / "predictions/ct_00.nii.gz"))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(nnUNetTrainerMLMAdapt, "write_report", interrupt_report)
        adapt(phantom_assets, tmp_path / "out", images=images, steps=0)
    (stale,) = staged_predictions
    assert not (tmp_path / "out/predictions").exists()
    shutil.copy(phantom_assets.ct / "imagesTr/ct_01_0000.nii.gz", images / "ct_00_0000.nii.gz")
    with pytest.raises(InputError, match="other inputs"):
        adapt(phantom_assets, tmp_path / "out", images=images, steps=0)
    out = adapt(phantom_assets, tmp_path / "out", images=images, steps=0, overwrite=True)
    fresh = read_voxels(out / "predictions/ct_00.nii.gz")
    reference = read_voxels(phantom_assets.ct / "labelsTr/ct_01.nii.gz")
    assert (fresh != reference).sum() < (stale != reference).sum() / 2


def test_a_user_directory_is_never_replaced(phantom_assets, tmp_path):
    write_json(tmp_path / "predictions" / "mine.json", {})
    with pytest.raises(InputError, match="did not write it"):
        adapt(phantom_assets, tmp_path, overwrite=True)
    assert (tmp_path / "predictions" / "mine.json").exists()


def test_masks_can_replace_the_prior(phantom_assets, tmp_path):
    (tmp_path / "quick.yaml").write_text("extends: paper\nprior: {steps: 3}")
    options = {"images": copy_first_scan(phantom_assets.mr, tmp_path / "scans"), "recipe": tmp_path / "quick.yaml"}
    out = adapt(phantom_assets, tmp_path / "out", prior=None, masks=phantom_assets.ct, **options)
    (prior,) = (out / "priors").iterdir()
    assert read_metadata(prior).config.steps == 3


def test_files_keep_their_names_and_formats(phantom_assets, tmp_path):
    for name in ("a b.1.nrrd", "patient_0001.mha", "patient_0002.mha", "é_0000.nii"):
        save_reoriented(phantom_assets.mr / "imagesTr" / "mr_00_0000.nii.gz", tmp_path / "images" / name, "LPS")
    (tmp_path / "images" / "._a b.1.nrrd").write_bytes(b"\0\5")
    out = adapt(phantom_assets, tmp_path / "out", images=tmp_path / "images")
    written = {path.name for path in (out / "predictions").iterdir()}
    assert written == {"a b.1.nrrd", "patient_0001.mha", "patient_0002.mha", "é.nii", "dataset.json", "plans.json"}


def test_all_invalid_scans_are_listed_at_once(phantom_assets, tmp_path):
    images = shutil.copytree(phantom_assets.mr / "imagesTr", tmp_path / "images")
    sitk.WriteImage(sitk.GetImageFromArray(np.ones((4, 4, 4))), images / "flat.nrrd")
    sitk.WriteImage(sitk.GetImageFromArray(np.full((4, 4, 4), np.nan)), images / "nan.nrrd")
    sitk.WriteImage(sitk.GetImageFromArray(np.ones((2, 4, 4, 4)), isVector=False), images / "series.nrrd")
    (images / "text.nii.gz").write_text("not a scan")
    with pytest.raises(
        InputError, match=r"flat.*only the value.*\n.*nan.*NaN.*\n.*series.*not a 3D.*\n.*text.*be read"
    ):
        adapt(phantom_assets, tmp_path / "out", images=images)
    assert not (tmp_path / "out").exists()


def test_incompatible_inputs_are_rejected(phantom_assets, tmp_path):
    images = shutil.copytree(phantom_assets.mr / "imagesTr", tmp_path / "images")
    shutil.copy(images / "mr_00_0000.nii.gz", images / "mr_00_0001.nii.gz")
    masks = shutil.copytree(phantom_assets.ct, tmp_path / "masks")
    write_json(masks / "dataset.json", {"labels": {"background": 0, "heart": 1}, "unnamed_labels": "skip"})
    scan = read_voxels(phantom_assets.mr / "imagesTr" / "mr_00_0000.nii.gz")
    for changes, message in [
        ({"images": images}, "takes 1 channel"),
        ({"prior": None, "masks": masks}, "no organ in common"),
        ({"recipe": None}, "cannot rank predictions"),
        ({"source_data": phantom_assets.ct}, "uses no labeled scans"),
        ({"recipe": None, "prior": phantom_assets.prior, "source_data": masks}, "lacks liver"),
        ({"organ_map": {"Lever": "liver"}}, "Lever, which no input has"),
        ({"images": save_voxels(scan, tmp_path / "cm" / "a.nii", 0.6).parent}, "a.nii .* cannot be millimeters"),
        ({"images": save_voxels(scan, tmp_path / "m" / "a.nii", 0.006).parent}, "a.nii .* cannot be millimeters"),
        ({"masks": masks}, "either --prior"),
        ({"source": phantom_assets.mr}, "v2 model directory"),
    ]:
        with pytest.raises(InputError, match=message):
            adapt(phantom_assets, tmp_path / "out", **changes)
