"""The package keeps the layout that the page *Development* describes."""

import ast
from collections import Counter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "avalanche_subspace"
PLAIN_PYTORCH = ("core", "curvature", "heads", "paths", "methods", "analysis")


def nodes(folder):
    for file in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            yield file, node


def test_no_two_classes_share_a_name():
    names = Counter(node.name for _, node in nodes(PACKAGE) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("folder", PLAIN_PYTORCH)
def test_the_plain_pytorch_folders_import_neither_avalanche_nor_what_builds_on_them(folder):
    allowed = {
        *PLAIN_PYTORCH[: PLAIN_PYTORCH.index(folder) + 1],
        *(["hosts.pytorch"] if folder == "methods" else []),
    }
    for file, node in nodes(PACKAGE / folder):
        if isinstance(node, ast.ImportFrom):
            package, _, module = node.module.partition(".")
            assert package != "avalanche", file
            assert package != "avalanche_subspace" or module.startswith(tuple(allowed)), (file, module)
