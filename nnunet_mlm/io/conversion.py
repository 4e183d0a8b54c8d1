"""Converts users' volumes to the single-file formats that the rest of the package reads.

The copies lie in a private temporary directory until the process ends. Each has its original's path below that
directory, so an error message about a copy names the original.
"""

import re
import shutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk

from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import compute_digest, write_atomically
from nnunet_mlm.io.volumes import READ_ERRORS, VolumeReader, open_stream

ATTACHED_EXTENSIONS = {".mhd": ".mha", ".nhdr": ".nrrd"}
"""For each format with a detached header, its single-file form."""
_DATA_FILE_FIELD = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:) *(.*?)\s*$\n?", re.MULTILINE | re.IGNORECASE)
_MAX_HEADER_BYTES = 2**20
_NIFTI_2_SIZE_FIELDS = {(540).to_bytes(4, "little"), (540).to_bytes(4, "big")}


@cache
def _get_temporary_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="nnunet-mlm-")


def convert_once(path: Path, inputs: Sequence[Path], write: Callable[[Path], object]) -> Path:
    """Return the temporary file that stands for `path`, and call `write` for it unless `inputs` are unchanged."""
    states = [(str(each.resolve()), each.stat().st_size, each.stat().st_mtime_ns) for each in inputs]
    root, path = Path(_get_temporary_directory().name), path.absolute()
    if path.is_relative_to(root):
        path = Path("/", *path.relative_to(root).parts[1:])
    converted = root.joinpath(compute_digest([], states)[:12], *path.parent.resolve().parts[1:], path.name)
    if not converted.exists():
        with write_atomically(converted) as staging:
            write(staging)
    return converted


def convert_volume(path: Path) -> Path:
    """Return `path`, or a single-file copy if it has a detached header or is NIfTI-2."""
    if extension := ATTACHED_EXTENSIONS.get(path.suffix.lower()):
        header, data_path = _read_detached_header(path)

        def write_attached(destination: Path) -> None:
            with destination.open("wb") as output, data_path.open("rb") as data:
                output.write(header)
                shutil.copyfileobj(data, output)

        return convert_once(path.with_suffix(extension), [path, data_path], write_attached)
    return convert_once(path, [path], lambda copy: _write_nifti_1(path, copy)) if _is_nifti_2(path) else path


def _read_detached_header(path: Path) -> tuple[bytes, Path]:
    """Return the header as it precedes attached voxels, and the path of the data file."""
    with path.open("rb") as file:
        header = file.read(_MAX_HEADER_BYTES).replace(b"\r\n", b"\n")
    match = _DATA_FILE_FIELD.search(header)
    name = Path(match[1].decode(errors="surrogateescape") if match else "")
    if len(name.parts) != 1 or not (data_path := path.parent / name).is_file():
        raise InputError(
            f"{path} must name one data file in its own directory, and names {str(name)!r}. "
            "Restore that file, or save the volume as a single file."
        )
    terminator = b"\nElementDataFile = LOCAL\n" if path.suffix.lower() == ".mhd" else b"\n\n"
    return _DATA_FILE_FIELD.sub(b"", header).rstrip(b"\n") + terminator, data_path


def _is_nifti_2(path: Path) -> bool:
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        return False
    try:
        with open_stream(path, "rb") as file:
            return file.read(4) in _NIFTI_2_SIZE_FIELDS
    except READ_ERRORS:
        return False  # `VolumeReader` reports it.


def _write_nifti_1(path: Path, destination: Path) -> None:
    try:
        image = nibabel.Nifti2Image.from_filename(path)
        with nibabel.imageglobals.LoggingOutputSuppressor():  # nibabel reports the new header size as a fault.
            header = nibabel.Nifti1Header.from_header(image.header)
        proxy: Any = image.dataobj
        header = header.as_byteswapped(image.header.endianness)
        header.set_slope_inter(proxy.slope, proxy.inter)
        header["vox_offset"] = 0
        # The voxels are streamed, so that `VolumeReader` applies its limits before any are allocated.
        with open_stream(path, "rb") as source, open_stream(destination, "wb") as output:
            source.seek(proxy.offset)
            header.write_to(output)
            shutil.copyfileobj(source, output)
    except READ_ERRORS as error:
        raise InputError(f"{path} cannot be read as NIfTI-2 ({error}). Export or copy it again.") from None


def resample_channel(path: Path, reference: VolumeReader) -> Path:
    """Return a copy of the channel `path` on the grid of `reference`, by linear interpolation in world coordinates."""

    def write_resampled(destination: Path) -> None:
        reader = VolumeReader.open(path)
        voxels = reader.read_finite_voxels().astype(np.float32)
        minimum = float(voxels.min())
        resampled = reader.resample(voxels, reference, sitk.sitkLinear, minimum)
        sitk.WriteImage(reference.create_image(resampled), destination)

    return convert_once(path, [path, reference.path], write_resampled)
