"""Keeps a frozen backbone's features on disk, so that all runs compute them once between them.

A folder belongs to one backbone, and is named by a digest of all that its outputs depend on. Within it, each
input's features are found by a digest of that input, whatever the stream and its order. A file is named by a
digest of its own bytes. Against any cause of change that these miss, a few samples are computed again.
"""

import hashlib
import io
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from avalanche_subspace.core.files import atomic_write
from avalanche_subspace.core.isolation import evaluation_mode, private_randomness
from avalanche_subspace.core.override import Override
from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.experiments.config.plan import digest
from avalanche_subspace.experiments.config.schema import Settings
from avalanche_subspace.experiments.config.settings import with_defaults
from avalanche_subspace.experiments.run.fingerprints import user_module_digests
from avalanche_subspace.experiments.run.frozen_backbone import find_frozen_backbone
from avalanche_subspace.experiments.run.streams import Streams
from avalanche_subspace.hosts.avalanche.batches import read_batch

FOLDER_VARIABLE = "AVALANCHE_SUBSPACE_CACHE"
_DEFAULT_FOLDER = "~/.avalanche/features"
# A new version of one of these may compute other features from the same weights.
_LIBRARIES = ("torch", "timm", "transformers")
# The pass is cut into parts by the first so many hex digits of each input's digest. A part is saved as one
# file, and is what parallel runs share out. Small data has fewer parts, so that its batches stay large.
_PART_DIGITS = 2
_SMALL_DATA = 8192
_READ_SIZE = 256
# So many cached samples are computed again as a check, and may differ by these shares of their norm.
_CHECKED_SAMPLES = 4
_TOLERANCE = 1e-3
_BFLOAT16_TOLERANCE = 0.05

# A data set, and the index of a sample in it.
_Sample = tuple[Any, int]


