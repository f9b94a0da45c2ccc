"""The configs that come with the package."""

from pathlib import Path

from avalanche_subspace.experiments.errors import UsageError, unknown
from avalanche_subspace.experiments.yaml_files import read_yaml

_PACKAGE = Path(__file__).parents[1]


def shipped() -> dict[str, Path]:
    # A wheel has them inside the package, and a checkout beside it.
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.rglob("*.yaml"))}


def find_config(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if name not in shipped():
        raise UsageError(
            f"There is no file {name}, and it is an {unknown('shipped config', name, shipped())}"
        )
    return shipped()[name]


def listing() -> str:
    configs = {name: read_yaml(path) for name, path in shipped().items()}
    return "\n".join(
        f"{name}  ({config['cost']})\n    {config['description']}" for name, config in configs.items()
    )
