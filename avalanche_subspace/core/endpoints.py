"""Two versions of one model: their difference, and loading a point between them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from avalanche_subspace.core import adapters, mutation
from avalanche_subspace.core.isolation import replaced
from avalanche_subspace.core.spectral_norm import refit_spectral_norms
from avalanche_subspace.core.tensors import at_least_float32, fits_within, resized_like, unflatten
from avalanche_subspace.core.weights import Weights

Tensors = Mapping[str, Tensor]


class Endpoints:
    """The tensors of an earlier and a later version of a model, one of which is the live model.

    Give the other version as ``start`` or as ``end``, by name. It is brought to the live model's shapes, so
    rows that only the live model has, such as those of a grown head, count as unchanged. So does any tensor
    that is left out. The live tensors that differ are copied, which lets the model be moved and put back.

    Attributes:
        start: every parameter and buffer of the earlier version.
        end: the same of the later one.
        changed: the names of the tensors that differ.
        parameters: the live floating-point parameters among those, by name.
        buffers: the names of the floating-point buffers among those.
    """

    def __init__(self, weights: Weights, *, start: Tensors | None = None, end: Tensors | None = None) -> None:
        self.weights = weights
        live = {name: t.detach() for name, t in weights.tensors().items() if not nn.parameter.is_lazy(t)}
        other = _differing(start or end or {}, live)
        live |= {name: live[name].clone() for name in other}
        self.start = live | other if end is None else live
        self.end = live if end is None else live | other
        self.changed = list(other)
        real = {name for name in other if live[name].is_floating_point()}
        self.parameters = {name: p for name, p in weights.parameters().items() if name in real}
        self.buffers = [name for name in weights.buffers() if name in real]

    def delta(self, name: str) -> Tensor:
        """θ₁ − θ₀ for one tensor, in float32 at least."""
        return at_least_float32(self.end[name]) - self.start[name]

    def on_line(self, name: str, position: float) -> Tensor:
        """(1 − t)·θ₀ + t·θ₁ for one tensor, in float32 at least."""
        return at_least_float32(self.start[name]).lerp(at_least_float32(self.end[name]), position)

    def convert_to_float32(self) -> None:
        """Hold the changed tensors in float32 at least, for a path that does its own arithmetic on them."""
        for name in (*self.parameters, *self.buffers):
            self.start[name] = at_least_float32(self.start[name])
            self.end[name] = at_least_float32(self.end[name])

    def detach_from_models(self) -> None:
        """Copy what is still shared with the two models, so that the user may go on to change them."""
        changed = set(self.changed)
        for name in self.start:
            self.start[name] = self.start[name].clone()
            if name not in changed:
                self.end[name] = self.start[name]

    def load(self, tensors: Tensors) -> None:
        """Write these values into the live model."""
        self._load(tensors.items())

    def load_start(self) -> None:
        self._load((name, self.start[name]) for name in (*self.parameters, *self.buffers))

    def load_end(self) -> None:
        self._load((name, self.end[name]) for name in (*self.parameters, *self.buffers))

    def load_on_line(self, position: float, names: Iterable[str] | None = None) -> None:
        """Move the live model, or only its tensors of these ``names``, to a point of the straight line."""
        names = (*self.parameters, *self.buffers) if names is None else names
        self._load((name, self.on_line(name, position)) for name in names)
        if self.buffers and 0 < position < 1:
            refit_spectral_norms(self.weights.model)

    def load_point(self, vector: Tensor, position: float) -> None:
        """Load the changed parameters from a flat vector, and put the buffers on the straight line."""
        self._load(zip(self.parameters, unflatten(vector, list(self.parameters.values())), strict=True))
        self.load_on_line(position, self.buffers)

    @torch.no_grad()
    def _load(self, values: Iterable[tuple[str, Tensor]]) -> None:
        # Buffers are looked up each time, because a measurement swaps them for copies.
        buffers = self.weights.buffers() if len(self.changed) > len(self.parameters) else {}
        for name, value in values:
            target = self.parameters[name] if name in self.parameters else buffers[name]
            target.copy_(value.to_dense())
        mutation.allow(self.parameters.values())

    @contextmanager
    def substituted(self, tensors: Tensors) -> Iterator[None]:
        """Inside, the live model computes with these tensors. Nothing is copied or overwritten."""
        live = self.weights.tensors()
        with ExitStack() as stack:
            for name, value in tensors.items():
                stack.enter_context(replaced(live[name], "data", value))
            yield


def _differing(other: Tensors, live: Tensors) -> dict[str, Tensor]:
    """The tensors of ``other`` that differ from the live ones, in their shapes, types and devices."""
    found = {}
    for name, tensor in live.items():
        if name in other:
            value = resized_like(other[name].detach(), tensor)
            if not torch.equal(value, tensor):
                found[name] = value
    return found


def snapshot(weights: Weights) -> dict[str, Tensor]:
    """A copy of the model's parameters and buffers, to serve as an endpoint later."""
    return {name: t.detach().clone() for name, t in weights.tensors().items() if not nn.parameter.is_lazy(t)}


def comparable_models(start: nn.Module, end: nn.Module) -> tuple[Weights, Weights]:
    """The two models with their adapters merged. Any pair but two versions of one model is refused."""
    if adapters.is_base_of(start, end):
        earlier = Weights(adapters.before_adapting(end))
    else:
        earlier = Weights(adapters.with_merged_adapters(start))
    later = Weights(adapters.with_merged_adapters(end))
    earlier.check_unsharded()
    later.check_unsharded()
    counterparts = later.aliases()
    for name, parameter in earlier.parameters().items():
        if name not in counterparts or not fits_within(parameter.shape, counterparts[name].shape):
            raise ValueError(
                f"start has {name} of shape {tuple(parameter.shape)}, which end lacks or has in a smaller "
                "size. This needs two versions of one model."
            )
        if counterparts[name].requires_grad and _share_memory(parameter, counterparts[name]):
            raise ValueError(
                f"start and end share {name}, so training has moved it in both. Take start = "
                "copy.deepcopy(model) before training, or freeze what they share."
            )
    return earlier, later


def _share_memory(first: Tensor, second: Tensor) -> bool:
    # A tensor subclass that wraps another has the address 0.
    return first is second or first.data_ptr() == second.data_ptr() != 0


@contextmanager
def untied(start: Weights, end: Weights) -> Iterator[None]:
    """Inside, a weight that is tied in ``start`` but not in ``end`` is a separate parameter for each use."""
    later = end.parameters()
    modules = start.modules()
    with ExitStack() as stack:
        for name, parameter in start.aliases().items():
            if name in later and name not in start.parameters():
                owner, _, attribute = name.rpartition(".")
                stack.enter_context(replaced(modules[owner], attribute, nn.Parameter(parameter.detach())))
        yield
