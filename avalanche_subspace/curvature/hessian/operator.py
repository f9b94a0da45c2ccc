"""The Hessian of a loss as an operator, on fixed or freshly drawn samples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypedDict

import torch
from hessian_eigenthings import CurvatureOperator
from torch import Tensor

from avalanche_subspace.core import memory
from avalanche_subspace.core.data.loss_reduction import kind_of_loss, shares_in_mean
from avalanche_subspace.core.data.objective import Samples
from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.curvature.hessian.second_order import SecondOrderLoss

Batch = Sequence[Tensor]
Loss = Callable[[Any], Tensor]

# A chunk's activations should stay in a CPU's cache, and be large enough to occupy a GPU.
CHUNK_BYTES = {"cpu": 24 << 20, "accelerator": 1 << 30}
MIN_CHUNK = 16
# Graphs are kept between products while they fit in this much, and in a third of the free memory.
KEPT_BYTES = 4 << 30
CHECKED_SAMPLES = 8


class SamplerState(TypedDict):
    generator: Tensor
    order: Tensor
    fixed: Tensor | None


class Hessian(CurvatureOperator):
    """The Hessian of ``loss(batch)`` by ``parameters``, valid until the weights next change.

    Args:
        loss: the loss of a batch. It must be deterministic.
        parameters: the tensors to differentiate by.
        batch: tensors with one row a sample.
        chunk_size: the number of samples in one pass. It does not change the result. A loss that is
            neither a sum nor a weighted mean over its samples cannot be cut, and is refused.
        keep_graph: whether to keep the forward and gradient passes for later products.
        product_dtype: a lower precision for the matrix products and convolutions in each product.
        fast_kernels: whether to use our quicker second derivatives of common layers, where they give
            what torch's own do.
    """

    def __init__(
        self,
        loss: Loss | SecondOrderLoss,
        parameters: Iterable[Tensor],
        batch: Batch | Samples,
        *,
        chunk_size: int | None = None,
        keep_graph: bool = True,
        product_dtype: torch.dtype | None = None,
        fast_kernels: bool = True,
    ) -> None:
        if not isinstance(loss, SecondOrderLoss):
            loss = SecondOrderLoss(loss, parameters, fast_kernels)
        self._loss, self._parameters = loss, loss.parameters
        self._samples = samples = Samples.of(batch)
        self._chunks = torch.arange(samples.count).split(chunk_size or samples.count)
        if samples.exact and len(self._chunks[-1]) < len(self._chunks[0]):
            self._chunks = self._chunks[:-1]
        elif len(self._chunks[-1]) < samples.smallest:
            count = max(min(len(self._chunks), samples.count // samples.smallest), 1)
            self._chunks = torch.arange(samples.count).tensor_split(count)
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
        """That of the vectors: the weights', but float32 at least."""
        return torch.promote_types(self._parameters[0].dtype, torch.float32)

    def matvec(self, v: Tensor) -> Tensor:
        """H times one vector."""
        return self.multiply(v[None])[0]

    def multiply(self, vectors: Tensor) -> Tensor:
        """H times each row of ``vectors``. All rows share one forward and gradient pass."""
        products = torch.zeros_like(vectors)
        process_group = self._samples.process_group
        with full_precision(self.device):
            for index, share in with_progress(process_group.shard(list(enumerate(self._shares))), "Hessian"):
                if share == 0:
                    continue
                gradients = self._gradients(index, share)
                for vector, product in zip(vectors, products, strict=True):
                    product += self._loss.product(gradients, vector)
        return process_group.all_reduce(products)

    @cached_property
    def _shares(self) -> list[float]:
        """The factor of each chunk's loss in the whole."""
        samples, chunks = self._samples, self._chunks
        if not self._loss.checked:
            self._loss.check(
                samples.batch(
                    chunks[0] if samples.exact else chunks[0][: max(CHECKED_SAMPLES, samples.smallest)]
                )
            )
        if samples.summed:
            return [1 / samples.count] * len(chunks)
        if len(chunks) == 1:
            return [1.0]
        if samples.weights is not None:
            weights = [samples.weights[chunk].sum().item() for chunk in chunks]
            return [weight / (sum(weights) or 1) for weight in weights]

        def signature(rows: Tensor) -> Tensor:
            return self._loss.signature(samples.batch(rows))

        if self._loss.kind is None:
            self._loss.kind = kind_of_loss(signature, chunks[0], chunks[1])
        if self._loss.kind == "coupled":
            raise ValueError(
                "The loss is neither a sum nor a weighted mean over its samples, so its Hessian cannot be "
                "taken in chunks. Give Hessian one batch, and no chunk_size."
            )
        return [1.0] * len(chunks) if self._loss.kind == "sum" else shares_in_mean(signature, chunks)

    def _gradients(self, index: int, share: float) -> Sequence[Tensor]:
        if self._graphs and index in self._graphs:
            return self._graphs[index]
        gradients = self._loss.gradients(self._samples.batch(self._chunks[index]), share, self._product_dtype)
        if self._graphs is not None:
            self._graphs[index] = gradients
        return gradients


