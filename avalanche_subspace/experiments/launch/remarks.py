"""Settings without their seeming effect. They are refused if a figure would mislead, and else named."""

from collections.abc import Iterator, Sequence

from avalanche.training import supervised

from avalanche_subspace import strategies
from avalanche_subspace.core.state import Arguments
from avalanche_subspace.experiments.config.components import find, signature
from avalanche_subspace.experiments.config.plan import Run
from avalanche_subspace.experiments.config.schema import Config, Method
from avalanche_subspace.experiments.errors import UsageError

_SECTIONS = ("model", "optimizer", "scheduler", "criterion", "training")


def remarks(config: Config, overrides: Sequence[str], runs: list[Run]) -> list[str]:
    lines = [*_on_the_comparison(config), *_on_overridden_keys(config, overrides, runs)]
    for run in runs:
        for line in _misleading(config, run):
            raise UsageError(f"method {run.method} {line}")
        lines += (f"method {run.method} {line}" for line in _on_a_method(config, run))
    return list(dict.fromkeys(lines))


def _on_the_comparison(config: Config) -> Iterator[str]:
    has_grid = config.grid or any(method.grid for method in config.methods.values())
    is_ranked = has_grid and (config.validation or config.search)
    if has_grid and not is_ranked:
        yield "without validation, every point of the grid is shown with its test figures."
    if "rank_by" in config.model_fields_set and not is_ranked:
        yield "rank_by has no effect without a grid and validation."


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
        if key in typed and masking and len(masking) == len({run.method for run in runs}):
            raise UsageError(
                f"The override {key} has no effect, because every method or its grid sets that itself"
            )
        if masking and (key in typed or everywhere):
            yield f"{key} has no effect on {', '.join(masking)}, where the method or a grid sets it."


def _sets(method: Method, key: str) -> bool:
    """Whether the method's own settings take the place of this shared one."""
    section, _, name = key.partition(".")
    if section not in _SECTIONS:
        return section in method.model_fields_set and section != "grid"
    own = getattr(method, section)
    return own is None or name in own or "type" in own or (section == "training" and name in method.strategy)


def _misleading(config: Config, run: Run) -> Iterator[str]:
    method = config.methods[run.method]
    if "strategy" not in method.model_fields_set and not method.plugins and _names_a_strategy(run.method):
        yield "would train Naive, since it names no strategy. A name is only a label: give a strategy."
    for key in (
        key for grid in config.grid for key in grid if key.partition(".")[2] in _own_keys(method, key)
    ):
        yield f"sets {key}, and the shared grid would replace that value. Give each method a grid of its own."
    for section in _ignored(run.settings.strategy["type"]):
        if getattr(method, section) or any(key.partition(".")[0] == section for key in run.point):
            yield f"sets or tunes {section}, which {run.settings.strategy['type']} does not train with."


def _ignored(strategy: str) -> list[str]:
    unused = ["criterion"] * (strategy.rpartition(".")[2] in ("SCR", "ER_AML"))
    accepted = signature(find(strategy, "strategy"))[0]
    return [section for section in ("criterion", "optimizer") if section in unused or section not in accepted]


def _on_a_method(config: Config, run: Run) -> Iterator[str]:
    settings, strategy = run.settings, run.settings.strategy["type"]
    if "criterion" in _ignored(strategy) and settings.criterion != {"type": "CrossEntropyLoss"}:
        yield f"does not train with criterion, because {strategy} has a loss of its own."
    if strategy == "SCR" and "metrics" in config.model_fields_set:
        yield "logs no training accuracy, because SCR trains no class scores."
    if "optimizer" in _ignored(strategy):
        yield f"does not use optimizer, because {strategy} takes none."
    if settings.scheduler and run.in_force and run.in_force.training.get("train_epochs") == 1:
        yield "trains one epoch, so scheduler, which acts between epochs, has no effect."


def _own_keys(method: Method, key: str) -> Arguments:
    section = key.partition(".")[0]
    return (getattr(method, section) or {}) if section in (*_SECTIONS, "strategy") else {}


def _names_a_strategy(name: str) -> bool:
    def folded(text: str) -> str:
        return "".join(filter(str.isalpha, text)).lower()

    known = [
        *dir(supervised),
        *strategies.__all__,
        "SI",
        "ER",
        "NCM",
        "SLDA",
        "joint",
        "EOPC",
        "GPM",
        "protection",
        "consolidation",
    ]
    return folded(name) in set(map(folded, known)) - {"naive"}
