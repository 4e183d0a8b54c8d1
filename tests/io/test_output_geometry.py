"""An output has its input's world coordinates in ITK and in nibabel, or the input is refused."""

import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import from_matvec
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient
from scipy.spatial.transform import Rotation

from nnunet_mlm import InputError
from nnunet_mlm.io.volumes import VolumeReader, accept_rounded_sforms, write_nifti_geometry

LABELS = np.random.default_rng(0).integers(0, 5, (20, 22, 24), np.uint8)
SCANNER = from_matvec(np.diag([-2.0, 2, 4]), [10, 20, 30])
REGISTERED = from_matvec(Rotation.from_euler("z", 20, degrees=True).as_matrix(), [50, 0, 0]) @ SCANNER
CODES = [(1, 1), (1, 2), (2, 4), (0, 2)]


def create_sheared_affine(shear):
    affine = SCANNER.copy()
    affine[1, 2] = 4 * shear
    return affine


def write_nifti(path, qform, sform, codes=(1, 2), labels=LABELS, unit="mm"):
    image = nibabel.Nifti1Image(labels, None)
    image.header.set_qform(qform, codes[0])
    image.header.set_sform(sform, codes[1])
    image.header.set_xyzt_units(unit)
    image.to_filename(path)
    return path


def write_sheared(path, shear):
    image = sitk.GetImageFromArray(LABELS)
    image.SetDirection((1, 0, 0, 0, 1, shear, 0, 0, np.sqrt(1 - shear**2)))
    sitk.WriteImage(image, path)
    return path


def export_as_prediction(scan, output):
    """Write the scan's own voxels as a prediction, with the geometry stored as JSON in between."""
    geometry = json.dumps(VolumeReader.open(scan).read_nifti_geometry())
    with accept_rounded_sforms():  # As in preprocessing.
        voxels, properties = SimpleITKIOWithReorient().read_images([str(scan)])
    SimpleITKIOWithReorient().write_seg(voxels[0], str(output), properties)
    write_nifti_geometry(output, json.loads(geometry))
    return output


def assert_equal_in_itk(output, scan):
    with accept_rounded_sforms():
        actual, expected = sitk.ReadImage(output), sitk.ReadImage(scan)
    assert np.array_equal(sitk.GetArrayViewFromImage(actual), sitk.GetArrayViewFromImage(expected))
    for getter in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
        assert getter(actual) == pytest.approx(getter(expected), abs=1e-6)


@pytest.mark.parametrize("extension", [".nii", ".nii.gz"])
@pytest.mark.parametrize("codes", [*CODES, (1, 0), (0, 0)])
@pytest.mark.parametrize(
    "sform", [SCANNER, REGISTERED, create_sheared_affine(0.015)], ids=["equal", "rigid", "small shear"]
)
def test_nifti_outputs_keep_the_qform_and_the_sform(tmp_path, extension, codes, sform):
    scan = write_nifti(tmp_path / f"scan{extension}", SCANNER, sform, codes)
    reader = VolumeReader.open(scan)
    reader.write_with_header(reader.read_labels(), refined := tmp_path / f"refined{extension}")
    for output in (export_as_prediction(scan, tmp_path / f"prediction{extension}"), refined):
        assert_equal_in_itk(output, scan)
        assert np.array_equal(nibabel.load(output).affine, nibabel.load(scan).affine)
        assert np.array_equal(nibabel.load(output).dataobj, LABELS)


def test_a_nifti_file_in_meters_is_accepted(tmp_path):
    affine = np.diag([1e-3, 1e-3, 1e-3, 1]) @ SCANNER
    reader = VolumeReader.open(write_nifti(tmp_path / "meters.nii", affine, affine, unit="meter"))
    assert reader.has_same_grid(VolumeReader.open(write_nifti(tmp_path / "mm.nii", SCANNER, SCANNER)))


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize(
    ("sform", "cause"),
    [
        (create_sheared_affine(np.tan(np.radians(18))), "is sheared by 0.31"),
        (SCANNER * [1, 1, 2, 1], "conflicting spacings"),
    ],
)
def test_a_sheared_or_rescaled_sform_is_refused(tmp_path, codes, sform, cause):
    with pytest.raises(InputError, match=rf"a\.nii .*{cause}"):
        VolumeReader.open(write_nifti(tmp_path / "a.nii", SCANNER, sform, codes))


def test_a_mirrored_sform_is_refused_unless_both_libraries_use_it(tmp_path):
    mirrored = np.diag([-1, 1, 1, 1]) @ SCANNER
    assert VolumeReader.open(write_nifti(tmp_path / "a.nii", SCANNER, mirrored, (1, 1))).orientation == "RAS"
    with pytest.raises(InputError, match=r"conflicting orientations.* 180 degrees"):
        VolumeReader.open(write_nifti(tmp_path / "b.nii", SCANNER, mirrored))


def test_a_singular_sform_is_refused(tmp_path):
    with pytest.raises(InputError, match="singular"):
        VolumeReader.open(write_nifti(tmp_path / "a.nii", SCANNER, np.zeros((4, 4))))


@pytest.mark.parametrize("extension", [".nrrd", ".mha"])
def test_other_formats_keep_a_small_shear_and_a_large_one_is_refused(tmp_path, extension):
    scan = write_sheared(tmp_path / f"scan{extension}", 0.015)
    assert_equal_in_itk(export_as_prediction(scan, tmp_path / f"prediction{extension}"), scan)
    with pytest.raises(InputError, match="is sheared"):
        VolumeReader.open(write_sheared(scan, 0.3))


@pytest.mark.parametrize("affine", [SCANNER, REGISTERED], ids=["qform", "sform"])
def test_a_mask_of_a_registered_scan_may_have_either_transform(tmp_path, affine):
    scan = VolumeReader.open(write_nifti(tmp_path / "scan.nii", SCANNER, REGISTERED))
    mask = VolumeReader.open(write_nifti(tmp_path / "mask.nii", affine, affine))
    assert np.array_equal(mask.resample_labels(scan), LABELS.T)
    cropped = VolumeReader.open(write_nifti(tmp_path / "cropped.nii", affine, affine, labels=LABELS[:10]))
    with pytest.raises(InputError, match="different alignments"):
        cropped.resample_labels(scan)
