"""Batched intensity augmentation, which imitates other scanners and sequences.

A transform draws each sample's parameters on the CPU. It then runs once on the device, for all samples that drew it.
Images have shape (B, C, X, Y, Z), label maps (B, X, Y, Z), and each parameter array a leading axis of size B.
"""

from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv3d, leaky_relu

from nnunet_mlm.config.schema import AugmentationConfig
from nnunet_mlm.runtime.devices import one_hot, to_device
from nnunet_mlm.transforms.intensity import (
    apply_curve,
    apply_gaussian_blur,
    compute_tissue_quantiles,
    get_channel_minimum,
    standardize,
)

Parameters = tuple[np.ndarray, ...]


class Transform(Protocol):
    def sample_parameters(
        self, config: AugmentationConfig, channel_count: int, label_count: int, rng: np.random.Generator
    ) -> Parameters | None:
        """Draw one sample's parameters, or return None to skip the transform for it."""

    def apply(self, images: Tensor, labels: Tensor, parameters: Parameters) -> Tensor:
        """Transform a batch with its stacked parameters."""


def _to_float_tensor(array: np.ndarray, like: Tensor) -> Tensor:
    return to_device(array.astype(np.float32), like.device)


class RandomCurve:
    """A piecewise linear intensity mapping between tissue quantiles."""

    KNOT_QUANTILES = np.linspace(0.01, 0.995, 7)
    INCREMENT_GAMMA_SHAPE = 1.5

    def sample_parameters(
        self, config: AugmentationConfig, channel_count: int, label_count: int, rng: np.random.Generator
    ) -> Parameters | None:
        if rng.random() >= config.curve:
            return None
        shape = (channel_count, len(self.KNOT_QUANTILES) + 1)
        if rng.random() >= config.non_monotonic_curve:
            return (rng.gamma(self.INCREMENT_GAMMA_SHAPE, size=shape).cumsum(1),)
        return (rng.random(shape) * (np.arange(shape[1]) > 0),)  # Air stays darkest.

    def apply(self, images: Tensor, labels: Tensor, parameters: Parameters) -> Tensor:
        channels, values = images.flatten(0, 1), _to_float_tensor(parameters[0], images).flatten(0, 1)
        quantiles = compute_tissue_quantiles(channels, self.KNOT_QUANTILES)
        knots = torch.cat([get_channel_minimum(channels).flatten(1), quantiles], 1)
        return standardize(apply_curve(channels, knots, values)).view_as(images)


class RandomClassIntensity:
    """Scales organs to the intensity of a random tissue. No curve can, where two tissues have one intensity."""

    ORGAN_PROBABILITY = 0.6
    QUANTILE_EXPONENT, MIN_QUANTILE = 0.7, 0.005
    MIN_MEAN = 0.2
    GAIN_RANGE = (0.1, 3.0)
    BORDER_SIGMA = 0.5

    def sample_parameters(
        self, config: AugmentationConfig, channel_count: int, label_count: int, rng: np.random.Generator
    ) -> Parameters | None:
        if rng.random() >= config.class_intensity:
            return None
        quantiles = rng.random(label_count) ** self.QUANTILE_EXPONENT * (1 - 2 * self.MIN_QUANTILE) + self.MIN_QUANTILE
        return quantiles, (rng.random(label_count) < self.ORGAN_PROBABILITY) & (np.arange(label_count) > 0)

    def apply(self, images: Tensor, labels: Tensor, parameters: Parameters) -> Tensor:
        (quantiles, is_selected), channel_count = parameters, images.shape[1]
        minimum = get_channel_minimum(images)
        above_air = images - minimum
        masks = one_hot(labels[:, ::2, ::2, ::2], quantiles.shape[1]).flatten(2)
        means = above_air[..., ::2, ::2, ::2].flatten(2) @ masks.mT / masks.sum(2).clamp(min=1)[:, None]
        levels = compute_tissue_quantiles(above_air.flatten(0, 1), quantiles.repeat(channel_count, 0)).view_as(means)
        gains = levels / means.clamp(min=self.MIN_MEAN)
        gains = torch.where(to_device(is_selected, images.device)[:, None], gains, 1).clamp(*self.GAIN_RANGE)
        gain_map = gains.gather(2, labels.flatten(1)[:, None].expand(-1, channel_count, -1)).view_as(images)
        return minimum + above_air * apply_gaussian_blur(gain_map.flatten(0, 1), np.full(3, self.BORDER_SIGMA)).view_as(
            images
        )


