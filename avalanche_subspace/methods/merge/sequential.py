"""The curvature path on a stream of tasks: after each, step back towards the model from before it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor

from avalanche_subspace.core.checks import check_choice, check_counts, check_range, refuse_unused
from avalanche_subspace.core.data.objective import Objective, Pass
from avalanche_subspace.core.data.sampling import output_passes
from avalanche_subspace.core.weights import Weights, matches
from avalanche_subspace.curvature import blocks_old as factors
from avalanche_subspace.curvature.blocks_old import Factors
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.curvature.estimation.moments import Gradients, Moments
from avalanche_subspace.curvature.estimation.request import Request, measure_passes
from avalanche_subspace.curvature.factors import RANK
from avalanche_subspace.methods.merge import buffers
from avalanche_subspace.methods.merge.interpolation import DAMPING
from avalanche_subspace.methods.merge.segment import Segment

Kind = Literal["kronecker", "fisher_diagonal", "identity"]
# A diagonal gets one random draw from each pass, so it needs many small ones.
_DIAGONAL_PASS = 8


@dataclass(frozen=True)
class Stream:
    """The settings, which ``CurvaturePathPlugin`` describes, and the two things done with them."""

    curvature: Kind
    damping: float
    samples: int
    rank: int | None
    parameters: list[str] | None

    def __post_init__(self) -> None:
        check_choice("curvature", self.curvature, get_args(Kind))
        check_range(1e-4, 1e6, damping=self.damping)
        check_counts(samples=self.samples, rank=1 if self.rank is None else self.rank)
        unused: dict[str, dict[str, float]] = {
            "kronecker": {},
            "fisher_diagonal": {"rank": RANK},
            "identity": {"rank": RANK, "damping": DAMPING},
        }
        refuse_unused(vars(self), unused[self.curvature], f"curvature={self.curvature!r}")

    def curvature_of(self, weights: Weights, kept: Factors) -> Curvature:
        curvature = Curvature(
            weights, rank=self.rank, samples=self.samples, parameters=self.parameters, scaled=False
        )
        curvature.balanced = kept
        return curvature

    def with_task(self, kept: Factors, weights: Weights, objective: Objective, seed: int) -> Factors:
        """``kept`` and this task's curvature, at the weights as they are."""
        curvature = self.curvature_of(weights, kept)
        curvature.add_moments(self._moments(curvature, objective, seed))
        return curvature.balanced

    def step_back(
        self,
        kept: Factors,
        start: Mapping[str, Tensor],
        position: float,
        weights: Weights,
        objective: Objective,
        seed: int,
    ) -> float:
        """Move the model to this position. Returns the share of its change's length that is left."""
        segment = Segment(weights, self._without_others(start))
        if not segment.moving:
            return 1.0
        old, new = self.curvature_of(weights, kept), self.curvature_of(weights, factors.empty())
        new.add_moments(self._moments(old, objective, seed))
        segment.bend(old, new, self.damping, (None, output_passes(objective, buffers.SAMPLES, seed)))
        return segment.move_to(position)

    def _without_others(self, start: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Statistics count as part of their layer."""

        def is_selected(name: str) -> bool:
            aliases = (name, f"{name.rpartition('.')[0]}.weight") if ".running_" in name else (name,)
            return any(matches(alias, pattern) for alias in aliases for pattern in self.parameters or ["*"])

        return {name: tensor for name, tensor in start.items() if is_selected(name)}

    def _moments(self, old: Curvature, objective: Objective, seed: int) -> Moments:
        if self.curvature == "kronecker":
            return old.moments(objective, seed, merge_adapters=False)
        request = Request(self.samples, self.parameters, factored=False)
        if self.curvature == "fisher_diagonal":
            passes = output_passes(objective, self.samples, seed, _DIAGONAL_PASS)
            repeats = max(objective.smallest // _DIAGONAL_PASS, 1)
            passes = replace(passes, each=[partial(_in_fisher_norm, each) for each in passes.each] * repeats)
            return measure_passes(passes, old.weights, request)
        passes = output_passes(objective, self.samples, seed)
        used = measure_passes(replace(passes, each=passes.each[:1]), old.weights, request).diagonal
        return Moments(
            {}, plain=Gradients(diagonal={name: torch.ones_like(each) for name, each in used.items()})
        )


def _in_fisher_norm(forward: Pass) -> list[Tensor]:
    """For logits y with probabilities p: √p·(y − p·y), whose JᵀJ is the Fisher information."""
    outputs = []
    for logits in forward():
        shares = logits.detach().softmax(dim=-1)
        outputs.append(shares.sqrt() * (logits - (shares * logits).sum(dim=-1, keepdim=True)))
    return outputs
