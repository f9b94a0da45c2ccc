"""A progress bar for work that turns out to be slow."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], label: str) -> Iterable[Item]:
    """Nothing is shown for the first three seconds."""
    return tqdm(items, label, delay=3, mininterval=1, leave=False)
