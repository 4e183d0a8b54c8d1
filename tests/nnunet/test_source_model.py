"""The supported kinds of source model, their folds, and the errors for unsupported ones."""

import shutil
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_mlm import InputError
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.nnunet.baseline import predict_stock
from nnunet_mlm.nnunet.checkpoints import write_checkpoint
from nnunet_mlm.nnunet.model_loading import load_model
from nnunet_mlm.nnunet.reorientation import Reorientation
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.runtime.seeding import seed_torch
from tests.helpers import adapt, are_weights_equal, copy_first_scan, read_voxels, read_weights, write_short_recipe

REGIONS = {
    "labels": {"background": 0, "liver": [1, 2, 3], "tumor": [2, 3], "necrosis": 2},
    "regions_class_order": [1, 3, 2],
}


def create_source_variant(phantom_assets, configuration=None, dataset_json=None, **fields):
    """Return an untrained variant of the phantoms' source."""
    source = SourceModel.load(phantom_assets.source)
    plans = source.plans | {"configurations": {"3d_small": source.configuration | (configuration or {})}}
    source = replace(source, plans=plans, dataset_json=source.dataset_json | (dataset_json or {}), **fields)
    with seed_torch(0):
        return replace(source, weights=source.build_network(source.plans).state_dict())


def create_2d_source(phantom_assets):
    architecture = deepcopy(SourceModel.load(phantom_assets.source).configuration["architecture"])
    arch_kwargs = architecture["arch_kwargs"]
    arch_kwargs |= {key: [sizes[1:] for sizes in arch_kwargs[key]] for key in ("kernel_sizes", "strides")}
    arch_kwargs |= {key: arch_kwargs[key].replace("3d", "2d") for key in ("conv_op", "norm_op")}
    return create_source_variant(
        phantom_assets, {"architecture": architecture, "patch_size": [40, 48], "spacing": [6, 5], "batch_size": 8}
    )


def create_old_layout_source(phantom_assets):
    """Return an untrained source with 118 outputs and the old plans layout, like TotalSegmentator's models."""
    source = SourceModel.load(phantom_assets.source)
    configuration = {key: value for key, value in source.configuration.items() if key != "architecture"} | {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 4,
        "unet_max_num_features": 8,
        "n_conv_per_stage_encoder": [1, 1],
        "n_conv_per_stage_decoder": [1],
        "num_pool_per_axis": [1, 1, 1],
        "pool_op_kernel_sizes": [[1, 1, 1], [2, 2, 2]],
        "conv_kernel_sizes": [[3, 3, 3]] * 2,
    }
    labels = source.dataset_json["labels"] | {f"rib_{number}": number for number in range(5, 118)}
    plans = source.plans | {
        "configurations": {"3d_small": configuration},
        "image_reader_writer": "NibabelIOWithReorient",
    }
    source = replace(source, plans=plans, dataset_json=source.dataset_json | {"labels": labels})
    with seed_torch(0):
        return replace(source, weights=source.build_network(plans).state_dict())


SOURCE_FACTORIES = {
    "regions": lambda phantom_assets: create_source_variant(phantom_assets, dataset_json=REGIONS),
    "ignore": lambda phantom_assets: create_source_variant(
        phantom_assets, dataset_json={"labels": {"background": 0, "liver": 1, "ignore": 2}}
    ),
    "2d": create_2d_source,
    "2d, mirrored": lambda phantom_assets: replace(create_2d_source(phantom_assets), mirror_axes=(0, 1)),
    "lowres": lambda phantom_assets: create_source_variant(
        phantom_assets, {"spacing": [7.5] * 3, "next_stage": "3d_cascade_fullres"}
    ),
    "old": create_old_layout_source,
}


@pytest.mark.filterwarnings("ignore:Detected old nnU-Net plans")
@pytest.mark.parametrize("kind", SOURCE_FACTORIES)
def test_each_kind_of_source_trains_and_matches_stock_prediction(phantom_assets, tmp_path, kind, monkeypatch):
    SOURCE_FACTORIES[kind](phantom_assets).copy_to(tmp_path / "source")
    images = copy_first_scan(phantom_assets.ct, tmp_path / "scan")
    options = {"source": tmp_path / "source", "images": images, "recipe": write_short_recipe(tmp_path, monkeypatch)}
    orientation = None if kind == "old" else "LPS"
    kept, trained = (
        adapt(phantom_assets, tmp_path / str(n), steps=n, source_orientation=orientation, **options) for n in (0, 2)
    )
    assert not are_weights_equal(read_weights(kept / "model/fold_all"), read_weights(trained / "model/fold_all"))
    for model, out in ((tmp_path / "source", kept), (trained / "model", trained)):
        predict_stock(model, images, out / "stock")
        actual, expected_labels = (read_voxels(out / name / "ct_00.nii.gz") for name in ("predictions", "stock"))
        assert len(np.unique(expected_labels)) > 1
        assert (actual == expected_labels).mean() > 0.999, out.name


