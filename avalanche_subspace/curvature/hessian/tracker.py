"""A streaming estimate of the Hessian's top eigenspace, updated more often the faster that space drifts."""

import math
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from avalanche_subspace.core.checks import check_counts, check_range
from avalanche_subspace.core.precision import fast_dtype
from avalanche_subspace.core.state import PlainState, StateDict
from avalanche_subspace.core.tensors import cast_like, to_float64
from avalanche_subspace.curvature.hessian import krylov
from avalanche_subspace.curvature.hessian.operator import HessianSampler
from avalanche_subspace.curvature.hessian.subspace import Subspace

# Vectors tracked beyond the top k, so that a rising eigenvalue's vector is ready when it enters the top k.
SPARE_VECTORS = 3
# The initial solve need only come close enough for the updates to take over.
START_TOLERANCE = 0.1
# Its budget of Hessian-vector products is this fixed part, plus a part for each vector.
START_PRODUCTS = 30
START_PRODUCTS_PER_VECTOR = 6
# An update draws only this fraction of ``sampler.samples``, because successive updates are averaged.
BATCH_FRACTION = 0.25
# A floor under that batch size, since the noise of an update grows as its batch shrinks.
MIN_BATCH_SIZE = 256
# Even an update that shows only noise has this weight, so that old batches fade from the average.
MIN_GAIN = 0.3
# The weight of the newest update in the running mean of the noise. One update alone is too rough an estimate.
NOISE_UPDATE_WEIGHT = 1 / 3
# A power step is stable while its length times the range of the eigenvalues stays below 2.
MAX_STEP_TIMES_RANGE = 1.5
# Above this lag the basis is too far behind to wait, and a further update follows at once.
CATCH_UP_LAG = 3
# This bounds the cost of one training step.
MAX_UPDATES_PER_STEP = 4
# The interval between updates may shrink quickly, so that a sudden drift is caught.
MIN_INTERVAL_FACTOR = 0.25
# It grows slowly, so that one quiet update does not cause a long wait.
MAX_INTERVAL_FACTOR = 1.5
# Orthonormalising by Cholesky is many times faster than by QR, but is accurate only for short rows.
MAX_SQUARED_NORM_FOR_CHOLESKY = 4


class Tracker(PlainState):
    """An eigensolver that follows the top eigenspace through training, with occasional block power steps.

    It starts with a rough solve. Each later update multiplies the basis by the Hessians of two halves of a
    fresh batch. The part of the residual that both halves agree on is drift of the eigenspace, and the rest
    is sampling noise. Their ratio sets how far the basis moves, and the drift sets when the next update is.

    Let V have orthonormal rows with eigenvalues λ. For a batch of b of the N samples, whose halves have the
    Hessians H₁ and H₂, an update with the gain γ and the step lengths η is:

        Y = V (H₁ + H₂) / 2
        M = Y Vᵀ
        R = Y − M V                           the residuals
        E = V (H₂ − H₁) (I − Vᵀ V) / 2        their sampling error
        total = mean ‖Rᵢ‖² / λᵢ²
        noise = running mean of (1 − b / N) · mean ‖Eᵢ‖² / λᵢ²
        drift = max(total − noise, 0)
        γ = max(drift / total, 0.3)
        Uᵀ diag(λ′) U = (1 − γ) diag(λ) + γ M
        V ← orthonormalise(U V + diag(η) U R), with ηᵢ ≤ γ / |λ′ᵢ|

    The lag is drift / (tolerance + 2 · noise · b / samples). The eigenspace rotates in proportion to the
    steps waited, and the drift is that angle squared, so the interval between updates is divided by √lag.

    Args:
        tolerance: the mean squared relative residual to allow, beyond the sampling noise of a
            converged solve.
        max_interval: the largest number of training steps between two updates.
        mixed_precision: whether the matrix products and convolutions inside a float32 model's
            Hessian products may run in bfloat16, on hardware that gains from it.
    """

    def __init__(
        self, *, tolerance: float = 0.003, max_interval: int = 16, mixed_precision: bool = True
    ) -> None:
        check_range(1e-9, 1, tolerance=tolerance)
        check_counts(max_interval=max_interval)
        self.tolerance = tolerance
        self.max_interval = max_interval
        self.mixed_precision = mixed_precision
        self._estimate: _Estimate | None = None
        self._sampler: weakref.ref[HessianSampler] | None = None
        self._interval = 1.0
        self._steps_waited = 0

    def solve(self, sampler: HessianSampler, k: int) -> Subspace:
        self._steps_waited += 1
        weight = next(iter(sampler.parameters.values()))
        product_dtype = fast_dtype(weight) if self.mixed_precision else None
        if self._estimate is None or not self._can_continue(self._estimate, sampler, k):
            self._estimate = None  # Frees its vectors before the new ones are made.
            self._estimate = _Estimate.start(sampler, k, product_dtype)
            self._interval = 1.0
            self._steps_waited = 0
        elif self._steps_waited >= int(self._interval):
            lag = self._catch_up(self._estimate, sampler, product_dtype)
            factor = min(max(1 / math.sqrt(lag + 1e-9), MIN_INTERVAL_FACTOR), MAX_INTERVAL_FACTOR)
            self._interval = min(max(self._interval * factor, 1), self.max_interval)
            self._steps_waited = 0
        self._sampler = weakref.ref(sampler)
        return Subspace(self._estimate.vectors[:k], self._estimate.values[:k])

    def vectors_held(self, k: int) -> int:
        """The largest number of parameter-sized vectors in memory at once."""
        return krylov.vectors_held(k + SPARE_VECTORS)

    def _can_continue(self, estimate: "_Estimate", sampler: HessianSampler, k: int) -> bool:
        """Whether ``estimate`` was made for this sampler and this k."""
        if self._sampler is not None:
            return self._sampler() is sampler and estimate.k == k
        # After a checkpoint is loaded, the sampler is a new object, and is recognised by its seed.
        size = sum(parameter.numel() for parameter in sampler.parameters.values())
        saved = (estimate.seed, estimate.k, estimate.vectors.shape[1])
        return saved == (sampler.generator.initial_seed(), k, size)

    def _catch_up(self, estimate: "_Estimate", sampler: HessianSampler, dtype: torch.dtype | None) -> float:
        """Update until the basis is close, and return the first update's lag. A lag of 1 is on target."""
        lags = []
        for _ in range(MAX_UPDATES_PER_STEP):
            drift, noise = estimate.update(sampler, dtype)
            # Allow twice the sampling error of a converged solve. An update brings it back to about once.
            allowed = self.tolerance + 2 * noise * estimate.batch_size / sampler.samples
            lags.append(drift / allowed)
            if lags[-1] <= CATCH_UP_LAG:
                break
        return lags[0]

    def _save(self) -> StateDict:
        sampler_is_gone = self._sampler is not None and self._sampler() is None
        if self._estimate is None or sampler_is_gone:
            return {}
        return {
            "estimate": dict(vars(self._estimate)),
            "interval": self._interval,
            "waited": self._steps_waited,
        }

    def _load(self, data: StateDict) -> None:
        if data:
            self._estimate = _Estimate(**data["estimate"])
            self._interval = data["interval"]
            self._steps_waited = data["waited"]


