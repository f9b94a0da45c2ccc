"""The configs that come with the package."""

from pathlib import Path

from avalanche_subspace.experiments.config.yaml_files import read_yaml
from avalanche_subspace.experiments.errors import UsageError, unknown_choice

_PACKAGE = Path(__file__).parents[2]
_SEARCHES_HEADING = "\nThe searches that chose the settings above:\n"


def shipped() -> dict[str, Path]:
    """Return the files of the shipped configs, by name."""
    # A wheel has them inside the package, and a checkout beside it.
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    paths = sorted(folder.glob("*.yaml")) + sorted(folder.glob("*/*.yaml"))
    return {path.stem: path for path in paths}


def find_config(name: str) -> Path:
    """Return the file at this path, or else the shipped config with this name."""
    if Path(name).is_file():
        return Path(name)
    if name not in shipped():
        raise UsageError(
            f"There is no file {name}, and it is an {unknown_choice('shipped config', name, shipped())}"
        )
    return shipped()[name]


def listing() -> str:
    """Return the output of the ``list`` command."""
    lines = []
    for name, path in shipped().items():
        if path.parent.name == "searches" and _SEARCHES_HEADING not in lines:
            lines.append(_SEARCHES_HEADING)
        config = read_yaml(path)
        lines.append(f"{name}  ({config['cost']})\n    {config['description']}")
    return "\n".join(lines)
