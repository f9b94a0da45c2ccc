"""Reading and writing YAML: safe, bounded, and with numbers as people type them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.records import Point

MAX_BYTES = 100_000
MAX_VALUES = 100_000
MAX_DEPTH = 30

_TAG = "tag:yaml.org,2002:"
# YAML 1.2's rules. Under PyYAML's own, 1e-3 is text, 010 is eight and a method called "no" is False.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+",
    "float": r"[-+]?(\.[0-9]+|[0-9]+\.?[0-9]*)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)",
    "merge": r"<<",
}


class BareSwitch(str):
    """An unquoted yes, no, on or off: text in YAML 1.2, and true or false to most who type it."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def compose_node(self, parent: Any, index: Any) -> Any:
        # The scanner's time grows with the square of the depth, so stop it early.
        if self.flow_level > 50 * MAX_DEPTH:
            raise RecursionError
        return super().compose_node(parent, index)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _name, _pattern in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _name, re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))
_Loader.add_implicit_resolver("!switch", re.compile("^(?:yes|no|on|off)$", re.IGNORECASE), None)
_Loader.add_constructor("!switch", lambda _, node: BareSwitch(node.value))
_Dumper.add_representer(BareSwitch, lambda dumper, text: dumper.represent_str(str(text)))


def read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes for a config")
    return parse_yaml(content, str(path))


def parse_yaml(content: bytes | str, source: str) -> Any:
    try:
        loader = _Loader(content)
        loader.name = source
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root, source)
        return _plain(loader.construct_document(root))
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"{source} is not UTF-8 text (at byte {error.position}). Save it as UTF-8."
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{source} is not valid YAML: {error}") from error
    except RecursionError as error:
        raise UsageError(f"{source} is nested deeper than the limit of {MAX_DEPTH} levels") from error


def dump_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_nodes(root: yaml.Node, source: str) -> None:
    """Walk the document as its aliases would expand it, before anything is built."""
    pending, visited = [(root, 0)], 0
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
            lines: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise UsageError(f"{source}, line {line}: a key must be a plain name")
                if key.value in lines:
                    raise UsageError(
                        f"{source}: duplicate key {key.value!r}, on lines {lines[key.value]} and {line}"
                    )
                lines[key.value] = line
                for name in (key, *_method_names(value)) if (depth, key.value) == (0, "baseline") else (key,):
                    if name.tag != _TAG + "merge":
                        name.tag = _TAG + "str"  # A method called 1.10 is not the one called 1.1.
                pending.append((value, depth + 1))


def _method_names(baseline: yaml.Node) -> list[yaml.Node]:
    nodes = baseline.value if isinstance(baseline, yaml.SequenceNode) else [baseline]
    return [node for node in nodes if node.tag in (_TAG + "int", _TAG + "float")]


def _plain(data: Any) -> Any:
    """A copy with text keys and no shared parts, so that changing an alias leaves its anchor alone."""
    if isinstance(data, dict):
        return {str(key): _plain(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_plain(item) for item in data]
    if not isinstance(data, str | int | float | None):
        raise ValueError(f"a config cannot hold a value of type {type(data).__name__}")
    return data


def parse_overrides(words: Iterable[str]) -> Point:
    """Each has the form ``optimizer.lr=0.1``."""
    pairs = (word.partition("=") for word in words)
    return {key: parse_yaml(text, f"The override {key}={text}") for key, _, text in pairs}
