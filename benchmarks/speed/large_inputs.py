"""Inputs of the size that users have: 512 x 512 x 300 scans, and nnU-Net's standard network for 128^3 patches."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import SimpleITK as sitk
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from torch.nn.functional import embedding

from nnunet_mlm.nnunet.reorientation import READER
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.runtime.seeding import seed_torch

SIZE = (512, 512, 300)
CONFIGURATION = "3d_fullres"
_WINDOW = {"mean": 0, "std": 100, "percentile_00_5": -100, "percentile_99_5": 300}


class StubUNet(PlainConvUNet):
    """Costs what the standard network does. It is untrained, so it reads its answer off a `paint_labels` scan.

    If `skips_inference`, it runs the network only in training.
    """

    def __init__(self, skips_inference, num_classes, **options):
        super().__init__(num_classes=num_classes, **options)
        self.skips_inference, self.head_count = skips_inference, num_classes

    def forward(self, images):
        labels = ((images[:, 0] + 1) / 4 * self.head_count).long().clamp(0, self.head_count - 1)
        logit_table = 20 * torch.eye(self.head_count, dtype=torch.bfloat16, device=images.device)
        logits = embedding(labels, logit_table).movedim(-1, 1)
        return logits if self.skips_inference and not self.training else super().forward(images).add_(logits)


def read_enlarged(path, interpolation=sitk.sitkNearestNeighbor):
    image = sitk.DICOMOrient(sitk.ReadImage(path), "RAS")
    spacing = np.multiply(image.GetSpacing(), image.GetSize()) / SIZE
    return sitk.Resample(
        image, SIZE, sitk.Transform(), interpolation, image.GetOrigin(), spacing.tolist(), image.GetDirection()
    )


def copy_geometry(image, voxels):
    other = sitk.GetImageFromArray(voxels)
    other.CopyInformation(image)
    return other


def write_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)
    return path.parent


def paint_labels(mask, organs):
    """A scan in which each label has a Hounsfield value of its own, with air at the sides."""
    voxels = (-100 + 400 * (np.arange(organs + 1) + 0.5) / (organs + 1)).astype(np.float32)[
        sitk.GetArrayFromImage(mask)
    ]
    voxels[..., : voxels.shape[2] // 20] = voxels[..., -voxels.shape[2] // 20 :] = -1000
    return copy_geometry(mask, voxels)


def create_standard_source(model, spacing, *, organs=None, stub=None):
    """Untrained, for scans of `spacing` (x, y, z). `stub` gives StubUNet's `skips_inference`."""
    source = SourceModel.load(model)
    architecture = deepcopy(source.configuration["architecture"])
    architecture["arch_kwargs"] |= {
        "n_stages": 6,
        "features_per_stage": [32, 64, 128, 256, 320, 320],
        "kernel_sizes": [[3, 3, 3] for _ in range(6)],
        "strides": [[1, 1, 1]] + [[2, 2, 2]] * 5,
        "n_conv_per_stage": [2] * 6,
        "n_conv_per_stage_decoder": [2] * 5,
    }
    if stub is not None:
        architecture["network_class_name"] = f"{__name__}.StubUNet"
        architecture["arch_kwargs"]["skips_inference"] = stub
    changes = {"architecture": architecture, "patch_size": [128] * 3, "spacing": list(spacing[::-1]), "batch_size": 2}
    plans = source.plans | {
        "configurations": {CONFIGURATION: source.configuration | changes},
        "image_reader_writer": READER,
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {"0": _WINDOW},
    }
    source = replace(
        source,
        plans=plans,
        dataset_json=source.dataset_json | {"labels": {"background": 0} | (organs or source.organs)},
        trainer_name="nnUNetTrainer",
        configuration_name=CONFIGURATION,
        mirror_axes=(0, 1, 2),
    )
    with seed_torch(0):
        return replace(source, weights=source.build_network(plans).state_dict())
