"""Reads and writes YAML with the scalar rules of YAML 1.2, and with limits on the size of a document."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.records import Point

# Far above any real config. They stop alias bombs and deep nesting before memory or time runs out.
MAX_BYTES = 100_000
MAX_VALUES = 100_000
MAX_DEPTH = 30
# The scanner reads ahead of the parser, so its own limit on open brackets is much looser.
_MAX_OPEN_BRACKETS = 50 * MAX_DEPTH

_TAG = "tag:yaml.org,2002:"
# YAML 1.2's rules. Under PyYAML's own, 1e-3 is text, 010 is eight and a method called "no" is False.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+",
    "float": r"[-+]?(\.[0-9]+|[0-9]+\.?[0-9]*)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)",
    "merge": r"<<",
}


class UnquotedYesNo(str):
    """An unquoted yes, no, on or off. YAML 1.2 reads it as text, but the user probably means a boolean."""


class _ConfigLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def compose_node(self, parent: Any, index: Any) -> Any:
        # The scanner's time grows with the square of the depth, so stop it early.
        if self.flow_level > _MAX_OPEN_BRACKETS:
            raise RecursionError
        return super().compose_node(parent, index)


class _ConfigDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _name, _pattern in _SCALARS.items():
    for _class in (_ConfigLoader, _ConfigDumper):
        _class.add_implicit_resolver(_TAG + _name, re.compile(f"^(?:{_pattern})$"), None)
_ConfigLoader.add_constructor(_TAG + "int", lambda _, node: int(node.value))
_ConfigLoader.add_implicit_resolver("!switch", re.compile("^(?:yes|no|on|off)$", re.IGNORECASE), None)
_ConfigLoader.add_constructor("!switch", lambda _, node: UnquotedYesNo(node.value))
_ConfigDumper.add_representer(UnquotedYesNo, lambda dumper, text: dumper.represent_str(str(text)))


def read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes for a config")
    return parse_yaml(content, str(path))


def parse_yaml(content: bytes | str, source: str) -> Any:
    try:
        loader = _ConfigLoader(content)
        loader.name = source
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root, source)
        return _unshared_copy(loader.construct_document(root))
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"{source} is not UTF-8 text (at byte {error.position}). Save it as UTF-8."
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{source} is not valid YAML: {error}") from error
    except RecursionError as error:
        raise UsageError(f"{source} is nested deeper than the limit of {MAX_DEPTH} levels") from error


def dump_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)


def _check_nodes(root: yaml.Node, source: str) -> None:
    """Check the limits and the keys with all aliases expanded, before any Python object is built."""
    pending = [(root, 0)]
    visited = 0
    while pending:
        node, depth = pending.pop()
        visited += 1
        if visited > MAX_VALUES:
            raise UsageError(f"{source}: its aliases expand to more than the limit of {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            _check_keys(node, source)
            _read_names_as_text(node, is_root=depth == 0)
            pending += [(value, depth + 1) for _, value in node.value]


def _check_keys(mapping: yaml.MappingNode, source: str) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{source}, line {line}: a key must be a plain name")
        if key.value in lines:
            first_line = lines[key.value]
            raise UsageError(f"{source}: duplicate key {key.value!r}, on lines {first_line} and {line}")
        lines[key.value] = line


def _read_names_as_text(mapping: yaml.MappingNode, is_root: bool) -> None:
    """Tag keys and baseline names as strings, so that a method called 1.10 does not become 1.1."""
    for key, value in mapping.value:
        if key.tag != _TAG + "merge":
            key.tag = _TAG + "str"
        if is_root and key.value == "baseline":
            names = value.value if isinstance(value, yaml.SequenceNode) else [value]
            for name in names:
                if name.tag in (_TAG + "int", _TAG + "float"):
                    name.tag = _TAG + "str"


def _unshared_copy(data: Any) -> Any:
    """Copy the data with text keys and no shared parts, so that overriding an alias spares its anchor."""
    if isinstance(data, dict):
        return {str(key): _unshared_copy(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_unshared_copy(item) for item in data]
    if not isinstance(data, str | int | float | None):
        raise ValueError(f"a config cannot hold a value of type {type(data).__name__}")
    return data


def parse_overrides(words: Iterable[str]) -> Point:
    """Parse command-line words such as ``optimizer.lr=0.1`` into values by dotted key."""
    pairs = (word.partition("=") for word in words)
    return {key: parse_yaml(text, f"The override {key}={text}") for key, _, text in pairs}
