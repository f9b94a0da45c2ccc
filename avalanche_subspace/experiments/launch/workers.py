"""Calls functions in worker processes, so that a crash in one run ends nothing else.

The parent never imports torch. On Linux a server imports it once, and every worker is forked from that.
"""

import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from avalanche_subspace.experiments.errors import UsageError, describe_error

_PACKAGE = "avalanche_subspace.experiments"
_PRELOADED_MODULES = ("launch.check", "launch.compatibility", "run.execute")
# The exit code after SIGKILL, which is how Linux ends a process when memory runs out.
_KILLED = -9

# The position of each call and its result or ``Failure``, in the order in which the calls end.
Outcomes = Generator[tuple[int, Any], None, None]


@dataclass(frozen=True)
class Failure:
    """The outcome of a call that raised an exception or whose process died. ``details`` is the traceback."""

    message: str
    details: str = ""


class _Worker(NamedTuple):
    process: Any
    position: int
    slot: int


def exit_failure(status: int) -> Failure:
    hint = "; it may have run out of memory" if status == _KILLED else ""
    return Failure(f"the process ended with status {status}{hint}")


def attempt(function: str, *arguments: Any) -> Any:
    """Call a function such as ``"run.execute:execute"`` here, and return its result or a ``Failure``."""
    try:
        return pkgutil.resolve_name(f"{_PACKAGE}.{function}")(*arguments)
    except Exception as error:
        return Failure(describe_error(error), traceback.format_exc())


def call(function: str, *arguments: Any) -> Any:
    """Call a function in a worker and return its result. Any failure is raised as a ``UsageError``."""
    [(_, outcome)] = call_each(function, [arguments], jobs=1, with_slot=False)
    if isinstance(outcome, Failure):
        raise UsageError(outcome.message)
    return outcome


def call_each(
    function: str, argument_lists: Iterable[tuple[Any, ...]], *, jobs: int, with_slot: bool = True
) -> Outcomes:
    """Call a function once for each argument list, in up to ``jobs`` workers at a time.

    With ``with_slot``, each call gets a last argument: a number below ``jobs`` that no running call has.
    """
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload([f"{_PACKAGE}.{name}" for name in _PRELOADED_MODULES])
    waiting = list(enumerate(argument_lists))
    running: dict[Any, _Worker] = {}  # By the pipe on which the worker sends its outcome.
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                position, arguments = waiting.pop(0)
                slot = min(set(range(jobs)) - {worker.slot for worker in running.values()})
                if with_slot:
                    arguments = (*arguments, slot)
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(sender, function, arguments))
                process.start()
                sender.close()
                running[receiver] = _Worker(process, position, slot)
            for receiver in wait(list(running)):
                worker = running[receiver]
                outcome = _receive(receiver, worker.process)
                del running[receiver]
                yield worker.position, outcome
    finally:
        for worker in running.values():
            worker.process.kill()
            worker.process.join()


def _receive(receiver: Any, process: Any) -> Any:
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        return exit_failure(process.exitcode)
    finally:
        receiver.close()
        process.join()


def _work(sender: Any, function: str, arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent kills its workers.
    end_with_parent()
    sender.send(attempt(function, *arguments))


def end_with_parent() -> None:
    """Make this process exit as soon as its parent does, even if the parent is killed."""

    def wait_for_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
