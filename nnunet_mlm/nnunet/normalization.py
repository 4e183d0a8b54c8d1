"""Decides, scan by scan, whether the source's CT window suits a target."""

from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_mlm.errors import InputError
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.nnunet.source_model import SourceModel

CT_SCHEME, Z_SCORE_SCHEME = "CTNormalization", "ZScoreNormalization"
# Soft tissue lies far below both values in Hounsfield units (HU), and above both in unsigned CT (HU + 1024).
_MAX_PADDED_HU_LOWER_BOUND, _MIN_UNSIGNED_LOWER_BOUND = 500, 700
_MIN_UNSIGNED_TISSUE_FRACTION = 0.4
_MIN_CONTAINED_FRACTION, _MIN_CONTAINED_FRACTION_WITH_FAT = 0.9, 0.5
# Fat has negative HU. A magnitude MR image has almost no such values, even after interpolation.
_MAX_FAT_HU, _MIN_FAT_FRACTION = -20, 0.005
_MAX_DARK_LEVEL, _MIN_DARK_FRACTION = 0.1, 0.1
_BRIGHT_QUANTILE = 0.99  # `_MAX_DARK_LEVEL` is a fraction of this quantile.
_MIN_RELATIVE_RANGE = 0.1
_MAX_SAMPLE_COUNT = 200_000


class WindowFit(Enum):
    """How a scan's intensities relate to the source's CT window. The values appear in error messages."""

    FITS = "on the source's CT scale"
    DOES_NOT_FIT = "on another scale, as MR is"
    UNDECIDED = "on either scale"
    """The window clips little, but nothing shows that it is CT: a crop within one organ, for instance."""


def classify_scan(path: Path, window: Mapping[str, Any], *, is_hounsfield: bool) -> WindowFit:
    """Compare one channel's values with the source's window.

    Args:
        window: The channel's entry in the plans' `foreground_intensity_properties_per_channel`.
        is_hounsfield: Whether the scan has air or fat far below zero.
    """
    lower, upper = window["percentile_00_5"], window["percentile_99_5"]
    padding = (upper - lower) / 2
    if is_hounsfield:
        return WindowFit.FITS if lower - padding < _MAX_PADDED_HU_LOWER_BOUND else WindowFit.DOES_NOT_FIT
    voxels = VolumeReader.open(path).read_voxels()
    stride = max(1, round((voxels.size / _MAX_SAMPLE_COUNT) ** (1 / 3)))
    values = voxels[::stride, ::stride, ::stride].astype(np.float32).ravel()
    is_contained = (values >= lower - padding) & (values <= upper + padding)
    if lower >= _MIN_UNSIGNED_LOWER_BOUND:
        fits = is_contained[values >= values.mean() / 2].mean() >= _MIN_UNSIGNED_TISSUE_FRACTION
        return WindowFit.FITS if fits else WindowFit.DOES_NOT_FIT
    has_contrast = np.ptp(values.clip(lower, upper)) >= _MIN_RELATIVE_RANGE * (upper - lower)
    has_fat = (values < _MAX_FAT_HU).mean() >= _MIN_FAT_FRACTION
    if has_contrast and has_fat and is_contained.mean() >= _MIN_CONTAINED_FRACTION_WITH_FAT:
        return WindowFit.FITS
    # Air is far below zero in HU, so a dark background just above zero is another modality's.
    is_dark = (values >= 0) & (values < _MAX_DARK_LEVEL * np.quantile(values, _BRIGHT_QUANTILE))
    if window["min"] < 0 and (values < 0).mean() < _MIN_FAT_FRACTION and is_dark.mean() >= _MIN_DARK_FRACTION:
        return WindowFit.DOES_NOT_FIT
    is_undecided = has_contrast and is_contained.mean() >= _MIN_CONTAINED_FRACTION
    return WindowFit.UNDECIDED if is_undecided else WindowFit.DOES_NOT_FIT


def select_ct_channels(
    files: Mapping[str, list[Path]], hounsfield_flags: list[list[bool | None]], source: SourceModel, *, default: bool
) -> list[bool]:
    """For each channel, decide whether the scans are CT on the source's scale. Raises `InputError` if only some are.

    Args:
        files: Each case's channel files.
        hounsfield_flags: For each case and channel, whether it has air or fat far below zero. None if constant.
        default: The result for a channel on which every scan is undecided.
    """
    is_ct = []
    for channel, scheme in enumerate(source.configuration["normalization_schemes"]):
        if scheme != CT_SCHEME:
            is_ct.append(all(flags[channel] for flags in hounsfield_flags))
            continue
        window = source.plans["foreground_intensity_properties_per_channel"][str(channel)]
        groups: dict[WindowFit, list[str]] = {}
        for (case, paths), flags in zip(files.items(), hounsfield_flags, strict=True):
            if (is_hounsfield := flags[channel]) is not None:
                groups.setdefault(classify_scan(paths[channel], window, is_hounsfield=is_hounsfield), []).append(case)
        if WindowFit.FITS in groups and WindowFit.DOES_NOT_FIT in groups:
            raise InputError(
                f"{next(iter(files.values()))[0].parent} holds scans that need different normalizations in channel "
                f"{channel}, so one model cannot serve them. Put each group in its own directory, and adapt to each:\n"
                + "\n".join(f"  {fit.value}: {', '.join(groups[fit])}" for fit in WindowFit if fit in groups)
            )
        is_ct.append(WindowFit.FITS in groups or (default and WindowFit.DOES_NOT_FIT not in groups))
    return is_ct
