"""Parses JSON and YAML within size and depth limits, and refuses duplicate keys."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import ComposerError
from yaml.constructor import ConstructorError

from nnunet_mlm.errors import InputError

MAX_JSON_BYTES = 32 * 2**20
MAX_YAML_BYTES = 64 * 2**10
MAX_DEPTH = 32
MAX_YAML_NODES = 10_000
MAX_YAML_SCALAR_LENGTH = 1024
_DEPTH_LIMIT_MESSAGE = f"nesting exceeds the limit of {MAX_DEPTH} levels"


def read_json(path: Path) -> Any:
    """Read a JSON file. Raises `InputError` if it is unreadable, invalid or over a limit."""
    content = _read_bytes(path, MAX_JSON_BYTES)
    try:
        return parse_json(content)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it there.") from None


def read_yaml(path: Path) -> Any:
    """Read a YAML file with the safe loader. Raises `InputError` if it is unreadable, invalid or over a limit."""
    content = _read_bytes(path, MAX_YAML_BYTES)
    try:
        return yaml.load(content, _LimitedLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML. Correct it here: {error}") from None


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path and its permissions.") from None
    if len(content) > max_bytes:
        raise InputError(f"{path} exceeds the limit of {max_bytes:,} bytes. Check the path, or remove unused entries.")
    return content


def parse_json(content: str | bytes) -> Any:
    """Like `json.loads`, but a duplicate key or an exceeded limit is also a ValueError."""
    if len(content) > MAX_JSON_BYTES:
        raise ValueError(f"its size exceeds the limit of {MAX_JSON_BYTES:,} bytes")
    try:
        document = json.loads(content, object_pairs_hook=_build_json_object)
    except RecursionError:
        raise ValueError(_DEPTH_LIMIT_MESSAGE) from None
    # The parser accepts deeper documents than `deepcopy`, `repr` and `pickle` do.
    values = [document]
    for _ in range(MAX_DEPTH):
        children = (value.values() if isinstance(value, dict) else value for value in values if _is_container(value))
        values = [child for siblings in children for child in siblings if _is_container(child)]
    if values:
        raise ValueError(_DEPTH_LIMIT_MESSAGE)
    return document


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list)


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"duplicate key {key!r}")
    return mapping


class _LimitedLoader(yaml.SafeLoader):
    """A safe loader whose limits apply to the document with its aliases expanded."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._expanded_sizes: dict[yaml.Node, tuple[int, int]] = {}  # Node count and height.

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Compose the next node, and check it against the limits."""
        is_alias, mark = self.check_event(yaml.AliasEvent), self.peek_event().start_mark
        if self._depth > MAX_DEPTH:
            raise ComposerError(problem=_DEPTH_LIMIT_MESSAGE, problem_mark=mark)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._check_node(node)
        elif node not in self._expanded_sizes:
            raise ComposerError(problem="an alias refers to a value that contains it", problem_mark=mark)
        return node

    def _check_node(self, node: yaml.Node) -> None:
        children = []
        if isinstance(node, yaml.MappingNode):
            _check_unique_keys(node)
            children = [child for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            children = node.value
        elif len(node.value) > MAX_YAML_SCALAR_LENGTH:
            problem = f"a value exceeds the limit of {MAX_YAML_SCALAR_LENGTH:,} characters"
            raise ComposerError(problem=problem, problem_mark=node.start_mark)
        sizes = [self._expanded_sizes[child] for child in children]
        node_count = 1 + sum(count for count, _ in sizes)
        height = max((child_height + 1 for _, child_height in sizes), default=0)
        if height > MAX_DEPTH:
            raise ComposerError(problem=_DEPTH_LIMIT_MESSAGE, problem_mark=node.start_mark)
        if node_count > MAX_YAML_NODES:
            problem = f"with aliases expanded, it exceeds the limit of {MAX_YAML_NODES:,} keys and values"
            raise ComposerError(problem=problem, problem_mark=node.start_mark)
        self._expanded_sizes[node] = node_count, height

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Construct the value of `node`, and report a failed conversion with its position in the file."""
        try:
            return super().construct_object(node, deep)
        # PyYAML passes on the errors of Python's conversions, as for the date 2027-13-45 or `!!bool x`.
        except (ValueError, LookupError, OverflowError, AttributeError, TypeError):
            problem = f"the value is not a valid {node.tag.rpartition(':')[2]}"
            raise ConstructorError(problem=problem, problem_mark=node.start_mark) from None


def _check_unique_keys(mapping: yaml.MappingNode) -> None:
    first_lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            continue
        if key.value in first_lines:
            problem = f"duplicate key {key.value!r}, first on line {first_lines[key.value]}"
            raise ComposerError(problem=problem, problem_mark=key.start_mark)
        first_lines[key.value] = key.start_mark.line + 1
