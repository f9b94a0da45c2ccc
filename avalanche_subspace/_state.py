"""How our objects go into checkpoints."""

from typing import Any

STATE_VERSION = 1


def check_version(owner: object, version: int) -> None:
    if version > STATE_VERSION:
        raise ValueError(
            f"This {type(owner).__name__} was saved in format {version}, and this release "
            f"reads up to {STATE_VERSION}. Upgrade avalanche-subspace."
        )


class PlainState:
    """Pickles as a versioned dictionary of plain data, so that later releases can open it.

    A subclass keeps each constructor argument in the attribute of that name, and lists those in
    ``_SETTINGS``. Loading calls the constructor, so an argument that a later release adds gets its
    default. A pickle names the class's module too, so that name must stay importable.
    """

    _SETTINGS: tuple[str, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in self._SETTINGS}
        state = {"version": STATE_VERSION, "settings": settings, "data": self._save()}
        if type(self) is not self._own_class():
            # What a user's subclass added is not ours to describe.
            blank = vars(self._own_class()(**settings))
            state["extra"] = {name: value for name, value in vars(self).items() if name not in blank}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(self, state["version"])
        self._own_class().__init__(self, **state["settings"])
        self._load(state["data"])
        vars(self).update(state.get("extra", {}))

    @classmethod
    def _own_class(cls) -> Any:
        return next(base for base in cls.__mro__ if "_SETTINGS" in vars(base))

    def _save(self) -> dict[str, Any]:
        return {}

    def _load(self, data: dict[str, Any]) -> None:
        pass
