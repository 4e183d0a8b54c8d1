"""Matches organ names across label sets."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from nnunet_mlm.errors import InputError, format_list

Aliases = Mapping[str, str]
"""Pairs of names for one organ, such as Leber and liver."""

LabelMapping = dict[int, int]
"""From the index of each of a prior's organs to its label value in a model or a mask."""

_SIDES = {"l": "left", "r": "right"}
_LESION_PATTERN = (
    r"(tumou?r|lesion|cyst|cancer|nodule|o?edema|effusion|ha?emorrhage)s?|mass(es)?|metastas[ie]s|necro\w+|gtv\w*"
)


class OrganGroup(NamedTuple):
    """One organ, as the union of `names` in one label set and of `other_names` in another."""

    names: list[str]
    other_names: list[str]


def group_organs(names: Iterable[str], other_names: Iterable[str], aliases: Aliases | None = None) -> list[OrganGroup]:
    """Match two label sets, in the order of `names`. Aliases that share a name merge their organs into one group."""
    names_by_words = {normalize_name(name): name for name in names}
    others_by_words = {normalize_name(name): name for name in other_names}
    pairs = [(normalize_name(a), normalize_name(b)) for pair in (aliases or {}).items() for a, b in (pair, pair[::-1])]
    edges = [(first, second) for first, second in pairs if first in names_by_words and second in others_by_words]
    # An explicit alias takes precedence over an equal name.
    aliased_words = {words for edge in edges for words in edge}
    edges += [(words, words) for words in names_by_words if words in others_by_words and words not in aliased_words]
    components = find_components([(0, words) for words in names_by_words], [[(0, a), (1, b)] for a, b in edges])
    return [
        OrganGroup(
            [name for words, name in names_by_words.items() if (0, words) in component],
            [name for words, name in others_by_words.items() if (1, words) in component],
        )
        for component in components
        if len(component) > 1
    ]


def find_components[Node](nodes: Iterable[Node], cliques: Iterable[Sequence[Node]]) -> list[set[Node]]:
    """Return the connected components of the graph that `cliques` form, in the order of their first `nodes`."""
    # scipy's `DisjointSet` would add its import time to every start of the command line.
    components = {node: {node} for node in nodes}
    for clique in cliques:
        merged = set().union(*(components.get(node, {node}) for node in clique))
        components |= dict.fromkeys(merged, merged)
    return list({id(component): component for component in components.values()}.values())


def match_organs(names: Iterable[str], other_names: Iterable[str], aliases: Aliases | None = None) -> dict[str, str]:
    """Map each of `names` to its match in `other_names`, if it has one: `Right Kidney` matches `kidney_right`.

    Raises:
        InputError: If `aliases` pair one organ with several. `group_organs` accepts that.
    """
    groups = group_organs(names, other_names, aliases)
    for group in groups:
        if len(group.names) > 1 or len(group.other_names) > 1:
            raise InputError(
                f"--organ-map pairs {' and '.join(group.names)} with {' and '.join(group.other_names)}, but a model's "
                "outputs and a prior's organs must match one to one. Use a prior with the model's labels, "
                "or remove those pairs."
            )
    return {group.names[0]: group.other_names[0] for group in groups}


def check_aliases_apply(aliases: Aliases, names: Collection[str], label_sets: Collection[Collection[str]]) -> None:
    """Refuse each pair that does not link one of `names` to a name in one of `label_sets`."""
    known_names = [name for label_set in label_sets for name in label_set]
    check_aliases(aliases, dict.fromkeys([*names, *known_names]))
    for pair in aliases.items():
        if not any(match_organs([a], names) and match_organs([b], known_names) for a, b in (pair, pair[::-1])):
            raise InputError(
                f"--organ-map {'='.join(pair)} has no effect: a pair must link one of {format_list(names)} "
                "to a name in another input. Correct or remove it."
            )


def check_aliases(aliases: Aliases | None, known_names: Iterable[str]) -> None:
    """Refuse an alias that matches none of `known_names`: a misspelled name would silently omit its organ."""
    known_names = list(known_names)
    if unknown_names := [
        name for pair in (aliases or {}).items() for name in pair if not match_organs([name], known_names)
    ]:
        raise InputError(
            f"--organ-map names {', '.join(unknown_names)}, which no input has. Use: {', '.join(known_names)}."
        )


def is_lesion(name: str) -> bool:
    """Return whether `name` contains a word for a lesion, such as "tumor" or "cyst"."""
    return any(re.fullmatch(_LESION_PATTERN, word) for word in normalize_name(name))


def get_name_words(name: str) -> frozenset[str]:
    """Return the words of an organ's name, without case or punctuation."""
    return frozenset(normalize_name(name))


def normalize_name(name: str) -> tuple[str, ...]:
    """Return the sorted, case-folded words of `name`, with camel case split and "l" and "r" expanded."""
    split_name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFC", name))
    words = re.findall(r"[^\W_]+", split_name.casefold()) or [name]
    return tuple(sorted(_SIDES.get(word, word) for word in words))