class HessianSampler:
    """What a solver works from: Hessians of one data set's loss, at the current weights.

    Args:
        loss: the mean loss of a batch. It may weigh its samples, and must be deterministic.
        parameters: the tensors to differentiate by, with their names.
        fetch: gives the batch at a tensor of sample indices.
        population: the number of samples in the data set.
        samples: the number of samples that a solve should rest on.
        seed: seeds ``generator``, the source of all randomness here and in the solvers.
        fast_kernels: as for ``Hessian``.
    """

    def __init__(
        self,
        loss: Loss,
        parameters: Mapping[str, Tensor],
        fetch: Callable[[Tensor], Batch | Samples],
        population: int,
        *,
        samples: int = 2000,
        seed: int = 0,
        fast_kernels: bool = True,
    ) -> None:
        self.parameters = dict(parameters)
        self.population = population
        self.samples = min(samples, population)
        self.generator = torch.Generator().manual_seed(seed)
        self._loss = SecondOrderLoss(loss, self.parameters.values(), fast_kernels)
        self._fetch = fetch
        self._order = torch.empty(0, dtype=torch.long)
        self._fixed_indices: Tensor | None = None
        self._bytes_per_row: int | None = None

    def fixed(self, *, product_dtype: torch.dtype | None = None) -> Hessian:
        """The Hessian on ``samples`` samples, the same ones at every call."""
        return self._hessian(self._fixed_samples, product_dtype)

    def draw(self, count: int, *, product_dtype: torch.dtype | None = None) -> Hessian:
        """The Hessian on ``count`` fresh samples. None repeats until the data set runs out."""
        return self._hessian(Samples.of(self._fetch(self._next_indices(count))), product_dtype)

    def state_dict(self) -> SamplerState:
        """What a new sampler of the same data needs to go on with the same samples."""
        return {"generator": self.generator.get_state(), "order": self._order, "fixed": self._fixed_indices}

    def load_state_dict(self, state: SamplerState) -> None:
        """Go on from another sampler's ``state_dict()``."""
        self.generator.set_state(state["generator"].cpu())
        self._order, fixed = state["order"].cpu(), state["fixed"]
        self._fixed_indices = None if fixed is None else fixed.cpu()

    def _next_indices(self, count: int) -> Tensor:
        return self._next_rows(count, self.population)

    def _next_rows(self, count: int, population: int) -> Tensor:
        if len(self._order) < count:
            self._order = torch.randperm(population, generator=self.generator)
        indices, self._order = self._order[:count], self._order[count:]
        return indices

    @cached_property
    def _fixed_samples(self) -> Samples:
        if self._fixed_indices is None:
            self._fixed_indices = self._next_indices(self.samples)
        return Samples.of(self._fetch(self._fixed_indices))

    @cached_property
    def _kept_bytes(self) -> int:
        return min(KEPT_BYTES, memory.available_bytes(self._loss.parameters[0].device) // 3)

    def _measure_rows(self, samples: Samples) -> int:
        """The size of the graph for each row."""

        def graph_bytes(count: int) -> int:
            self._loss.value(samples.batch(torch.arange(count) % samples.count))
            return 2 * self._loss.saved_bytes  # The gradient pass saves about as much again.

        rows = torch.arange(min(samples.count, samples.largest or samples.count))
        self._loss.check(
            samples.batch(rows if samples.exact else rows[: max(CHECKED_SAMPLES, samples.smallest)])
        )
        if samples.exact or (samples.largest or 4) < 4:
            return graph_bytes(len(rows)) // len(rows)
        few = max(samples.smallest, 2)
        return (graph_bytes(few + 2) - graph_bytes(few)) // 2

    def _hessian(self, samples: Samples, product_dtype: torch.dtype | None) -> Hessian:
        if self._bytes_per_row is None:
            self._bytes_per_row = max(self._measure_rows(samples), 1)
        parameters = self._loss.parameters
        weight_bytes = sum(parameter.nbytes for parameter in parameters)
        # Each chunk goes over all the weights several times, which small chunks would not repay.
        budget = max(CHUNK_BYTES["cpu" if parameters[0].is_cpu else "accelerator"], 4 * weight_bytes)
        size = max(budget // self._bytes_per_row, MIN_CHUNK, samples.smallest)
        if samples.largest:
            # Finding the chunks' weights takes two of them in one batch.
            size = min(size, samples.largest // 2 if samples.weights is None else samples.largest)
        chunks = -(-samples.count // (samples.largest if samples.exact and samples.largest else size))
        processes = samples.process_group.size
        if not samples.exact:
            chunks += -chunks % processes
        # Every chunk's graph holds a gradient too.
        graph_bytes = (samples.count * self._bytes_per_row + chunks * weight_bytes) // processes
        return Hessian(
            self._loss,
            parameters,
            samples,
            chunk_size=samples.largest if samples.exact else -(-samples.count // chunks),
            keep_graph=graph_bytes <= self._kept_bytes,
            product_dtype=product_dtype,
        )
