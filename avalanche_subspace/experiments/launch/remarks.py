"""Settings that have no effect, or another effect than they seem to. They are named before training."""

from collections.abc import Iterator, Sequence

from avalanche.training import supervised

from avalanche_subspace._state import Arguments
from avalanche_subspace.experiments.config.components import find, signature
from avalanche_subspace.experiments.config.plan import Run
from avalanche_subspace.experiments.config.schema import Config, Method

_SECTIONS = ("model", "optimizer", "scheduler", "criterion", "training")


def remarks(config: Config, overrides: Sequence[str], runs: list[Run]) -> list[str]:
    lines = [*_on_the_comparison(config), *_on_overridden_keys(config, overrides, runs)]
    for run in runs:
        lines += (f"method {run.method} {line}" for line in _on_a_method(config, run))
    return list(dict.fromkeys(lines))


def _on_the_comparison(config: Config) -> Iterator[str]:
    has_grid = config.grid or any(method.grid for method in config.methods.values())
    if has_grid and not config.validation:
        yield "without validation, every point of the grid is shown with its test figures."
    if "rank_by" in config.model_fields_set and not (has_grid and config.validation):
        yield "rank_by has no effect without a grid and validation."
    if config.logs_to_csv and "metrics" in config.model_fields_set:
        yield "CSVLogger writes 0 for each of its columns that metrics does not measure by experience."


def _on_overridden_keys(config: Config, overrides: Sequence[str], runs: list[Run]) -> Iterator[str]:
    typed = set(overrides)
    shared = {
        f"{section}.{key}" for section in _SECTIONS for key in getattr(config, section) if key != "type"
    }
    for key in sorted(typed | shared):
        masking = list(
            dict.fromkeys(
                run.method for run in runs if key in run.point or _sets(config.methods[run.method], key)
            )
        )
        # A shared value under a grid is the usual way to write one.
        everywhere = all(_sets(method, key) for method in config.methods.values())
        if masking and (key in typed or everywhere):
            yield f"{key} has no effect on {', '.join(masking)}, where the method or a grid sets it."


def _sets(method: Method, key: str) -> bool:
    """Whether the method's own settings take the place of this shared one."""
    section, _, name = key.partition(".")
    if section not in _SECTIONS:
        return section in method.model_fields_set and section != "grid"
    own = getattr(method, section)
    return own is None or name in own or "type" in own or (section == "training" and name in method.strategy)


def _on_a_method(config: Config, run: Run) -> Iterator[str]:
    method, settings = config.methods[run.method], run.settings
    strategy = settings.strategy["type"]
    if "strategy" not in method.model_fields_set and not method.plugins and _names_a_strategy(run.method):
        yield "names no strategy, so it trains Naive. A method's name is only its label."
    for key in (
        key for grid in config.grid for key in grid if key.partition(".")[2] in _own_keys(method, key)
    ):
        yield f"sets {key}, and the shared grid replaces that value."
    accepted = signature(find(strategy, "strategy"))[0]
    ignores_criterion = "criterion" not in accepted or strategy.rpartition(".")[2] in ("SCR", "ER_AML")
    if ignores_criterion and settings.criterion != {"type": "CrossEntropyLoss"}:
        yield f"does not train with criterion, because {strategy} has a loss of its own."
    if strategy == "SCR" and "metrics" in config.model_fields_set:
        yield "logs no training accuracy, because SCR trains no class scores."
    if "optimizer" not in accepted:
        yield f"does not use optimizer, because {strategy} takes none."
    if settings.scheduler and run.in_force and run.in_force.training.get("train_epochs") == 1:
        yield "trains one epoch, so scheduler, which acts between epochs, has no effect."
    if any(spec["type"].endswith("EarlyStoppingPlugin") for spec in settings.plugins):
        yield "has Avalanche's EarlyStoppingPlugin, which sees only the test set. Use the key early_stopping."


def _own_keys(method: Method, key: str) -> Arguments:
    section = key.partition(".")[0]
    return (getattr(method, section) or {}) if section in (*_SECTIONS, "strategy") else {}


def _names_a_strategy(name: str) -> bool:
    def folded(text: str) -> str:
        return "".join(filter(str.isalpha, text)).lower()

    known = [*dir(supervised), "PODNet", "AANet", "DyTox", "SI", "joint", "EOPC", "GPM", "protection"]
    return folded(name) in set(map(folded, known)) - {"naive"}
