"""Label names and values, as in a `dataset.json`. Datasets assign different values, so organs match by name."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunet_mlm.config.parsing import read_json
from nnunet_mlm.errors import InputError, format_list
from nnunet_mlm.labels.matching import match_organs, normalize_name

BINARY_VALUES = frozenset({1, 255})
"""The foreground values that tools write in a binary mask."""
UNNAMED_KEY, _HEADER_KEY = "unnamed_labels", "header_labels"


@dataclass(frozen=True)
class LabelSet:
    """The organ names and label values of a model or a set of masks."""

    organs: dict[str, int]
    """Sorted by value. A region has the value that nnU-Net writes for it. A union of other regions is left out."""
    regions: dict[str, list[int]]
    """All label values of each organ."""
    ignore: int | None = None
    skip_unnamed: bool = False
    """Whether a mask may hold values that have no name."""
    skip_header: bool = False
    """Whether these names apply even where a mask's header has others."""
    source: str = field(default="", compare=False)
    """Where the names come from, for messages."""

    class_order: list[int] = field(default_factory=list, compare=False)
    """The `regions_class_order` of a `dataset.json` that has regions."""

    @property
    def has_regions(self) -> bool:
        """Whether an organ has several values, so that nnU-Net trains a sigmoid output for each organ."""
        return any(len(values) > 1 for values in self.regions.values())

    @property
    def organs_by_value(self) -> dict[int, str]:
        """The organ of each label value: the last region that lists it, other than a union."""
        names = sorted(self.regions, key=lambda name: name in self.organs)
        return {value: name for name in names for value in self.regions[name]}

    def get_exclusive_values(self, name: str) -> list[int]:
        """Return the values of organ `name` that no later region takes."""
        organs_by_value = {value: organ for organ, value in self.organs.items()} | self.organs_by_value
        return sorted(value for value, organ in organs_by_value.items() if organ == name)

    def get_region_values(self, names: Iterable[str]) -> list[int]:
        """Return all values of the organs `names`, in any spelling. A name that is not listed adds none."""
        return sorted({value for name in match_organs(self.regions, names) for value in self.regions[name]})

    def resolve_values(self, path: Path, values: Collection[int]) -> dict[int, int]:
        """Check that each nonzero value of the mask at `path` has a name.

        Returns:
            `{255: 1}` or `{1: 255}` for a binary mask whose only organ is listed under the other value, else `{}`.
        """
        named_values = {*self.organs_by_value, *self.organs.values(), *filter(None, [self.ignore])}
        unnamed_values = sorted(set(values) - named_values)
        if not unnamed_values or self.skip_unnamed:
            return {}
        if len(named_values) == len(values) == 1 and named_values | set(values) == BINARY_VALUES:
            return {unnamed_values[0]: named_values.pop()}
        if self.source == "--labels":
            fix = f"Name them there, or append ,{UNNAMED_KEY}=skip to leave them out."
        elif self.source.lower().endswith(".json"):
            fix = f'Name them there, or add "{UNNAMED_KEY}": "skip" beside "labels" to leave them out.'
        else:
            fix = "Name all values with --labels."
        raise InputError(
            f"{path} holds label values that {self.source} does not name: {format_list(unnamed_values)}. {fix}"
        )

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[str, int]], source: str) -> "LabelSet":
        """Build labels from (name, value) pairs. A repeated name gives one organ several values."""
        spellings: dict[tuple[str, ...], str] = {}
        organs_by_value: dict[int, str] = {}
        for spelling, value in pairs:
            name = spellings.setdefault(normalize_name(spelling), spelling)
            if value and organs_by_value.setdefault(value, name) != name:
                raise InputError(
                    f"{source} names the value {value} both {organs_by_value[value]} and {name}. Keep one name."
                )
        regions: dict[str, list[int]] = {}
        for value, name in sorted(organs_by_value.items()):
            regions.setdefault(name, []).append(value)
        ignore = regions.pop("ignore", [None])[0]
        return cls({name: values[0] for name, values in regions.items()}, regions, ignore, source=source)

    @classmethod
    def from_values(cls, organs: Mapping[str, int]) -> "LabelSet":
        """Build labels with one value per organ name."""
        return cls(dict(organs), {name: [value] for name, value in organs.items()})

    @classmethod
    def read(cls, path: Path) -> "LabelSet":
        """Read the labels of the `dataset.json` at `path`."""
        return cls.from_dataset_json(read_json(path), path)

    @classmethod
    def from_dataset_json(cls, dataset_json: Any, path: Path) -> "LabelSet":
        """Parse the content of a `dataset.json`, in nnU-Net v2 or v1 form. `path` names it in error messages."""
        labels = dataset_json.get("labels") if isinstance(dataset_json, dict) else None
        if not isinstance(labels, dict):
            raise InputError(f'{path} has no "labels". Add them, as in "labels": {{"background": 0, "liver": 1}}.')
        if all(key.isdecimal() and isinstance(name, str) and not name.isdecimal() for key, name in labels.items()):
            # nnU-Net v1 and the Decathlon use the value as the key.
            pairs = [(name, key) for key, name in labels.items()]
        else:
            pairs = list(labels.items())
        regions = [(name, parse_label_values(name, value, path)) for name, value in pairs]
        ignore = next((values[0] for name, values in regions if name == "ignore"), None)
        regions = [(name, values) for name, values in regions if name != "ignore" and any(values)]
        if not regions:
            raise InputError(f'{path} lists no organ. Add them under "labels".')

        class_order = [values[0] for _, values in regions]
        if any(len(values) > 1 for _, values in regions):
            class_order = parse_label_values("regions_class_order", dataset_json.get("regions_class_order") or 0, path)
            if len(class_order) != len(regions) or 0 in class_order:
                raise InputError(f'{path} has regions. Give "regions_class_order" one label number for each.')
        # A union of other regions shares its number with one of them, which is smaller.
        by_size = sorted(zip(regions, class_order, strict=True), key=lambda pair: -len(pair[0][1]))
        names_by_value = {value: name for (name, _), value in by_size}
        keys = {(value, len(values)) for (_, values), value in by_size}
        if min(len(keys), len({normalize_name(name) for name, _ in regions})) < len(regions):
            raise InputError(f"{path} gives two labels one name or one number. Give each its own.")
        organs = {name: value for value, name in sorted(names_by_value.items())}
        skip_unnamed, skip_header = (parse_skip_option(dataset_json, key, path) for key in (UNNAMED_KEY, _HEADER_KEY))
        return cls(organs, dict(regions), ignore, skip_unnamed, skip_header, str(path), class_order)


