import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import run_training

import nnunet_mlm
from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.data.masks import Mask
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.nnunet import prior_trainer
from nnunet_mlm.nnunet.plans import Storage
from nnunet_mlm.nnunet.preprocessed_dataset import PreprocessedDataset
from nnunet_mlm.prior.serialization import find_prior, read_metadata
from tests.helpers import hash_files, read_mask, read_voxels, save_voxels


def test_a_preprocessed_dataset_is_used_in_place_with_stock_plans(workspace, monkeypatch, device):
    monkeypatch.setattr(prior_trainer, "load_recipe", lambda: load_recipe(prior_steps=3))
    before = hash_files(workspace.preprocessed)
    run_training("901", "3d_small", 1, "nnUNetTrainerMLM", device=device)
    prior = find_prior(workspace.results / workspace.ct.name / "nnUNetTrainerMLM__nnUNetPlans__3d_small")
    assert hash_files(workspace.preprocessed) == before
    assert (read_metadata(prior).dataset, read_metadata(prior).orientation) == (workspace.ct.name, "LPS")
    assert "reconstruction_dice" in read_json(prior.parent / "validation" / "summary.json")


def test_preprocessed_and_raw_masks_have_the_same_world_coordinates(phantom_assets):
    storage = Storage.from_plans(read_json(phantom_assets.source / "plans.json"), "nnUNetPlans_3d_small")
    dataset = PreprocessedDataset(phantom_assets.directory / "nnUNet_preprocessed" / phantom_assets.ct.name, storage)
    preprocessed = Mask.from_label_map(
        dataset.read_labels("ct_00"),
        dataset.load_case("ct_00").image.grid,
        LabelSet.read(phantom_assets.ct / "dataset.json"),
    )
    raw = read_mask(phantom_assets.ct / "labelsTr" / "ct_00.nii.gz", LabelSet.read(phantom_assets.ct / "dataset.json"))
    assert torch.equal(preprocessed.labels.data, raw.labels.data)
    assert preprocessed.labels.grid.get_corners() == pytest.approx(np.asarray(raw.labels.grid.get_corners()))


def test_a_split_may_name_an_empty_mask(workspace):
    path = workspace.ct / "labelsTr" / "ct_00.nii.gz"
    save_voxels(read_voxels(path) * 0, path)
    names = [f"ct_{index:02}" for index in range(6)]
    write_json(
        workspace.preprocessed / workspace.ct.name / "splits_final.json", [{"train": names[:5], "val": names[5:]}]
    )
    nnunet_mlm.prepare_prior(901, steps=1)
    fold = nnunet_mlm.train(901, fold=0, plans_name="nnUNetMLMPriorPlans", device="cpu")
    assert "from 4 masks" in next(fold.glob("training_log*")).read_text()
