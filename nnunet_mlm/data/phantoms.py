"""Generated abdomens: the same kind of anatomy in a CT-like and an MR-like contrast."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter, zoom

from nnunet_mlm.io.files import write_json

LABELS = {"background": 0, "liver": 1, "spleen": 2, "right_kidney": 3, "left_kidney": 4}
SHAPE = (32, 40, 48)
SPACING = 6.0

# Ellipsoids as center and radii along (superior, posterior, left), with the scan running from -1 to 1.
_TISSUES = {
    "fat": ((0, 0, 0), (9, 0.86, 0.92)),
    "muscle": ((0, 0, 0), (9, 0.76, 0.84)),
    "spine": ((0, 0.5, 0), (9, 0.13, 0.11)),
    "stomach": ((0.3, -0.35, 0.3), (0.3, 0.2, 0.2)),
    "liver": ((0.33, -0.12, -0.36), (0.45, 0.45, 0.36)),
    "spleen": ((0.4, 0.22, 0.5), (0.33, 0.3, 0.17)),
    "right_kidney": ((-0.42, 0.3, -0.36), (0.33, 0.19, 0.16)),
    "left_kidney": ((-0.36, 0.3, 0.34), (0.33, 0.19, 0.16)),
}
# Air first, then the tissues above.
_INTENSITIES = {
    "CT": (-1000, -100, 40, 400, 20, 90, 110, 160, 160),
    "MR": (0, 60, 110, 90, 130, 340, 520, 620, 620),
}
_DEFORMATION_STD = 0.04
_SHIFT_STD = 0.03
_RADIUS_SCALE_RANGE = (0.9, 1.1)
_INTENSITY_SCALE_RANGE = (0.75, 1.25)
_BLUR_SIGMA = 0.5  # In voxels.
_NOISE_STD = 25
_LOG_BIAS_FIELD_STD = 0.12


def generate_phantom(contrast: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return an image with `contrast` "CT" or "MR" and its label map, both of shape `SHAPE`, in LPS."""

    def sample_smooth_noise() -> np.ndarray:
        return zoom(rng.normal(size=(4, 4, 4)), np.divide(SHAPE, 4), order=3)

    points = np.meshgrid(*(np.linspace(-1, 1, size) for size in SHAPE), indexing="ij")
    deformed = np.stack(
        [axis + _DEFORMATION_STD * sample_smooth_noise() + rng.normal(0, _SHIFT_STD) for axis in points], -1
    )
    intensities = np.array(_INTENSITIES[contrast]) * rng.uniform(*_INTENSITY_SCALE_RANGE, len(_TISSUES) + 1)
    image, labels = np.full(SHAPE, intensities[0]), np.zeros(SHAPE, np.uint8)
    for intensity, (name, (center, radii)) in zip(intensities[1:], _TISSUES.items(), strict=True):
        inside = np.square((deformed - center) / radii / rng.uniform(*_RADIUS_SCALE_RANGE)).sum(-1) < 1
        image[inside], labels[inside] = intensity, LABELS.get(name, 0)
    image = gaussian_filter(image, _BLUR_SIGMA) + rng.normal(0, _NOISE_STD, SHAPE)
    if contrast == "MR":
        image = np.abs(image) * np.exp(_LOG_BIAS_FIELD_STD * sample_smooth_noise())
    return image.astype(np.float32), labels


def write_phantoms(directory: Path, contrast: str, count: int, seed: int) -> Path:
    """Write `count` phantoms as a raw nnU-Net dataset, and return `directory`."""
    rng = np.random.default_rng(seed)
    for case in range(count):
        name = f"{contrast.lower()}_{case:02d}"
        paths = (directory / "imagesTr" / f"{name}_0000.nii.gz", directory / "labelsTr" / f"{name}.nii.gz")
        for path, voxels in zip(paths, generate_phantom(contrast, rng), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            image = sitk.GetImageFromArray(voxels)
            image.SetSpacing([SPACING] * 3)
            sitk.WriteImage(image, path)
    dataset_json = {"channel_names": {"0": contrast}, "labels": LABELS, "numTraining": count, "file_ending": ".nii.gz"}
    write_json(directory / "dataset.json", dataset_json)
    return directory
