"""Labeled scans, which train beside the pseudo-labels: the source's, the target's or a new organ's."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nnunet_mlm.data.cases import subsample_cases
from nnunet_mlm.data.masks import UNLABELED, MaskDataset, remap_labels
from nnunet_mlm.errors import InputError, format_list, map_collecting_errors
from nnunet_mlm.geometry.boxes import compute_label_boxes
from nnunet_mlm.io.discovery import list_images
from nnunet_mlm.io.files import compute_digest
from nnunet_mlm.io.scans import find_scans, inspect_scan
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.matching import Aliases, group_organs
from nnunet_mlm.nnunet.source_model import SourceModel

MAX_CASE_COUNT = 100


@dataclass(frozen=True)
class LabeledDataset:
    """Up to `MAX_CASE_COUNT` validated cases of a raw dataset, with its labels mapped to the model's."""

    images: dict[str, list[Path]]
    masks: MaskDataset
    value_mapping: dict[int, int]
    """From the dataset's label values to the model's."""
    unlabeled: list[int]
    """The model's labels that the dataset lacks."""
    present_labels: set[int]
    """The model's labels that occur in at least one mask."""
    is_ct: list[bool]
    """Per channel."""

    @classmethod
    def inspect(cls, dataset: Path, source: SourceModel, aliases: Aliases | None = None) -> "LabeledDataset":
        """Validate the source's training dataset. Raises `InputError` if it lacks one of the source's organs."""
        labeled_dataset = cls._read(dataset, MaskDataset.find(dataset), source, aliases)
        original_organs = {name: label for name, label in source.organs.items() if name not in source.new_organs}
        if missing := [name for name, label in original_organs.items() if label in labeled_dataset.unlabeled]:
            raise InputError(
                f"{dataset / 'dataset.json'} lacks {', '.join(missing)}, so replay would let the model forget it. "
                "Give the dataset that the source was trained on."
            )
        return labeled_dataset

    @classmethod
    def inspect_new_organs(
        cls, dataset: Path, source: SourceModel, aliases: Aliases
    ) -> tuple["LabeledDataset", SourceModel]:
        """Validate a dataset with new organs. Return it, and `source` with an added output for each of them."""
        masks = MaskDataset.find(dataset)
        matched_organs = _map_to_model_organs(dataset, masks, source, aliases)
        if not (names := [name for name in masks.labels.organs if name not in matched_organs]):
            raise InputError(f"{source.directory} already has every label of {dataset}. Leave out --new-organs.")
        source = source.add_organs(names)
        labeled_dataset = cls._read(dataset, masks, source, aliases)
        if absent := [name for name in names if source.organs[name] not in labeled_dataset.present_labels]:
            raise InputError(f"No mask of {dataset} holds {', '.join(absent)}. Remove that from its dataset.json.")
        return labeled_dataset, source

    @classmethod
    def inspect_target(
        cls, dataset: Path, scans: dict[str, list[Path]], source: SourceModel, aliases: Aliases
    ) -> "LabeledDataset":
        """Validate masks of target scans. Each belongs to the scan of its name in `imagesTr`, or else in `scans`."""
        masks = MaskDataset.find(dataset)
        images = scans | (find_scans(dataset / "imagesTr") if list_images(dataset / "imagesTr") else {})
        if unmatched := [name for name in masks.files if name not in images]:
            raise InputError(
                f"{dataset} has masks without a scan of their name: {format_list(unmatched)}. "
                f"Name them as the scans, such as {next(iter(scans))}, or add their scans to {dataset / 'imagesTr'}."
            )
        labeled_dataset = cls._read(dataset, masks, source, aliases, images)
        if not labeled_dataset.present_labels - {UNLABELED}:
            raise InputError(
                f"No mask of {dataset} holds one of the model's organs, {format_list(source.organs)}. "
                "Correct its dataset.json, or pair the names with --organ-map."
            )
        return labeled_dataset

    @classmethod
    def _read(
        cls,
        dataset: Path,
        masks: MaskDataset,
        source: SourceModel,
        aliases: Aliases | None,
        images: dict[str, list[Path]] | None = None,
    ) -> "LabeledDataset":
        model_organs = _map_to_model_organs(dataset, masks, source, aliases)
        images = images or find_scans(dataset / "imagesTr")
        names = [name for name in images if name in masks.files]
        if not names:
            raise InputError(
                f"No scan in {dataset / 'imagesTr'} has a mask of its name in labelsTr. Give both the same case name."
            )
        names = list(subsample_cases(names, MAX_CASE_COUNT))

        def inspect_case(name: str) -> tuple[list[bool | None], set[int]]:
            is_ct = inspect_scan(images[name], source.channel_count)
            mask = VolumeReader.open(masks.files[name])
            mask.check_same_grid(VolumeReader.open(images[name][0]))
            return is_ct, set(compute_label_boxes(masks.read_voxels(mask)))

        ct_flags, value_sets = zip(*map_collecting_errors(inspect_case, names), strict=True)
        model_labels = {name: source.organs[organ] for name, organ in model_organs.items()}
        value_mapping = {
            value: model_labels[name] for value, name in masks.labels.organs_by_value.items() if name in model_labels
        }
        if masks.labels.ignore is not None:
            value_mapping[masks.labels.ignore] = UNLABELED
        unlabeled = [label for name, label in source.organs.items() if name not in model_organs.values()]
        present_labels = {value_mapping[value] for value in set().union(*value_sets) if value in value_mapping}
        return cls(
            {name: images[name] for name in names},
            masks,
            value_mapping,
            unlabeled,
            present_labels,
            [False not in flags for flags in zip(*ct_flags, strict=True)],
        )

    def subsample(self, max_count: int) -> "LabeledDataset":
        """Return at most `max_count` evenly spaced cases."""
        return replace(self, images=dict(subsample_cases([*self.images.items()], max_count)))

    @cached_property
    def digest(self) -> str:
        """A digest of the masks and `value_mapping`."""
        return compute_digest((self.masks.files[name] for name in self.images), self.value_mapping)

    def read_labels(self, name: str, axes: str) -> np.ndarray:
        """Read the mask of the case `name` along `axes`, with the model's label values."""
        return remap_labels(self.masks.read_voxels(VolumeReader.open(self.masks.files[name]), axes), self.value_mapping)


def _map_to_model_organs(
    dataset: Path, masks: MaskDataset, source: SourceModel, aliases: Aliases | None
) -> dict[str, str]:
    """Map the dataset's organ names to the model's. Several labels of the dataset can map to one output."""
    groups = group_organs(source.organs, masks.labels.organs, aliases)
    for outputs, names in groups:
        if len(outputs) > 1:
            raise InputError(
                f"--organ-map pairs {' and '.join(names)} of {dataset} with the outputs {' and '.join(outputs)} of "
                f"{source.directory}, and one label cannot train several outputs. Give masks that separate them."
            )
    return {name: outputs[0] for outputs, names in groups for name in names}
