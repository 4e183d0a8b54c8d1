"""Loads a source as a `SegmentationModel`, so that the layers below need no nnU-Net import."""

from dataclasses import replace

import numpy as np
import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import nn

from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.inference.model import FoldEnsemble, SegmentationModel
from nnunet_mlm.inference.network import SegmentationNetwork
from nnunet_mlm.nnunet.reorientation import Reorientation
from nnunet_mlm.nnunet.sliding_window import SlidingWindowPredictor

_MAX_SLICE_COUNT = 16
_MAX_PATCH_ASPECT_RATIO = 4
_MIN_STD = 1e-8  # As in nnU-Net's CTNormalization.


def load_model(reorientation: Reorientation, device: torch.device, *, all_folds: bool = False) -> SegmentationModel:
    """Load the student's fold, or with `all_folds` the ensemble, for inputs along `reorientation.axes`."""
    source = reorientation.source
    manager = PlansManager(source.plans | {"configurations": {source.configuration_name: source.configuration}})
    configuration = manager.get_configuration(source.configuration_name)
    label_manager = manager.get_label_manager(source.dataset_json)

    def wrap_network(network: nn.Module) -> SegmentationNetwork:
        return SegmentationNetwork(network, reorientation.flip_axes, is_2d=source.is_2d).to(device)

    def load_source() -> SegmentationNetwork:
        fold_networks = [source.load_network(fold) for fold in (None, *source.other_folds)]
        return wrap_network(FoldEnsemble(fold_networks) if source.other_folds else fold_networks[0])

    shape, spacing = configuration.patch_size, configuration.spacing
    if source.is_2d:
        # A patch is a stack of slices, and two of them make a stock batch.
        max_slice_count = min(_MAX_SLICE_COUNT, max(shape) // _MAX_PATCH_ASPECT_RATIO)
        shape = [np.clip(configuration.batch_size // 2, 1, max_slice_count), *shape]
        spacing = [manager.original_median_spacing_after_transp[0], *spacing]
    patch = Grid.create_axis_aligned(shape, spacing, reorientation.axes)
    mirror_axes = tuple(axis - len(configuration.patch_size) for axis in source.mirror_axes)
    return SegmentationModel(
        load_source() if all_folds else wrap_network(source.load_network()),
        source.organs,
        reorientation.axes,
        patch,
        source.mirrored_volume_axes,
        [
            _get_normalized_range(manager, channel, scheme)
            for channel, scheme in enumerate(configuration.normalization_schemes)
        ],
        SlidingWindowPredictor(patch.shape, label_manager.num_segmentation_heads, mirror_axes, source.is_2d),
        load_source,
        label_manager.regions_class_order if label_manager.has_regions else None,
        1 + len(source.other_folds),
    )


def load_unchanged_source(model: SegmentationModel, source_axes: str) -> SegmentationModel:
    """Return `model` with all of the source's folds, tiling scans along `source_axes` as stock prediction does."""
    network = model.load_source()
    network.flip_axes = []
    return replace(model, network=network, axes=source_axes)


def _get_normalized_range(manager: PlansManager, channel: int, scheme: str) -> tuple[float, float] | None:
    if scheme != "CTNormalization":
        return None
    values = manager.foreground_intensity_properties_per_channel[str(channel)]
    mean, std = values["mean"], max(values["std"], _MIN_STD)
    return (values["percentile_00_5"] - mean) / std, (values["percentile_99_5"] - mean) / std
