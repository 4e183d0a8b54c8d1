"""Reading volumes in each format and orientation, and refusing invalid files."""

import gzip
import os
import resource
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.io.discovery import EXTENSIONS
from nnunet_mlm.io.scans import inspect_scan
from nnunet_mlm.io.volumes import VolumeReader
from tests.helpers import ORIENTATIONS, run_command, save_voxels

NOISE = np.random.default_rng(0).random((8, 9, 10), np.float32)


@given(st.sampled_from(ORIENTATIONS), st.sampled_from(EXTENSIONS), st.lists(st.floats(-15, 15), min_size=3, max_size=3))
def test_any_orientation_tilt_and_format_reads_as_the_same_anatomy(tmp_path_factory, orientation, extension, degrees):
    image = sitk.GetImageFromArray(NOISE)
    image.SetSpacing((1, 2, 3))
    image.SetDirection(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix().ravel())
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), path := tmp_path_factory.mktemp("any") / f"a{extension}")
    reader = VolumeReader.open(path)
    assert np.array_equal(reader.read_voxels(), sitk.GetArrayFromImage(sitk.ReadImage(path)))
    assert np.array_equal(reader.read_voxels("SPL"), NOISE)
    assert reader.grid.extent == pytest.approx([10, 18, 24])


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_a_truncated_file_is_refused(tmp_path, extension):
    path = save_voxels(NOISE, tmp_path / f"a{extension}")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=f"a{extension} is cut short"):
        inspect_scan([path], 1)


def test_nan_in_a_nifti_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="NaN"):
        inspect_scan([save_voxels(np.where(NOISE > 0.99, np.nan, NOISE), tmp_path / "a.nii.gz")], 1)


def test_a_rounded_sform_is_accepted_and_a_sheared_one_is_refused(tmp_path):
    for name, shear in (("rounded", 0.002), ("tilted", 0.3)):
        affine = np.eye(4)
        affine[1, 2] = shear
        nibabel.Nifti1Image(NOISE, affine).to_filename(tmp_path / f"{name}.nii")
    assert VolumeReader.open(tmp_path / "rounded.nii").orientation == "RAS"
    with pytest.raises(InputError, match=r"tilted\.nii is sheared"):
        VolumeReader.open(tmp_path / "tilted.nii")


def test_reading_leaves_the_environment_unchanged(tmp_path, monkeypatch):
    monkeypatch.delenv("ITK_NIFTI_SFORM_PERMISSIVE", raising=False)
    VolumeReader.open(save_voxels(NOISE, tmp_path / "a.nii")).read_voxels()
    assert "ITK_NIFTI_SFORM_PERMISSIVE" not in os.environ


def test_float_labels_in_a_single_frame_4d_file_are_read(tmp_path):
    labels = (NOISE * 4).astype(np.uint8)
    nibabel.Nifti1Image(labels.T[..., None] - np.float32(1e-4), np.eye(4)).to_filename(tmp_path / "a.nii.gz")
    assert np.array_equal(VolumeReader.open(tmp_path / "a.nii.gz").read_labels(), labels)


def test_an_empty_mask_is_refused_before_training(phantom_assets, tmp_path):
    save_voxels(np.zeros((8, 8, 8), np.uint8), tmp_path / "labelsTr" / "blank.nii.gz")
    (tmp_path / "dataset.json").write_bytes((phantom_assets.ct / "dataset.json").read_bytes())
    with pytest.raises(InputError, match=r"blank\.nii\.gz is empty"):
        nnunet_mlm.train_prior(tmp_path, tmp_path / "prior")


@pytest.mark.skipif(sys.platform != "linux", reason="sets a Linux memory limit")
def test_a_huge_volume_is_refused_from_its_header_under_a_memory_limit(phantom_assets, tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((4000, 4000, 4000))
    header.set_data_offset(352)
    (tmp_path / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    setup_code = (
        f"import resource; resource.setrlimit({resource.RLIMIT_DATA}, (2**32, 2**32)); import nnunet_mlm.cli as c"
    )
    result = run_command(
        [sys.executable, "-c", f"{setup_code}; c.main()", "score", tmp_path, "--prior", phantom_assets.prior],
        check=False,
    )
    assert result.returncode == 1
    assert "huge.nii.gz has (4000, 4000, 4000) voxels, over the limit" in result.stderr
    assert "Traceback" not in result.stderr
