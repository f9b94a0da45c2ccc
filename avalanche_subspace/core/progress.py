"""A progress bar for work that turns out to be slow."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

# The seconds before a bar appears. A log file keeps every update, so it gets far fewer than a terminal.
_INTERACTIVE_DELAY = 3
_LOG_FILE_DELAY = 20


def with_progress(items: Iterable[Item], label: str, shown: bool = True) -> Iterable[Item]:
    """Iterate over ``items`` with a progress bar that appears only after some seconds."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    delay = _INTERACTIVE_DELAY if is_interactive else _LOG_FILE_DELAY
    return tqdm(items, label, delay=delay, mininterval=delay / 3, leave=False, disable=not shown)
