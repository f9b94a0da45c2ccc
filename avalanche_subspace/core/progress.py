"""A progress bar for work that turns out to be slow."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], label: str, shown: bool = True) -> Iterable[Item]:
    """Nothing is shown for the first few seconds, and little goes into a file."""
    seconds = 3 if sys.stderr.isatty() or "ipykernel" in sys.modules else 20
    return tqdm(items, label, delay=seconds, mininterval=seconds / 3, leave=False, disable=not shown)
