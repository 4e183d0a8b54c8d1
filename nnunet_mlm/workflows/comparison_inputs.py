"""Resolves the cases, label names and organs that the directories of `compare` share."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from nnunet_mlm.errors import InputError, format_list, map_collecting_errors
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.labels.matching import Aliases, check_aliases_apply, find_components, group_organs
from nnunet_mlm.labels.options import LabelsOption, parse_labels_option
from nnunet_mlm.workflows.mask_directory import MaskDirectory

_logger = logging.getLogger(__name__)
_REFERENCE = "reference"


class ComparedDirectory(NamedTuple):
    """A directory of masks, and its names for the compared organs."""

    masks: MaskDirectory
    organs: dict[str, list[str]]
    """For each compared organ, the directory's own names whose union it is."""


@dataclass(frozen=True)
class ComparisonInputs:
    """All directories have the same cases and compared organs, so that their means are comparable."""

    reference: ComparedDirectory
    models: dict[str, ComparedDirectory]

    @classmethod
    def open(
        cls,
        predictions: Mapping[str, str | Path],
        reference: Path,
        labels: LabelsOption | Sequence[LabelsOption] | None,
        aliases: Aliases,
    ) -> "ComparisonInputs":
        """Open the directories and match their cases and organs. `labels` is the argument of `compare`."""
        names = [_REFERENCE, *predictions]
        options = _parse_label_options(labels, names)
        known_names = [*aliases, *aliases.values(), *(name for option in options.values() for name in option.organs)]

        def open_directory(entry: tuple[str, str | Path]) -> MaskDirectory:
            option = options.get(entry[0])
            directory = MaskDirectory.open(Path(entry[1]), known_names, option)
            directory = directory.apply_labels(option) if option else directory
            known_names.extend(directory.names)
            return directory

        directories = map_collecting_errors(open_directory, [(_REFERENCE, reference), *predictions.items()])
        directories = _select_shared_cases(directories)
        if None in options:
            directories = _apply_default_labels(options[None], directories, names, options)
        directories = _name_binary_masks(directories, names)
        compared = list(map(ComparedDirectory, directories, _match_shared_organs(directories, aliases)))
        return cls(compared[0], dict(zip(predictions, compared[1:], strict=True)))

    @property
    def cases(self) -> list[str]:
        """The names of the compared cases."""
        return list(self.reference.masks.files)

    def find_resampled_cases(self) -> dict[str, list[str]]:
        """Return, by model, the cases that are not on the reference's grid."""
        resampled: dict[str, list[str]] = {}
        for case in self.cases:
            reader = self.reference.masks.open_reader(case)
            for name, model in self.models.items():
                if not model.masks.open_reader(case).has_same_grid(reader):
                    resampled.setdefault(name, []).append(case)
        return resampled


def _parse_label_options(
    labels: LabelsOption | Sequence[LabelsOption] | None, names: list[str]
) -> dict[str | None, LabelSet]:
    """Return each `--labels` by the directory name that prefixes it, or by None."""
    options: dict[str | None, LabelSet] = {}
    for entry in [labels] if isinstance(labels, str | Path | Mapping) else labels or []:
        scope, value = None, entry
        if isinstance(entry, str) and ":" in entry.partition("=")[0] and not Path(entry).exists():
            scope = max((name for name in names if entry.startswith(f"{name}:")), key=len, default=None)
            if scope is None or names.count(scope) > 1:
                raise InputError(
                    f"--labels {entry} is not a file, and its prefix does not identify one directory. "
                    f"Start it with one of: {', '.join(names)}. Give no model the name {_REFERENCE}."
                )
            value = entry.removeprefix(f"{scope}:")
        if scope in options:
            raise InputError(f"--labels is given twice for {scope or 'the unnamed masks'}. Join the two with a comma.")
        if option := parse_labels_option(value):
            options[scope] = option
    return options


def _align_single_case_names(directories: list[MaskDirectory]) -> list[MaskDirectory]:
    """If every directory has one case, give its name to those with only organ files, which have no case name."""
    if any(len(directory.files) > 1 for directory in directories):
        return directories

    def has_case_name(directory: MaskDirectory) -> bool:
        return not directory.organ_files or any(path.parent != directory.path for path in directory.files.values())

    (case,) = next(filter(has_case_name, directories), directories[0]).files
    return [
        directory
        if has_case_name(directory)
        else MaskDirectory.from_organ_files(directory.path, {case: next(iter(directory.organ_files.values()))})
        for directory in directories
    ]


