"""Parses `--labels` and `--organ-map`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnunet_mlm.config.parsing import read_json
from nnunet_mlm.errors import InputError
from nnunet_mlm.labels.label_set import UNNAMED_KEY, LabelSet, parse_label_values, parse_skip_option

LabelsOption = str | Path | Mapping[str, int | Sequence[int] | str]
"""A value of `--labels`."""


def parse_labels_option(labels: LabelsOption | None) -> LabelSet | None:
    """Parse `--labels`: a `dataset.json`, a JSON file of only its labels, or text such as `liver=1,kidney=2`."""
    if labels is None:
        return None
    if isinstance(labels, Mapping):
        return _parse_label_pairs(list(labels.items()))
    if "=" in str(labels) and not Path(labels).exists():
        texts = str(labels).split(",")
        return _parse_label_pairs([pair for text in texts for pair in parse_pairs([text], "--labels").items()])
    content = read_json(Path(labels))
    return LabelSet.from_dataset_json(
        content if isinstance(content, dict) and "labels" in content else {"labels": content}, Path(labels)
    )


def _parse_label_pairs(pairs: list[tuple[str, Any]]) -> LabelSet:
    option = Path("--labels")
    skip_unnamed = parse_skip_option(dict(pairs), UNNAMED_KEY, option)
    pairs = [(str(value), name) if name.isdecimal() else (name, value) for name, value in pairs if name != UNNAMED_KEY]
    labels = LabelSet.from_pairs(
        ((name, label_value) for name, value in pairs for label_value in parse_label_values(name, value, option)),
        str(option),
    )
    if not labels.organs:
        raise InputError("--labels lists no organ. Give names and values, as in --labels liver=1,spleen=2.")
    return replace(labels, skip_unnamed=skip_unnamed)


def parse_organ_map(texts: Iterable[str]) -> dict[str, str]:
    """Parse `--organ-map`. Pairs are symmetric, so one whose first name is already a key is stored reversed."""
    aliases: dict[str, str] = {}
    for text in texts:
        ((first, second),) = parse_pairs([text], "--organ-map").items()
        if first == second and first in aliases:  # This pair cannot be reversed, so the stored one is.
            second = aliases.pop(first)
            aliases[first] = first
        if aliases.setdefault(first, second) != second and aliases.setdefault(second, first) != first:
            raise InputError(f"--organ-map: both names of {text!r} already start a pair. Reverse one of those pairs.")
    return aliases


def parse_pairs(texts: Iterable[str], option: str) -> dict[str, str]:
    """Parse `NAME=VALUE` strings with unique names. `option` names the flag in error messages."""
    pairs = {}
    for text in texts:
        name, _, value = (field.strip() for field in text.partition("="))
        if not name or not value or name in pairs:
            raise InputError(f"{option}: {text!r} is not NAME=VALUE with a unique name. Correct it.")
        pairs[name] = value
    return pairs
