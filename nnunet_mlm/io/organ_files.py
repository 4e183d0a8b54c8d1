"""One case stored as a binary mask per organ, as in TotalSegmentator's default output."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_mlm.errors import InputError, format_list, map_collecting_errors
from nnunet_mlm.geometry.boxes import compute_bounding_box, compute_label_boxes
from nnunet_mlm.io.conversion import convert_once
from nnunet_mlm.io.discovery import list_volume_files, require_volumes
from nnunet_mlm.io.files import compute_digest
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.label_set import UNNAMED_KEY, LabelSet
from nnunet_mlm.labels.matching import get_name_words, match_organs

_SIDES = {"left", "right"}
# File names that denote an organ, with or without a side, even if no input lists that organ.
_COMMON_ORGANS = (
    "adrenal_gland,aorta,atrium,bladder,body,brain,brainstem,clavicula,colon,duodenum,esophagus,femur,gallbladder,"
    "heart,hip,hippocampus,humerus,inferior_vena_cava,kidney,liver,lung,lung_lower_lobe,lung_upper_lobe,mandible,"
    "myocardium,pancreas,parotid_gland,prostate,rectum,sacrum,scapula,skull,small_bowel,spinal_cord,spleen,sternum,"
    "stomach,thyroid_gland,trachea,urinary_bladder,uterus,ventricle,vertebrae_C1,vertebrae_L1,vertebrae_T1"
)
_MIN_DISJOINT_FILE_COUNT = 3


def holds_organ_files(files: Mapping[str, Path], known_names: Iterable[str]) -> bool:
    """Return True if `files`, by stem, are the organs of one case and not separate cases.

    That holds if a binary mask is named after an organ, or if the files are disjoint binary masks on one grid and
    have no digits in their names.

    Raises:
        InputError: If the stems combine a case and an organ, as `a_liver` and `a_spleen` do.
    """
    organs = {get_name_words(name) - _SIDES for name in (*known_names, *_COMMON_ORGANS.split(","))} - {frozenset()}
    paths_by_case: dict[frozenset[str], dict[frozenset[str], Path]] = {}
    for stem, path in files.items():
        words = get_name_words(stem)
        if matches := [organ for organ in organs if organ <= words]:
            organ = max(matches, key=lambda match: (len(match), sorted(match)))
            paths_by_case.setdefault(words - organ - _SIDES, {})[words] = path
    if any(_is_binary(VolumeReader.open(path).read_labels()) for path in paths_by_case.pop(frozenset(), {}).values()):
        return True
    for paths in paths_by_case.values():
        if len(paths) > 1 and _are_disjoint_masks(paths.values(), min_count=2):
            first, *others = paths.values()
            raise InputError(
                f"{first} and {format_list([path.name for path in others])} look like the organs of one case. "
                "Merge them into one label map, or save them as CASE/ORGAN.nii.gz."
            )
    if len(files) < _MIN_DISJOINT_FILE_COUNT or any(character.isdigit() for character in "".join(files)):
        return False
    return _are_disjoint_masks(files.values(), _MIN_DISJOINT_FILE_COUNT)


def find_case_subdirectories(directory: Path, known_names: list[str]) -> dict[str, dict[str, Path]]:
    """Return the files of a `CASE/ORGAN.nii.gz` layout by case and organ, or `{}` for any other layout.

    A case's masks can also lie in `CASE/segmentations`, as in TotalSegmentator's dataset.
    """
    if list_volume_files(directory):
        return {}
    subdirectories = {
        path.name: path / "segmentations" if (path / "segmentations").is_dir() else path
        for path in sorted(directory.glob("[!.]*"))
        if path.is_dir()
    }
    if not any(map(list_volume_files, subdirectories.values())):
        return {}
    files = map_collecting_errors(lambda path: require_volumes(path, "masks"), subdirectories.values())
    has_organ_files = any(holds_organ_files(case_files, known_names) for case_files in files)
    return dict(zip(subdirectories, files, strict=True)) if has_organ_files else {}


def merge_organ_files(files: Mapping[str, Path], labels: LabelSet) -> Path:
    """Return a temporary label map with the values of `labels`. Where organs overlap, the smallest is kept."""
    first_reader = VolumeReader.open(next(iter(files.values())))
    values = {name: labels.organs[organ] for name, organ in match_organs(files, labels.organs).items()}
    if not labels.skip_unnamed and (unnamed := [name for name in files if name not in values]):
        raise InputError(
            f"{files[unnamed[0]]} is an organ that {labels.source} does not name. "
            f'Name it there, or add "{UNNAMED_KEY}": "skip" beside "labels" to leave it out.'
        )

    def write_label_map(destination: Path) -> None:
        combined, combined_labels = read_organ_files(files, lambda reader: reader.read_labels(first_reader.axes))
        regions = combined_labels.regions
        sizes = np.bincount(combined[combined > 0], minlength=max(map(max, regions.values())) + 1)
        table = np.zeros(len(sizes), np.int16)
        for name in sorted(values, key=lambda name: -sizes[regions[name]].sum()):
            table[regions[name]] = values[name]
        sitk.WriteImage(first_reader.create_image(table[combined]), destination)

    name = f"merged-{compute_digest([], values)[:8]}.nii.gz"
    return convert_once(first_reader.path.with_name(name), list(files.values()), write_label_map)


def _is_binary(voxels: np.ndarray) -> bool:
    return len(compute_label_boxes(voxels)) <= 1


def _are_disjoint_masks(paths: Iterable[Path], min_count: int) -> bool:
    """Return True if all files are binary, on one grid and disjoint, and at least `min_count` are not empty."""
    try:
        readers = [VolumeReader.open(path) for path in paths]
        if not all(reader.has_same_grid(readers[0]) for reader in readers):
            return False
        union_mask, nonempty_count = np.zeros(readers[0].grid.shape, bool), 0
        for reader in readers:
            voxels = reader.read_labels(readers[0].axes)
            if not _is_binary(voxels) or voxels[union_mask].any():
                return False
            union_mask |= voxels > 0
            nonempty_count += bool(voxels.any())
    except InputError:  # Reading the cases reports all damaged files at once.
        return False
    return nonempty_count >= min_count


def read_organ_files(
    files: Mapping[str, Path], read_voxels: Callable[[VolumeReader], np.ndarray]
) -> tuple[np.ndarray, LabelSet]:
    """Combine binary masks, by organ name, into one label map.

    Each overlap gets a value of its own that belongs to all of its organs, so no organ loses a voxel.

    Args:
        read_voxels: Returns a file's label values. All results must have one layout.
    """
    readers = {name: VolumeReader.open(path) for name, path in files.items()}
    first_reader = next(iter(readers.values()))
    combined: np.ndarray | None = None
    organs_by_value: list[list[str]] = [[]]
    organs = {}
    for name, reader in readers.items():
        if not reader.has_same_grid(first_reader):
            raise _build_mixed_files_error(reader.path, f"is not on the grid of {first_reader.path.name}")
        voxels = read_voxels(reader)
        if not _is_binary(voxels):
            values = format_list(compute_label_boxes(voxels))
            raise _build_mixed_files_error(reader.path, f"holds several values ({values})")
        if combined is None:
            combined = np.zeros(voxels.shape, np.int16)
        box = compute_bounding_box(voxels)
        mask = voxels[box] > 0
        previous_values = combined[box][mask]
        replaced_values = np.union1d(previous_values, [0])
        organs[name] = len(organs_by_value)
        combined[box][mask] = len(organs_by_value) + np.searchsorted(replaced_values, previous_values)
        organs_by_value += [[*organs_by_value[value], name] for value in replaced_values]
    assert combined is not None
    regions = {name: [value for value, names in enumerate(organs_by_value) if name in names] for name in files}
    return combined, LabelSet(organs, regions, source=f"the file names in {first_reader.path.parent}")


def _build_mixed_files_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} {cause}, but {path.parent} is read as one case with a binary mask per organ. "
        "Move that file elsewhere. If the files are separate cases, name none of them after an organ."
    )