@dataclass
class _Estimate:
    """The leading eigenpairs of a running average of mini-batch Hessians. Checkpoints hold its fields."""

    seed: int
    k: int
    batch_size: int
    vectors: Tensor
    values: Tensor
    lowest_value: float
    noise: float | None = None

    @classmethod
    def start(cls, sampler: HessianSampler, k: int, product_dtype: torch.dtype | None) -> "_Estimate":
        hessian = sampler.fixed(product_dtype=product_dtype)
        vector_count = min(k + SPARE_VECTORS, hessian.size)
        solution = krylov.solve(
            hessian,
            vector_count,
            tolerance=START_TOLERANCE,
            max_products=START_PRODUCTS + START_PRODUCTS_PER_VECTOR * vector_count,
            generator=sampler.generator,
        )
        return cls(
            seed=sampler.generator.initial_seed(),
            k=k,
            batch_size=min(max(int(BATCH_FRACTION * sampler.samples), MIN_BATCH_SIZE), sampler.population),
            vectors=solution.subspace.vectors,
            values=solution.subspace.values,
            lowest_value=solution.lowest_value,
        )

    def update(self, sampler: HessianSampler, product_dtype: torch.dtype | None) -> tuple[float, float]:
        """Apply the update in ``Tracker``'s docstring to a fresh batch, and return the drift and noise."""
        vectors = self.vectors
        first_size = math.ceil(self.batch_size / 2)
        second_size = max(self.batch_size // 2, 1)
        first = sampler.draw(first_size, product_dtype=product_dtype).multiply(vectors)
        second = sampler.draw(second_size, product_dtype=product_dtype).multiply(vectors)
        # The operations are in place because each of these matrices is as large as the basis.
        products = first.lerp_(second, second_size / (first_size + second_size))  # Y
        errors = second.sub_(products)[: self.k]
        projected = products @ vectors.T  # M
        residuals = products.addmm_(projected, vectors, alpha=-1)  # R
        errors.addmm_(errors @ vectors.T, vectors, alpha=-1)  # E

        scales = krylov.residual_scales(self.values.maximum(projected.diagonal()))[: self.k]
        norms = torch.stack([residuals[: self.k].norm(dim=1), errors.norm(dim=1)])
        total, noise = (norms / scales).square().mean(dim=1).tolist()
        noise *= 1 - self.batch_size / sampler.population
        if self.noise is not None:
            noise = self.noise + NOISE_UPDATE_WEIGHT * (noise - self.noise)
        self.noise = noise
        drift = max(total - noise, 0.0)
        gain = max(drift / total, MIN_GAIN) if total > 0 else 1.0

        # Within the span, diagonalising the average ranks the eigenvalues by value and not by magnitude.
        values, rotation = krylov.descending_eigh(torch.lerp(self.values.diag(), projected, gain))
        self.lowest_value = min(self.lowest_value, values[-1].item())
        # Outside the span this is a power step, shortened where it would amplify negative curvature.
        ranges = values - self.lowest_value
        step_lengths = gain / krylov.residual_scales(values).maximum(gain * ranges / MAX_STEP_TIMES_RANGE)
        moved = (rotation @ vectors).addmm_(step_lengths[:, None] * rotation, residuals)
        self.vectors = _orthonormalize_in_order(moved)
        self.values = values
        return drift, noise


def _orthonormalize_in_order(rows: Tensor) -> Tensor:
    """Gram–Schmidt, through the Gram matrix's Cholesky factor where that is accurate, and otherwise QR."""
    gram = to_float64(rows @ rows.T)
    # The rows are an orthonormal set plus steps orthogonal to it, so only long rows make it ill-conditioned.
    if gram.diagonal().max() > MAX_SQUARED_NORM_FOR_CHOLESKY:
        return torch.linalg.qr(rows.T).Q.T.contiguous()
    return cast_like(torch.linalg.cholesky(gram).inverse(), rows) @ rows
