import numpy as np
import pytest
import torch

from nnunet_mlm.config.schema import AugmentationConfig
from nnunet_mlm.data.phantoms import generate_phantom
from nnunet_mlm.transforms.augmentation import TRANSFORMS, RandomBiasField, augment_intensity, sample_augmentation
from nnunet_mlm.transforms.intensity import standardize

PROBABILITY_KEYS = ("curve", "class_intensity", "random_convolution", "bias_field", "coil_falloff", "blur")
LABEL_COUNT = 5


def create_batch(device, batch_size):
    """Two-channel phantoms: images (B, 2, X, Y, Z) and labels (B, X, Y, Z)."""
    samples = [
        [generate_phantom(contrast, np.random.default_rng(seed)) for contrast in ("CT", "MR")]
        for seed in range(batch_size)
    ]
    images = torch.from_numpy(np.array([[image for image, _ in channels] for channels in samples]))
    return standardize(images).to(device), torch.from_numpy(np.array([each[0][1] for each in samples])).long().to(
        device
    )


def sample_parameters(probability, seeds):
    config = AugmentationConfig(**dict.fromkeys(PROBABILITY_KEYS, probability), non_monotonic_curve=0.5, gain_range=0.1)
    return [sample_augmentation(config, 2, LABEL_COUNT, np.random.default_rng(seed)) for seed in seeds]


@pytest.mark.parametrize("probability", [0.6, 1])
def test_a_sample_is_augmented_in_a_batch_as_it_is_alone(device, probability):
    (images, labels), parameters = create_batch(device, 3), sample_parameters(probability, range(3))
    together = augment_intensity(images, labels, parameters)
    for index in range(3):
        alone = augment_intensity(images[index, None], labels[index, None], [parameters[index]])
        assert torch.allclose(together[index], alone[0], atol=0.01)


@pytest.mark.parametrize("index", range(len(TRANSFORMS)), ids=[type(each).__name__ for each in TRANSFORMS])
def test_each_transform_changes_only_the_samples_that_drew_it(device, index):
    (images, labels), (drawn,) = create_batch(device, 2), sample_parameters(1, [1])
    only_one = [parameters if other == index else None for other, parameters in enumerate(drawn)]
    augmented = augment_intensity(images, labels, [[None] * len(drawn), only_one])
    assert torch.equal(augmented[0], images[0])
    assert not torch.allclose(augmented[1], images[1], atol=1e-3)


def test_augmentation_depends_only_on_the_generator(device):
    images, labels = create_batch(device, 1)
    first, repeated, other = (augment_intensity(images, labels, sample_parameters(1, [seed])) for seed in (0, 0, 1))
    assert torch.allclose(first, repeated, atol=1e-3)
    assert not torch.allclose(first, other, atol=0.1)
    assert augment_intensity(torch.zeros_like(images), labels * 0, sample_parameters(1, [0])).isfinite().all()


def test_the_bias_field_is_the_trilinear_interpolation_of_its_control_points():
    images, labels = create_batch("cpu", 1)
    counts, values = RandomBiasField().sample_parameters(
        AugmentationConfig(bias_field=1), 2, 5, np.random.default_rng(3)
    )
    control_points = torch.from_numpy(values[tuple(map(slice, counts))])[None, None]
    field = torch.nn.functional.interpolate(
        control_points, images.shape[2:], mode="trilinear", align_corners=True
    ).exp()
    expected = standardize((images - images.amin((2, 3, 4), keepdim=True)) * field)
    assert torch.allclose(RandomBiasField().apply(images, labels, (counts[None], values[None])), expected, atol=1e-4)
