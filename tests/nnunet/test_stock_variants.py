"""Models and datasets that stock nnU-Net accepts give the results of their plain forms."""

import shutil

import numpy as np
import pytest
import torch

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.nnunet.baseline import predict_stock
from nnunet_mlm.nnunet.checkpoints import read_checkpoint, write_checkpoint
from nnunet_mlm.nnunet.model_archive import open_source
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.prior.serialization import read_metadata
from tests.helpers import adapt, are_weights_equal, copy_first_scan, read_voxels, save_voxels, write_student_recipe

OLD_TRAINER = """
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

class nnUNetTrainerOld(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(*arguments, enable_deep_supervision=True):
        return get_network_from_plans(*arguments, deep_supervision=enable_deep_supervision)
"""


def add_prefix(checkpoint, prefix):
    return checkpoint | {
        "network_weights": {prefix + key: value for key, value in checkpoint["network_weights"].items()}
    }


CHECKPOINT_EDITS = {
    "old signature": lambda checkpoint: checkpoint | {"trainer_name": "nnUNetTrainerOld"},
    "unpublished trainer": lambda checkpoint: checkpoint | {"trainer_name": "nnUNetTrainer_1234epochs"},
    "compiled": lambda checkpoint: add_prefix(checkpoint, "_orig_mod."),
    "compiled and distributed": lambda checkpoint: add_prefix(checkpoint, "module._orig_mod."),
    "weights only": lambda checkpoint: checkpoint["network_weights"],
}


def copy_source(phantom_assets, directory, edit):
    source = shutil.copytree(phantom_assets.source, directory / phantom_assets.source.name)
    path = source / "fold_all/checkpoint_final.pth"
    write_checkpoint(path, edit(read_checkpoint(path)))
    return source


@pytest.mark.parametrize("kind", CHECKPOINT_EDITS)
def test_a_checkpoint_variant_loads_the_same_network(phantom_assets, tmp_path, kind, monkeypatch):
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers/old_trainer.py").write_text(OLD_TRAINER)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "trainers"))
    source = SourceModel.load(copy_source(phantom_assets, tmp_path, CHECKPOINT_EDITS[kind]))
    assert are_weights_equal(source.load_network().state_dict(), SourceModel.load(phantom_assets.source).weights)
    # The exported checkpoint must name a trainer that stock prediction finds.
    assert (source.trainer_name == "nnUNetTrainer") == (kind == "unpublished trainer")


def test_what_cannot_be_inferred_is_refused(phantom_assets, tmp_path):
    source = copy_source(phantom_assets, tmp_path, CHECKPOINT_EDITS["weights only"]).rename(tmp_path / "model")
    with pytest.raises(InputError, match="holds only weights, and its plans have the configurations"):
        SourceModel.load(source)
    other_network = {"trainer_name": "Unpublished", "network_weights": {"weight": torch.ones(1)}}
    with pytest.raises(InputError, match="Unpublished, which nnU-Net cannot find"):
        SourceModel.load(copy_source(phantom_assets, tmp_path, lambda checkpoint: checkpoint | other_network))


def test_a_zip_must_hold_one_model_and_leaves_no_files(phantom_assets, tmp_path, caplog):
    source = copy_source(phantom_assets, tmp_path / "models", dict)
    (source / "postprocessing.pkl").touch()
    path = tmp_path / "model.zip"
    shutil.make_archive(tmp_path / "model", "zip", tmp_path / "models")
    with open_source(path) as model:
        assert "postprocessing.pkl: a pickle can run code" in caplog.text
        assert are_weights_equal(model.weights, SourceModel.load(source).weights)
    assert not model.directory.exists()

    shutil.copytree(source, source.with_name("other"))
    shutil.make_archive(tmp_path / "model", "zip", tmp_path / "models")
    with pytest.raises(InputError, match=r"several models: .*3d_small, other"), open_source(path):
        pass
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(InputError, match=r"model\.zip is not a readable zip"), open_source(path):
        pass


def test_a_union_region_and_a_gap_in_the_label_values_predict_as_in_stock(phantom_assets, tmp_path):
    def convert_heads(checkpoint):
        weights = checkpoint["network_weights"].items()
        heads = {key: weight[[1, 2, 3, 3, 4]] - weight[:1] for key, weight in weights if "seg_layers" in key}
        return checkpoint | {"network_weights": dict(weights) | heads}

    source = copy_source(phantom_assets, tmp_path, convert_heads)
    labels = {"background": 0, "liver": 1, "spleen": 2, "kidneys": [4, 7], "right_kidney": 4, "left_kidney": 7}
    changes = {"labels": labels, "regions_class_order": [1, 2, 4, 4, 7]}
    write_json(source / "dataset.json", read_json(source / "dataset.json") | changes)
    images, recipe = (
        copy_first_scan(phantom_assets.ct, tmp_path / "scan"),
        write_student_recipe(phantom_assets, tmp_path),
    )
    out = adapt(phantom_assets, tmp_path / "out", source=source, images=images, recipe=recipe, source_orientation="LPS")
    predict_stock(out / "model", images, tmp_path / "stock")
    actual, expected = (read_voxels(path / "ct_00.nii.gz") for path in (out / "predictions", tmp_path / "stock"))
    assert set(np.unique(actual)) == {0, 1, 2, 4, 7}
    assert (actual == expected).mean() > 0.999
    assert read_json(out / "predictions/dataset.json")["regions_class_order"] == [1, 2, 4, 4, 7]


def test_empty_masks_and_unused_labels_are_left_out_of_a_prior(phantom_assets, tmp_path):
    for path in (phantom_assets.ct / "labelsTr").iterdir():
        save_voxels(read_voxels(path) * np.uint8(2), tmp_path / "labelsTr" / path.name)
    save_voxels(read_voxels(path) * np.uint8(0), tmp_path / "labelsTr/negative.nii.gz")
    labels = {"background": 0, "liver": 2, "unused": 3, "spleen": 4, "right_kidney": 6, "left_kidney": 8}
    write_json(tmp_path / "dataset.json", {"labels": labels})
    prior = nnunet_mlm.train_prior(tmp_path, tmp_path / "prior", recipe=phantom_assets.recipe, steps=1)
    actual, expected = (read_metadata(each).organs for each in (prior, phantom_assets.prior))
    assert [(organ.name, organ.volume) for organ in actual] == [(organ.name, organ.volume) for organ in expected]
