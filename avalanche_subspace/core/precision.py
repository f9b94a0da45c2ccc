"""The precision that curvature is measured in, and the lower one that some hardware is faster in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from avalanche_subspace.core.isolation import replaced


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No TF32 and no surrounding autocast, whose three digits are too few for an orthonormal basis."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        # torch has two interfaces, and cannot be read through the older once the two disagree.
        try:
            matmul, convolutions = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
        except RuntimeError:
            for operation in (
                backends.cuda.matmul,
                backends.cudnn.conv,
                backends.cudnn.rnn,
                backends.mkldnn.matmul,
            ):
                stack.enter_context(replaced(operation, "fp32_precision", "ieee"))
        else:
            if matmul != "highest":
                stack.enter_context(_exact_products(matmul))
            if convolutions:
                stack.enter_context(replaced(backends.cudnn, "allow_tf32", False))
        yield


@contextmanager
def _exact_products(before: str) -> Iterator[None]:
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def fast_dtype(weight: Tensor) -> torch.dtype | None:
    """bfloat16, if ``weight`` is float32 and its device is faster in it."""
    if weight.is_cuda:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = weight.is_cpu and _cpu_gains_from_bfloat16()
    return torch.bfloat16 if native and weight.dtype == torch.float32 else None


@cache
def _cpu_gains_from_bfloat16() -> bool:
    # Without AMX, Intel's bfloat16 instructions are slower than its float32 ones. Old torch has no names.
    name = torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else ""
    slower = "Intel" in name and not torch.cpu._is_amx_tile_supported()
    return torch.cpu._is_avx512_bf16_supported() and not slower
