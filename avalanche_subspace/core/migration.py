"""Turns what an earlier release stored into today's form, when it is read.

No other module knows of an earlier release. Format 1 was written by two: the first lacks much that the
second has.
"""

import math
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

# Whatever a file holds, before it has today's type.
Stored = Any

# By the package that an unpickler imports first: where pickles look for a class, and where it is.
_MOVED_CLASSES = {
    "curvature": {
        "curvature.solvers.Lanczos": "curvature.hessian.solvers.Lanczos",
        "curvature.subspace.Subspace": "curvature.hessian.subspace.Subspace",
        "curvature.tracker.Tracker": "curvature.hessian.tracker.Tracker",
    },
    "models": {
        "models.PODBlock": "models.podnet.PODBlock",
        "models.ScaledConvolution": "models.podnet.ScaledConvolution",
        "models.study._OneHead": "models.study.OneHead",
        "models.study._TaskHeads": "models.study.TaskHeads",
    },
}
# The keys that the first release lacked, with the values that it behaved as.
_LATER_SETTINGS = {
    "clip_gradient_norm": None,
    "accumulate": 1,
    "early_stopping": None,
    "forward_transfer": False,
    "shortened": None,
}
# The defaults that have changed, as a run had them that recorded no value or this one.
_EARLIER_DEFAULTS: dict[str, Stored] = {
    "EOPCPlugin": {"epochs": 3, "budget": math.inf, "lr": 0.01},
    "HessianSpectrumPlugin": {"max_bases": None},
    "SubspaceProtectionPlugin": {"strength": 5.0},
}
_REPORT_MARKS = {
    "report.md": b"standard deviation over seeds",
    "table.csv": b"method,grid,seeds",
    "table.tex": b"Method & Seeds",
}


def place_moved_classes(package: str) -> None:
    """For every unpickler, since Avalanche opens its own checkpoints."""
    for old, new in _MOVED_CLASSES[package].items():
        module, _, name = f"avalanche_subspace.{old}".rpartition(".")
        found = pkgutil.resolve_name(":".join(f"avalanche_subspace.{new}".rsplit(".", 1)))
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, found)


def earlier_defaults(kind: str, recorded: Stored) -> Stored:
    return {"normalize_on": "all"} if recorded.get("normalize") else _EARLIER_DEFAULTS.get(kind, {})


# Objects.


def pickled(kind: str, settings: Stored, data: Stored) -> tuple[Stored, Stored]:
    """The settings and data of a ``PlainState``."""
    if kind in ("SubspaceProtectionPlugin", "GPMPlugin") and data:
        data = filtering_state(data)
    elif kind == "EOPCPlugin":
        data = {"trained": 0} | data
    elif kind == "CurvaturePathPlugin":
        data = data | {"kept": _with_units({"layers": {}, "diagonal": {}, "sizes": {}} | data["kept"])}
    elif kind in ("SubspaceProjectionPlugin", "HessianSpectrumPlugin"):
        data = {"sampler": None} | data
    return earlier_defaults(kind, settings) | settings, data


def filtering_state(state: Stored) -> Stored:
    state = {
        "tasks": 0,
        "anchors": {},
        "default_strength": 5.0,
        "spread": 0.0,
        "steps": 0,
        **state,
        "kept": _with_units(state["kept"]),
    }
    if "roles" not in state:
        frozen = state.pop("unmeasured", [])
        state["roles"] = {
            "idle": [name for name in state["treatment"] if name not in frozen],
            "heads": [],
            "statistics": [],
        }
    return state


def _with_units(kept: Stored) -> Stored:
    """A bias's input was 1, and the inputs' mean was not kept."""
    return (
        kept | {"layers": {name: {"unit": 1.0, "mean": None} | each for name, each in kept["layers"].items()}}
        if "layers" in kept
        else kept
    )


def strategy(state: Stored) -> Stored:
    return {"precision": None} | state


def pod_block(block: Any) -> None:
    """Its shortcut's convolution once had the stride that the block now takes before it."""
    if block.shortcut is not None:
        block.shortcut[0].stride = (1, 1)


# Files.


def json_file(name: str, data: Stored) -> Stored:
    if name == "result.json":
        hardware = {"processes": 1} | data["hardware"]
        return (
            dict.fromkeys(("scenario", "forward_transfer", "order", "stored_bytes"))
            | data
            | {"hardware": hardware}
        )
    if name == "comparison.json" and not isinstance(baseline := data.get("baseline"), list):
        return data | {"baseline": [baseline] if baseline else []}
    if name == "inputs.json":
        # Its digests of single definitions, under "code", cannot be compared with those of files.
        return {"files": {}} | data
    return data


def model_file(data: Stored) -> Stored:
    """It held the strategy's model without a head that a plugin kept, and nobody had checked it."""
    return {"is_scored": None} | data


def checkpoint(data: Stored) -> Stored:
    return {"events": None} | data


def report_files(folder: Path) -> Iterator[str]:
    """Those that we wrote into a folder that has no record of them. They are known by their words."""
    for name, mark in _REPORT_MARKS.items():
        if (folder / name).is_file() and (
            mark in (content := (folder / name).read_bytes()) or not content.strip()
        ):
            yield name
            for path in folder.glob("figures/*") if name == "report.md" else ():
                if f"](figures/{path.name})".encode() in content:
                    yield f"figures/{path.name}"


def rename_first_experience(
    folder: Path, start: Sequence[object], settings: Stored, inputs: Stored, digest: Callable[[object], str]
) -> None:
    """Give a shared first experience the name of this ``folder``, from any that it had."""
    settings = {
        key: value
        for key, value in settings.items()
        if key != "loggers" and (key not in _LATER_SETTINGS or value != _LATER_SETTINGS[key])
    }
    portable = {key: value for key, value in settings.items() if key not in ("device", "threads")}
    for section in ("training", "strategy"):
        portable[section] = {key: value for key, value in settings[section].items() if key != "eval_mb_size"}
    sources = [inputs.get("source"), inputs.get("code", {})]
    for parts in ([settings], [settings, sources], [portable, sources]):
        if (earlier := folder.with_name(digest([*start, *parts]))).exists() and not folder.exists():
            earlier.rename(folder)
