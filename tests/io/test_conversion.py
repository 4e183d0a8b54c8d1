"""DICOM series, a subdirectory per case, detached headers, NIfTI-2, and channels on different grids."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_mlm import InputError
from nnunet_mlm.io.discovery import find_masks
from nnunet_mlm.io.files import compute_digest
from nnunet_mlm.io.scans import find_scans, inspect_scan
from nnunet_mlm.io.volumes import VolumeReader
from tests.helpers import hash_files, read_voxels, save_dicom_series, save_voxels

VOXELS = np.random.default_rng(0).integers(-500, 500, (8, 9, 10)).astype(np.int16)
SPACING = (1.5, 2, 3)


def assert_equals_original(path):
    assert np.array_equal(read_voxels(path), VOXELS)
    assert np.array_equal(VolumeReader.open(path).read_voxels("SPL"), VOXELS)
    assert VolumeReader.open(path).itk_reader.GetSpacing() == pytest.approx(SPACING)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("extension", [".mhd", ".nhdr"])
def test_a_detached_header_is_read_with_its_data_file(tmp_path, extension, is_compressed):
    path = save_voxels(VOXELS, tmp_path / f"a{extension}", SPACING)
    if is_compressed:
        path.with_suffix(".raw").unlink()
        sitk.WriteImage(sitk.ReadImage(save_voxels(VOXELS, tmp_path / ".a.nii", SPACING)), path, useCompression=True)
    before = hash_files(tmp_path)
    assert_equals_original(find_scans(tmp_path)["a"][0])
    assert hash_files(tmp_path) == before

    (data_path,) = set(tmp_path.glob("a.*")) - {path}
    data_path.write_bytes(data_path.read_bytes()[:-99])
    with pytest.raises(InputError, match=f"{tmp_path}/a.* is cut short"):
        VolumeReader.open(find_masks(tmp_path)["a"]).read_voxels()


def test_a_detached_header_cannot_name_a_file_in_another_directory(tmp_path):
    path = save_voxels(VOXELS, tmp_path / "scans/a.mhd")
    path.with_suffix(".raw").rename(tmp_path / "a.raw")
    path.write_text(path.read_text().replace("a.raw", "../a.raw"))
    with pytest.raises(InputError, match="one data file in its own directory"):
        find_scans(path.parent)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("extension", [".nii", ".nii.gz"])
def test_nifti_2_is_read_with_its_scaling(tmp_path, extension, byte_order):
    header = nibabel.Nifti2Header(endianness=byte_order)
    image = nibabel.Nifti2Image(VOXELS.T * 2, np.diag([-1.5, -2, 3, 1]), header, dtype=np.int16)
    image.header.set_slope_inter(0.5, 0)
    image.to_filename(tmp_path / f"a{extension}")
    assert_equals_original(find_masks(tmp_path)["a"])


def test_each_patients_subdirectory_is_a_case(tmp_path, caplog):
    save_dicom_series(VOXELS, tmp_path / "first/study/series", SPACING)
    save_dicom_series(VOXELS[:2], tmp_path / "first/study/localizer", SPACING, series_number=2)
    (tmp_path / "first/contours.dcm").write_bytes(bytes(128) + b"DICM1.2.840.10008.5.1.4.1.1.481.3\0")
    save_voxels(VOXELS, tmp_path / "second/imaging.nii.gz", SPACING)
    scans = find_scans(tmp_path)
    assert list(scans) == ["first", "second"]
    assert "Skipping DICOM series 2" in caplog.text
    for (path,) in scans.values():
        assert_equals_original(path)

    # A resumed run converts again, and must get the same digest.
    next((tmp_path / "first/study/series").iterdir()).touch()
    repeated = find_scans(tmp_path)["first"]
    assert repeated != scans["first"]
    assert compute_digest(repeated) == compute_digest(scans["first"])

    save_dicom_series(VOXELS, tmp_path / "second/other", SPACING, series_number=7)
    with pytest.raises(InputError, match=r"second must hold one scan, and holds: imaging.nii.gz, series 7"):
        find_scans(tmp_path)


def test_a_raw_dataset_is_not_a_directory_of_patients(tmp_path):
    for name in ("imagesTr/a_0000.nii", "labelsTr/a.nii"):
        save_voxels(VOXELS, tmp_path / name)
    with pytest.raises(InputError, match="is a dataset"):
        find_scans(tmp_path)


def test_dicom_series_in_one_directory_are_cases_and_numbered_directories_are_channels(tmp_path):
    save_dicom_series(VOXELS, tmp_path / "flat", SPACING)
    assert list(find_scans(tmp_path / "flat")) == ["flat"]
    save_dicom_series(VOXELS, tmp_path / "flat", SPACING, series_number=5)
    assert sorted(find_scans(tmp_path / "flat")) == ["flat_series1", "flat_series5"]

    save_dicom_series(-VOXELS, tmp_path / "cases/a/adc_0001", SPACING)
    save_dicom_series(VOXELS, tmp_path / "cases/a/t2_0000", SPACING, series_number=2)
    files = find_scans(tmp_path / "cases")["a"]
    assert len(inspect_scan(files, 2)) == 2
    assert_equals_original(files[0])


@pytest.mark.parametrize(
    ("heights", "shear", "cause"),
    [
        ([0, 1, 2, 3, 5, 6, 7, 8], 0, "missing or unevenly spaced"),
        ([0, 0, 1, 1, 2, 2, 3, 3], 0, "several volumes"),
        (range(8), 0.3, "sheared"),
    ],
)
def test_an_irregular_dicom_series_is_refused(tmp_path, heights, shear, cause):
    save_dicom_series(VOXELS, tmp_path, SPACING, origins=[(0, shear * 3 * height, 3 * height) for height in heights])
    with pytest.raises(InputError, match=f"series 1 in {tmp_path} .*{cause}"):
        find_scans(tmp_path)


def test_a_channel_on_another_grid_is_resampled_in_world_coordinates(tmp_path):
    def save_ramp(name, shape, spacing):
        return save_voxels(np.indices(shape, np.float32)[2] * spacing, tmp_path / name, spacing)

    expected = read_voxels(save_ramp("a_0000.nii.gz", (8, 8, 8), 1))
    path = save_ramp("a_0001.nii.gz", (5, 5, 5), 2)
    assert read_voxels(find_scans(tmp_path)["a"][1]) == pytest.approx(expected)

    (image := sitk.ReadImage(path)).SetOrigin((100, 0, 0))
    sitk.WriteImage(image, path)
    with pytest.raises(InputError, match="do not overlap"):
        find_scans(tmp_path)


def test_only_a_scan_whose_channels_are_all_constant_is_refused(tmp_path):
    paths = [save_voxels(voxels, tmp_path / f"a_000{index}.nii") for index, voxels in enumerate([VOXELS, VOXELS * 0])]
    assert inspect_scan(paths, 2) == [True, None]
    save_voxels(VOXELS * 0, paths[0])
    with pytest.raises(InputError, match="holds only the value 0"):
        inspect_scan(paths, 2)
