"""A damaged file never loads with wrong voxels, and a header alone never causes a large allocation."""

import gzip
import re
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_mlm import InputError
from nnunet_mlm.io.volumes import VolumeReader
from tests.helpers import run_command

LABELS = np.random.default_rng(0).integers(0, 5, (40, 40, 40), np.uint8)
COMPRESSED_EXTENSIONS = [".nii.gz", ".nrrd", ".mha"]
HUGE_NRRD = "NRRD0004\ntype: double\ndimension: 3\nsizes: 1024 1024 1024\nendian: little\nencoding: {}\n\n"
HUGE_MHA = (
    "ObjectType = Image\nNDims = 3\nBinaryData = True\nCompressedData = {}\nDimSize = 1024 1024 1024\n"
    "ElementType = MET_DOUBLE\nElementDataFile = LOCAL\n"
)


def write_compressed(path):
    sitk.WriteImage(sitk.GetImageFromArray(LABELS), path, useCompression=True)
    assert np.array_equal(VolumeReader.open(path).read_voxels(), LABELS)
    return path.read_bytes()


@pytest.mark.parametrize("extension", COMPRESSED_EXTENSIONS)
def test_a_flipped_bit_in_the_compressed_stream_is_refused(tmp_path, extension):
    original = write_compressed(path := tmp_path / f"a{extension}")
    for index in [*range(1000, len(original) - 20, 199), len(original) - 1]:
        damaged = bytearray(original)
        damaged[index] ^= 4
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"damaged|cannot be read"):
            VolumeReader.open(path).read_voxels()


@pytest.mark.parametrize("extension", COMPRESSED_EXTENSIONS)
@pytest.mark.parametrize("missing_bytes", [2, 500])
def test_a_truncated_stream_is_refused(tmp_path, extension, missing_bytes):
    path = tmp_path / f"a{extension}"
    path.write_bytes(write_compressed(path)[:-missing_bytes])
    with pytest.raises(InputError, match="cut short"):
        VolumeReader.open(path).read_voxels()


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (rb"CompressedDataSize = \d+", b"CompressedDataSize = 5000"),
        (rb"CompressedDataSize = \d+\n", b""),
        (b"DimSize = 40", b"DimSize = 41"),
    ],
)
def test_an_mha_header_that_contradicts_its_stream_is_refused(tmp_path, pattern, replacement):
    path = tmp_path / "a.mha"
    path.write_bytes(re.sub(pattern, replacement, write_compressed(path)))
    with pytest.raises(InputError, match=r"cut short|CompressedDataSize"):
        VolumeReader.open(path).read_voxels()


def test_a_detached_header_with_a_supported_extension_is_refused(tmp_path):
    for detached, renamed in (("a.mhd", "a.mha"), ("b.nhdr", "b.nrrd")):
        sitk.WriteImage(sitk.GetImageFromArray(LABELS), tmp_path / detached)
        with pytest.raises(InputError, match="stores its voxels in another file"):
            VolumeReader.open((tmp_path / detached).rename(tmp_path / renamed))


def test_a_text_nrrd_with_crlf_and_user_metadata_is_read(tmp_path):
    lines = ["NRRD0004", "type: double", "dimension: 3", "sizes: 3 1 1", "encoding: ascii", "encoding:=gzip"]
    (tmp_path / "a.nrrd").write_bytes("\r\n".join([*lines, "", "1 2 3", ""]).encode())
    assert VolumeReader.open(tmp_path / "a.nrrd").read_voxels().tolist() == [[[1, 2, 3]]]


def test_scaled_integers_are_not_mistaken_for_a_truncated_file(tmp_path):
    image = nibabel.Nifti1Image(LABELS.T, np.eye(4))
    image.header.set_slope_inter(2, -1000)
    image.to_filename(tmp_path / "a.nii")
    assert np.array_equal(VolumeReader.open(tmp_path / "a.nii").read_voxels(), LABELS * 2.0 - 1000)


@pytest.mark.skipif(sys.platform != "linux", reason="sets a Linux memory limit")
def test_a_small_file_that_declares_8_gib_is_refused_under_a_6_gib_limit(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((1024, 1024, 1024))
    header.set_data_dtype(np.float64)
    header.set_data_offset(352)
    contents = {
        "a.nii": header.binaryblock + bytes(700),
        "b.nii.gz": gzip.compress(header.binaryblock + bytes(700)),
        # Large enough to hold 8 GiB at the maximum compression ratio.
        "c.nii.gz": gzip.compress(header.binaryblock + bytes(10**7), compresslevel=0),
        "d.nrrd": HUGE_NRRD.format("raw").encode() + bytes(700),
        "e.nrrd": HUGE_NRRD.format("gzip").encode() + gzip.compress(bytes(10**7), compresslevel=0),
        "f.mha": HUGE_MHA.format(False).encode() + bytes(700),
        "g.mha": HUGE_MHA.format("True\nCompressedDataSize = 23").encode() + gzip.compress(bytes(10)),
        "h.nii": header.binaryblock,
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    with (tmp_path / "h.nii").open("r+b") as file:  # Complete, as a sparse file.
        file.truncate(352 + 8 * 2**30)
    script = """
import pathlib, resource, sys
from nnunet_mlm.errors import InputError
from nnunet_mlm.io.volumes import VolumeReader
resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30, 6 * 2**30))
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        VolumeReader.open(path).read_voxels()
    except InputError as error:
        print(error)
"""
    *truncated, complete = run_command([sys.executable, "-c", script, tmp_path]).stdout.splitlines()
    assert ["is cut short" in message for message in truncated] == [True] * 7
    assert "more than the available memory" in complete
