"""The label maps that a prior learns from."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from zlib_ng import zlib_ng

from nnunet_mlm.errors import InputError, format_list, map_collecting_errors
from nnunet_mlm.geometry.boxes import compute_bounding_box, compute_label_boxes
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.volume import Volume, subsample
from nnunet_mlm.io.discovery import find_masks, list_volume_files
from nnunet_mlm.io.files import read_json
from nnunet_mlm.io.header_labels import check_header_labels
from nnunet_mlm.io.organ_files import find_case_subdirectories, holds_organ_files, merge_organ_files
from nnunet_mlm.io.volumes import VolumeReader, find_most_common_orientation
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.runtime.progress import track_progress

_logger = logging.getLogger(__name__)
UNLABELED = -1
_MAX_SIZE_VOXELS = 160
_COMPRESSION_LEVEL = 2


@dataclass(frozen=True)
class Mask:
    """One training label map, cropped to its foreground."""

    compressed: bytes
    """Compressed, so that a thousand masks take no more memory than the network does."""
    grid: Grid
    scan_grid: Grid
    """The whole scan. What lies outside is unknown."""

    @classmethod
    def from_label_map(cls, labels: np.ndarray, grid: Grid, label_set: LabelSet) -> "Mask":
        """Crop and compress `labels` (of shape `grid.shape`), subsampled to the resolution that a prior can use."""
        value_mapping = {
            value: [*label_set.organs].index(name) + 1
            for value, name in label_set.organs_by_value.items()
            if name in label_set.organs
        }
        if label_set.ignore is not None:
            value_mapping[label_set.ignore] = UNLABELED
        box = compute_bounding_box(labels > 0)
        strides = -(-np.array(labels[box].shape) // _MAX_SIZE_VOXELS)
        subsampled, subsampled_grid = subsample(labels[box], grid.crop(box), strides)
        return cls(_compress(remap_labels(subsampled, value_mapping)), subsampled_grid, grid)

    @property
    def labels(self) -> Volume:
        """Shape (1, X, Y, Z), with the organs numbered from 1 in the prior's order. Voxels can be `UNLABELED`."""
        voxels = torch.frombuffer(bytearray(zlib_ng.decompress(self.compressed)), dtype=torch.int16)
        return Volume(voxels.view(1, *self.grid.shape), self.grid)

    @cached_property
    def has_unlabeled_voxels(self) -> bool:
        """Whether any voxel has the dataset's ignore label."""
        return bool(self.labels.data.min() == UNLABELED)

    @cached_property
    def foreground_grid(self) -> Grid:
        """The grid of the organs' bounding box."""
        return self.grid.crop(compute_bounding_box(self.labels.data[0].numpy() > 0))

    def get_organ(self, index: int) -> np.ndarray:
        """Return the boolean mask of the prior's organ `index`, of shape `grid.shape`."""
        return self.labels.data[0].numpy() == index + 1


def find_present_organs(masks: list[Mask]) -> list[int]:
    """Return the sorted indices of the organs that occur in any of `masks`."""
    return sorted({label - 1 for mask in masks for label in compute_label_boxes(mask.labels.data[0].numpy())})


def remap_labels(labels: np.ndarray, value_mapping: Mapping[int, int]) -> np.ndarray:
    """Return `labels` as int16 with `value_mapping` applied. Unmapped values become background."""
    table = np.zeros(max(int(labels.max()), *value_mapping, 0) + 1, np.int16)
    table[list(value_mapping)] = list(value_mapping.values())
    return np.ascontiguousarray(table[labels])