def test_region_heads_become_the_labels_that_nnunet_writes(phantom_assets):
    model = load_model(
        Reorientation.from_orientation(create_source_variant(phantom_assets, dataset_json=REGIONS), "LPS"),
        torch.device("cpu"),
    )
    logits = torch.randn(3, 6, 6, 6, generator=torch.Generator().manual_seed(0)).sign() * 4
    expected = LabelManager(*REGIONS.values()).convert_logits_to_segmentation(logits)
    assert torch.equal(model.to_label_logits(logits).argmax(0), expected.long())
    assert torch.allclose(model.to_label_logits(logits[None]).exp().sum(1), torch.ones(1))


@pytest.fixture
def two_fold_source(phantom_assets, tmp_path):
    """Fold 0 is the phantoms' source, and fold 1 is untrained."""
    source = shutil.copytree(phantom_assets.source, tmp_path / "folds")
    (source / "fold_all").rename(source / "fold_0")
    other = create_source_variant(phantom_assets)
    write_checkpoint(source / "fold_1" / "checkpoint_final.pth", other.create_checkpoint(other.weights))
    return source


@torch.no_grad()
def test_the_teacher_ensembles_all_folds_and_fold_selects_the_student(phantom_assets, two_fold_source, tmp_path):
    source = SourceModel.load(two_fold_source, fold=1)
    image = torch.randn(1, 1, 16, 16, 16, generator=torch.Generator().manual_seed(0))
    members = [
        load_model(
            Reorientation.from_orientation(SourceModel.load(two_fold_source / f"fold_{n}"), "RAS"), torch.device("cpu")
        )
        for n in (0, 1)
    ]
    teacher = load_model(Reorientation.from_orientation(source, "RAS"), torch.device("cpu")).load_source()
    assert torch.allclose(teacher(image), sum(member.network(image).float() for member in members) / 2, atol=1e-4)

    images = copy_first_scan(phantom_assets.ct, tmp_path / "scan")
    out = adapt(
        phantom_assets,
        tmp_path / "out",
        source=two_fold_source,
        fold=1,
        images=images,
        source_orientation="RAS",
        steps=0,
    )
    assert are_weights_equal(read_weights(out / "model/fold_all"), read_weights(two_fold_source / "fold_1"))
    assert "source folds</th><td>2<" in (out / "report.html").read_text()
    with pytest.raises(InputError, match=r"no trained fold 3\. Give one of: 0, 1"):
        SourceModel.load(two_fold_source, fold=3)


def test_checkpoint_best_is_used_only_if_no_fold_finished(two_fold_source):
    for fold, expected in ((0, "fold_1/checkpoint_final.pth"), (1, "fold_0/checkpoint_best.pth")):
        (two_fold_source / f"fold_{fold}/checkpoint_final.pth").rename(
            two_fold_source / f"fold_{fold}/checkpoint_best.pth"
        )
        source = SourceModel.load(two_fold_source)
        assert (source.checkpoint, len(source.other_folds)) == (two_fold_source / expected, fold)


def test_models_that_cannot_be_used_are_refused_with_the_cause(phantom_assets, two_fold_source, tmp_path):
    (tmp_path / "v1" / "fold_0").mkdir(parents=True)
    (tmp_path / "v1" / "fold_0" / "model_final_checkpoint.model").touch()
    with pytest.raises(InputError, match="nnU-Net v1"):
        SourceModel.load(tmp_path / "v1")

    plans = read_json(two_fold_source / "plans.json")
    malicious = deepcopy(plans["configurations"]["3d_small"]["architecture"])
    malicious["arch_kwargs"] |= {"nonlin": "subprocess.Popen", "nonlin_kwargs": {"args": ["true"]}}
    for changes, cause in (({"previous_stage": "3d_lowres"}, "cascade"), ({"architecture": malicious}, "would run")):
        changed = deepcopy(plans)
        changed["configurations"]["3d_small"] |= changes
        write_json(two_fold_source / "plans.json", changed)
        with pytest.raises(InputError, match=cause):
            SourceModel.load(two_fold_source)

    path = two_fold_source / "fold_0" / "checkpoint_final.pth"
    write_checkpoint(path, {"epoch": 3, "init_args": {"configuration": "3d_small"}})
    with pytest.raises(InputError, match="not as nnU-Net v2 writes"):
        SourceModel.load(two_fold_source)
