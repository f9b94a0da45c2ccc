"""The basis of Asadli et al., as a custom solver. permuted_mnist_estimator.yaml runs it."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from avalanche_subspace.core.tensors import flatten, unflatten
from avalanche_subspace.curvature import HessianSampler, Subspace


@torch.no_grad()
def mlp_product(parameters: Sequence[Tensor], x: Tensor, y: Tensor, vector: Tensor) -> Tensor:
    """The Hessian of a ReLU network's cross-entropy times ``vector``, by Pearlmutter's rule.

    On 32 samples, autograd's overhead would be most of the cost. ``d_`` marks a derivative along ``vector``.
    """
    pieces = unflatten(vector, parameters)
    layers = list(zip(parameters[::2], parameters[1::2], pieces[::2], pieces[1::2], strict=True))
    inputs, a, d_a = [], x.flatten(1), None
    for weight, bias, d_weight, d_bias in layers:
        inputs.append((a, d_a))
        z, d_z = F.linear(a, weight, bias), F.linear(a, d_weight, d_bias)
        if d_a is not None:
            d_z.addmm_(d_a, weight.T)
        a, d_a = z.relu(), d_z * (z > 0)

    p = z.softmax(dim=1)
    error = (p - F.one_hot(y, p.shape[1])) / len(y)
    d_error = p * (d_z - (p * d_z).sum(dim=1, keepdim=True)) / len(y)
    product: list[Tensor] = []
    for (weight, _, d_weight, _), (a, d_a) in zip(layers[::-1], inputs[::-1], strict=True):
        product[:0] = d_error.T @ a, d_error.sum(dim=0)
        if d_a is not None:
            product[0].addmm_(error.T, d_a)
            active = a > 0
            error, d_error = error @ weight * active, (d_error @ weight + error @ d_weight) * active
    return flatten(product)


class StudyEstimator:
    """ARPACK from a cold start, with another mini-batch for each product: it solves no one matrix.

    It serves the study's MLP only.
    """

    def __init__(self, batch_size: int = 32, tolerance: float = 1e-6) -> None:
        self.batch_size = batch_size
        self.tolerance = tolerance

    def solve(self, sampler: HessianSampler, k: int) -> Subspace:
        parameters = list(sampler.parameters.values())
        size = sum(parameter.numel() for parameter in parameters)
        x, y, *_ = sampler._fixed_samples.whole()
        batches = cycle(torch.randperm(len(y), generator=sampler.generator).split(self.batch_size))

        def multiply(vector: np.ndarray) -> np.ndarray:
            rows = next(batches)
            return mlp_product(parameters, x[rows], y[rows], torch.from_numpy(vector).to(x)).cpu().numpy()

        values, vectors = eigsh(
            LinearOperator((size, size), matvec=multiply, dtype=np.float32),
            k=k,
            ncv=2 * k,
            which="LM",
            tol=self.tolerance,
            v0=torch.randn(size, generator=sampler.generator).numpy(),
        )
        return Subspace(*(torch.from_numpy(part[::-1].copy()).to(x) for part in (vectors.T, values)))
