"""A streaming estimate of the Hessian's top subspace, whose effort follows the drift."""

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

# A rising eigenvector is picked up below the top k, and is ready when it crosses into them.
SPARE_VECTORS = 3
# The start need only be near enough for the rounds to take over.
START_TOLERANCE = 0.1
START_PRODUCTS, START_PRODUCTS_PER_VECTOR = 30, 6
# A round draws this share of the samples that a converged solve would rest on, or MIN_BATCH if that is more.
BATCH_SHARE = 0.25
MIN_BATCH = 256
# Even a round that shows only noise moves the basis, so that old batches fade from the average.
MIN_GAIN = 0.3
# The newest round's part in the running estimate of the noise.
NOISE_UPDATE = 1 / 3
# A power step is stable while its length times the spread of the spectrum stays below 2.
MAX_STEP_TIMES_SPREAD = 1.5
# Further rounds follow at once while the lag is above this.
CATCH_UP_LAG = 3
MAX_ROUNDS = 4
# The bounds on the factor between one interval and the next.
MIN_GROWTH, MAX_GROWTH = 0.25, 1.5


class Tracker(PlainState):
    """Follows the top subspace with an occasional block product on fresh samples.

    It starts with a rough solve. Each later round multiplies the basis by the Hessians of two
    half-batches. What the halves agree on is drift and the rest is sampling noise: their ratio
    sets how far the basis moves, and the drift sets when the next round comes.

    For orthonormal rows V with eigenvalues λ, and b samples of N with the Hessians H₁ and H₂:

        Y = V (H₁ + H₂) / 2      M = Y Vᵀ      R = Y − M V      E = V (H₂ − H₁) (I − Vᵀ V) / 2
        total = mean ‖Rᵢ‖² / λᵢ²      noise = running mean of (1 − b / N) · mean ‖Eᵢ‖² / λᵢ²
        drift = max(total − noise, 0)      γ = max(drift / total, 0.3)
        (1 − γ) diag(λ) + γ M = Uᵀ diag(λ′) U      V ← U V + diag(η) U R,  with ηᵢ at most γ / |λ′ᵢ|

    The basis turns in proportion to the steps waited, so the interval between rounds is divided by the
    root of drift / (tolerance + 2 · noise · b / samples).

    Args:
        tolerance: the mean squared relative residual to allow, beyond the sampling noise of a
            converged solve.
        max_interval: the most steps between two rounds.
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
        if self._estimate is None or not self._goes_on(self._estimate, sampler, k):
            self._estimate = None  # Frees its vectors before the new ones are made.
            self._estimate = _Estimate.start(sampler, k, product_dtype)
            self._interval, self._steps_waited = 1.0, 0
        elif self._steps_waited >= int(self._interval):
            lag = self._catch_up(self._estimate, sampler, product_dtype)
            # The basis turns in proportion to the steps waited, and the lag is that angle squared.
            growth = min(max(1 / math.sqrt(lag + 1e-9), MIN_GROWTH), MAX_GROWTH)
            self._interval = min(max(self._interval * growth, 1), self.max_interval)
            self._steps_waited = 0
        self._sampler = weakref.ref(sampler)
        return Subspace(self._estimate.vectors[:k], self._estimate.values[:k])

    def vectors_held(self, k: int) -> int:
        """The most weight-sized vectors in memory at once."""
        return krylov.vectors_held(k + SPARE_VECTORS)

    def _goes_on(self, estimate: "_Estimate", sampler: HessianSampler, k: int) -> bool:
        if self._sampler is not None:
            return self._sampler() is sampler and estimate.k == k
        # After a checkpoint the sampler is another object, and is known by its seed.
        size = sum(parameter.numel() for parameter in sampler.parameters.values())
        saved = (estimate.seed, estimate.k, estimate.vectors.shape[1])
        return saved == (sampler.generator.initial_seed(), k, size)

    def _catch_up(self, estimate: "_Estimate", sampler: HessianSampler, dtype: torch.dtype | None) -> float:
        """Run rounds until the basis is near, and return how far behind it was: 1 is just allowed."""
        lags = []
        for _ in range(MAX_ROUNDS):
            drift, noise = estimate.update(sampler, dtype)
            # Just before a round, twice the error of a converged solve; about as much just after it.
            lags.append(drift / (self.tolerance + 2 * noise * estimate.batch_size / sampler.samples))
            if lags[-1] <= CATCH_UP_LAG:
                break
        return lags[0]

    def _save(self) -> StateDict:
        if self._estimate is None or (self._sampler is not None and self._sampler() is None):
            return {}
        return {
            "estimate": dict(vars(self._estimate)),
            "interval": self._interval,
            "waited": self._steps_waited,
        }

    def _load(self, data: StateDict) -> None:
        if data:
            self._estimate = _Estimate(**data["estimate"])
            self._interval, self._steps_waited = data["interval"], data["waited"]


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
        width = min(k + SPARE_VECTORS, hessian.size)
        found = krylov.solve(
            hessian,
            width,
            tolerance=START_TOLERANCE,
            max_products=START_PRODUCTS + START_PRODUCTS_PER_VECTOR * width,
            generator=sampler.generator,
        )
        batch_size = min(max(int(BATCH_SHARE * sampler.samples), MIN_BATCH), sampler.population)
        seed, pairs = sampler.generator.initial_seed(), found.subspace
        return cls(seed, k, batch_size, pairs.vectors, pairs.values, found.lowest_value)

    def update(self, sampler: HessianSampler, product_dtype: torch.dtype | None) -> tuple[float, float]:
        """Take in one batch. Returns the drift and the noise, as mean squared relative residuals."""
        vectors, k = self.vectors, self.k
        sizes = [-(-self.batch_size // 2), max(self.batch_size // 2, 1)]
        first, second = (sampler.draw(n, product_dtype=product_dtype).multiply(vectors) for n in sizes)
        images = first.lerp_(second, sizes[1] / sum(sizes))
        deviations = second.sub_(images)[:k]
        reduced = images @ vectors.T
        residuals = images.addmm_(reduced, vectors, alpha=-1)
        deviations.addmm_(deviations @ vectors.T, vectors, alpha=-1)

        scales = krylov.scales(self.values.maximum(reduced.diagonal()))[:k]
        norms = torch.stack([residuals[:k].norm(dim=1), deviations.norm(dim=1)])
        total, noise = (norms / scales).square().mean(dim=1).tolist()
        noise *= 1 - self.batch_size / sampler.population
        # One pair of halves gives too rough a figure: false alarms would raise the gain, and so the error.
        if self.noise is not None:
            noise = self.noise + NOISE_UPDATE * (noise - self.noise)
        self.noise = noise
        drift = max(total - noise, 0.0)
        gain = max(drift / total, MIN_GAIN) if total > 0 else 1.0

        # Within the span the average is diagonalised, so that the ranking is algebraic.
        values, rotation = krylov.descending_eigh(torch.lerp(self.values.diag(), reduced, gain))
        self.lowest_value = min(self.lowest_value, values[-1].item())
        # Outside it this is a power step, shortened where it would amplify negative curvature.
        spreads = values - self.lowest_value
        steps = gain / krylov.scales(values).maximum(gain * spreads / MAX_STEP_TIMES_SPREAD)
        moved = (rotation @ vectors).addmm_(steps[:, None] * rotation, residuals)
        self.vectors, self.values = _orthonormalize_in_order(moved), values
        return drift, noise


def _orthonormalize_in_order(rows: Tensor) -> Tensor:
    """Gram–Schmidt, through the Cholesky factor where that is accurate: it is many times faster."""
    gram = to_float64(rows @ rows.T)
    # The rows are an orthonormal set plus steps orthogonal to it, so short rows are well conditioned.
    if gram.diagonal().max() > 4:
        return torch.linalg.qr(rows.T).Q.T.contiguous()
    return cast_like(torch.linalg.cholesky(gram).inverse(), rows) @ rows
