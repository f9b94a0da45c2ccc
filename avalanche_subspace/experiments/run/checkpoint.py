"""A run's checkpoint: plain data around a pickle of the strategy, with the data set left out."""

import io
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import dill
import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.flat_data import FlatData
from avalanche.training.determinism.rng_manager import RNGManager
from torch import Tensor, nn

from avalanche_subspace.core import migration
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.errors import UsageError, describe
from avalanche_subspace.experiments.run.streams import Streams
from avalanche_subspace.hosts.avalanche.faults import random_state_for

# Objects that a pickle refers to by these names, and does not hold.
Named = dict[str, object]


class Stored(TypedDict):
    """A checkpoint's file, which ``torch.load(weights_only=True)`` opens.

    Attributes:
        device: a run goes on only on this kind of device, and with these ``train_sizes``.
        progress: the fields of ``Progress``.
        pickle: the strategy and the global random state, as the bytes of a dill pickle.
        tensors: those that the pickle refers to by position.
        events: a copy of the events file.
    """

    format_version: int
    device: str
    train_sizes: list[int]
    progress: StateDict
    pickle: Tensor
    tensors: list[Tensor]
    events: Tensor | None


@dataclass
class Progress:
    """What the run has done. ``epochs`` counts into the next experience, for strategies that can."""

    experiences: int = 0
    epochs: int = 0
    seconds: float = 0.0
    events_bytes: int = 0
    # The training iteration at which each experience ended.
    boundaries: list[int] = field(default_factory=list)
    # stream → classifier → accuracy matrix
    matrices: dict[str, dict[str, list[list[float]]]] = field(default_factory=dict)
    # The untrained model's test accuracies, if forward transfer is asked for.
    untrained: list[float] | None = None


def externals(streams: Streams, logger: Any) -> Named:
    """What every run builds anew, by name. The names are part of the stored format."""
    named: Named = {"logger": logger}
    seen: set[int] = set()

    def add(name: str, node: Any) -> None:
        if node is None or id(node) in seen:
            return
        seen.add(id(node))
        named[name] = node
        if isinstance(node, AvalancheDataset):
            add(f"{name}/data", node._flat_data)
            for key, attribute in node._data_attributes.items():
                add(f"{name}/{key}", attribute)
        elif isinstance(node, DataAttribute):
            add(f"{name}/data", node.data)
        elif isinstance(node, FlatData):
            add(f"{name}/indices", node._indices)
            for index, child in enumerate(node._datasets):
                add(f"{name}/{index}", child)

    for stream, experiences in streams.by_name().items():
        for index, experience in enumerate(experiences):
            add(f"{stream}/{index}", experience)
            add(f"{stream}/{index}/dataset", experience.dataset)
            add(f"{stream}/stream", experience.origin_stream)
            add("benchmark", experience.origin_stream.benchmark)
    return named


def pickled(content: Any, named: Named) -> tuple[bytes, list[Tensor]]:
    """The pickle, and apart from it the tensors, which ``torch.save`` stores better."""
    references: dict[int, Any] = {id(value): name for name, value in named.items()}
    tensors: list[Tensor] = []

    class Pickler(dill.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if (
                isinstance(value, Tensor)
                and not isinstance(value, nn.Parameter)
                and id(value) not in references
            ):
                references[id(value)] = len(tensors)
                tensors.append(value)
            elif isinstance(value, torch.device):
                return "cpu" if value.type == "cpu" else "device"
            return references.get(id(value))

    buffer = io.BytesIO()
    Pickler(buffer, byref=True).dump(content)
    return buffer.getvalue(), [tensor if tensor.is_leaf else tensor.detach() for tensor in tensors]


def save(
    path: Path, strategy: Any, progress: Progress, streams: Streams, logger: Any, events: bytes = b""
) -> None:
    strategy.evaluator.reset_last_metrics()
    with random_state_for(strategy.device):
        content, tensors = pickled((strategy, RNGManager), externals(streams, logger))
    data: Stored = {
        "format_version": storage.FORMAT_VERSION,
        "progress": asdict(progress),
        "device": strategy.device.type,
        "train_sizes": _sizes(streams),
        "pickle": as_tensor(content),
        "tensors": tensors,
        "events": as_tensor(events) if events else None,
    }
    save_tensors(path, data)


def as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def logged_events(path: Path) -> bytes:
    """The TensorBoard file as it was at the checkpoint."""
    events = read(path, torch.device("cpu"))["events"]
    return b"" if events is None else events.numpy().tobytes()


def save_tensors(path: Path, data: Any) -> None:
    # Through memory, because torch.save hides a full disk behind an error of its own.
    buffer = io.BytesIO()
    torch.save(data, buffer)
    with storage.atomic(path) as file:
        file.write(buffer.getbuffer())


def load(
    path: Path,
    streams: Streams,
    logger: Any,
    device: torch.device,
    *,
    first_only: bool = False,
    content: bytes | None = None,
) -> tuple[Any, Progress]:
    """The strategy and progress. It also sets the global random generators, and runs code.

    With ``first_only``, the streams may differ from the saved ones after their first experience.
    ``content`` is that of the file, for a process that does not have it.
    """
    data = read(path, device, io.BytesIO(content) if content else None)
    if data["device"] != device.type:
        raise UsageError(f"{path} was saved on {data['device']}, and cannot go on with {device.type}")
    compared = slice(1 if first_only else None)
    if data["train_sizes"][compared] != _sizes(streams)[compared]:
        raise UsageError(f"The data has changed since {path} was saved. Choose another --output.")
    with random_state_for(device):
        strategy, _ = unpickled(data, externals(streams, logger), device)
    return strategy, Progress(**data["progress"])


def read(path: Path, device: torch.device, content: io.BytesIO | None = None) -> Stored:
    """What was on any accelerator comes to ``device``."""
    places = {name: str(device) for name in ("mps", "mps:0", *(f"cuda:{index}" for index in range(64)))}
    try:
        data = torch.load(content or path, map_location=places, weights_only=True)
        return migration.checkpoint(storage.supported(data, path))
    except (RuntimeError, EOFError, OSError, MemoryError, dill.UnpicklingError) as error:
        if _is_sound(content or path):
            raise UsageError(f"{path} is whole, but cannot be loaded here: {describe(error)}") from error
        raise UsageError(f"{path} is damaged ({error}). Delete it to start this run again.") from error


def _is_sound(file: Path | io.BytesIO) -> bool:
    """A file that cannot be opened raises the system's own error."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError):
        return False


def unpickled(data: Stored, named: Named, device: torch.device) -> Any:
    named = named | {"device": device, "cpu": torch.device("cpu")}

    class Unpickler(dill.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            return data["tensors"][reference] if isinstance(reference, int) else named[reference]

    return Unpickler(io.BytesIO(data["pickle"].numpy().tobytes())).load()


def _sizes(streams: Streams) -> list[int]:
    return [len(experience.dataset) for experience in streams.train]