def parse_skip_option(settings: Mapping[str, Any], key: str, path: Path) -> bool:
    """Return whether `settings[key]` is "skip". Any other value raises an `InputError` that names `path`."""
    if settings.get(key, "skip") != "skip":
        raise InputError(f"{path}: {key} is {settings[key]!r}. Set it to skip, or remove it.")
    return key in settings


def parse_label_values(name: str, value: Any, path: Path) -> list[int]:
    """Parse the label `name`'s value or list of values, each a non-negative integer as a number or a string."""
    texts = [str(item).removesuffix(".0") for item in (value if isinstance(value, list | tuple) else [value])]
    if not texts or not all(map(str.isdecimal, texts)):
        raise InputError(f'{path}: {name!r} is {value!r}. Write labels as name: number, as in "liver": 1.')
    return list(map(int, texts))


def find_dataset_json(directory: Path) -> Path | None:
    """Return the `dataset.json` that describes a directory of masks in nnU-Net's layout, or None."""
    directory = directory.resolve()
    candidates = [directory]
    if directory.name.startswith("labels") or directory.name == "gt_segmentations":
        candidates.append(directory.parent)
    if directory.name == "validation":
        candidates.append(directory.parent.parent)
    return next(filter(Path.is_file, (candidate / "dataset.json" for candidate in candidates)), None)


def read_directory_labels(directory: Path) -> LabelSet | None:
    """Read the labels of the `dataset.json` that describes `directory`, or return None if there is none."""
    return LabelSet.read(path) if (path := find_dataset_json(directory)) else None
