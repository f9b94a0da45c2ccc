"""The Hessian of a loss as an operator, on fixed or freshly drawn samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from hessian_eigenthings import CurvatureOperator
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from avalanche_subspace._flat import flatten, unflatten
from avalanche_subspace.curvature.kernels import SecondOrderKernels
from avalanche_subspace.curvature.memory import available_bytes

Batch = Sequence[Tensor]
Loss = Callable[[Batch], Tensor]

# A chunk's activations should stay in a CPU's cache, and be large enough to occupy a GPU.
CHUNK_BYTES = {"cpu": 24 << 20, "accelerator": 1 << 30}
MIN_CHUNK = 16
# Graphs are kept between products while they fit in this much, and in a third of the free memory.
KEPT_BYTES = 4 << 30


@contextmanager
def _twice_differentiable(dtype: torch.dtype | None) -> Iterator[SecondOrderKernels]:
    # Fused attention, cuDNN's recurrent layers and compiled graphs have no second derivative.
    with (
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        torch.compiler.set_stance("force_eager"),
        SecondOrderKernels(dtype) as kernels,
    ):
        yield kernels


class Hessian(CurvatureOperator):
    """The Hessian of ``loss(batch)`` by ``parameters``, valid until the weights next change.

    Args:
        loss: the mean loss of a batch. It must be deterministic, and treat samples independently.
        parameters: the tensors to differentiate by.
        batch: tensors with one row a sample.
        chunk_size: the number of samples in one pass. It does not change the result.
        keep_graph: whether to keep the forward and gradient passes for later products.
        product_dtype: a lower precision for the matrix products and convolutions in each product.
    """

    def __init__(
        self,
        loss: Loss,
        parameters: Iterable[Tensor],
        batch: Batch,
        *,
        chunk_size: int | None = None,
        keep_graph: bool = True,
        product_dtype: torch.dtype | None = None,
    ) -> None:
        self._loss = loss
        self._parameters = list(parameters)
        self._samples = len(batch[0])
        self._chunks = list(zip(*(part.split(chunk_size or self._samples) for part in batch), strict=True))
        self._graphs: dict[int, Sequence[Tensor]] | None = {} if keep_graph else None
        self._product_dtype = product_dtype

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self._parameters)

    @property
    def device(self) -> torch.device:
        return self._parameters[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self._parameters[0].dtype

    def matvec(self, v: Tensor) -> Tensor:
        return self.multiply(v[None])[0]

    def multiply(self, vectors: Tensor) -> Tensor:
        """H times each row of ``vectors``. All rows share one forward and gradient pass."""
        products = torch.zeros_like(vectors)
        for index in range(len(self._chunks)):
            gradients = self._gradients(index)
            curved = [i for i, gradient in enumerate(gradients) if gradient.requires_grad]
            for vector, product in zip(vectors, products, strict=True) if curved else ():
                pieces = unflatten(vector, self._parameters)
                product += flatten(
                    torch.autograd.grad(
                        [gradients[i] for i in curved],
                        self._parameters,
                        [pieces[i] for i in curved],
                        retain_graph=True,
                        materialize_grads=True,
                    )
                )
        return products

    def _gradients(self, index: int) -> Sequence[Tensor]:
        if self._graphs and index in self._graphs:
            return self._graphs[index]
        chunk = self._chunks[index]
        with _twice_differentiable(self._product_dtype):
            loss = self._loss(chunk) * (len(chunk[0]) / self._samples)
        gradients = torch.autograd.grad(loss, self._parameters, create_graph=True, materialize_grads=True)
        if self._graphs is not None:
            self._graphs[index] = gradients
        return gradients


class HessianSampler:
    """What a solver works from: Hessians of one data set's loss, at the current weights.

    Args:
        loss: the mean loss of a batch, as for ``Hessian``.
        parameters: the tensors to differentiate by, with their names.
        fetch: gives the batch at a tensor of sample indices.
        population: the number of samples in the data set.
        samples: the number of samples that a solve should rest on.
        seed: seeds ``generator``, the source of all randomness here and in the solvers.
    """

    def __init__(
        self,
        loss: Loss,
        parameters: Mapping[str, Tensor],
        fetch: Callable[[Tensor], Batch],
        population: int,
        *,
        samples: int = 2000,
        seed: int = 0,
    ) -> None:
        self.parameters = dict(parameters)
        self.population = population
        self.samples = min(samples, population)
        self.generator = torch.Generator().manual_seed(seed)
        self._loss = loss
        self._fetch = fetch
        self._order = torch.empty(0, dtype=torch.long)
        self._fixed_indices: Tensor | None = None

    def fixed(self, *, product_dtype: torch.dtype | None = None) -> Hessian:
        """The Hessian on ``samples`` samples, the same ones at every call."""
        return self._hessian(self._fixed_batch, product_dtype)

    def draw(self, count: int, *, product_dtype: torch.dtype | None = None) -> Hessian:
        """The Hessian on ``count`` fresh samples. None repeats until the data set runs out."""
        return self._hessian(self._fetch(self._next_indices(count)), product_dtype)

    def state_dict(self) -> dict[str, Any]:
        """What a new sampler of the same data needs to go on with the same samples."""
        return {"generator": self.generator.get_state(), "order": self._order, "fixed": self._fixed_indices}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.generator.set_state(state["generator"])
        self._order, self._fixed_indices = state["order"], state["fixed"]

    def _next_indices(self, count: int) -> Tensor:
        if len(self._order) < count:
            self._order = torch.randperm(self.population, generator=self.generator)
        indices, self._order = self._order[:count], self._order[count:]
        return indices

    @cached_property
    def _fixed_batch(self) -> Batch:
        if self._fixed_indices is None:
            self._fixed_indices = self._next_indices(self.samples)
        return self._fetch(self._fixed_indices)

    @cached_property
    def _bytes_per_sample(self) -> int:
        few, more = (self._graph_bytes(torch.arange(count) % self.population) for count in (2, 4))
        return max((more - few) // 2, 1)

    @cached_property
    def _kept_bytes(self) -> int:
        return min(KEPT_BYTES, available_bytes(next(iter(self.parameters.values())).device) // 3)

    def _graph_bytes(self, indices: Tensor) -> int:
        batch = self._fetch(indices)
        with _twice_differentiable(None) as kernels:
            self._loss(batch)
        # The gradient pass saves about as much again.
        return 2 * kernels.saved_bytes

    def _hessian(self, batch: Batch, product_dtype: torch.dtype | None) -> Hessian:
        parameters = list(self.parameters.values())
        weight_bytes = sum(parameter.nbytes for parameter in parameters)
        # Each chunk goes over all the weights several times, which small chunks would not repay.
        budget = max(CHUNK_BYTES["cpu" if parameters[0].is_cpu else "accelerator"], 4 * weight_bytes)
        count = len(batch[0])
        chunks = -(-count // max(budget // self._bytes_per_sample, MIN_CHUNK))
        # Every chunk's graph holds a gradient too.
        graph_bytes = count * self._bytes_per_sample + chunks * weight_bytes
        return Hessian(
            self._loss,
            parameters,
            batch,
            chunk_size=-(-count // chunks),
            keep_graph=graph_bytes <= self._kept_bytes,
            product_dtype=product_dtype,
        )
