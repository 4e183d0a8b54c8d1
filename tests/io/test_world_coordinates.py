"""Grids are compared, and labels resampled, in world coordinates."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from nnunet_mlm import InputError
from nnunet_mlm.io.discovery import EXTENSIONS
from nnunet_mlm.io.scans import find_scans
from nnunet_mlm.io.volumes import VolumeReader

LABELS = np.random.default_rng(0).integers(1, 5, (8, 10, 10), np.uint8)


def write_labels(path, *, origin=(0, 0, 0), degrees=0, spacing=(2, 2, 3), orientation="LPS", labels=LABELS):
    image = sitk.GetImageFromArray(labels)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(Rotation.from_euler("z", degrees, degrees=True).as_matrix().ravel())
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), path)
    return VolumeReader.open(path)


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize("orientation", ["LPS", "RAS", "IRA", "PSL"])
def test_storage_orientation_and_rounding_do_not_change_the_grid(tmp_path, extension, orientation):
    reference = write_labels(tmp_path / "a.nii", origin=(10.123, -5, 7), degrees=20, orientation="ASL")
    other = write_labels(tmp_path / f"b{extension}", origin=(10.12, -5, 7), degrees=20.01, orientation=orientation)
    assert other.has_same_grid(reference)
    other.check_same_grid(reference)
    assert np.array_equal(other.resample_labels(reference), reference.read_labels())


@pytest.mark.parametrize("change", [{"origin": (0, 0, 3)}, {"origin": (117, 0, 0)}, {"degrees": 30}])
def test_channels_that_differ_in_origin_or_direction_are_refused(tmp_path, change):
    first, second = write_labels(tmp_path / "a_0000.nii"), write_labels(tmp_path / "a_0001.nii", **change)
    assert not second.has_same_grid(first)
    with pytest.raises(InputError, match=r"a_0001\.nii and .*a_0000\.nii differ in origin or direction"):
        find_scans(tmp_path)


def test_translated_labels_are_shifted_and_padded_with_background(tmp_path):
    reference = write_labels(tmp_path / "a.nii")
    resampled = write_labels(tmp_path / "b.nrrd", origin=(0, 0, 6), orientation="IRA").resample_labels(reference)
    assert resampled.dtype == np.uint8
    assert np.array_equal(resampled, np.concatenate([np.zeros_like(LABELS[:2]), LABELS[:-2]]))


def test_rotated_labels_are_rotated(tmp_path):
    rotated = write_labels(tmp_path / "b.nii", origin=(18, 0, 0), degrees=90)
    assert np.array_equal(rotated.resample_labels(write_labels(tmp_path / "a.nii")), np.rot90(LABELS, axes=(2, 1)))


def test_labels_over_255_are_resampled_to_a_finer_grid(tmp_path):
    labels = LABELS.astype(np.int16) * 300
    fine = write_labels(tmp_path / "a.nii", origin=(0, 0, -1), spacing=(2, 2, 1), labels=labels.repeat(3, 0))
    assert np.array_equal(write_labels(tmp_path / "b.nii", labels=labels).resample_labels(fine), labels.repeat(3, 0))


def test_disjoint_volumes_are_refused_and_an_empty_mask_is_not(tmp_path):
    reference = write_labels(tmp_path / "a.nii")
    with pytest.raises(InputError, match=r"do not overlap.* 117 mm apart"):
        write_labels(tmp_path / "b.nii", origin=(117, 0, 0)).resample_labels(reference)
    assert not write_labels(tmp_path / "c.nii", origin=(4, 0, 0), labels=LABELS * 0).resample_labels(reference).any()
