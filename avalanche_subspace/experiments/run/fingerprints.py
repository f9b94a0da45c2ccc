"""Digests of a run's data and of the user's code, which show whether a run may be resumed."""

import ast
import hashlib
import site
import sys
import sysconfig
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from avalanche_subspace.core.data.sampling import evenly_spaced
from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.experiments.config.components import find
from avalanche_subspace.experiments.config.plan import Run, digest
from avalanche_subspace.experiments.config.schema import Spec
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.records import Inputs, changed_files
from avalanche_subspace.experiments.run.streams import Streams

# Of a benchmark that has no fingerprint of its own, all labels are read, and this many inputs an experience.
_SAMPLED_INPUTS = 64
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES += map(Path, [*site.getsitepackages(), site.getusersitepackages()])


def inputs_of_data(streams: Streams, spec: Spec) -> Inputs:
    """``source`` stands for the user's files, however they are split, and ``data`` for the streams."""
    own = getattr(streams.benchmark, "fingerprint", None)
    is_users = find(spec["type"], "benchmark").__module__ in users_files()
    source = own() if own else sampled_inputs(streams) if is_users else None
    labels = [
        list(map(int, getattr(e.dataset, "targets", [len(e.dataset)]))) for e in streams.train + streams.test
    ]
    return {"source": source, "data": digest([source, labels])}


def refuse_changed_data(run: Run, streams: Streams) -> None:
    if "data" in run.inputs and inputs_of_data(streams, run.settings.benchmark)["data"] != run.inputs["data"]:
        raise UsageError(
            "The data has changed since the command checked it. Put it back, or choose another --output."
        )


def refuse_changed_code(run: Run) -> None:
    if names := changed_files(run.inputs.get("files", {}), users_files()):
        raise UsageError(
            f"The code of {', '.join(names)} has changed since the command checked it. Put it back, or "
            f"choose "
            "another --output."
        )


def sampled_inputs(streams: Streams) -> str:
    total = hashlib.sha256()
    with private_randomness(0):
        for dataset in (experience.dataset.eval() for experience in streams.train + streams.test):
            for value in tree_leaves(
                [dataset[i] for i in evenly_spaced(len(dataset), _SAMPLED_INPUTS).tolist()]
            ):
                if isinstance(value, torch.Tensor):
                    # With few digits, since processors round a transform differently.
                    total.update(value.detach().bfloat16().float().numpy().tobytes())
    return total.hexdigest()[:12]


def users_files() -> dict[str, str]:
    """A digest of each module of the user's own that has been imported, without its comments and layout."""
    files = {name: Path(vars(module).get("__file__") or "") for name, module in sys.modules.items() if module}
    return {
        name: digest(ast.unparse(ast.parse(file.read_bytes())))
        for name, file in sorted(files.items())
        if file.suffix == ".py" and file.is_absolute() and not name.startswith(("avalanche_subspace", "__"))
        if not any(map(file.is_relative_to, _LIBRARIES))
    }
