"""The teacher sees the source's orientation, and the exported model accepts any orientation."""

import shutil
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nnunet_mlm
from nnunet_mlm.geometry.orientation import get_array_axes
from nnunet_mlm.geometry.volume import reorient
from nnunet_mlm.io.files import read_json
from nnunet_mlm.nnunet.baseline import predict_stock
from nnunet_mlm.nnunet.reorientation import Reorientation
from nnunet_mlm.nnunet.source_model import SourceModel
from tests.helpers import ORIENTATIONS, compute_mean_dice, read_voxels, save_reoriented


def create_residual_source(source):
    plans = deepcopy(source.plans)
    architecture = plans["configurations"]["3d_small"]["architecture"]
    architecture["network_class_name"] = "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet"
    architecture["arch_kwargs"]["n_blocks_per_stage"] = architecture["arch_kwargs"].pop("n_conv_per_stage")
    return replace(source, plans=plans, weights=source.build_network(plans).state_dict())


@settings(max_examples=12)
@given(st.sampled_from(ORIENTATIONS), st.permutations([0, 1, 2]), st.booleans())
@torch.no_grad()
def test_the_converted_network_computes_the_sources_logits(phantom_assets, orientation, transpose, is_residual):
    source = SourceModel.load(phantom_assets.source)
    source = replace(source, plans=source.plans | {"transpose_forward": transpose})
    source = create_residual_source(source) if is_residual else source
    reorientation, network = Reorientation.from_orientation(source, orientation), source.load_network()
    source_axes = get_array_axes(orientation, transpose)
    exported_axes = get_array_axes("RAS", reorientation.create_plans()["transpose_forward"])
    image = torch.randn(1, 1, 16, 24, 32)
    converted = reorientation.convert(network)(reorient(image, source_axes, exported_axes))
    assert torch.allclose(reorient(converted, exported_axes, source_axes), network(image), atol=2e-3)


def test_a_source_that_mirrors_keeps_its_architecture(phantom_assets):
    source = replace(SourceModel.load(phantom_assets.source), mirror_axes=(0, 1, 2))
    exported = Reorientation.from_orientation(source, "LPS").create_plans()["configurations"]["3d_small"]
    assert exported["architecture"] == source.configuration["architecture"]


def test_scans_in_any_orientation_get_the_dice_of_the_training_orientation(phantom_assets, tmp_path):
    images = tmp_path / "images"
    for case, orientation in enumerate(["RAS", "LPS", "IRA", "PSL", "LAI", "SAR"]):
        name = f"ct_0{case}_0000.nii.gz"
        save_reoriented(phantom_assets.ct / "imagesTr" / name, images / name, orientation)
    out = nnunet_mlm.adapt(
        source=phantom_assets.source,
        images=images,
        prior=phantom_assets.paper_prior,
        out=tmp_path / "out",
        steps=0,
        recipe="paper",
    )
    predict_stock(phantom_assets.source, phantom_assets.ct / "imagesTr", tmp_path / "clean")
    predict_stock(phantom_assets.source, images, tmp_path / "unconverted")
    predict_stock(out / "model", images, tmp_path / "converted")

    def compute_dice(directory):
        return compute_mean_dice(directory, phantom_assets.ct)

    assert compute_dice(tmp_path / "unconverted") < compute_dice(tmp_path / "clean") - 0.2
    assert compute_dice(tmp_path / "converted") == pytest.approx(compute_dice(tmp_path / "clean"), abs=0.005)
    for path in (out / "predictions").glob("*.nii.gz"):
        assert (read_voxels(path) == read_voxels(tmp_path / "converted" / path.name)).mean() > 0.999
        mask, image = sitk.ReadImage(path), sitk.ReadImage(images / path.name.replace(".nii", "_0000.nii"))
        for getter in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
            assert np.allclose(getattr(mask, getter)(), getattr(image, getter)(), atol=1e-4)


def test_the_sources_orientation_comes_from_its_masks_or_the_option(phantom_assets, tmp_path):
    source = shutil.copytree(phantom_assets.source, tmp_path / "downloaded")
    other_masks = shutil.copytree(phantom_assets.ct, tmp_path / "Dataset903_Other")

    def resolve_orientation(name, **options):
        out = nnunet_mlm.adapt(
            source=source,
            images=phantom_assets.mr / "imagesTr",
            out=tmp_path / name,
            steps=0,
            recipe="paper",
            **options,
        )
        return read_json(out / "model" / "plans.json")["mlm"]["source_orientation"]

    assert resolve_orientation("recorded", prior=phantom_assets.paper_prior) == "LPS"
    assert resolve_orientation("explicit", prior=phantom_assets.paper_prior, source_orientation="ras") == "RAS"
    with pytest.raises(nnunet_mlm.InputError, match="--source-orientation"):
        resolve_orientation("unknown", masks=other_masks)


def test_a_transposed_two_channel_source_with_thick_slices_adapts_and_exports(phantom_assets, tmp_path):
    source = SourceModel.load(phantom_assets.source)
    plans = deepcopy(source.plans) | {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}
    plans["configurations"]["3d_small"] |= {
        "spacing": [5.0, 7.0, 6.0],
        "normalization_schemes": ["CTNormalization", "ZScoreNormalization"],
        "use_mask_for_norm": [False, False],
    }
    plans["foreground_intensity_properties_per_channel"]["1"] = {}
    # The first convolution gets a second input, which it ignores.
    weights = {
        key: torch.cat([weight, 0 * weight], 1) if weight.ndim == 5 and weight.shape[1] == 1 else weight
        for key, weight in source.weights.items()
    }
    dataset_json = source.dataset_json | {"channel_names": {"0": "CT", "1": "T2"}}
    replace(source, plans=plans, weights=weights, dataset_json=dataset_json).copy_to(tmp_path / "source")
    for channel, path in enumerate(
        [phantom_assets.ct / "imagesTr/ct_00_0000.nii.gz", phantom_assets.mr / "imagesTr/mr_00_0000.nii.gz"]
    ):
        # Stored so that the transpose restores the axes that the weights were trained on.
        save_reoriented(path, tmp_path / "images" / f"case_000{channel}.nii.gz", "SLP")
        thick = sitk.ReadImage(tmp_path / "images" / f"case_000{channel}.nii.gz")[::2]
        sitk.WriteImage(thick, tmp_path / "images" / f"case_000{channel}.nii.gz")

    predict_stock(tmp_path / "source", tmp_path / "images", tmp_path / "before")
    options = {"prior": phantom_assets.prior, "recipe": phantom_assets.recipe, "source_orientation": "SLP", "steps": 4}
    out = nnunet_mlm.adapt(source=tmp_path / "source", images=tmp_path / "images", out=tmp_path / "out", **options)
    predict_stock(out / "model", tmp_path / "images", tmp_path / "after")
    before, predicted, after = (
        read_voxels(directory / "case.nii.gz")
        for directory in (tmp_path / "before", out / "predictions", tmp_path / "after")
    )
    assert set(np.unique(before)) == {0, 1, 2, 3, 4}
    assert (predicted == after).mean() > 0.999
    assert (predicted == before).mean() > 0.99
