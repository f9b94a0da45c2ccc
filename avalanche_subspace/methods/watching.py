"""Noticing weights that have moved outside a filtered step, for next to nothing in each step."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from avalanche_subspace.core import mutation
from avalanche_subspace.core.weights import Weights

_SAMPLED = 64
# Reading from an accelerator makes the host wait, so an edit through ``.data`` is looked for less often
# there.
_STEPS_BETWEEN_READS = 16
# Undoing a perturbation, as SAM does, leaves rounding errors.
_TOLERANCE = 1e-5


class Watch:
    """Keeps each tensor's version, its sum and some of its values, as ``follow`` last found them."""

    def __init__(self, weights: Weights, parameters: Iterable[Tensor]) -> None:
        # An embedding with max_norm rescales its own rows.
        modules = (m for m in weights.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        restless = {id(module.weight) for module in modules if module.max_norm is not None}
        self._weights, self._parameters = (
            weights,
            [p for p in dict.fromkeys(parameters) if id(p) not in restless],
        )
        names = {id(p): name for name, (group, _) in weights.groups().items() for p in group}
        self._names = [names.get(id(parameter), "") for parameter in self._parameters]
        self._marks: list[tuple[int, int]] = []
        self._views: list[Tensor] = []
        self._steps = 0
        mutation.listen_to_loading(weights.model)
        self.follow()

    @torch.no_grad()
    def follow(self) -> None:
        marks = self._current_marks()
        if [place for place, _ in marks] != [place for place, _ in self._marks]:
            self._shapes = [parameter.shape for parameter in self._parameters]
            self._views = [p.detach()[_some_of(p.shape)] for p in self._parameters]
        self._samples = [view.clone() for view in self._views]
        self._sums = [parameter.sum() for parameter in self._parameters]
        self._marks, self._moment = marks, mutation.now()

    @torch.no_grad()
    def moved(self, *, thorough: bool) -> list[str]:
        """The names of those that have moved since, other than on purpose.

        Only ``thorough`` finds replacements.
        """
        self._steps += 1
        is_due = self._steps % _STEPS_BETWEEN_READS == 1
        doubtful = [
            index
            for index, (before, now) in enumerate(zip(self._marks, self._current_marks(), strict=True))
            if thorough
            or before != now
            or (
                (is_due or self._views[index].is_cpu)
                and not torch.equal(self._views[index], self._samples[index])
            )
        ]
        groups = self._weights.groups() if thorough else {}
        found = []
        for index in doubtful:
            group = groups[name][0] if (name := self._names[index]) in groups else []
            live = group[0] if len(group) == 1 else self._parameters[index]
            is_meant = any(mutation.intended_since(p, self._moment) for p in (live, self._parameters[index]))
            found += [name] if not is_meant and self._differs(index, live) else []
        return found

    def _current_marks(self) -> list[tuple[int, int]]:
        return [(parameter.data_ptr(), parameter._version) for parameter in self._parameters]

    def _differs(self, index: int, live: Tensor) -> bool:
        """A tensor may have grown, or have another type or device."""
        shape, before = self._shapes[index], self._samples[index]
        if live.ndim != len(shape) or any(map(int.__lt__, live.shape, shape)):
            return True
        old, new = before.to(live).float(), live[_some_of(shape)].float()
        size = old.square().mean().sqrt()
        if (old - new).square().mean().sqrt() > _TOLERANCE * size:
            return True
        is_comparable = (live.shape, live.dtype, live.device) == (shape, before.dtype, before.device)
        return is_comparable and bool(
            (live.sum() - self._sums[index]).abs() > 10 * _TOLERANCE * size * live.numel() ** 0.5
        )


def _some_of(shape: Sequence[int]) -> tuple[slice, ...]:
    """An index that picks the same values from a tensor that has grown."""
    count = round(_SAMPLED ** (1 / max(len(shape), 1)))
    return tuple(slice(0, size, max(size // count, 1)) for size in shape)
