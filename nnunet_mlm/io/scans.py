"""Finds each case's channel files in a directory of scans, and checks that they can be trained on."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from nnunet_mlm.errors import InputError, format_list, map_collecting_errors
from nnunet_mlm.io.conversion import convert_volume, resample_channel
from nnunet_mlm.io.dicom import find_series, is_dicom
from nnunet_mlm.io.discovery import list_images, list_volume_files, require_volumes, split_extension
from nnunet_mlm.io.volumes import VolumeReader

_logger = logging.getLogger(__name__)
_CHANNEL_SUFFIX = re.compile(r"(?:^|_)(\d{4})$")
_CHANNEL_SPACING_TOLERANCE = 1e-5  # The most that nnU-Net's reader accepts.
# In Hounsfield units, air and fat are far below zero. A magnitude MR image has almost no such voxels.
_CT_LOW_INTENSITY_HU = -80
_MIN_CT_LOW_INTENSITY_FRACTION = 0.05


def find_scans(directory: Path) -> dict[str, list[Path]]:
    """Return each case's files in channel order, by case name. A case's channels are on the first one's grid.

    `directory` holds volumes, or DICOM series, or a subdirectory for each case.
    """
    images = [] if list_volume_files(directory) else list_images(directory)
    if images and all(path.parent != directory for path in images):
        cases = _find_subdirectory_cases(directory, images)
    elif images and all(path.parent == directory and is_dicom(path) for path in images):
        cases = _find_dicom_cases(directory, images)
    else:
        cases = _find_file_cases(directory)
    # nnU-Net would store the scan `a_seg` under the name that it reserves for the mask of `a`.
    if conflicting_case := next((case for case in cases if f"{case}_seg" in cases), None):
        mask_path = cases[f"{conflicting_case}_seg"][0]
        raise InputError(f"{mask_path} looks like the mask of {conflicting_case}. Keep only scans in {directory}.")
    return dict(zip(cases, map_collecting_errors(_align_channels, cases.values()), strict=True))


def _find_file_cases(directory: Path) -> dict[str, list[Path]]:
    files, cases = require_volumes(directory, "scans"), defaultdict(list)
    for stem, path in files.items():
        # Without a `patient_0000`, the number in `patient_0007` belongs to the case name and is not a channel index.
        case = re.sub(r"_\d{4}$", "", stem)
        cases[case if f"{case}_0000" in files else stem].append(path)
    return cases


def _find_dicom_cases(directory: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Name a single series after `directory`, and several after their series numbers."""
    all_series, name = find_series(files), directory.resolve().name
    cases = {name if len(all_series) == 1 else f"{name}_series{series.number}": series for series in all_series}
    if not cases or len(cases) < len(all_series):
        cause = "DICOM series with the same number" if cases else "no 3D DICOM series"
        raise InputError(f"{directory} holds {cause}. Give a directory with one subdirectory for each scan.")
    return {case: [series.convert(directory / f"{case}.nii.gz")] for case, series in cases.items()}


def _find_subdirectory_cases(directory: Path, images: list[Path]) -> dict[str, list[Path]]:
    images_by_case = defaultdict(list)
    for path in images:
        images_by_case[path.relative_to(directory).parts[0]].append(path)
    if "imagesTr" in images_by_case:
        raise InputError(f"{directory} is a dataset, not a directory of scans. Give {directory / 'imagesTr'}.")
    files = map_collecting_errors(lambda case: _find_channels(directory / case, images_by_case[case]), images_by_case)
    return dict(zip(images_by_case, files, strict=True))


def _find_channels(directory: Path, images: list[Path]) -> list[Path]:
    """Return the one scan in a case's `directory`, or its channels if their names are numbered."""
    dicom_files = set(filter(is_dicom, images))
    volumes = [path for path in images if path not in dicom_files]
    if unsupported := [path for path in volumes if not split_extension(path)[1]]:
        raise InputError(f"{unsupported[0]} is in an unsupported format. Convert it to .nii.gz, or move it.")
    all_series = find_series(sorted(dicom_files))
    stems = [*(split_extension(path)[0] for path in volumes), *(series.paths[0].parent.name for series in all_series)]
    suffixes = [match[1] if (match := _CHANNEL_SUFFIX.search(stem)) else "" for stem in stems]
    if len(stems) != 1 and sorted(suffixes) != [f"{channel:04}" for channel in range(max(1, len(stems)))]:
        names = [*(str(path.relative_to(directory)) for path in volumes), *(each.description for each in all_series)]
        raise InputError(
            f"{directory} must hold one scan, and holds: {format_list(names) or 'none'}. Keep one, or for several "
            "channels end the names of their files or DICOM directories in _0000, _0001 and so on."
        )
    paths = list(map(convert_volume, volumes))
    paths += [series.convert(series.paths[0].parent / f"{series.paths[0].parent.name}.nii.gz") for series in all_series]
    return [path for _, path in sorted(zip(suffixes, paths, strict=True))]


def _align_channels(paths: list[Path]) -> list[Path]:
    first, *others = paths
    return [first, *(_align_channel(path, VolumeReader.open(first)) for path in others)]


def _align_channel(path: Path, reference: VolumeReader) -> Path:
    reader = VolumeReader.open(path)
    if reader.has_same_sampling(reference, _CHANNEL_SPACING_TOLERANCE):
        # If only the positions differ, one header may be wrong, and stock nnU-Net would stack the voxels as they are.
        reader.check_same_grid(reference)
        return path
    _logger.info("Resampling %s onto the grid of %s.", path, reference.path.name)
    return resample_channel(path, reference)


def inspect_scan(files: list[Path], channels: int) -> list[bool | None]:
    """Validate one scan for training.

    Args:
        files: The scan's files, in channel order.
        channels: The model's input channel count.

    Returns:
        For each channel, whether its intensities look like Hounsfield units. None if it is constant, as a
        placeholder for a missing sequence is.
    """
    stems = [split_extension(path)[0] for path in files]
    expected_suffixes = [f"{index:04}" for index in range(channels)]
    if len(files) != channels or (channels > 1 and [stem[-4:] for stem in stems] != expected_suffixes):
        case = stems[0].removesuffix("_0000")
        raise InputError(
            f"{files[0].parent}: case {case} has {', '.join(path.name for path in files)}, but the model takes "
            f"{channels} channel(s). Give one file per channel, named {case}_0000, {case}_0001 and so on."
        )
    readers = [VolumeReader.open(path) for path in files]
    is_ct = map_collecting_errors(_inspect_channel, readers)
    if all(flag is None for flag in is_ct):
        value = readers[0].read_voxels().flat[0]
        raise InputError(f"{files[0]} holds only the value {value}. Remove it, or export it again.")
    return is_ct


def _inspect_channel(reader: VolumeReader) -> bool | None:
    voxels = reader.read_finite_voxels()
    if voxels.min() == voxels.max():
        return None
    return bool((voxels[::2, ::2, ::2] < _CT_LOW_INTENSITY_HU).mean() > _MIN_CT_LOW_INTENSITY_FRACTION)
