"""From a strategy in training to the Hessians of its current experience."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from torch import Tensor, nn

from avalanche_subspace._isolation import derived_seed, private_randomness
from avalanche_subspace.curvature import HessianSampler, Subspace
from avalanche_subspace.curvature.memory import available_bytes
from avalanche_subspace.host.batches import read_batch
from avalanche_subspace.host.strategy import position, training_loss, training_outputs

PROBE_SAMPLES = 32


def as_patterns(parameters: str | Sequence[str] | None) -> list[str] | None:
    if parameters is None:
        return None
    patterns = [parameters] if isinstance(parameters, str) else list(parameters)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("parameters must be names or patterns, such as ['features.*'], or None for all")
    return patterns


def candidates(model: nn.Module, patterns: Sequence[str] | None) -> dict[str, Tensor]:
    """The trainable parameters that ``patterns`` name; a module's name stands for all of its own."""
    trainable: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if patterns is None:
        return trainable
    chosen: set[str] = set()
    for pattern in patterns:
        matches = [name for name in trainable if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")]
        if not matches:
            raise ValueError(
                f"parameters: {pattern!r} matches no trainable parameter. "
                f"The model has {', '.join(trainable)}"
            )
        chosen.update(matches)
    return {name: parameter for name, parameter in trainable.items() if name in chosen}


def check_room(strategy: Any, patterns: Sequence[str] | None, k: int, vectors: int, remedy: str = "") -> None:
    """Refuse a k that the parameters or the memory cannot hold."""
    parameters = candidates(strategy.model, patterns).values()
    _check_dimension(k, sum(parameter.numel() for parameter in parameters))
    needed = vectors * sum(parameter.nbytes for parameter in parameters)
    if needed > (free := available_bytes(strategy.device)):
        raise MemoryError(
            f"k={k} needs about {needed / 1e9:.1f} GB on this model ({vectors} vectors of its size), and "
            f"{free / 1e9:.1f} GB is free on {strategy.device}. Lower k{remedy}, or choose fewer layers "
            "with parameters=."
        )


def _check_dimension(k: int, size: int) -> None:
    if k > size:
        raise ValueError(f"k={k} is more than the {size} weights that the curvature is taken over")


@contextmanager
def naming_the_step(strategy: Any) -> Iterator[None]:
    try:
        yield
    except FloatingPointError as error:
        raise FloatingPointError(f"{error} {position(strategy)}. Try a lower learning rate.") from error


class ExperienceCurvature:
    """The sampler of one experience, over the chosen parameters that its loss depends on.

    ``resumed`` is the sampler's state, from a checkpoint taken within this experience.
    """

    def __init__(
        self,
        strategy: Any,
        patterns: Sequence[str] | None,
        k: int,
        samples: int,
        purpose: str,
        resumed: dict[str, Any] | None = None,
    ) -> None:
        self._model = strategy.model
        seed = derived_seed(purpose, strategy.clock.train_exp_counter)
        dataset = strategy.adapted_dataset
        fetch = partial(_fetch, dataset, strategy.device, seed)
        loss = partial(training_loss, strategy)
        self._fetch, self._outputs = fetch, partial(training_outputs, strategy)

        chosen = candidates(self._model, patterns)
        with torch.enable_grad():
            probe = loss(fetch(_probe_indices(len(dataset))))
        if not probe.requires_grad:
            raise ValueError("The loss has no gradient in evaluation mode, which is where curvature is taken")
        gradients = torch.autograd.grad(probe, list(chosen.values()), allow_unused=True)
        used = {id(p) for p, gradient in zip(chosen.values(), gradients, strict=True) if gradient is not None}
        if patterns is None:
            used -= _task_heads(self._model, used)
        parameters = {name: parameter for name, parameter in chosen.items() if id(parameter) in used}
        _check_dimension(k, sum(parameter.numel() for parameter in parameters.values()))

        self.parameters = list(parameters.values())
        self._names = tuple(parameters)
        self._shapes = tuple(tuple(parameter.shape) for parameter in self.parameters)
        self.sampler = HessianSampler(loss, parameters, fetch, len(dataset), samples=samples, seed=seed + 1)
        if resumed is not None:
            self.sampler.load_state_dict(resumed)

    def is_current(self) -> bool:
        """False once an evaluation has grown a head, which replaces its parameters."""
        live = {id(parameter) for parameter in self._model.parameters()}
        return all(id(parameter) in live for parameter in self.parameters)

    def passes(self, batch_size: int) -> Iterator[Callable[[], list[Tensor]]]:
        """For each batch of a fresh draw of samples, a function that gives the model's outputs."""
        order = torch.randperm(self.sampler.population, generator=self.sampler.generator)
        for indices in order[: self.sampler.samples].split(batch_size):
            yield partial(self._outputs, self._fetch(indices))

    def named(self, subspace: Subspace) -> Subspace:
        return Subspace(subspace.vectors, subspace.values, self._names, self._shapes, subspace.residual)

    def gradient(self) -> Tensor:
        """The mini-batch gradient that the parameters hold now."""
        return torch.cat(
            [(torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in self.parameters]
        )


def _probe_indices(size: int) -> Tensor:
    """Spread evenly, so that each task of a joined data set is likely to be among them."""
    return torch.linspace(0, size - 1, min(PROBE_SAMPLES, size), dtype=torch.float64).long()


def _fetch(dataset: Any, device: torch.device, seed: int, indices: Tensor) -> list[Tensor]:
    # The indices seed the augmentation, so that a resumed run finds the same fixed samples.
    with private_randomness(zlib.crc32(indices.numpy().tobytes(), seed)):
        return [part.to(device) for part in read_batch(dataset, indices, device)]


def _task_heads(model: nn.Module, used: set[int]) -> set[int]:
    """Avalanche's task heads, and a ``MultiTaskModule``'s own collection of which only some run."""
    heads: set[int] = set()
    for module in model.modules():
        if isinstance(module, MultiHeadClassifier):
            heads.update(map(id, module.parameters()))
        elif isinstance(module, MultiTaskModule):
            for group in module.children():
                if isinstance(group, nn.ModuleDict | nn.ModuleList):
                    members = [[id(p) for p in m.parameters() if p.requires_grad] for m in group.children()]
                    if any(member and used.isdisjoint(member) for member in members):
                        heads.update(map(id, group.parameters()))
    return heads


def save_basis(basis: Subspace | None) -> dict[str, Any] | None:
    if basis is None:
        return None
    # Cloned, because a slice would carry the rows beside it into the file.
    return vars(basis) | {"vectors": basis.vectors.clone(), "values": basis.values.clone()}


def load_basis(data: dict[str, Any] | None) -> Subspace | None:
    return None if data is None else Subspace(**data)
