"""The examples of the README and the manual, run from a built wheel outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def example(language, page="README.md"):
    [block] = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return block


@pytest.fixture(scope="module")
def python(tmp_path_factory, pytestconfig):
    folder, executable = tmp_path_factory.mktemp("wheel"), sys.executable

    def tool(*arguments):
        subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, check=True)

    tool("hatchling", "build", "-t", "wheel", "-d", folder)
    [wheel] = folder.glob("*.whl")
    if pytestconfig.getoption("--newest"):
        executable = folder / "venv" / "bin" / "python"
        tool("uv", "venv", "--python", sys.executable, folder / "venv")
        tool("uv", "pip", "install", "--python", executable, wheel)
    else:
        shutil.unpack_archive(wheel, folder / "site", "zip")
    (folder / "mine.yaml").write_text(example("yaml"))

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(folder / "site"), "OMP_NUM_THREADS": "1"}
        return subprocess.check_output([executable, *arguments], cwd=folder, env=environment, text=True)

    assert run("-c", "import avalanche_subspace as a; print(a.__file__)").startswith(str(folder))
    return run


def test_the_python_example(python):
    printed = python("-c", example("python"))
    assert float(re.search(r"^largest eigenvalue: (.+)", printed, re.MULTILINE)[1]) > 0
    assert float(re.search(r"^accuracy: (.+)", printed, re.MULTILINE)[1]) > 0.5


def test_the_protection_example(python):
    printed = python("-c", example("python", "docs/protection.md"))
    accuracy = dict(re.findall(r"^(\w+) accuracy on the first task: (.+)", printed, re.MULTILINE))
    assert float(accuracy["protected"]) > float(accuracy["plain"]) + 0.05


def test_the_commands(python):
    run, report, listing = (
        python("-m", "avalanche_subspace", *shlex.split(line)[1:]) for line in example("console").splitlines()
    )
    assert "| replay_eopc |     2 |" in run
    assert report == run
    assert "permuted_mnist" in listing


def test_the_quickstart(python):
    printed = python("-m", "avalanche_subspace", "run", "quickstart", "--output", "quickstart", "--jobs", "2")
    accuracy = {
        name: float(value) for name, value in re.findall(r"^\| (\w+) +\| +1 \| +([\d.]+)", printed, re.M)
    }
    assert list(accuracy) == ["naive", "bulk", "dominant", "replay", "replay_eopc"]
    assert min(accuracy["replay"], accuracy["replay_eopc"]) > accuracy["naive"] + 30


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
