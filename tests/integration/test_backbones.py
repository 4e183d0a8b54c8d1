"""Each network is trained by nnU-Net, adapted, and predicted with by nnU-Net."""

import sys
from pathlib import Path

import pytest
import torch
from nnunetv2.run.run_training import get_trainer_from_args

from nnunet_mlm import InputError
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.networks.backbones import PaddedNetwork, PaperUNet, build_swin_unetr
from nnunet_mlm.nnunet.baseline import predict_stock
from nnunet_mlm.nnunet.checkpoints import read_checkpoint
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.runtime.seeding import seed_torch
from tests.helpers import adapt, are_weights_equal, read_voxels, save_voxels, write_short_recipe

TRAINERS = {
    "plain": "nnUNetTrainer",
    "residual encoder": "nnUNetTrainer",
    "batch norm": "nnUNetTrainerBN",
    "primus": "nnUNet_Primus_S_Trainer",
    "paper": "nnUNetTrainerPaperUNet",
    "swin": "nnUNetTrainerSwinUNETR",
}


def train_source(workspace, backbone):
    path = workspace.preprocessed / workspace.ct.name / "nnUNetPlans.json"
    plans = read_json(path)
    configuration = plans["configurations"]["3d_small"]
    configuration["batch_size"] = 1
    if backbone == "residual encoder":
        architecture = configuration["architecture"]
        architecture["network_class_name"] = "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet"
        architecture["arch_kwargs"]["n_blocks_per_stage"] = architecture["arch_kwargs"].pop("n_conv_per_stage")
    write_json(path, plans)
    trainer = get_trainer_from_args("901", "3d_small", "all", TRAINERS[backbone], device=torch.device("cpu"))
    trainer.num_epochs = trainer.num_iterations_per_epoch = trainer.num_val_iterations_per_epoch = 1
    with seed_torch(0):
        trainer.run_training()
    return Path(trainer.output_folder_base)


@pytest.mark.parametrize("backbone", TRAINERS)
def test_each_backbone_trains_adapts_and_predicts(phantom_assets, workspace, tmp_path, backbone, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    source = train_source(workspace, backbone)
    # Mirroring would only make the test eight times as long.
    path = source / "fold_all" / "checkpoint_final.pth"
    if backbone in ("primus", "paper", "swin"):
        torch.save(read_checkpoint(path) | {"inference_allowed_mirroring_axes": None}, path)
    scan = save_voxels(
        read_voxels(phantom_assets.mr / "imagesTr/mr_00_0000.nii.gz")[:, 4:36, 4:44], tmp_path / "scan/mr_0000.nii.gz"
    )
    options = {"images": scan.parent, "recipe": write_short_recipe(tmp_path, monkeypatch), "steps": 1}
    out = adapt(phantom_assets, tmp_path / "out", source=source, source_orientation="RAS", **options)

    before, after = SourceModel.load(source), SourceModel.load(out / "model")
    assert after.trainer_name == TRAINERS[backbone]
    assert not are_weights_equal(before.weights, after.weights)
    predict_stock(out / "model", scan.parent, out / "stock")
    plugin, stock = (read_voxels(out / name / "mr.nii.gz") for name in ("predictions", "stock"))
    assert stock.min() < stock.max()
    assert (plugin == stock).mean() > 0.995  # Stock sums in half precision, and these networks' top logits are close.


@pytest.mark.parametrize("shape", [(8, 32, 32), (20, 40, 33)])
def test_the_papers_network_takes_any_patch(shape):
    assert PaddedNetwork(PaperUNet(2, 3))(torch.zeros(1, 2, *shape)).shape == (1, 3, *shape)


def test_without_monai_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "monai.networks.nets", None)
    with pytest.raises(InputError, match=r"pip install '\.\[swin\]'"):
        build_swin_unetr(1, 2)
