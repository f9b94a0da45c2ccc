"""Digests of a run's data and of the user's code, which show whether a run may be resumed."""

import ast
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from avalanche_subspace._isolation import private_randomness
from avalanche_subspace.curvature.sampling import spread
from avalanche_subspace.experiments.config.components import find
from avalanche_subspace.experiments.config.plan import digest
from avalanche_subspace.experiments.run.streams import Streams

# Of a benchmark that has no fingerprint of its own, all labels are read, and this many inputs an experience.
_SAMPLED_INPUTS = 64
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def inputs_of_data(streams: Streams, spec: dict[str, Any]) -> dict[str, Any]:
    """``source`` stands for the user's files, however they are split, and ``data`` for the streams."""
    own = getattr(streams.benchmark, "fingerprint", None)
    source = own() if own else _sampled(streams) if any(code_named_in(spec)) else None
    labels = [
        list(map(int, getattr(e.dataset, "targets", [len(e.dataset)]))) for e in streams.train + streams.test
    ]
    return {"source": source, "data": digest([source, labels])}


def _sampled(streams: Streams) -> str:
    total = hashlib.sha256()
    with private_randomness(0):
        for dataset in (experience.dataset.eval() for experience in streams.train + streams.test):
            for value in tree_leaves([dataset[i] for i in spread(len(dataset), _SAMPLED_INPUTS).tolist()]):
                if isinstance(value, torch.Tensor):
                    # With few digits, since processors round a transform differently.
                    total.update(value.detach().bfloat16().float().numpy().tobytes())
    return total.hexdigest()[:12]


def code_named_in(settings: Any) -> dict[str, str]:
    """A digest for each of the user's definitions that the settings name, or that those use in turn.

    Comments, docstrings, layout and other definitions in the same files do not count.
    """
    found: dict[str, str] = {}
    for path in _import_paths(settings):
        target = find(path, "object")
        if (module := inspect.getmodule(target)) and hasattr(target, "__qualname__"):
            _add_definition(found, module, target.__qualname__.partition(".")[0])
    return found


def _import_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(name := value.get("type"), str) and ("." in name or ":" in name):
            yield name
        value = [item for key, item in value.items() if key != "loggers"]
    for item in value if isinstance(value, list) else ():
        yield from _import_paths(item)


def _add_definition(found: dict[str, str], module: ModuleType, name: str) -> None:
    statements = [each for each in _statements(module) if name in _bound_by(each)]
    if not statements or (key := f"{module.__name__}.{name}") in found:
        return
    own = [each for each in statements if not isinstance(each, ast.Import | ast.ImportFrom)]
    found[key] = digest([ast.unparse(each) for each in own])
    for statement in statements:
        if isinstance(statement, ast.ImportFrom):
            origin = importlib.util.resolve_name(
                "." * statement.level + (statement.module or ""), module.__package__
            )
            for alias in statement.names:
                if name == (alias.asname or alias.name) and origin in sys.modules:
                    _add_definition(found, sys.modules[origin], alias.name)
    for node in (node for statement in own for node in ast.walk(statement)):
        if isinstance(node, ast.Name):
            _add_definition(found, module, node.id)
        elif isinstance(node, ast.Attribute):
            owner: Any = module
            for part in ast.unparse(node.value).split("."):
                owner = vars(owner).get(part) if isinstance(owner, ModuleType) else None
            if isinstance(owner, ModuleType):
                _add_definition(found, owner, node.attr)


@cache
def _statements(module: ModuleType) -> list[ast.stmt]:
    """Those at the top of a module of the user's own, without docstrings. A library has none."""
    file = Path(getattr(module, "__file__", None) or "")
    is_ours = module.__name__.partition(".")[0] == "avalanche_subspace"
    if is_ours or file.suffix != ".py" or any(map(file.is_relative_to, _LIBRARIES)):
        return []
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree.body


def _bound_by(statement: ast.AST) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {statement.asname or statement.name}
    if isinstance(statement, ast.Name):
        return {statement.id} if isinstance(statement.ctx, ast.Store) else set()
    return set().union(*map(_bound_by, ast.iter_child_nodes(statement)))
