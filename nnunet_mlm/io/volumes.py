"""Reads one volume, and refuses damaged data and implausible or inconsistent headers."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk
from zlib_ng import gzip_ng, zlib_ng

from nnunet_mlm.errors import InputError
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.orientation import compute_reordering, get_array_axes, get_orientation
from nnunet_mlm.io.files import write_atomically
from nnunet_mlm.io.voxel_storage import VoxelStorage, read_to_end
from nnunet_mlm.runtime.environment import override_environment

MAX_VOXELS = 2**30
_EXTENT_RANGE_MM = (2, 5000)  # Bounds on a scan's largest extent.
_MAX_SHEAR = 0.02
_MAX_VOXEL_OFFSET = 0.25  # Between two grids that count as equal. Under 0.5, resampling would change no voxel.
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0])
_MAX_SFORM_ROTATION_DEGREES = 45  # From the qform. Beyond it, the two name different anatomical axes.
_MAX_SFORM_SPACING_ERROR = 0.01
_MAX_UNVERIFIED_BYTES = 2**30  # A NIfTI stream that declares more is verified before its array is allocated.
_MILLIMETERS_PER_NIFTI_UNIT = {1: 1e3, 3: 1e-3}
_NIFTI_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z", "srow_x", "srow_y", "srow_z"),
)
_PERMISSIVE_VARIABLE = "ITK_NIFTI_SFORM_PERMISSIVE"
_MAX_LABEL = 2**15 - 1
_MAX_LABEL_ROUNDING_ERROR = 0.01
_DEFAULT_SPACING_TOLERANCE = 1e-3
_MAX_ALIGNMENT_DIFFERENCE_VOXELS = 1  # Between resampling by the qforms and by the sforms.
_NIFTI_SPATIAL_UNIT_MASK = 0b111
_GZIP_LEVEL = 2
READ_ERRORS: Any = (
    *(RuntimeError, OSError, EOFError, ValueError, zlib_ng.error),
    *(nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError),
)


def accept_rounded_sforms() -> AbstractContextManager[None]:
    """Within this context, ITK reads a NIfTI header that is a rounding error from orthonormal.

    It sets an environment variable, so enter it before starting threads that read.
    """
    return override_environment({} if _PERMISSIVE_VARIABLE in os.environ else {_PERMISSIVE_VARIABLE: "1"})


@dataclass(frozen=True)
class VolumeReader:
    """A volume file with a validated header. Voxels are read on demand, in SimpleITK's (z, y, x) order by default."""

    path: Path
    itk_reader: sitk.ImageFileReader

    @classmethod
    def open(cls, path: Path) -> "VolumeReader":
        """Read and validate the header of `path`. Raises `InputError` if it is unreadable, invalid or over a limit."""
        itk_reader = sitk.ImageFileReader()
        itk_reader.SetFileName(str(path))
        shows_warnings = itk_reader.GetGlobalWarningDisplay()
        itk_reader.GlobalWarningDisplayOff()  # ITK would warn about a rounded sform on every read.
        try:
            with accept_rounded_sforms():
                itk_reader.ReadImageInformation()
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"{path} cannot be read ({cause}). Export or copy it again.") from None
        finally:
            itk_reader.SetGlobalWarningDisplay(shows_warnings)
        reader = cls(path, itk_reader)
        reader._check_header()
        return reader

    def _check_header(self) -> None:
        path, size, spacing = self.path, self.itk_reader.GetSize(), self.itk_reader.GetSpacing()
        if len(size) != 3 or self.itk_reader.GetNumberOfComponents() != 1:
            raise InputError(f"{path} is not a 3D volume with one value per voxel. Save each channel as a 3D file.")
        if np.prod(size, dtype=float) > MAX_VOXELS:
            raise InputError(f"{path} has {size} voxels, over the limit of {MAX_VOXELS:,}. Crop it.")
        if not _EXTENT_RANGE_MM[0] < np.multiply(size, spacing).max() < _EXTENT_RANGE_MM[1]:
            raise self.build_spacing_error()
        self._check_geometry()
        VoxelStorage.locate(path, self.itk_reader).check_file_size()

    def _check_geometry(self) -> None:
        itk_grid, sform_grid = self.world_grid, self._sform_grid
        for grid in (itk_grid, sform_grid):
            if not (np.isfinite(grid.basis).all() and np.isfinite(grid.center).all() and grid.spacing.all()):
                raise InputError(f"{self.path} has a singular or non-finite origin or direction. Correct its header.")
            directions = grid.basis / grid.spacing
            if (shear := np.abs(directions.T @ directions - np.eye(3)).max()) > _MAX_SHEAR:
                raise InputError(
                    f"{self.path} is sheared by {shear:.2g}, as by a tilted gantry; the limit is {_MAX_SHEAR}. "
                    "Resample it to a rectangular grid."
                )
        if not np.allclose(sform_grid.spacing, itk_grid.spacing, rtol=_MAX_SFORM_SPACING_ERROR):
            sform, pixdim = (grid.spacing[::-1].round(4).tolist() for grid in (sform_grid, itk_grid))
            raise InputError(
                f"{self.path} has conflicting spacings: {sform} in its sform and {pixdim} in its pixdim. "
                "Set both to the correct one."
            )
        cosines = (sform_grid.basis * itk_grid.basis).sum(0) / (sform_grid.spacing * itk_grid.spacing)
        if (degrees := np.degrees(np.arccos(cosines.clip(-1, 1))).max()) > _MAX_SFORM_ROTATION_DEGREES:
            raise InputError(
                f"{self.path} has conflicting orientations: an axis differs by {degrees:.0f} degrees between its "
                "qform and its sform. Set both to the correct one, as with nibabel's set_qform and set_sform."
            )

    def build_spacing_error(self) -> InputError:
        """Build the error for a spacing that is implausible in millimeters."""
        spacing = " x ".join(f"{value:.3g}" for value in self.itk_reader.GetSpacing())
        return InputError(
            f"{self.path} has a spacing of {spacing}, which cannot be millimeters: its longest side would be "
            f"{self.grid.extent.max():.3g} mm. Correct the spacing in its header."
        )

    @property
    def is_nifti(self) -> bool:
        """Whether the file has a NIfTI extension."""
        return self.path.name.lower().endswith((".nii", ".nii.gz"))

    @property
    def orientation(self) -> str:
        """The nearest orientation code of the file's (x, y, z) axes, such as "LPS"."""
        return get_orientation(self.itk_reader.GetDirection())

    @property
    def axes(self) -> str:
        """The orientation code in array order, such as "SPL"."""
        return get_array_axes(self.orientation)

    @property
    def grid(self) -> Grid:
        """The array's grid, axis-aligned and centered on zero."""
        return Grid.create_axis_aligned(self.itk_reader.GetSize()[::-1], self.itk_reader.GetSpacing()[::-1], self.axes)

    @property
    def world_grid(self) -> Grid:
        """The array's grid in the header's world coordinates (RAS). `grid` is axis-aligned and centered on zero."""
        basis = np.reshape(self.itk_reader.GetDirection(), (3, 3)) * self.itk_reader.GetSpacing()
        return self._build_grid(_LPS_TO_RAS @ basis, _LPS_TO_RAS @ self.itk_reader.GetOrigin())

    @property
    def _sform_grid(self) -> Grid:
        """`world_grid` as nibabel reads it. ITK ignores an sform's shear, and often prefers the qform."""
        if not self.is_nifti or self.itk_reader.GetMetaData("sform_code") == "0":
            return self.world_grid
        sform = np.array([self.itk_reader.GetMetaData(f"srow_{row}").split() for row in "xyz"], float)
        sform *= _MILLIMETERS_PER_NIFTI_UNIT.get(
            int(self.itk_reader.GetMetaData("xyzt_units")) & _NIFTI_SPATIAL_UNIT_MASK, 1
        )
        return self._build_grid(sform[:, :3], sform[:, 3])

    def _build_grid(self, basis: np.ndarray, origin: np.ndarray) -> Grid:
        size = self.itk_reader.GetSize()
        return Grid(size[::-1], basis[:, ::-1], origin + basis @ (np.array(size) - 1) / 2)

    def has_same_grid(self, other: "VolumeReader") -> bool:
        """Return whether both volumes have the same voxel positions, up to axis order, flips and rounding.

        A mask drawn on a registered NIfTI scan has its qform or its sform, depending on the tool. Either suffices.
        """
        for grid, expected in ((self.world_grid, other.world_grid), (self._sform_grid, other._sform_grid)):
            reoriented = grid.reorient(self.axes, other.axes)
            if reoriented.shape == expected.shape and _compute_voxel_offset(reoriented, expected) <= _MAX_VOXEL_OFFSET:
                return True
        return False

    def has_same_sampling(self, other: "VolumeReader", tolerance: float = _DEFAULT_SPACING_TOLERANCE) -> bool:
        """Return whether both volumes have the same size, and the same spacing within the relative `tolerance`."""
        grid, expected = self.grid.reorient(self.axes, other.axes), other.grid
        return grid.shape == expected.shape and np.allclose(grid.spacing, expected.spacing, rtol=tolerance)

    def check_same_grid(self, other: "VolumeReader") -> None:
        """Require the same grid in world coordinates."""
        reoriented, expected = self.world_grid.reorient(self.axes, other.axes), other.world_grid
        if not self.has_same_sampling(other):
            raise InputError(f"{self.path} and {other.path} differ in size or spacing. Resample them to one grid.")
        if not self.has_same_grid(other):
            distance = np.linalg.norm(reoriented.get_corners() - expected.get_corners(), axis=1).max()
            raise InputError(
                f"{self.path} and {other.path} differ in origin or direction: corresponding voxels are up to "
                f"{distance:.3g} mm apart. Resample them to one grid, or correct the header that is wrong."
            )

    def resample_labels(self, reference: "VolumeReader") -> np.ndarray:
        """Read the labels on the grid of `reference`, by nearest neighbor in world coordinates.

        Returns:
            An array laid out as `reference.read_labels()`. Voxels outside this volume are 0.

        Raises:
            InputError: No voxel of `reference` is inside this volume, or qform and sform give different results.
        """
        if self.has_same_grid(reference):
            return self.read_labels(reference.axes)
        return self.resample(self.read_labels(), reference, sitk.sitkNearestNeighbor, 0)

    def resample(
        self, voxels: np.ndarray, reference: "VolumeReader", interpolator: int, fill_value: float
    ) -> np.ndarray:
        """Resample `voxels`, laid out as `read_voxels()`, onto the grid of `reference`. See `resample_labels`."""
        itk_indices = self.world_grid.to_indices(reference.world_grid.get_corners())
        sform_indices = self._sform_grid.to_indices(reference._sform_grid.get_corners())
        if np.abs(itk_indices - sform_indices).max() > _MAX_ALIGNMENT_DIFFERENCE_VOXELS:
            raise InputError(
                f"{self.path} and {reference.path} are on different grids, and their qforms and sforms give "
                "different alignments. In each file, set both to the correct one."
            )
        resampled = sitk.GetArrayFromImage(
            sitk.Resample(
                self.create_image(voxels),
                reference.itk_reader.GetSize(),
                interpolator=interpolator,
                outputOrigin=reference.itk_reader.GetOrigin(),
                outputSpacing=reference.itk_reader.GetSpacing(),
                outputDirection=reference.itk_reader.GetDirection(),
                defaultPixelValue=np.nan,
                outputPixelType=sitk.sitkFloat32,
            )
        )
        if np.isnan(resampled).all():
            distance = np.linalg.norm(self.world_grid.center - reference.world_grid.center)
            raise InputError(
                f"{self.path} and {reference.path} do not overlap in world coordinates: their centers are "
                f"{distance:.0f} mm apart. Check that they are the same case, and correct the origin and direction."
            )
        return np.nan_to_num(resampled, copy=False, nan=fill_value).astype(voxels.dtype, copy=False)

    def create_image(self, voxels: np.ndarray) -> sitk.Image:
        """Return `voxels`, laid out as `read_voxels()`, with this file's geometry."""
        image = sitk.GetImageFromArray(voxels)
        image.SetSpacing(self.itk_reader.GetSpacing())
        image.SetOrigin(self.itk_reader.GetOrigin())
        image.SetDirection(self.itk_reader.GetDirection())
        return image

    def read_voxels(self, axes: str | None = None) -> np.ndarray:
        """Read the voxels as a 3D array.

        Args:
            axes: The result's axis directions. None keeps `self.axes`, the layout that SimpleITK returns.

        Raises:
            InputError: If the data is truncated, damaged or larger than the available memory.
        """
        storage = VoxelStorage.locate(self.path, self.itk_reader)
        try:
            if not self.is_nifti or storage.expected_bytes > _MAX_UNVERIFIED_BYTES:
                storage.verify_stream()
            # ITK reads the missing end of a truncated NIfTI file as zeros, and NaN too. nibabel does neither.
            if self.is_nifti:
                image_class = type(self._load_nifti())
                with open_stream(self.path, "rb") as stream:
                    image = image_class.from_file_map(image_class.make_file_map({"image": stream}), mmap=False)
                    stored = np.asanyarray(image.dataobj).reshape(self.itk_reader.GetSize(), order="F").T
                    if storage.compression:
                        read_to_end(stream)
            else:
                stored = sitk.GetArrayFromImage(self.itk_reader.Execute())
        except (MemoryError, *READ_ERRORS) as error:
            if isinstance(error, MemoryError) or "Failed to allocate memory" in str(error):
                raise InputError(
                    f"{self.path} has {storage.expected_bytes:,} bytes of voxels, more than the available memory. "
                    "Crop it, or save it with a smaller data type."
                ) from None
            raise InputError(f"{self.path} is cut short or damaged. Export or copy it again.") from None
        order, flips = compute_reordering(self.axes, axes or self.axes)
        return np.flip(stored.transpose(order), tuple(flips))

    def read_finite_voxels(self, axes: str | None = None) -> np.ndarray:
        """Like `read_voxels`, but refuse NaN and infinite values."""
        voxels = self.read_voxels(axes)
        if not np.isfinite([voxels.min(), voxels.max()]).all():
            raise InputError(f"{self.path} holds NaN or infinite values. Replace them with the background's value.")
        return voxels

    def _load_nifti(self) -> Any:
        return nibabel.load(self.path, mmap=False)

    def read_labels(self, axes: str | None = None) -> np.ndarray:
        """Like `read_voxels`, but require a label map. Returns contiguous uint8 if the values fit, else int16."""
        labels = self.read_voxels(axes)
        if labels.dtype != np.uint8:
            rounded = labels.round() if labels.dtype.kind == "f" else labels
            has_fractions = rounded is not labels and not np.abs(labels - rounded).max() <= _MAX_LABEL_ROUNDING_ERROR
            if has_fractions or rounded.min() < 0 or rounded.max() > _MAX_LABEL:
                raise InputError(
                    f"{self.path} holds values that are not whole numbers from 0 to {_MAX_LABEL}. Give a label map."
                )
            labels = rounded.astype(np.uint8 if rounded.max() <= np.iinfo(np.uint8).max else np.int16)
        return np.require(labels, requirements=["C", "W"])

    def read_nifti_geometry(self) -> dict[str, Any]:
        """Return the header fields for `write_nifti_geometry`, as JSON values. Empty for other formats."""
        if not self.is_nifti:
            return {}
        header = self._load_nifti().header
        return {name: header[name].tolist() for name in _NIFTI_GEOMETRY_FIELDS}

    def write_with_header(self, labels: np.ndarray, path: Path) -> None:
        """Write `labels`, laid out as `read_labels()`, to `path` with this file's header and data type."""
        with write_atomically(path) as staging:
            if self.is_nifti:
                original = self._load_nifti()
                voxels = labels.T.astype(original.get_data_dtype(), copy=False).reshape(original.shape, order="F")
                with open_stream(staging, "wb") as stream:
                    type(original)(voxels, None, original.header).to_stream(stream)
                return
            image = sitk.Cast(self.create_image(labels), self.itk_reader.GetPixelID())
            for key in self.itk_reader.GetMetaDataKeys():
                image.SetMetaData(key, self.itk_reader.GetMetaData(key))
            sitk.WriteImage(image, staging, useCompression=True)


