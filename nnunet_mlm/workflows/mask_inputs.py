"""Opens the masks, label names and prior that `score` and `refine` share."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy.ndimage import distance_transform_edt

from nnunet_mlm.errors import InputError, format_list, map_collecting_errors
from nnunet_mlm.geometry.boxes import compute_bounding_box
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.label_set import find_dataset_json
from nnunet_mlm.labels.matching import check_aliases_apply, group_organs, match_organs
from nnunet_mlm.labels.options import LabelsOption, parse_labels_option
from nnunet_mlm.prior.base import ShapePrior
from nnunet_mlm.prior.metadata import PriorMetadata
from nnunet_mlm.prior.serialization import find_prior, load_prior
from nnunet_mlm.runtime.devices import select_device
from nnunet_mlm.workflows.mask_directory import MaskDirectory

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskCase:
    """One label map and the meaning of its values, which can differ from case to case.

    An organ can have several values, as when the prior has `kidney` and the file has a left and a right one. Such an
    organ is only in `value_groups`. To edit it too, edit `case.merge_values()` and write `case.restore_values(edited)`.
    """

    reader: VolumeReader
    labels: np.ndarray
    """The file's own values."""
    organs: dict[str, int]
    """Organ name to label value. An organ with several values has its lowest."""
    label_mapping: dict[int, int]
    """Index of the prior's organ to label value, for organs with one value. It can be empty before `merge_values`."""
    value_groups: dict[int, list[int]] = field(default_factory=dict)
    """Index of the prior's organ to its label values in ascending order, for organs with several values."""

    def merge_values(self) -> "MaskCase":
        """Return the case with each organ under its lowest value, and with every organ in `label_mapping`."""
        if not self.value_groups:
            return self
        labels = self.labels.copy()
        for values in self.value_groups.values():
            labels[np.isin(self.labels, values)] = values[0]
        label_mapping = self.label_mapping | {index: values[0] for index, values in self.value_groups.items()}
        return MaskCase(self.reader, labels, self.organs, dict(sorted(label_mapping.items())))

    def restore_values(self, edited: np.ndarray) -> np.ndarray:
        """Undo `merge_values` on an edited label map.

        A voxel that stays in its organ keeps its value. An added voxel takes the value of the organ's nearest voxel.
        """
        restored = edited.copy() if self.value_groups else edited
        for values in self.value_groups.values():
            before, after = np.isin(self.labels, values), edited == values[0]
            if before.any():
                box = compute_bounding_box(before | after)
                nearest = distance_transform_edt(
                    ~before[box], self.reader.grid.spacing, return_distances=False, return_indices=True
                )
                np.copyto(restored[box], self.labels[box][tuple(nearest)], where=after[box])
        return restored


@dataclass(frozen=True)
class MaskInputs:
    """A prior, a directory of masks, and the match between their organ names."""

    prior: ShapePrior
    directory: MaskDirectory
    matches: dict[int, list[str]]
    """Index of each of the prior's organs that has a shape, to the names that it has in the masks."""

    @classmethod
    def open(
        cls,
        path: Path,
        prior_path: Path,
        labels: LabelsOption | None,
        organ_map: Mapping[str, str],
        device: str | None = None,
    ) -> "MaskInputs":
        """Match the masks' label names to the prior's. `read_case` checks each mask's values."""
        option = parse_labels_option(labels)
        prior = load_prior(find_prior(prior_path)).to(select_device(device))
        metadata = prior.metadata
        directory = MaskDirectory.open(path, [*metadata.names, *organ_map, *organ_map.values()], option)
        map_collecting_errors(lambda case: metadata.check_scale(directory.open_reader(case)), directory.files)
        if option:
            directory = directory.apply_labels(option)
        prior_labels = ",".join(f"{name}={value}" for name, value in metadata.labels.organs.items())
        directory = directory.name_binary_masks(
            metadata.names,
            f"Add a dataset.json, or give --labels. If the values are those of the prior's masks: {prior_labels}",
        )
        check_aliases_apply(organ_map, metadata.names, [directory.names])
        matches = _match_prior_organs(metadata, directory, organ_map)
        if not matches:
            raise metadata.build_no_common_organ_error(directory.names, prior_path, path)
        if unmatched := [name for name in directory.names if not any(name in names for names in matches.values())]:
            _logger.warning("Left out, since the prior has no shape for them: %s", format_list(unmatched))
        return cls(prior, directory, matches)

    @property
    def files(self) -> dict[str, Path]:
        """The mask files, by case."""
        return self.directory.files

    @property
    def dataset_json(self) -> Path | None:
        """The `dataset.json` that names the masks' values. None if there is none, or `--labels` replaces it."""
        path = find_dataset_json(self.directory.path)
        return path if any(labels.source == str(path) for labels in self.directory.labels.values()) else None

    @property
    def organ_names(self) -> dict[int, str]:
        """Index of the prior's organ to its name in results: the masks' own, or the prior's for a union."""
        metadata = self.prior.metadata
        return {index: names[0] if len(names) == 1 else metadata.names[index] for index, names in self.matches.items()}

    def read_case(self, case: str) -> MaskCase:
        """Read one mask, and map the prior's organs to its label values."""
        reader, voxels, labels = self.directory.read_case(case)
        if self.directory.organ_files:  # A file that is not scored, such as a tumor's, takes no voxels from an organ.
            scored = match_organs(labels.regions, [name for names in self.matches.values() for name in names])
            labels = replace(labels, organs={}, regions={name: labels.regions[name] for name in scored})
        organs, label_mapping, value_groups = dict(labels.organs), {}, {}
        for index, organ_name in self.organ_names.items():
            names = match_organs(labels.regions, self.matches[index])
            values = sorted(value for name in names for value in labels.get_exclusive_values(name))
            if values:
                organs = {name: value for name, value in organs.items() if name not in names} | {organ_name: values[0]}
            if len(values) == 1:
                label_mapping[index] = values[0]
            elif values:
                value_groups[index] = values
        organs = dict(sorted(organs.items(), key=lambda item: item[1]))
        return MaskCase(reader, voxels, organs, dict(sorted(label_mapping.items())), value_groups)


def _match_prior_organs(
    metadata: PriorMetadata, directory: MaskDirectory, organ_map: Mapping[str, str]
) -> dict[int, list[str]]:
    names_with_shape = [organ.name for organ in metadata.organs if organ.has_shape]
    groups = group_organs(directory.names, names_with_shape, organ_map)
    for names, prior_names in groups:
        if len(prior_names) > 1:
            raise InputError(
                f"--organ-map pairs {' and '.join(names)} of {directory.path} with the prior's "
                f"{' and '.join(prior_names)}, and one label cannot be split. Train a prior on masks that merge them."
            )
    return {metadata.names.index(prior_names[0]): names for names, prior_names in groups}