class FeatureCache:
    """The features of one frozen backbone, which is the module ``name`` of the model."""

    def __init__(self, model: nn.Module, name: str, settings: Settings, device: torch.device) -> None:
        self._name = name
        self._device = device
        self._bfloat16 = settings.bfloat16
        self._batch_size = settings.arguments.get("eval_mb_size", _READ_SIZE)
        self._weights_digest = _tensors_digest(model.get_submodule(name).state_dict().values())
        versions = {each.name: each.version for each in metadata.distributions() if each.name in _LIBRARIES}
        model_settings = with_defaults(settings).model
        identity = [model_settings, user_module_digests(), versions, device.type, self._bfloat16]
        root = Path(os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER).expanduser()
        self.folder = root / digest([self._weights_digest, *identity])
        self._features: dict[str, Tensor] = {}
        self._read_files: set[Path] = set()

    @staticmethod
    def filled(
        model: nn.Module, streams: Streams, settings: Settings, device: torch.device
    ) -> "FeatureCache | None":
        """A cache with the features of all unaugmented samples, or None without a frozen backbone."""
        with private_randomness(0):
            name = find_frozen_backbone(model, streams.train[0].dataset, device)
            if name is None:
                return None
            cache = FeatureCache(model, name, settings, device)
            datasets = [each.dataset.eval() for stream in streams.by_name().values() for each in stream]
            try:
                cache._fill(model.get_submodule(name), datasets)
            except OSError as error:
                raise OSError(
                    f"The features cannot be kept in {cache.folder}: {error}. Set {FOLDER_VARIABLE} to "
                    "another folder, or give cache_features: false."
                ) from error
        return cache

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        """Inside, the backbone of this model looks its features up, as long as it has not changed."""
        backbone = model.get_submodule(self._name)
        compute = backbone.forward
        tensors = [*backbone.parameters(), *backbone.buffers()]
        versions = [tensor._version for tensor in tensors]
        has_buffers = any(True for _ in backbone.buffers())
        is_unchanged = self._has_same_weights(backbone)

        def forward(*inputs: Any, **options: Any) -> Any:
            nonlocal is_unchanged
            is_training = any(module.training for module in backbone.modules())
            # A pass in training mode may update running statistics.
            is_unchanged &= versions == [t._version for t in tensors] and not (is_training and has_buffers)
            needs_gradient = any(tensor.requires_grad for tensor in (*tensors, *inputs[:1]))
            if is_unchanged and len(inputs) == 1 and not (options or is_training or needs_gradient):
                found = [self._features.get(key) for key in _row_digests(inputs[0])]
                if found and all(row is not None for row in found):
                    return torch.stack([row for row in found if row is not None]).to(inputs[0].device)
            return compute(*inputs, **options)

        with ExitStack() as stack:
            Override.install(backbone, "forward", forward)
            stack.callback(backbone.forward.remove)  # type: ignore[attr-defined]
            yield
        if (
            is_unchanged
            and versions == [t._version for t in tensors]
            and not self._has_same_weights(backbone)
        ):
            raise RuntimeError(
                "The frozen backbone's weights were replaced, or edited through .data, while its cached "
                "features were in use. Give cache_features: false."
            )

    def _has_same_weights(self, backbone: nn.Module) -> bool:
        return _tensors_digest(backbone.state_dict().values()) == self._weights_digest

    def _fill(self, backbone: nn.Module, datasets: list[Any]) -> None:
        samples: dict[str, _Sample] = {}
        for dataset in datasets:
            for rows in torch.arange(len(dataset)).split(_READ_SIZE):
                keys = _row_digests(read_batch(dataset, rows)[0])
                samples |= {key: (dataset, row) for key, row in zip(keys, rows.tolist(), strict=True)}
        self.folder.mkdir(parents=True, exist_ok=True)
        self._read_new_files()
        self._discard_if_outdated(backbone, samples)
        digits = 1 if len(samples) <= _SMALL_DATA else _PART_DIGITS
        parts: dict[str, list[_Sample]] = defaultdict(list)
        for key in sorted(samples.keys() - self._features.keys()):
            parts[key[:digits]].append(samples[key])
        if parts:
            missing = sum(map(len, parts.values()))
            print(f"Computing the features of {missing:,} samples, for {self.folder}", file=sys.stderr)
        # The first round skips the parts that another run is computing, and the second waits for them.
        for timeout, label in ((0, "Features"), (-1, "Features of other runs")):
            for part in with_progress(list(parts), label):
                with suppress(Timeout), FileLock(self.folder / f".{part}.lock", timeout):
                    self._read_new_files()
                    self._compute(backbone, parts.pop(part))

    def _discard_if_outdated(self, backbone: nn.Module, samples: dict[str, _Sample]) -> None:
        tolerance = _BFLOAT16_TOLERANCE if self._bfloat16 else _TOLERANCE
        keys = sorted(samples.keys() & self._features.keys())
        # Neighbouring keys share a file, so the checks are spread over all of them.
        for key in keys[:: max(len(keys) // _CHECKED_SAMPLES, 1)][:_CHECKED_SAMPLES]:
            dataset, row = samples[key]
            [fresh] = self._run(backbone, read_batch(dataset, torch.tensor([row]))[0])
            cached = self._features[key]
            if fresh.shape != cached.shape or not torch.dist(fresh, cached) <= tolerance * fresh.norm():
                for file in self._read_files:
                    file.unlink(missing_ok=True)
                self._features, self._read_files = {}, set()
                return

    @torch.no_grad()
    def _run(self, backbone: nn.Module, batch: Tensor) -> Tensor:
        # With TF32, a GPU's features depend on the batch size by up to 1 %, and would fail their check.
        with (
            evaluation_mode(backbone),
            full_precision(self._device),
            torch.autocast(self._device.type, torch.bfloat16, self._bfloat16),
        ):
            features = backbone(batch.to(self._device, copy=True)).cpu()
        return features.float() if self._bfloat16 else features

    def _compute(self, backbone: nn.Module, samples: list[_Sample]) -> None:
        """Add these samples' features, and save them as one file."""
        computed: dict[str, Tensor] = {}
        for batch in self._missing_batches(samples):
            computed |= zip(_row_digests(batch), self._run(backbone, batch), strict=True)
        if computed:
            content = io.BytesIO()
            torch.save({"keys": list(computed), "features": torch.stack(list(computed.values()))}, content)
            with atomic_write(self.folder / _file_name(content.getvalue())) as file:
                file.write(content.getvalue())
            self._read_new_files()

    def _missing_batches(self, samples: list[_Sample]) -> Iterator[Tensor]:
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for dataset, row in samples:
            inputs = read_batch(dataset, torch.tensor([row]))[0]
            if _row_digests(inputs)[0] not in self._features:
                by_shape[inputs.shape].append(inputs)
                if len(by_shape[inputs.shape]) == self._batch_size:
                    yield torch.cat(by_shape.pop(inputs.shape))
        yield from map(torch.cat, by_shape.values())

    def _read_new_files(self) -> None:
        for file in sorted(set(self.folder.glob("*.pt")) - self._read_files):
            try:
                content = file.read_bytes()
            except FileNotFoundError:  # A parallel run has found it outdated.
                continue
            if file.name == _file_name(content):  # A damaged file is skipped, and its part is computed again.
                data = torch.load(io.BytesIO(content), weights_only=True)
                self._features |= zip(data["keys"], data["features"], strict=True)
                self._read_files.add(file)


def attached(cache: FeatureCache | None, model: nn.Module) -> AbstractContextManager[None]:
    return nullcontext() if cache is None else cache.attached(model)


def _file_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.pt"


def _tensors_digest(tensors: Iterable[Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        hasher.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:32]


def _row_digests(batch: Tensor) -> list[str]:
    return [_tensors_digest([row]) for row in batch.detach().cpu()]
