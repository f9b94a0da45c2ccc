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
from avalanche_subspace.experiments.records import Fingerprints, changed_files
from avalanche_subspace.experiments.run.streams import Streams

# The digest of a user's own benchmark reads this many inputs of each experience, since all would be slow.
_SAMPLED_INPUTS = 64
# Modules in these folders are installed libraries. All others count as the user's code.
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES += map(Path, [*site.getsitepackages(), site.getusersitepackages()])


def data_fingerprints(streams: Streams, spec: Spec) -> Fingerprints:
    """Return the digests ``source`` and ``data`` of the benchmark that ``spec`` has built."""
    if fingerprint := getattr(streams.benchmark, "fingerprint", None):
        source = fingerprint()
    elif find(spec["type"], "benchmark").__module__ in user_module_digests():
        source = sampled_inputs_digest(streams)
    else:
        source = None
    labels = []
    for experience in streams.train + streams.test:
        # For a data set without labels, its length is all that is compared.
        targets = getattr(experience.dataset, "targets", [len(experience.dataset)])
        labels.append([int(target) for target in targets])
    return {"source": source, "data": digest([source, labels])}


def refuse_changed_data(run: Run, streams: Streams) -> None:
    if "data" not in run.inputs:
        return
    if data_fingerprints(streams, run.settings.benchmark)["data"] != run.inputs["data"]:
        raise UsageError(
            "The data has changed since the command checked it. Put it back, or choose another --output."
        )


def refuse_changed_code(run: Run) -> None:
    if names := changed_files(run.inputs.get("files", {}), user_module_digests()):
        raise UsageError(
            f"The code of {', '.join(names)} has changed since the command checked it. "
            "Put it back, or choose another --output."
        )


def sampled_inputs_digest(streams: Streams) -> str:
    """Return a digest of evenly spaced samples of every experience."""
    hasher = hashlib.sha256()
    with private_randomness(0):
        for experience in streams.train + streams.test:
            dataset = experience.dataset.eval()
            samples = [dataset[index] for index in evenly_spaced(len(dataset), _SAMPLED_INPUTS).tolist()]
            for value in tree_leaves(samples):
                if isinstance(value, torch.Tensor):
                    # Rounding to bfloat16 hides that processors compute a transform slightly differently.
                    hasher.update(value.detach().bfloat16().float().numpy().tobytes())
    return hasher.hexdigest()[:12]


def user_module_digests() -> dict[str, str]:
    """Return a digest of each imported module of the user's, which ignores comments and layout."""
    files = {name: Path(vars(module).get("__file__") or "") for name, module in sys.modules.items() if module}
    return {
        name: digest(ast.unparse(ast.parse(file.read_bytes())))
        for name, file in sorted(files.items())
        if _is_user_module(name, file)
    }


def _is_user_module(name: str, file: Path) -> bool:
    if file.suffix != ".py" or not file.is_absolute() or name.startswith(("avalanche_subspace", "__")):
        return False
    return not any(file.is_relative_to(library) for library in _LIBRARIES)
