"""Intensity mappings of the teacher's input. No one view suits every scan, so the prior weights them."""

import numpy as np
import torch

from nnunet_mlm.config.schema import View
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.runtime.devices import to_device
from nnunet_mlm.transforms.intensity import (
    apply_curve,
    compute_tissue_quantiles,
    correct_bias_field,
    get_channel_minimum,
    standardize,
)

_EQUALIZATION_LEVELS = np.linspace(0, 1, 9, dtype=np.float32)


def apply_view(view: View, image: Volume, ranges: list[tuple[float, float] | None]) -> Volume:
    """Apply the bias field correction, intensity window, equalization and gamma of `view`.

    Args:
        image: Shape (C, X, Y, Z).
        ranges: For each channel, the range that the network was trained on, or None for z-scores.
    """
    data = image.data
    if view.bias_field_width:
        # Relative to the scan's extent, so that it suits a hippocampus as well as an abdomen.
        width = view.bias_field_width * np.median(image.grid.spacing * image.grid.shape)
        data = correct_bias_field(data, width, image.grid.spacing)
    levels = _EQUALIZATION_LEVELS if view.equalize else np.array([0, 1], np.float32)
    quantiles = view.low + levels * (view.high - view.low)
    if view.cutoff is not None:
        # Bone is the brightest tissue in CT and the darkest in MRI, which no increasing curve can imitate.
        quantiles, levels = np.append(quantiles.astype(float), view.cutoff), np.pad(levels, (0, 1))
    knots = compute_tissue_quantiles(data, quantiles)
    if not view.low and not view.equalize:
        knots[:, 0] = get_channel_minimum(data).flatten()
    mapped = apply_curve(data, knots, to_device(levels, data.device).expand_as(knots)).clamp_(min=0) ** view.gamma
    channels = [
        standardize(channel) if value_range is None else value_range[0] + channel * (value_range[1] - value_range[0])
        for channel, value_range in zip(mapped.split(1), ranges, strict=True)
    ]
    return Volume(torch.cat(channels), image.grid)
