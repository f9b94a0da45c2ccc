"""Calls in processes of their own, so that a crash in one run ends nothing else.

The parent never imports torch. On Linux a server imports it once, and every worker is forked from that.
"""

import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from avalanche_subspace.experiments.errors import UsageError, describe

_PACKAGE = "avalanche_subspace.experiments"


@dataclass(frozen=True)
class Failure:
    message: str
    details: str = ""


def ended_with(status: int) -> Failure:
    hint = "; it may have run out of memory" if status == -9 else ""
    return Failure(f"the process ended with status {status}{hint}")


def attempt(function: str, *arguments: Any) -> Any:
    """The result of the named function of this package, or a ``Failure``."""
    try:
        return pkgutil.resolve_name(f"{_PACKAGE}.{function}")(*arguments)
    except Exception as error:
        return Failure(describe(error), traceback.format_exc())


def call(function: str, *arguments: Any) -> Any:
    [(_, outcome)] = call_each(function, [arguments], jobs=1, with_slot=False)
    if isinstance(outcome, Failure):
        raise UsageError(outcome.message)
    return outcome


def call_each(
    function: str, argument_lists: Iterable[tuple[Any, ...]], *, jobs: int, with_slot: bool = True
) -> Iterator[tuple[int, Any]]:
    """Yield each call's position and outcome as it ends. Its slot, below ``jobs``, is its last argument."""
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(
        [f"{_PACKAGE}.{name}" for name in ("launch.check", "launch.admission", "run.execute")]
    )
    waiting = list(enumerate(argument_lists))
    running: dict[Any, tuple[Any, int, int]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                index, arguments = waiting.pop(0)
                slot = min(set(range(len(running) + 1)) - {slot for _, _, slot in running.values()})
                receiver, sender = context.Pipe(duplex=False)
                arguments = (*arguments, slot) if with_slot else arguments
                process = context.Process(target=_work, args=(sender, function, arguments))
                process.start()
                sender.close()
                running[receiver] = process, index, slot
            for receiver in wait(list(running)):
                process, index, _ = running[receiver]
                outcome = _receive(receiver, process)
                del running[receiver]
                yield index, outcome
    finally:
        for process, _, _ in running.values():
            process.kill()
            process.join()


def _receive(receiver: Any, process: Any) -> Any:
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        return ended_with(process.exitcode)
    finally:
        receiver.close()
        process.join()


def _work(sender: Any, function: str, arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops us.
    end_with_parent()
    sender.send(attempt(function, *arguments))


def end_with_parent() -> None:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
