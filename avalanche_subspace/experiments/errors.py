"""Errors that the user can fix, which the command shows without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Lower than difflib's 0.6, because a poor suggestion does no harm.
_MIN_SIMILARITY = 0.3
# A longer list would bury the message.
_MAX_LISTED_CHOICES = 30


class UsageError(Exception):
    """Something in the config, the command or the output folder is wrong."""


def unknown_choice(what: str, name: object, valid: Iterable[str]) -> str:
    """Return a message that says ``name`` is unknown, and suggests the nearest valid choice."""
    choices = sorted(valid)
    folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=_MIN_SIMILARITY)
    message = f"unknown {what} {name!r}."
    if nearest:
        message += f" Did you mean {folded[nearest[0]]!r}?"
    if 0 < len(choices) <= _MAX_LISTED_CHOICES:
        message += f" The choices are: {', '.join(choices)}."
    return message


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"


@contextmanager
def as_usage_error(where: str) -> Iterator[None]:
    """Turn any exception into a ``UsageError`` that starts with ``where``, usually a key of the config."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{where}: {describe_error(error)}") from error
