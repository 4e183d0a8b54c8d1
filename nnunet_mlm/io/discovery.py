"""Lists the volumes in a user's directory, and refuses entries that would be omitted."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from nnunet_mlm.errors import InputError, format_list, map_collecting_errors
from nnunet_mlm.io.conversion import ATTACHED_EXTENSIONS, convert_volume
from nnunet_mlm.io.dicom import is_dicom

EXTENSIONS = (".nii.gz", ".nii", ".nrrd", ".mha")
_READABLE_EXTENSIONS = (*EXTENSIONS, *ATTACHED_EXTENSIONS)
_UNSUPPORTED_EXTENSIONS = (
    *(".hdr", ".img", ".dcm", ".dicom", ".ima", ".mgh", ".mgz", ".mnc", ".mnc2", ".gipl", ".nia"),
    *(".tif", ".tiff", ".vtk", ".vti", ".par", ".rec", ".brik", ".mif", ".mrc", ".lsm", ".zarr", *_READABLE_EXTENSIONS),
)
_COMPRESSION_EXTENSION = re.compile(r"\.(gz|bz2|xz|zst|zip)$")
_MAX_LISTED_NAMES = 10
_logger = logging.getLogger(__name__)


def split_extension(path: Path) -> tuple[str, str]:
    """Return the stem and the lowercase supported extension of `path`. An unsupported extension stays in the stem."""
    extension = next((extension for extension in _READABLE_EXTENSIONS if path.name.lower().endswith(extension)), "")
    return path.name[: len(path.name) - len(extension)], extension


def list_volume_files(directory: Path) -> list[Path]:
    """List the files in a supported format, sorted and unconverted. It does not validate the directory."""
    return [path for path in _list_entries(directory) if split_extension(path)[1] and path.is_file()]


def _list_entries(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!.]*"))


def _is_image(path: Path) -> bool:
    """Return whether `path` is an image in any format, supported or not."""
    return _COMPRESSION_EXTENSION.sub("", path.name.lower()).endswith(_UNSUPPORTED_EXTENSIONS) or is_dicom(path)


def list_images(directory: Path) -> list[Path]:
    """List the images in any format in `directory` and below it."""
    return list(_walk_images(directory, set()))


def _walk_images(directory: Path, visited: set[Path]) -> Iterator[Path]:
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    for path in _list_entries(directory):
        if path.is_symlink() and not path.exists() and not path.suffix:
            raise InputError(f"{directory} has a broken symbolic link: {path.name}. Restore its target, or remove it.")
        if _is_image(path):
            yield path
        elif path.is_dir():
            yield from _walk_images(path, visited)


def _refuse_omitted_cases(directory: Path, volumes: list[Path]) -> None:
    """Refuse every entry of `directory` that may be a case and is not in `volumes`."""
    stems = {split_extension(path)[0] for path in volumes}
    case_names = stems | {stem.removesuffix("_0000") for stem in stems}
    broken_links, unsupported, subdirectories = [], [], []
    for path in sorted(set(_list_entries(directory)) - set(volumes)):
        if path.is_symlink() and not path.exists():
            if _is_image(path) or not path.suffix:
                broken_links.append(f"{path.name} -> {path.readlink()}")
        elif _is_image(path):
            unsupported.append(path.name)
        elif path.is_dir():
            # Outputs, such as nnU-Net's `postprocessed`, are named after the cases that they derive from.
            has_images = False
            for image in _walk_images(path, {directory.resolve()}):
                if split_extension(image)[0] not in case_names:
                    subdirectories.append(str(image.relative_to(directory)))
                    break
                has_images = True
            else:
                if has_images:
                    _logger.warning("Skipping %s: its volumes have the names of cases in %s.", path, directory)
    problems = (
        (broken_links, "broken symbolic links", "Restore their targets, or remove them."),
        (
            unsupported,
            "images in an unsupported format",
            f"Convert them to one of {', '.join(EXTENSIONS)}, or move them.",
        ),
        (subdirectories, "images in subdirectories", "Give the directory that holds the files, or move them."),
    )
    messages = [
        f"{directory} has {cause}: {format_list(names, _MAX_LISTED_NAMES)}. {fix}"
        for names, cause, fix in problems
        if names
    ]
    if messages:
        raise InputError("\n".join(messages))


def find_masks(directory: Path) -> dict[str, Path]:
    """Return each volume's single-file form by its stem. Refuses a directory with cases that would be omitted."""
    paths = list_volume_files(directory)
    _refuse_omitted_cases(directory, paths)
    paths_by_stem = {split_extension(path)[0]: path for path in paths}

    def check_unique_stem(path: Path) -> None:
        # Given `a.nii.gz`, ITK would even read the voxels of `a.nii`.
        if (duplicate := paths_by_stem[split_extension(path)[0]]) != path:
            raise InputError(f"{path} and {duplicate.name} have one name. Keep one of them.")

    map_collecting_errors(check_unique_stem, paths)
    # The `.seg` of 3D Slicer's `.seg.nrrd` is not part of the case's name.
    cases = [stem if (case := stem.removesuffix(".seg")) in paths_by_stem else case for stem in paths_by_stem]
    return dict(zip(cases, map_collecting_errors(convert_volume, paths_by_stem.values()), strict=True))


def require_volumes(directory: Path, description: str) -> dict[str, Path]:
    """Like `find_masks`, but refuse a directory without volumes. `description` names them in the message."""
    if not (files := find_masks(directory)):
        raise InputError(f"{directory} holds no {description}. Give a directory of {', '.join(EXTENSIONS)} files.")
    return files
