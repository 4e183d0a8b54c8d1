"""Compares an organ's boundary with the image's edges, which are evidence independent of the network."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from nnunet_mlm.geometry.boxes import compute_bounding_box, offset_box
from nnunet_mlm.geometry.components import label_main_components
from nnunet_mlm.geometry.grid import Box, Grid
from nnunet_mlm.prior.metadata import RobustStatistics
from nnunet_mlm.transforms.intensity import get_channel_minimum
from nnunet_mlm.transforms.masking import FOREGROUND_THRESHOLD

# A region is pooled while a cube with the organ's volume keeps this many voxels along its edge.
_MIN_VOXELS_PER_EDGE = 18
_MARGIN_VOXELS = 12  # After pooling.
# The candidates for an organ's new volume, in multiples of its predicted volume.
_VOLUME_RATIOS = (0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.4, 1.6, 1.9, 2.3, 3)
# On a candidate's log edge strength: per unit of its absolute log ratio, and of its volume's squared z-score.
_RATIO_PENALTY, _VOLUME_PENALTY = 0.08, 0.01
# A voxel's weight halves at this many robust standard deviations from the organ's median intensity.
_OUTLIER_Z_SCORE, _OUTLIER_SLOPE = 2.5, 2
_QUARTILES, _INTERQUARTILE_RANGE_PER_DEVIATION = (0.25, 0.5, 0.75), 1.35
# In multiples of the median gradient within the organ.
_CONDUCTANCE_SCALE = 2.5
_MAX_WEAK_GRADIENT, _MIN_EDGE_GRADIENT, _SATURATING_GRADIENT = 1.5, 5.0, 4.0
_MIN_STRENGTH_GAIN = 1.1  # Even a true mask allows a smaller gain.
# Of the mean intensity. It is added before the logarithm, which would otherwise amplify noise in dark regions.
_LOG_OFFSET_FRACTION = 0.3
_MAX_EXPONENT = 30
_NEIGHBOR_COUNT = 6
_EPSILON = 1e-6


def compute_log_intensity(image: Tensor) -> Tensor:
    """Take the logarithm of (C, X, Y, Z), so that an edge has the same gradient near a coil and far from it."""
    above_air = image - get_channel_minimum(image)
    return above_air.add_(_LOG_OFFSET_FRACTION * above_air.mean((1, 2, 3), keepdim=True) + _EPSILON).log_()


def find_region_box(mask: np.ndarray, mask_box: Box, grid: Grid) -> tuple[Box, list[int]]:
    """Return the box of an organ's `EdgeRegion` in `grid`, and its pooled shape. `mask` is the organ in `mask_box`."""
    # A distant component would make the box, and the computation, many times larger.
    main_mask = label_main_components(mask) > 0
    edge_length = (np.count_nonzero(main_mask) * grid.voxel_volume) ** (1 / 3)
    strides = np.maximum(edge_length / _MIN_VOXELS_PER_EDGE // grid.spacing, 1).astype(int).tolist()
    spans = zip(offset_box(mask_box, compute_bounding_box(main_mask)), strides, grid.shape, strict=True)
    box = tuple(
        slice(max(0, span.start - _MARGIN_VOXELS * stride), min(size, span.stop + _MARGIN_VOXELS * stride))
        for span, stride, size in spans
    )
    return box, [-(-(span.stop - span.start) // stride) for span, stride in zip(box, strides, strict=True)]


def _pool_to_shape(values: Tensor, shape: list[int]) -> Tensor:
    """Average (C, X, Y, Z) to the spatial `shape`."""
    return values.float() if [*values.shape[1:]] == shape else interpolate(values[None].float(), shape, mode="area")[0]


@dataclass(frozen=True)
class EdgeRegion:
    """One organ with its surroundings, at a resolution that depends on the organ's size and not on the scan's."""

    probability: Tensor
    log_intensity: Tensor
    gradients: list[Tensor]
    """Along each axis, in multiples of the median within the organ."""
    voxel_volume: float

    @classmethod
    def create(cls, probability: Tensor, log_intensity: Tensor, grid: Grid, shape: list[int]) -> "EdgeRegion":
        """Pool `probability` (X, Y, Z) and `log_intensity` (C, X, Y, Z), both on `grid`, to `shape`."""
        probability, log_intensity = _pool_to_shape(probability[None], shape)[0], _pool_to_shape(log_intensity, shape)
        gradients = [log_intensity.diff(dim=axis).abs_().mean(0) for axis in (1, 2, 3)]
        mask = probability > FOREGROUND_THRESHOLD
        inside = [gradient[mask.narrow(axis, 0, gradient.shape[axis])] for axis, gradient in enumerate(gradients)]
        median = torch.cat(inside).median().nan_to_num() + _EPSILON
        return cls(probability, log_intensity, [each / median for each in gradients], grid.resize(shape).voxel_volume)

    @property
    def mask(self) -> Tensor:
        """The predicted organ."""
        return self.probability > FOREGROUND_THRESHOLD

    def compute_weak_fraction(self) -> float:
        """Return the fraction of the predicted boundary at which the image has no edge."""
        return float((self._get_boundary_gradients(self.mask) < _MAX_WEAK_GRADIENT).float().mean().nan_to_num())

    def snap(self, iterations: int, log_volume: RobustStatistics | None, is_available: Tensor) -> Tensor:
        """Diffuse the probability within homogeneous tissue, and cut it at the level with the strongest edges.

        Args:
            log_volume: The prior's statistics, which favor a typical volume. Without them, the volume is preserved.
            is_available: The voxels that the organ can take, before pooling.

        Returns:
            The new mask.
        """
        if not (voxel_count := int(self.mask.sum())):
            return self.mask
        available_fraction = _pool_to_shape(is_available[None], [*self.probability.shape])[0]
        values = self._diffuse(iterations) * self._compute_inlier_weights() * available_fraction
        descending = values.flatten().sort(descending=True).values

        def cut_level(ratio: float) -> Tensor:
            return values > descending[min(len(descending) - 1, int(voxel_count * ratio))].clamp(min=_EPSILON)

        def score_level(ratio: float) -> float:
            z_score = log_volume.compute_z_score(math.log(ratio * voxel_count * self.voxel_volume)) if log_volume else 0
            penalty = _RATIO_PENALTY * abs(math.log(ratio)) + _VOLUME_PENALTY * z_score**2
            return self._compute_edge_strength(cut_level(ratio)) * math.exp(-penalty)

        return cut_level(max(_VOLUME_RATIOS, key=score_level) if log_volume else 1)

    def is_improvement(self, snapped: Tensor) -> bool:
        """Return whether `snapped` lies on clear edges, and follows them better than `mask`."""
        has_edges = bool(self._get_boundary_gradients(snapped).median() > _MIN_EDGE_GRADIENT)
        return has_edges and self._compute_edge_strength(snapped) > _MIN_STRENGTH_GAIN * self._compute_edge_strength(
            self.mask
        )

    def _compute_edge_strength(self, mask: Tensor) -> float:
        return float(self._get_boundary_gradients(mask).clamp(max=_SATURATING_GRADIENT).mean().nan_to_num())

    def _get_boundary_gradients(self, mask: Tensor) -> Tensor:
        return torch.cat([gradient[mask.diff(dim=axis)] for axis, gradient in enumerate(self.gradients)])

    def _compute_inlier_weights(self) -> Tensor:
        """Return a weight from 0 to 1 for how typical each voxel's intensity is of the organ."""
        samples = self.log_intensity[:, self.mask]
        lower, median, upper = samples.quantile(samples.new_tensor(_QUARTILES), 1)[..., None, None, None]
        z_scores = (self.log_intensity - median) * _INTERQUARTILE_RANGE_PER_DEVIATION / (upper - lower + _EPSILON)
        return torch.sigmoid(_OUTLIER_SLOPE * (_OUTLIER_Z_SCORE - z_scores.square().mean(0).sqrt()))

    def _diffuse(self, iterations: int) -> Tensor:
        values = self.probability.clone()
        conductances = [
            (-(gradient / _CONDUCTANCE_SCALE).square().clamp(max=_MAX_EXPONENT)).exp() / _NEIGHBOR_COUNT
            for gradient in self.gradients
        ]
        for _ in range(iterations):
            for axis, conductance in enumerate(conductances):
                flux = values.diff(dim=axis).mul_(conductance)
                values.narrow(axis, 0, flux.shape[axis]).add_(flux)
                values.narrow(axis, 1, flux.shape[axis]).sub_(flux)
        return values
