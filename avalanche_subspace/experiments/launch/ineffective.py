"""Finds settings that do not have the effect that they appear to have."""

from collections.abc import Iterator, Sequence

from avalanche.training import supervised

from avalanche_subspace import strategies
from avalanche_subspace.experiments.config.components import find, signature
from avalanche_subspace.experiments.config.plan import Run
from avalanche_subspace.experiments.config.schema import Config, MethodSection
from avalanche_subspace.experiments.errors import UsageError

# The shared sections that a method can add to.
_SECTIONS = ("model", "optimizer", "scheduler", "criterion", "training")
# Names of methods in the literature and in this package that are not also the name of a strategy class.
_OTHER_METHOD_NAMES = ("SI", "ER", "NCM", "SLDA", "joint", "EOPC", "GPM", "protection", "consolidation")


def check_ineffective_settings(config: Config, overrides: Sequence[str], runs: list[Run]) -> list[str]:
    """Refuse settings that would make the results misleading, and return notes on the harmless ones.

    ``overrides`` has the dotted keys that were given on the command line.
    """
    notes = [*_ranking_notes(config), *_shadowed_key_notes(config, overrides, runs)]
    for run in runs:
        _refuse_misleading(config, run)
        notes += [f"method {run.method} {note}" for note in _method_notes(config, run)]
    return list(dict.fromkeys(notes))


def _ranking_notes(config: Config) -> Iterator[str]:
    has_grid = config.grid or any(method.grid for method in config.methods.values())
    is_ranked = has_grid and (config.validation or config.search)
    if has_grid and not is_ranked:
        yield "without validation, every point of the grid is shown with its test figures."
    if "rank_by" in config.model_fields_set and not is_ranked:
        yield "rank_by has no effect without a grid and validation."


def _shadowed_key_notes(config: Config, overrides: Sequence[str], runs: list[Run]) -> Iterator[str]:
    """Name the shared settings and overrides that a method or a grid replaces."""
    shared = {
        f"{section}.{key}" for section in _SECTIONS for key in getattr(config, section) if key != "type"
    }
    for key in sorted({*overrides, *shared}):
        shadowing = [
            run.method for run in runs if key in run.point or _shadows(config.methods[run.method], key)
        ]
        if not shadowing:
            continue
        if key in overrides and set(shadowing) == {run.method for run in runs}:
            raise UsageError(
                f"The override {key} has no effect, because every method or its grid sets that itself"
            )
        # It is normal for a grid or for some of the methods to replace a shared value.
        if key in overrides or all(_shadows(method, key) for method in config.methods.values()):
            methods = ", ".join(dict.fromkeys(shadowing))
            yield f"{key} has no effect on {methods}, where the method or a grid sets it."


def _shadows(method: MethodSection, key: str) -> bool:
    """Return whether the method's own settings replace this shared one."""
    section, _, name = key.partition(".")
    if section not in _SECTIONS:
        return section in method.model_fields_set and section != "grid"
    own = getattr(method, section)
    if own is None or "type" in own:  # The whole section is replaced.
        return True
    return name in own or (section == "training" and name in method.strategy)


def _refuse_misleading(config: Config, run: Run) -> None:
    method = config.methods[run.method]
    if "strategy" not in method.model_fields_set and not method.plugins and _is_known_method(run.method):
        raise UsageError(
            f"method {run.method} would train Naive, since it names no strategy. "
            "A name is only a label: give a strategy."
        )
    for grid in config.grid:
        for key in grid:
            if _sets_explicitly(method, key):
                raise UsageError(
                    f"method {run.method} sets {key}, and the shared grid would replace that value. "
                    "Give each method a grid of its own."
                )
    strategy = run.settings.strategy["type"]
    for section in _ignored_sections(strategy):
        if getattr(method, section) or any(key.partition(".")[0] == section for key in run.point):
            raise UsageError(
                f"method {run.method} sets or tunes {section}, which {strategy} does not train with."
            )


def _method_notes(config: Config, run: Run) -> Iterator[str]:
    settings = run.settings
    strategy = settings.strategy["type"]
    ignored = _ignored_sections(strategy)
    if "criterion" in ignored and settings.criterion != {"type": "CrossEntropyLoss"}:
        yield f"does not train with criterion, because {strategy} has a loss of its own."
    if strategy == "SCR" and "metrics" in config.model_fields_set:
        yield "logs no training accuracy, because SCR trains no class scores."
    if "optimizer" in ignored:
        yield f"does not use optimizer, because {strategy} takes none."
    if settings.scheduler and run.resolved and run.resolved.training.get("train_epochs") == 1:
        yield "trains one epoch, so scheduler, which acts between epochs, has no effect."


def _ignored_sections(strategy: str) -> list[str]:
    """Return which of ``criterion`` and ``optimizer`` this strategy does not train with."""
    accepted = signature(find(strategy, "strategy")).parameters
    has_own_loss = strategy.rpartition(".")[2] in ("SCR", "ER_AML")
    ignored = []
    if has_own_loss or "criterion" not in accepted:
        ignored.append("criterion")
    if "optimizer" not in accepted:
        ignored.append("optimizer")
    return ignored


def _sets_explicitly(method: MethodSection, key: str) -> bool:
    section, _, name = key.partition(".")
    if section not in (*_SECTIONS, "strategy"):
        return False
    return name in (getattr(method, section) or {})


def _is_known_method(label: str) -> bool:
    """Return whether a reader would take this label for a continual-learning method other than Naive."""
    known = {_letters(name) for name in (*dir(supervised), *strategies.__all__, *_OTHER_METHOD_NAMES)}
    return _letters(label) in known - {"naive"}


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text)).lower()