def write_nifti_geometry(path: Path, geometry: dict[str, Any]) -> None:
    """Give a NIfTI file that ITK wrote the qform and sform of its input. ITK writes one of them into both.

    Args:
        path: An output that is stored in its input's orientation. Other formats are left unchanged.
        geometry: The input's `VolumeReader.read_nifti_geometry()`.
    """
    if not geometry or not VolumeReader.open(path).is_nifti:
        return
    with (
        write_atomically(path) as staging,
        open_stream(path, "rb") as source,
        open_stream(staging, "wb") as destination,
    ):
        header = nibabel.Nifti1Header(source.read(nibabel.Nifti1Header.sizeof_hdr))
        for name, value in geometry.items():
            header[name] = value
        destination.write(header.binaryblock)
        shutil.copyfileobj(source, destination)


def open_stream(path: Path, mode: str) -> Any:
    """Open a binary file, through gzip if its name ends in `.gz`."""
    if path.suffix.lower() != ".gz":
        return path.open(mode)
    # zlib-ng is ten times as fast on masks as the zlib that nibabel would use.
    return gzip_ng.GzipFile(path, mode, compresslevel=_GZIP_LEVEL, mtime=0)


def _compute_voxel_offset(grid: Grid, reference: Grid) -> float:
    """Return the largest offset between corresponding corners along any axis, in voxels of `reference`."""
    return float(np.abs(reference.to_indices(grid.get_corners()) - reference.to_indices(reference.get_corners())).max())


def find_most_common_orientation(paths: Iterable[Path]) -> str:
    """Return the most common orientation code among the volumes at `paths`."""
    return Counter(VolumeReader.open(path).orientation for path in paths).most_common(1)[0][0]
