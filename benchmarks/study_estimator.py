"""The basis of Asadli et al., as a custom solver. permuted_mnist_estimator.yaml runs it."""

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh

from avalanche_subspace.curvature import HessianSampler, Subspace


class StudyEstimator:
    """ARPACK from a cold start, with another mini-batch for each product: it solves no one matrix."""

    def __init__(self, batch_size: int = 32, tolerance: float = 1e-6) -> None:
        self.batch_size = batch_size
        self.tolerance = tolerance

    def solve(self, sampler: HessianSampler, k: int) -> Subspace:
        weight = next(iter(sampler.parameters.values()))
        size = sum(parameter.numel() for parameter in sampler.parameters.values())

        def multiply(vector: np.ndarray) -> np.ndarray:
            return (sampler.draw(self.batch_size) @ torch.from_numpy(vector).to(weight)).cpu().numpy()

        values, vectors = eigsh(
            LinearOperator((size, size), matvec=multiply, dtype=np.float32),
            k=k,
            ncv=2 * k,
            which="LM",
            tol=self.tolerance,
            v0=torch.randn(size, generator=sampler.generator).numpy(),
        )
        return Subspace(*(torch.from_numpy(part[::-1].copy()).to(weight) for part in (vectors.T, values)))
