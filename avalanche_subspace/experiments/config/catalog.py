"""The configs that come with the package."""

from pathlib import Path

from avalanche_subspace.experiments.config.yaml_files import read_yaml
from avalanche_subspace.experiments.errors import UsageError, unknown

_PACKAGE = Path(__file__).parents[2]
_SEARCHES = "\nThe searches that chose the settings above:\n"


def shipped() -> dict[str, Path]:
    # A wheel has them inside the package, and a checkout beside it.
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in [*sorted(folder.glob("*.yaml")), *sorted(folder.glob("*/*.yaml"))]}


def find_config(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if name not in shipped():
        raise UsageError(
            f"There is no file {name}, and it is an {unknown('shipped config', name, shipped())}"
        )
    return shipped()[name]


def listing() -> str:
    lines = []
    for name, path in shipped().items():
        if path.parent.name == "searches" and _SEARCHES not in lines:
            lines.append(_SEARCHES)
        config = read_yaml(path)
        lines.append(f"{name}  ({config['cost']})\n    {config['description']}")
    return "\n".join(lines)
