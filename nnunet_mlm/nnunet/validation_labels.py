"""Translates predictions from the source's label values to the target dataset's, which nnU-Net's tools compare."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import read_json
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.labels.matching import Aliases, group_organs
from nnunet_mlm.nnunet.paths import PREPROCESSED, RAW, find_dataset_directory
from nnunet_mlm.nnunet.source_model import MAX_LABEL


@dataclass(frozen=True)
class LabelTranslation:
    """A mapping by organ name from the source's label values to the target's."""

    source: LabelSet
    target: LabelSet
    names: dict[str, str]
    """The target's name for each source organ that it has."""

    @classmethod
    def find(cls, source: LabelSet, dataset_name: str, aliases: Aliases) -> "LabelTranslation":
        """Read the target's labels. Without any that the source has, the translation is the identity."""
        for variable in (RAW, PREPROCESSED):
            directory = find_dataset_directory(variable, dataset_name)
            if directory and _has_organs(path := directory / "dataset.json"):
                target = LabelSet.read(path)
                # Several of the source's organs can be one of the target's, but one cannot be split.
                groups = group_organs(source.organs, target.organs, aliases)
                names = {
                    name: group.other_names[0]
                    for group in groups
                    if len(group.other_names) == 1
                    for name in group.names
                }
                if names and max(target.organs.values()) <= MAX_LABEL:
                    return cls(source, target, names)
                break
        return cls.make_identity(source)

    @classmethod
    def make_identity(cls, labels: LabelSet) -> "LabelTranslation":
        """Return the translation that keeps every value of `labels`."""
        return cls(labels, labels, {name: name for name in labels.organs})

    @property
    def dropped_organs(self) -> list[str]:
        """The source's organs that have no label value in the target, and become background."""
        return [name for name in self.source.organs if name not in self.names]

    def describe_labels(self) -> dict[str, Any]:
        """Return the target's entries for a `dataset.json`."""
        target = self.target
        ignore = {} if target.ignore is None else {"ignore": target.ignore}
        if not target.has_regions:
            return {"labels": {"background": 0} | target.organs | ignore}
        regions = {name: values[0] if len(values) == 1 else values for name, values in target.regions.items()}
        return {"labels": {"background": 0} | regions | ignore, "regions_class_order": target.class_order}

    def translate_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return a uint8 label map of the same shape, with the target's values."""
        table = np.zeros(MAX_LABEL + 1, np.uint8)
        for name, target_name in self.names.items():
            table[self.source.organs[name]] = self.target.organs[target_name]
        return table[labels]

    def translate_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Reorder probabilities of shape (source heads, Z, Y, X) to (target heads, Z, Y, X)."""
        if self.source.has_regions != self.target.has_regions:
            raise InputError(
                "Only one of the source and the target dataset has regions, so the probabilities cannot be saved "
                "under the target's labels. Run again with --val and without --npz."
            )
        if self.source.has_regions:
            translated = np.zeros((len(self.target.regions), *probabilities.shape[1:]), probabilities.dtype)
            for name, channel in zip(self.source.regions, probabilities, strict=True):
                if (target_name := self.names.get(name, name)) in self.target.regions:
                    head = translated[list(self.target.regions).index(target_name)]
                    np.maximum(head, channel, out=head)
            return translated
        values = [0, *self.target.organs.values()]
        translated = np.zeros((len(values), *probabilities.shape[1:]), probabilities.dtype)
        for value, channel in zip(self.translate_labels(np.arange(len(probabilities))), probabilities, strict=True):
            translated[values.index(value)] += channel
        return translated


def _has_organs(path: Path) -> bool:
    return path.is_file() and bool(set(read_json(path).get("labels", ())) - {"background", "ignore", "0"})
