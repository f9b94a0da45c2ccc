"""The functions f(λ) of the curvature's eigenvalues that the methods apply to a change of the weights.

| Method              | f(λ)                | Applied to                |
|---------------------|---------------------|---------------------------|
| Preconditioned step | 1 / (1 + s·λ)       | the optimiser's step      |
| Proximal step       | 1 / (1 + μ·λ)       | θ − θ₀, after each step   |
| Hard projection     | 1 if s·λ ≤ 1        | the optimiser's step      |
| Merge               | t / (t + (1 − t)·λ) | θ₁ − θ₀, at a task's end  |
| Attribution         | 1 if λ ≥ threshold  | θ₁ − θ₀                   |
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

# It maps a tensor of eigenvalues, elementwise, to the multipliers of their directions.
SpectralFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Shrinkage:
    """f(λ) = 1 / (1 + coefficient·λ), so that f(C) = (I + coefficient·C)⁻¹."""

    coefficient: float | Tensor

    def __call__(self, values: Tensor) -> Tensor:
        return (self.coefficient * values).add_(1).reciprocal_()


@dataclass(frozen=True)
class HardProjection:
    """f(λ) = 1 where strength·λ ≤ 1, and 0 elsewhere."""

    strength: float

    def __call__(self, values: Tensor) -> Tensor:
        return (self.strength * values <= 1).to(values)


@dataclass(frozen=True)
class MergeCoefficient:
    """f(λ) = t / (t + (1 − t)·λ), where λ is the old curvature relative to the new one.

    It is the share of θ₁ − θ₀ that the minimiser of (1 − t)·‖θ − θ₀‖²_old + t·‖θ − θ₁‖²_new has gone.
    """

    position: float

    def __call__(self, values: Tensor) -> Tensor:
        return self.position / self._denominator(values)

    def derivative(self, values: Tensor) -> Tensor:
        """∂f/∂t."""
        return (values / self._denominator(values).square()).nan_to_num(0)

    def _denominator(self, values: Tensor) -> Tensor:
        return self.position + (1 - self.position) * values


@dataclass(frozen=True)
class SharpestDirections:
    """f(λ) = 1 where λ ≥ threshold, and 0 elsewhere."""

    threshold: float

    def __call__(self, values: Tensor) -> Tensor:
        return (values >= self.threshold).to(values)