class RandomConvolution:
    """Global intensity non-linear augmentation (GIN; Ouyang et al., IEEE TMI 2022): a shallow random network."""

    HIDDEN_WIDTHS = (2, 2, 2)

    def sample_parameters(
        self, config: AugmentationConfig, channel_count: int, label_count: int, rng: np.random.Generator
    ) -> Parameters | None:
        if rng.random() >= config.random_convolution:
            return None
        layers = []
        for input_width, output_width in pairwise([channel_count, *self.HIDDEN_WIDTHS, channel_count]):
            size = int(rng.choice([1, 3]))
            weight = rng.standard_normal((output_width, input_width, size, size, size), np.float32)
            padding = [(0, 0)] * 2 + [((3 - size) // 2,) * 2] * 3  # All kernels are 3^3, so that they stack.
            layers += [np.pad(weight, padding), rng.standard_normal(output_width, np.float32)]
        return np.array(rng.random()), *layers

    def apply(self, images: Tensor, labels: Tensor, parameters: Parameters) -> Tensor:
        blend, *layers = (_to_float_tensor(array, images) for array in parameters)
        features = images
        for depth, (weight, bias) in enumerate(zip(layers[::2], layers[1::2], strict=True)):
            # A depthwise convolution and a sum: torch's dense CPU kernel is ten times slower for so few channels.
            copies = (leaky_relu(features) if depth else features).repeat(1, weight.shape[1], 1, 1, 1).flatten(0, 1)
            terms = conv3d(copies[None], weight.flatten(0, 2)[:, None], padding=1, groups=len(copies))[0]
            features = terms.unflatten(0, weight.shape[:3]).sum(2) + bias[..., None, None, None]
        return standardize(torch.lerp(images, standardize(features), blend.view(-1, 1, 1, 1, 1)))


class RandomBiasField:
    """Multiplies by a smooth field, interpolated from 2 to 5 control points along each axis."""

    MAX_POINT_COUNT = 5
    MAX_LOG_DEVIATION = 0.4

    def sample_parameters(
        self, config: AugmentationConfig, channel_count: int, label_count: int, rng: np.random.Generator
    ) -> Parameters | None:
        if rng.random() >= config.bias_field:
            return None
        counts = rng.integers(2, self.MAX_POINT_COUNT + 1, 3).tolist()
        values = rng.standard_normal(counts, np.float32) * rng.uniform(0, self.MAX_LOG_DEVIATION)
        return np.array(counts), np.pad(values, [(0, self.MAX_POINT_COUNT - count) for count in counts])

    def apply(self, images: Tensor, labels: Tensor, parameters: Parameters) -> Tensor:
        counts, log_field = (_to_float_tensor(array, images) for array in parameters)
        control_points = torch.arange(self.MAX_POINT_COUNT, device=images.device)
        for size, count in zip(images.shape[2:], counts.T, strict=True):
            positions = torch.linspace(0, 1, size, device=images.device) * (count[:, None] - 1)
            weights = (1 - (positions[..., None] - control_points).abs()).clamp(min=0)
            log_field = torch.einsum("bijk,bxi->bjkx", log_field, weights)
        return standardize((images - get_channel_minimum(images)) * log_field.exp()[:, None])


class RandomCoilFalloff:
    """Imitates a receiver coil next to the anatomy, which brightens its surroundings."""

    WIDTH_RANGE, ANISOTROPY_RANGE, CENTER_RANGE = (0.1, 0.3), (0.7, 1.5), (0.2, 0.8)
    GAIN_RANGE = (1, 10)

    def sample_parameters(
        self, config: AugmentationConfig, channel_count: int, label_count: int, rng: np.random.Generator
    ) -> Parameters | None:
        if rng.random() >= config.coil_falloff:
            return None
        widths = rng.uniform(*self.WIDTH_RANGE) * rng.uniform(*self.ANISOTROPY_RANGE, 3)
        return widths, rng.uniform(*self.CENTER_RANGE, 3), np.array(rng.uniform(*self.GAIN_RANGE))

    def apply(self, images: Tensor, labels: Tensor, parameters: Parameters) -> Tensor:
        widths, centers, gain = (_to_float_tensor(array, images) for array in parameters)
        x, y, z = (
            ((torch.linspace(0, 1, size, device=images.device) - center[:, None]) / width[:, None]).square()
            for size, center, width in zip(images.shape[2:], centers.T, widths.T, strict=True)
        )
        distance = (x[:, :, None, None] + y[:, None, :, None] + z[:, None, None]).sqrt()
        field = 1 + gain.view(-1, 1, 1, 1) / (1 + distance**3)
        return standardize((images - get_channel_minimum(images)) * field[:, None])


class RandomBlur:
    """Gaussian blur along a random subset of the axes."""

    MAX_SIGMA, AXIS_PROBABILITY = 1.1, 0.6

    def sample_parameters(
        self, config: AugmentationConfig, channel_count: int, label_count: int, rng: np.random.Generator
    ) -> Parameters | None:
        if rng.random() >= config.blur:
            return None
        return (rng.uniform(0, self.MAX_SIGMA, 3) * (rng.random(3) < self.AXIS_PROBABILITY),)

    def apply(self, images: Tensor, labels: Tensor, parameters: Parameters) -> Tensor:
        sigmas = parameters[0].repeat(images.shape[1], 0)
        return apply_gaussian_blur(images.flatten(0, 1), sigmas).unflatten(0, images.shape[:2])


class RandomNoise:
    """Additive Gaussian noise. Each sample has its own seed, so its noise does not depend on the batch."""

    def sample_parameters(
        self, config: AugmentationConfig, channel_count: int, label_count: int, rng: np.random.Generator
    ) -> Parameters | None:
        if not config.noise_scale:
            return None
        return np.array(rng.integers(2**62)), np.array(rng.uniform(0, config.noise_scale) ** 2)

    def apply(self, images: Tensor, labels: Tensor, parameters: Parameters) -> Tensor:
        seeds, deviations = parameters
        generators = (torch.Generator(images.device).manual_seed(seed) for seed in seeds.tolist())
        noise = torch.stack(
            [torch.randn(images.shape[1:], generator=each, device=images.device) for each in generators]
        )
        return images + noise * _to_float_tensor(deviations, images).view(-1, 1, 1, 1, 1)


class RandomGain:
    """Multiplies the whole patch by one factor."""

    def sample_parameters(
        self, config: AugmentationConfig, channel_count: int, label_count: int, rng: np.random.Generator
    ) -> Parameters | None:
        return (np.array(rng.uniform(1 - config.gain_range, 1 + config.gain_range)),) if config.gain_range else None

    def apply(self, images: Tensor, labels: Tensor, parameters: Parameters) -> Tensor:
        return images * _to_float_tensor(parameters[0], images).view(-1, 1, 1, 1, 1)


TRANSFORMS: tuple[Transform, ...] = (
    RandomCurve(),
    RandomClassIntensity(),
    RandomConvolution(),
    RandomBiasField(),
    RandomCoilFalloff(),
    RandomBlur(),
    RandomNoise(),
    RandomGain(),
)

SampleParameters = list[Parameters | None]
"""One sample's parameters for each of `TRANSFORMS`."""


def sample_augmentation(
    config: AugmentationConfig, channel_count: int, label_count: int, rng: np.random.Generator
) -> SampleParameters:
    """Draw one sample's augmentation. `label_count` includes the background."""
    return [transform.sample_parameters(config, channel_count, label_count, rng) for transform in TRANSFORMS]


def augment_intensity(images: Tensor, labels: Tensor, parameters: list[SampleParameters]) -> Tensor:
    """Apply each sample's augmentation.

    Args:
        images: Shape (B, C, X, Y, Z), on any device.
        labels: Shape (B, X, Y, Z), int64. Negative values count as background.
        parameters: For each sample, the result of `sample_augmentation`.
    """
    labels = labels.clamp(min=0)
    for transform, drawn in zip(TRANSFORMS, zip(*parameters, strict=True), strict=True):
        if selected := {index: each for index, each in enumerate(drawn) if each is not None}:
            indices = to_device(np.array(list(selected)), images.device)
            stacked = tuple(map(np.stack, zip(*selected.values(), strict=True)))
            images = images.index_copy(0, indices, transform.apply(images[indices], labels[indices], stacked))
    return images
