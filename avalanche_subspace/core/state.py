"""How our objects go into state dicts and checkpoints."""

import inspect
from typing import Any, NotRequired, TypedDict

from avalanche_subspace.core import migration
from avalanche_subspace.core.checks import UnusedSettingError

STATE_VERSION = 1
# What one class saves, and only that class reads: numbers, text, tensors and containers of them.
StateDict = dict[str, Any]
# The arguments of a class or a function, by name.
Arguments = dict[str, Any]


class Pickled(TypedDict):
    """The pickle of a ``PlainState``. ``extra`` has the attributes that a user's subclass has added."""

    version: int
    settings: Arguments
    data: StateDict
    extra: NotRequired[StateDict]


def check_version(owner: object, version: int) -> None:
    if version > STATE_VERSION:
        raise ValueError(
            f"This {type(owner).__name__} was saved in format {version}, and this release "
            f"reads up to {STATE_VERSION}. Upgrade avalanche-subspace."
        )


def with_header(method: str, data: StateDict) -> StateDict:
    """A state dict that names its format version and the method that it belongs to."""
    return {"version": STATE_VERSION, "method": method, **data}


def check_header(method: str, owner: object, state: StateDict) -> None:
    if state.get("method") != method:
        raise ValueError(f"This is not the state_dict() of a {method}")
    check_version(owner, state["version"])


def without_unused(kind: Any, settings: Arguments) -> Arguments:
    """Recorded settings, less those that their mode does not use and that the constructor would refuse."""
    try:
        kind(**settings)
    except UnusedSettingError as error:
        return without_unused(kind, {name: value for name, value in settings.items() if name != error.name})
    return settings


class PlainState:
    """An object that pickles as a versioned dictionary of plain data, so that later releases can open it.

    A subclass keeps each constructor argument in the attribute of that name. Loading calls the
    constructor, so an argument that a later release adds gets its default.
    """

    def __getstate__(self) -> Pickled:
        state: Pickled = {"version": STATE_VERSION, "settings": self._settings(), "data": self._save()}
        if type(self) is not self._own_class():
            # What a user's subclass added is not ours to describe.
            blank = vars(self._own_class()(**without_unused(self._own_class(), state["settings"])))
            state["extra"] = {name: value for name, value in vars(self).items() if name not in blank}
        return state

    def __setstate__(self, state: Pickled) -> None:
        check_version(self, state["version"])
        own = self._own_class()
        settings, data = migration.pickled(own.__name__, state["settings"], state["data"])
        own.__init__(self, **without_unused(own, settings))
        self._load(data)
        vars(self).update(state.get("extra", {}))

    def _settings(self) -> Arguments:
        return {name: getattr(self, name) for name in inspect.signature(self._own_class()).parameters}

    @classmethod
    def _own_class(cls) -> Any:
        """The nearest class of this package, from which a user's class derives."""
        return next(base for base in cls.__mro__ if base.__module__.startswith("avalanche_subspace."))

    def _save(self) -> StateDict:
        return {}

    def _load(self, data: StateDict) -> None:
        pass
