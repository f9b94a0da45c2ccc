"""Errors that the user can put right, which are shown without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """Something in the config, the command or the output folder is wrong."""


def unknown(what: str, name: object, valid: Iterable[str]) -> str:
    """A message that names the nearest valid choice."""
    choices = sorted(valid)
    folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=0.3)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    listing = f" The choices are: {', '.join(choices)}." if 0 < len(choices) <= 30 else ""
    return f"unknown {what} {name!r}.{hint}{listing}"


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Turn whatever a constructor raises into a message about that part of the config."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{where}: {describe(error)}") from error
