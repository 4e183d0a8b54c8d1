"""A directory of masks, with the meaning of each mask's label values."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nnunet_mlm.errors import InputError, format_list, map_collecting_errors
from nnunet_mlm.geometry.boxes import compute_label_boxes
from nnunet_mlm.io.discovery import require_volumes
from nnunet_mlm.io.header_labels import check_header_labels, read_header_labels
from nnunet_mlm.io.organ_files import find_case_subdirectories, holds_organ_files, read_organ_files
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.label_set import BINARY_VALUES, LabelSet, find_dataset_json, read_directory_labels
from nnunet_mlm.labels.matching import get_name_words

_logger = logging.getLogger(__name__)
_MAX_LISTED_FILES = 5


@dataclass(frozen=True)
class MaskDirectory:
    """The mask files of a directory, and each case's label names."""

    path: Path
    files: dict[str, Path]
    """By case. For a case with one file per organ, the first of them."""
    labels: dict[str, LabelSet]
    """By case, for the cases that have label names."""
    organ_files: dict[str, dict[str, Path]] = field(default_factory=dict)
    """By case and organ, if the directory has one file per organ."""

    @classmethod
    def open(cls, path: Path, known_names: Iterable[str], option: LabelSet | None = None) -> "MaskDirectory":
        """List the cases, and read their names from `dataset.json`, else from each file's header.

        Args:
            known_names: Organ names of the other inputs, which identify a directory with one file per organ.
            option: Names that the caller will pass to `apply_labels`. The directory's own are then not read.
        """
        dataset_labels = None if option else read_directory_labels(path)
        known_names = [*known_names, *(named.organs if (named := option or dataset_labels) else ())]
        organ_files = find_case_subdirectories(path, known_names)
        files = {} if organ_files else require_volumes(path, "masks")
        if files and holds_organ_files(files, known_names):
            organ_files = {path.resolve().name: files}
        if organ_files:
            return cls.from_organ_files(path, organ_files)
        if option or dataset_labels:
            return cls(path, files, dict.fromkeys(files, dataset_labels) if dataset_labels else {})
        header_labels = map_collecting_errors(lambda file: read_header_labels(VolumeReader.open(file)), files.values())
        return cls(path, files, {case: labels for case, labels in zip(files, header_labels, strict=True) if labels})

    @classmethod
    def from_organ_files(cls, path: Path, organ_files: dict[str, dict[str, Path]]) -> "MaskDirectory":
        """Create a directory from files by case and organ. Each case's organs are numbered from 1."""
        files = {case: next(iter(organs.values())) for case, organs in organ_files.items()}
        labels = {
            case: LabelSet.from_pairs(((name, value) for value, name in enumerate(organs, 1)), "its file names")
            for case, organs in organ_files.items()
        }
        return cls(path, files, labels, organ_files)

    @cached_property
    def names(self) -> list[str]:
        """The organs of all cases, each in its first spelling."""
        spellings: dict[frozenset[str], str] = {}
        for name in dict.fromkeys(name for labels in self.labels.values() for name in labels.organs):
            spellings.setdefault(get_name_words(name), name)
        return list(spellings.values())

    @property
    def unnamed_cases(self) -> list[str]:
        """The cases that have no label names."""
        return [case for case in self.files if case not in self.labels]

    def apply_labels(self, option: LabelSet, cases: Iterable[str] | None = None) -> "MaskDirectory":
        """Name the values of `cases`, by default all, as `--labels` does, overriding the files' own names."""
        if self.organ_files:
            raise InputError(
                f"{self.path} holds one file per organ, so its file names are the organ names and --labels cannot "
                "apply. Leave out --labels, and pair other names with --organ-map."
            )
        if cases is None and (path := find_dataset_json(self.path)):
            _logger.warning("%s: using --labels instead of %s", self.path, path)
        option = replace(option, skip_header=True)
        return replace(self, labels=self.labels | dict.fromkeys(self.files if cases is None else cases, option))

    def name_binary_masks(self, candidates: Collection[str], hint: str) -> "MaskDirectory":
        """Name the cases that have no names if only one meaning is possible, and reject them otherwise.

        Args:
            candidates: The organs that such a mask could contain.
            hint: The end of the error message.
        """
        cases = self.unnamed_cases
        if not cases:
            return self
        values = map_collecting_errors(
            lambda case: list(compute_label_boxes(self.open_reader(case).read_labels())), cases
        )
        all_values = set().union(*values)
        is_binary = max(map(len, values)) <= 1 and (len(all_values) <= 1 or all_values == BINARY_VALUES)
        if not is_binary or len(candidates) != 1 or len(self.names) > 1:
            raise InputError(
                f"{self.path} has no dataset.json, and no header names the label values "
                f"({format_list(sorted(all_values)) or 'all 0'}) of "
                f"{format_list([self.files[case].name for case in cases], _MAX_LISTED_FILES)}. {hint}"
            )
        (name,) = self.names or candidates
        _logger.warning("%s: reading binary masks without label names as %s", self.path, name)
        named = {
            case: replace(LabelSet.from_values({name: min(case_values or all_values or [1])}), skip_header=True)
            for case, case_values in zip(cases, values, strict=True)
        }
        return replace(self, labels=self.labels | named)

    def open_reader(self, case: str) -> VolumeReader:
        """Open the case's file, without reading its voxels."""
        return VolumeReader.open(self.files[case])

    def read_case(self, case: str, reference: VolumeReader | None = None) -> tuple[VolumeReader, np.ndarray, LabelSet]:
        """Return the case's reader, label map and names. Reject values that have no name or conflicting names.

        Args:
            reference: The label map is laid out as this file's, and resampled if its grid differs.
        """
        reader = self.open_reader(case)
        target = reference or reader

        def read_voxels(source: VolumeReader) -> np.ndarray:
            return source.read_labels(target.axes) if source.has_same_grid(target) else source.resample_labels(target)

        if self.organ_files:
            return reader, *read_organ_files(self.organ_files[case], read_voxels)
        labels, voxels = self.labels[case], read_voxels(reader)
        values = compute_label_boxes(voxels).keys()
        check_header_labels(reader, labels, values)
        for value in labels.resolve_values(reader.path, values):
            labels = LabelSet.from_values(dict.fromkeys(labels.organs, value))
        return reader, voxels, labels
