"""A loss that can be differentiated twice, and the checks that its second derivative is right."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from avalanche_subspace.core.data.loss_reduction import Kind
from avalanche_subspace.core.graphs import WholeGraph, nodes_behind
from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.tensors import at_least_float32, flatten, unflatten
from avalanche_subspace.curvature.hessian.kernels import FastKernels
from avalanche_subspace.curvature.hessian.replacements import TWICE_DIFFERENTIABLE

# Far above rounding errors, even where one of them turns a ReLU on.
TOLERANCE = 0.01


class SecondOrderLoss:
    """``function`` gives the loss of a batch. With ``fast``, our kernels serve if ``check`` passes them."""

    def __init__(self, function: Callable[[Any], Tensor], parameters: Iterable[Tensor], fast: bool) -> None:
        self.parameters = list(parameters)
        self.fast, self.checked = fast, False
        self.kind: Kind | None = None
        self.saved_bytes = 0
        self._function = function

    def value(self, batch: Any, product_dtype: torch.dtype | None = None) -> Tensor:
        """The loss with its graph, whose size is then in ``saved_bytes``."""
        fast = FastKernels(product_dtype).replacements if self.fast else {}
        # Fused attention and compiled graphs have no second derivative.
        with (
            full_precision(self.parameters[0].device),
            torch.enable_grad(),
            sdpa_kernel(SDPBackend.MATH),
            torch.compiler.set_stance("force_eager"),
            WholeGraph({**TWICE_DIFFERENTIABLE, **fast}, exact=True) as graph,
        ):
            loss = self._function(batch)
        self.saved_bytes = graph.saved_bytes
        return loss

    def gradients(self, batch: Any, share: float, product_dtype: torch.dtype | None) -> Sequence[Tensor]:
        """Those of ``share`` times the loss, with a graph of their own."""
        with torch.enable_grad():
            return self._differentiate(self.value(batch, product_dtype) * share, create_graph=True)

    def signature(self, batch: Any) -> Tensor:
        """The loss and its gradient, as one vector."""
        loss = self.value(batch)
        return at_least_float32(flatten([loss, *self._differentiate(loss, create_graph=False)]))

    def product(self, gradients: Sequence[Tensor], vector: Tensor) -> Tensor:
        pieces = unflatten(vector, self.parameters)
        curved = [pair for pair in zip(gradients, pieces, strict=True) if pair[0].requires_grad]
        if not curved:
            return torch.zeros_like(vector)
        outputs, directions = zip(*curved, strict=True)
        return flatten(
            torch.autograd.grad(
                outputs, self.parameters, directions, retain_graph=True, materialize_grads=True
            )
        )

    def check(self, batch: Any) -> None:
        """Once, on a small batch, compare two products with each other and with our kernels' product."""
        if self.checked:
            return
        weight, wanted = at_least_float32(self.parameters[0]), self.fast
        size = sum(parameter.numel() for parameter in self.parameters)
        u, v = torch.randn(2, size, generator=torch.Generator().manual_seed(0)).to(weight)
        tolerance = max(TOLERANCE, 10 * torch.finfo(self.parameters[0].dtype).eps)
        self.fast = False
        gradients = self.gradients(batch, 1.0, None)
        if any("Error" in node.name() for node in nodes_behind(gradients)):
            raise ValueError(
                "The model or the loss has an operation marked once_differentiable, so it has no Hessian. "
                "Write it with torch's own operations, or use the protection's Kronecker curvature."
            )
        by_u, by_v = (self.product(gradients, vector).to(weight) for vector in (u, v))
        if (v @ by_u - u @ by_v).abs() > tolerance * (by_u.norm() + by_v.norm()):
            warnings.warn(
                "The Hessian is not symmetric, so its eigenvectors mean little. The usual causes are a "
                "detach() and a custom backward pass that is not the derivative of its forward pass.",
                stacklevel=2,
            )
        self.fast = wanted and self._fast_product_equals(by_v, batch, v, tolerance)
        self.checked = True

    def _fast_product_equals(self, expected: Tensor, batch: Any, vector: Tensor, tolerance: float) -> bool:
        self.fast = True
        try:
            product = self.product(self.gradients(batch, 1.0, None), vector)
        except (RuntimeError, TypeError):  # The model has just run with torch's own kernels.
            return False
        return bool(torch.dist(product, expected) <= tolerance * expected.norm())

    def _differentiate(self, loss: Tensor, create_graph: bool) -> Sequence[Tensor]:
        if not loss.requires_grad:  # This batch reaches none of the parameters.
            return [torch.zeros_like(parameter) for parameter in self.parameters]
        return torch.autograd.grad(loss, self.parameters, create_graph=create_graph, materialize_grads=True)
