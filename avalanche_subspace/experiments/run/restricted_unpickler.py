"""Reads a pickle as data, without importing or calling anything that it names.

Tensors, containers and numeric NumPy values come back as they were. Every other object becomes a ``Stub``,
from which ``rebuilding.py`` makes the modules again. ``torch.load(weights_only=True)`` cannot do this job:
it refuses dill's pickles, and any class that was not allowed in advance.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn


class Stub:
    """A placeholder for a pickled object, which exposes the object's attributes and does nothing else.

    A pickled class or function becomes a subclass of ``Stub``, with its module and name in ``origin``.
    """

    origin: ClassVar[tuple[str, str]] = ("", "")
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __getattr__(self, name: str) -> Any:
        if isinstance(self.state, dict) and name in self.state:
            return self.state[name]
        raise AttributeError(name)

    def __call__(self, *arguments: Any) -> "Stub":
        return Stub(*arguments)

    def _ignore(self, *_: Any) -> None:
        pass

    # The unpickler calls these to fill subclasses of dict, list and set.
    __setitem__ = append = extend = add = _ignore


def is_module_stub(value: Any) -> bool:
    """Return whether ``value`` stands for an ``nn.Module``."""
    return isinstance(value, Stub) and isinstance(getattr(value, "_modules", None), dict)


def loads(content: Tensor, tensors: list[Tensor]) -> Any:
    """Read the pickle in a byte tensor. ``tensors`` are those that the pickle refers to by position."""
    return _RestrictedUnpickler(content.numpy().tobytes(), tensors).load()


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(content))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.partition(".")[0] in _KNOWN_PACKAGES and name in _SAFE_CONSTRUCTORS:
            # A new wrapper each time, so that a pickle cannot set attributes on the function itself.
            return partial(_SAFE_CONSTRUCTORS[name])
        return _stub_class(module, name)

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, int):
            return self._tensors[reference]
        if reference in ("cpu", "device"):
            return torch.device("cpu")
        return Stub()


def _stub_class(module: str, name: str) -> type[Stub]:
    return type("Stub", (Stub,), {"origin": (module, name)})


def _parameter(values: Tensor, requires_grad: bool, *_: Any) -> Tensor:
    return nn.Parameter(values, requires_grad)


def _decode_numbers(dtype: Stub, content: Any) -> np.ndarray | None:
    """Decode the bytes of a boolean, integer or floating-point array. Any other array gives None."""
    if not isinstance(content, bytes):
        return None
    type_code = dtype.arguments[0]  # For example "f8".
    return np.frombuffer(content, type_code).copy() if type_code[0] in "biuf" else None


def _numpy_scalar(dtype: Stub, content: Any) -> Any:
    numbers = _decode_numbers(dtype, content)
    return Stub() if numbers is None else numbers.item()


def _numpy_array(_constructor: Any, _arguments: Any, state: Any, *_: Any) -> Any:
    _version, shape, dtype, is_fortran_order, content = state
    numbers = _decode_numbers(dtype, content)
    if numbers is None:
        return Stub()
    return numbers.reshape(shape, order="F" if is_fortran_order else "C")


_KNOWN_PACKAGES = ("collections", "torch", "numpy", "dill")
# What is called in place of the functions of those packages that a pickle names.
_SAFE_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "OrderedDict": OrderedDict,
    "defaultdict": lambda *_: {},
    "Size": torch.Size,
    "_rebuild_parameter": _parameter,
    "_rebuild_parameter_with_state": _parameter,
    "scalar": _numpy_scalar,
    "_create_array": _numpy_array,
    "_load_type": partial(_stub_class, "builtins"),
    # dill stores a class by value if it cannot be imported, so this one has no module.
    "_create_type": lambda _metaclass, name, *_: _stub_class("", name),
}