def drop_unused_organs(labels: LabelSet, masks: dict[str, Mask]) -> tuple[LabelSet, dict[str, Mask]]:
    """Remove the organs that occur in none of `masks`, as nnU-Net allows, and renumber the others."""
    names, present = list(labels.organs), find_present_organs(list(masks.values()))
    if len(present) in (0, len(names)):
        return labels, masks
    organs = {names[index]: labels.organs[names[index]] for index in present}
    _logger.warning("Left out, since no mask holds them: %s", format_list([*filter(lambda n: n not in organs, names)]))
    value_mapping = {index + 1: value for value, index in enumerate(present, 1)}

    def renumber(mask: Mask) -> Mask:
        voxels = mask.labels.data[0].numpy()
        renumbered = np.where(voxels == UNLABELED, voxels, remap_labels(voxels.clip(min=0), value_mapping))
        return replace(mask, compressed=_compress(renumbered))

    return replace(labels, organs=organs), {name: renumber(mask) for name, mask in masks.items()}


def _compress(labels: np.ndarray) -> bytes:
    return zlib_ng.compress(labels.data, _COMPRESSION_LEVEL)


@dataclass(frozen=True)
class MaskDataset:
    """The labels of a raw dataset."""

    files: dict[str, Path]
    labels: LabelSet
    dataset_json: dict[str, Any]
    dataset_labels: LabelSet
    """As `dataset.json` lists them. Fine-tuning replaces `labels` with the prior's order."""

    @classmethod
    def find(cls, dataset: Path) -> "MaskDataset":
        """List the masks of the raw nnU-Net dataset `dataset`, and validate their headers and its `dataset.json`."""
        directory, path = dataset / "labelsTr", dataset / "dataset.json"
        if not directory.exists() and list_volume_files(dataset):
            directory = dataset
        dataset_json = read_json(path) if path.exists() else None
        known_names = [*LabelSet.from_dataset_json(dataset_json, path).organs] if dataset_json else []
        organ_files = find_case_subdirectories(directory if directory.is_dir() else dataset, known_names)
        files = {} if organ_files else find_masks(directory)
        if files and holds_organ_files(files, known_names):
            organ_files = {dataset.resolve().name: files}
        if not (files or organ_files):
            raise InputError(f"{directory} holds no masks. Give a directory with dataset.json and labelsTr.")
        if organ_files and dataset_json is None:
            names = sorted({name for case_files in organ_files.values() for name in case_files})
            dataset_json = {"labels": {name: value for value, name in enumerate(["background", *names])}}
        dataset_json = dataset_json or read_json(path)
        labels = LabelSet.from_dataset_json(dataset_json, path)
        if organ_files:
            cases = track_progress(organ_files.values(), "Merging organ files")
            merged = map_collecting_errors(lambda case_files: merge_organ_files(case_files, labels), cases)
            files = dict(zip(organ_files, merged, strict=True))
        map_collecting_errors(VolumeReader.open, files.values())
        return cls(files, labels, dataset_json, labels)

    def read_voxels(self, reader: VolumeReader, axes: str | None = None) -> np.ndarray:
        """Read a mask under the values of `dataset.json`. Refuse one with unnamed values or a conflicting header."""
        voxels = reader.read_labels(axes)
        values = compute_label_boxes(voxels).keys()
        check_header_labels(reader, self.dataset_labels, values)
        replacements = self.dataset_labels.resolve_values(reader.path, values)
        return remap_labels(voxels, replacements) if replacements else voxels

    @property
    def orientation(self) -> str:
        """The most common axis orientation of the files."""
        return find_most_common_orientation(self.files.values())

    def read(self) -> dict[str, Mask]:
        """Read the masks that hold an organ, by case name. The errors of all files are reported together."""

        def read_file(path: Path) -> Mask:
            reader = VolumeReader.open(path)
            return Mask.from_label_map(self.read_voxels(reader), reader.grid, self.labels)

        masks = map_collecting_errors(read_file, track_progress(list(self.files.values()), "Reading masks"))
        nonempty = {name: mask for name, mask in zip(self.files, masks, strict=True) if mask.labels.data.max() > 0}
        if not nonempty:
            raise InputError(
                f"{next(iter(self.files.values()))} is empty, like every mask beside it: none holds one of the labels "
                f"{sorted(self.labels.organs_by_value)}. Correct dataset.json."
            )
        if empty := [name for name in self.files if name not in nonempty]:
            _logger.info("Skipping the masks that hold no organ: %s", format_list(empty))
        return nonempty
