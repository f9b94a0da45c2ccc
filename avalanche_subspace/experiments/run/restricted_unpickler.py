"""Reading a stored pickle as data. Nothing that it names is imported or called.

Each object becomes a ``Stub``. Modules are then made again from installed classes and plain values.
"""

import io
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.heads.gaussians import predict


class Stub:
    """It has the attributes that the object had."""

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

    __setitem__ = append = extend = add = _ignore


def _named(module: str, name: str) -> type[Stub]:
    return type("Stub", (Stub,), {"origin": (module, name)})


def _parameter(values: Tensor, requires_grad: bool, *_: Any) -> Tensor:
    return nn.Parameter(values, requires_grad)


def _numbers(kind: Stub, content: Any) -> Any:
    is_numeric = isinstance(content, bytes) and kind.arguments[0][0] in "biuf"
    return np.frombuffer(content, kind.arguments[0]).copy() if is_numeric else None


def _scalar(kind: Stub, content: Any) -> Any:
    return Stub() if (numbers := _numbers(kind, content)) is None else numbers.item()


def _array(_: Any, __: Any, state: Any, *___: Any) -> Any:
    _, shape, kind, by_columns, content = state
    return (
        Stub()
        if (numbers := _numbers(kind, content)) is None
        else numbers.reshape(shape, order="F" if by_columns else "C")
    )


_MAKERS: dict[str, Callable[..., Any]] = {
    "OrderedDict": OrderedDict,
    "defaultdict": lambda *_: {},
    "Size": torch.Size,
    "_rebuild_parameter": _parameter,
    "_rebuild_parameter_with_state": _parameter,
    "scalar": _scalar,
    "_create_array": _array,
    "_load_type": partial(_named, "builtins"),
    "_create_type": lambda _, name, *__: _named("", name),
}


def read(content: Tensor, tensors: list[Tensor]) -> Any:
    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
            is_known = (
                module.partition(".")[0] in ("collections", "torch", "numpy", "dill") and name in _MAKERS
            )
            return partial(_MAKERS[name]) if is_known else _named(module, name)

        def persistent_load(self, reference: Any) -> Any:
            if isinstance(reference, int):
                return tensors[reference]
            return torch.device("cpu") if reference in ("cpu", "device") else Stub()

    return Reader(io.BytesIO(content.numpy().tobytes())).load()


def is_module(value: Any) -> bool:
    return isinstance(value, Stub) and isinstance(getattr(value, "_modules", None), dict)


class _NotDataError(Exception):
    pass


class Reviver:
    """Makes modules from stubs. ``find`` gives a class, and ``build`` a new model as the config has it.

    That model gives whatever is not plain data, such as functions, from the module in the same place.
    """

    def __init__(self, find: Callable[[str, str], Any], build: Callable[[], nn.Module]) -> None:
        self._find, self._build = find, build
        self._made: dict[int, nn.Module] = {}
        self._twins: dict[str, list[nn.Module]] | None = None

    def __call__(self, value: Any) -> Any:
        try:
            return self._revived(value)
        except _NotDataError as error:
            if self._twins is not None:
                raise UsageError(
                    f"the model holds {error}, which is not plain data and is not in a new model"
                ) from None
        self._made, self._twins = {}, defaultdict(list)
        for module in self._build().modules():
            self._twins[type(module).__name__].append(module)
        return self(value)

    def _revived(self, value: Any) -> Any:
        if is_module(value):
            return self._made[id(value)] if id(value) in self._made else self._module(value)
        home, name = getattr(value, "origin", ("", "")) if isinstance(value, type) else ("", "")
        if getattr(vars(F).get(name), "__module__", None) == home == F.__name__:  # An activation, say.
            return vars(F)[name]
        if (home, name) == (predict.__module__, predict.__name__):
            return predict
        if isinstance(value, Stub | type | partial):
            raise _NotDataError("an object")
        if isinstance(value, dict):
            return type(value)((self._revived(key), self._revived(each)) for key, each in value.items())
        return type(value)(map(self._revived, value)) if type(value) in (list, tuple, set) else value

    def _module(self, stub: Stub) -> nn.Module:
        home, name = stub.origin
        twins = (self._twins or {}).get(name.rpartition(".")[2])
        kind = type(twins[0]) if twins else self._find(home, name) if home else None
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise _NotDataError(f"a {name}")
        module = self._made[id(stub)] = twins.pop(0) if twins else object.__new__(kind)
        module.__setstate__(dict(self._attributes(stub, vars(module))))
        return module

    def _attributes(self, stub: Stub, new: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in stub.state.items():
            try:
                yield key, self._revived(value)
            except _NotDataError:
                if key == "_modules":
                    raise
                if key not in new or (isinstance(value, dict) and len(value) != len(new[key])):
                    raise _NotDataError(f"{stub.origin[1]}.{key}") from None