def _select_shared_cases(directories: list[MaskDirectory]) -> list[MaskDirectory]:
    directories = _align_single_case_names(directories)
    reference, *models = directories
    cases = [case for case in reference.files if any(case in model.files for model in models)]
    for model in models:
        if missing := [case for case in cases or reference.files if case not in model.files]:
            raise InputError(
                f"{model.path} lacks {', '.join(missing)} of {reference.path}. Predict them, under the labels' names."
            )
    if len(cases) < len(reference.files):
        skipped_count = len(reference.files) - len(cases)
        _logger.warning("Left out, since no directory has them: %d of the labeled cases", skipped_count)
    # `labels` keeps the unselected cases: an organ that only they name is still one of the directory's organs.
    return [replace(directory, files={case: directory.files[case] for case in cases}) for directory in directories]


def _apply_default_labels(
    option: LabelSet, directories: list[MaskDirectory], names: list[str], options: Mapping[str | None, LabelSet]
) -> list[MaskDirectory]:
    """Apply a `--labels` without a prefix to the unnamed masks or, if there are none and no names conflict, to all."""
    has_unnamed_masks = any(directory.unnamed_cases for directory in directories)

    def apply_option(entry: tuple[str, MaskDirectory]) -> MaskDirectory:
        name, directory = entry
        if name in options:
            return directory
        conflict = _find_conflict(option, directory)
        if has_unnamed_masks:
            if conflict:
                _logger.warning(
                    "%s keeps the names from %s. To replace them, give --labels %s:...", directory.path, conflict, name
                )
            unnamed_cases = directory.unnamed_cases
            return directory.apply_labels(option, unnamed_cases) if unnamed_cases else directory
        if conflict:
            raise InputError(
                f"--labels differs from the names that {directory.path} has in {conflict}, and no mask lacks names. "
                f"To replace them, give --labels {name}:... To keep them, leave out --labels."
            )
        labels = {
            case: replace(option, ignore=option.ignore or case_labels.ignore, skip_header=True)
            for case, case_labels in directory.labels.items()
        }
        return replace(directory, labels=labels)

    if all(name in options for name in names):
        raise InputError("Every directory has its own --labels, so the one without a prefix is unused. Remove it.")
    return map_collecting_errors(apply_option, zip(names, directories, strict=True))


def _find_conflict(option: LabelSet, directory: MaskDirectory) -> str | None:
    """Return the source of the first names in `directory` that give an organ of `option` other values."""
    for labels in {id(labels): labels for labels in directory.labels.values()}.values():
        differs = any(labels.get_region_values([name]) != sorted(values) for name, values in option.regions.items())
        if differs or directory.organ_files:
            return labels.source
    return None


def _name_binary_masks(directories: list[MaskDirectory], names: list[str]) -> list[MaskDirectory]:
    """Name unnamed binary masks after the reference's only organ, or the only organ of every named directory."""
    label_sets = [directory.names for directory in directories if directory.names]
    candidates = directories[0].names or max(label_sets, key=len, default=["foreground"])

    def name_masks(entry: tuple[str, MaskDirectory]) -> MaskDirectory:
        hint = f"Add a dataset.json, or name them, as in --labels {entry[0]}:liver=1,spleen=2."
        return entry[1].name_binary_masks(candidates, hint)

    return map_collecting_errors(name_masks, zip(names, directories, strict=True))


def _match_shared_organs(directories: list[MaskDirectory], aliases: Aliases) -> list[dict[str, list[str]]]:
    """Return `ComparedDirectory.organs` for each directory. Organs that one model merges are merged for all."""
    reference, *models = directories
    check_aliases_apply(aliases, reference.names, [model.names for model in models])
    groups = [group_organs(reference.names, model.names, aliases) for model in models]
    components = find_components(reference.names, [group.names for model_groups in groups for group in model_groups])
    for model, model_groups in zip(models, groups, strict=True):
        matched = {name for group in model_groups for name in group.names}
        if not (components := [component for component in components if component <= matched]):
            raise InputError(
                f"{model.path} has {format_list(model.names)}: no organ in common with {reference.path} and the "
                "other directories. Pair their names, as in --organ-map Leber=liver."
            )
    organs: list[dict[str, list[str]]] = [{} for _ in directories]
    for component in components:
        members = [[name for name in reference.names if name in component]]
        for model_groups in groups:
            members.append(
                [name for group in model_groups if group.names[0] in component for name in group.other_names]
            )
        organ = next((names[0] for names in members if len(names) == 1), "+".join(members[0]))
        if len(component) > 1 and organ in reference.names and organ not in component:
            organ = "+".join(members[0])
        for by_organ, names in zip(organs, members, strict=True):
            by_organ[organ] = names
    for directory, by_organ in zip(directories, organs, strict=True):
        if unmatched := [name for name in directory.names if not any(name in names for names in by_organ.values())]:
            _logger.warning(
                "Left out of %s, since not every directory names them: %s", directory.path, format_list(unmatched)
            )
    return organs
