"""Reads DICOM series with SimpleITK, and refuses those that are not a regular grid."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_mlm.errors import InputError
from nnunet_mlm.io.conversion import convert_once
from nnunet_mlm.io.volumes import MAX_VOXELS

_logger = logging.getLogger(__name__)
_PREAMBLE_BYTES, _MAGIC = 128, b"DICM"
_EXTENSIONS = (".dcm", ".dicom", ".ima")
_SERIES_UID, _SERIES_NUMBER = "0020|000e", "0020|0011"
# The SOP classes of presentation states, raw data and segmentations, reports, documents, and radiotherapy objects.
_OTHER_SOP_CLASS = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.(11|66|88|104|481)(?!\d)")
_FILE_META_BYTES = 320
_INDEX_NAME = "DICOMDIR"
_MIN_SLICE_COUNT = 4  # Localizers have up to three.
_MAX_POSITION_ERROR = 0.1  # Of a slice from a regular grid, in slice spacings.


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file, by its extension or, since many have none, by its preamble."""
    if not (path.is_file() and os.access(path, os.R_OK)) or path.name == _INDEX_NAME:
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in _EXTENSIONS or file.read(_PREAMBLE_BYTES + len(_MAGIC)).endswith(_MAGIC)


@dataclass(frozen=True)
class Series:
    """The headers of one series' files."""

    headers: list[sitk.ImageFileReader]

    @property
    def paths(self) -> list[Path]:
        """The files, in the order of `headers`."""
        return [Path(header.GetFileName()) for header in self.headers]

    @property
    def number(self) -> str:
        """The digits of the SeriesNumber, which can be empty."""
        return "".join(filter(str.isdecimal, _get_tag(self.headers[0], _SERIES_NUMBER)))

    @property
    def description(self) -> str:
        """Identifies the series in a message."""
        return f"series {self.number or 'without a number'} in {self.paths[0].parent}"

    @property
    def slice_count(self) -> int:
        """The number of frames in all files."""
        return sum(header.GetSize()[2] for header in self.headers)

    def convert(self, path: Path) -> Path:
        """Return a temporary NIfTI file that stands for `path`. It has none of the DICOM tags."""
        return convert_once(path, self.paths, self._write_nifti)

    def _write_nifti(self, destination: Path) -> None:
        width, height = self.headers[0].GetSize()[:2]
        if width * height * self.slice_count > MAX_VOXELS:
            raise InputError(f"DICOM {self.description} is over the limit of {MAX_VOXELS:,} voxels. Crop it.")
        files = self._sort_slices() if len(self.headers) > 1 else self.paths[0]
        try:
            # Float, since each slice can have its own rescale slope.
            image = sitk.ReadImage(files, sitk.sitkFloat32, "GDCMImageIO")
        except RuntimeError as error:
            raise _build_read_error(self.paths[0].parent, error) from None
        sitk.WriteImage(image, destination)

    def _sort_slices(self) -> list[Path]:
        """Return the files along the slice normal. SimpleITK would read an irregular series as a regular one."""
        directions = np.array([header.GetDirection() for header in self.headers]).reshape(-1, 3, 3)
        origins = np.array([header.GetOrigin() for header in self.headers])
        normal = directions[0, :, 2]
        order = np.argsort(origins @ normal)
        heights = origins[order] @ normal
        spacing = np.ptp(heights) / (len(heights) - 1)
        expected = origins[order[0]] + np.outer(np.arange(len(order)) * spacing, normal)
        if self.slice_count > len(order) or np.ptp(directions, axis=0).max() > 1e-3 or np.diff(heights).min() == 0:
            cause, fix = "holds several volumes, such as echoes or phases", "Keep the files of one"
        elif np.abs(heights - expected @ normal).max() > _MAX_POSITION_ERROR * spacing:
            cause, fix = "has missing or unevenly spaced slices", "Copy it again, or resample it to a regular grid"
        elif np.linalg.norm(origins[order] - expected, axis=1).max() > min(self.headers[0].GetSpacing()[:2]):
            cause, fix = "is sheared, as by a tilted gantry", "Resample it to a rectangular grid"
        else:
            paths = self.paths
            return [paths[index] for index in order]
        raise InputError(f"DICOM {self.description} {cause}. {fix}.")


def find_series(paths: Iterable[Path]) -> list[Series]:
    """Group DICOM files by series. Localizers and other series of a few slices are skipped, with a log line."""
    headers_by_uid = defaultdict(list)
    for path in filterfalse(_is_other_object, paths):
        header = sitk.ImageFileReader()
        header.SetImageIO("GDCMImageIO")
        header.SetFileName(str(path))
        try:
            header.ReadImageInformation()
        except RuntimeError as error:
            raise _build_read_error(path, error) from None
        headers_by_uid[_get_tag(header, _SERIES_UID)].append(header)
    volumes = []
    for series in map(Series, headers_by_uid.values()):
        if series.slice_count >= _MIN_SLICE_COUNT:
            volumes.append(series)
        else:
            _logger.warning("Skipping DICOM %s: it is not a 3D scan.", series.description)
    return volumes


def _is_other_object(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_OTHER_SOP_CLASS.search(file.read(_FILE_META_BYTES)))


def _get_tag(header: sitk.ImageFileReader, key: str) -> str:
    return header.GetMetaData(key).strip() if header.HasMetaDataKey(key) else ""


def _build_read_error(path: Path, error: RuntimeError) -> InputError:
    cause = str(error).strip().splitlines()[-1]
    return InputError(f"{path} cannot be read as a DICOM image ({cause}). Copy it again, or move it if it is no image.")
