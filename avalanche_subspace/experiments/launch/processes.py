"""One run in several processes. torchrun's launcher starts them, and ends all when one fails."""

import os
import signal
import sys
import tempfile
import traceback
import uuid
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from avalanche_subspace.core.memory import JOBS_VARIABLE
from avalanche_subspace.core.parallel import ProcessGroup
from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config.plan import Options, Plan, Run
from avalanche_subspace.experiments.errors import UsageError, describe
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.launch.workers import Failure, end_with_parent, ended_with
from avalanche_subspace.experiments.run.assembly import device_among
from avalanche_subspace.experiments.run.execute import execute
from avalanche_subspace.hosts.avalanche.faults import without_distributed_mode

# The first process may wait for days while another run trains the experience that they share.
_PATIENCE = timedelta(days=30)


def launch(run: Run, options: Options, slot: int = 0) -> Failure | None:
    """Do the run in ``options.processes`` new processes on this machine."""
    record = options.output.run(run.folder).failure
    record.unlink(missing_ok=True)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=options.processes,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    if _is_slurm_job():
        config.signals_to_handle = "SIGINT,SIGHUP,SIGQUIT"
    if sys.platform == "linux":  # Else gloo listens on the machine's outer address.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        elastic_launch(config, _launched)(run, options, slot)
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        if status < 0 or not record.exists():
            return replace(ended_with(status), details=str(error))
        first = storage.read_json(record)
        return Failure(first["error"], first["traceback"])
    return None


def run_together(plans: Generator[Plan, None, None]) -> bool:
    """Under torchrun, the first process plans, and all do each run. Returns whether this is the first."""

    def following() -> Plan | UsageError | None:
        try:
            return next(plans, None) if process_group.rank == 0 else None
        except UsageError as error:
            return error

    with joined_processes() as process_group, closing(plans):
        while plan := process_group.broadcast_object(following()):
            if isinstance(plan, UsageError):
                raise plan
            for run in plan.runs:
                take_part(
                    process_group, run, replace(plan.options, processes=int(os.environ["LOCAL_WORLD_SIZE"]))
                )
    return process_group.rank == 0


def _is_slurm_job() -> bool:
    """Slurm sends each process SIGTERM before a pre-emption, and submitit must live to queue the job."""
    return "SUBMITIT_EXECUTOR" in os.environ


def _launched(run: Run, options: Options, slot: int) -> None:
    end_with_parent()
    for number in (signal.SIGINT, *([signal.SIGTERM, signal.SIGUSR2] if _is_slurm_job() else [])):
        signal.signal(number, signal.SIG_IGN)
    with joined_processes() as process_group:
        take_part(process_group, run, options, slot)


@contextmanager
def joined_processes() -> Iterator[ProcessGroup]:
    """Those that torchrun has started. A failure leaves them joined, so that no other fails before it."""
    dist.init_process_group("gloo", timeout=_PATIENCE)
    process_group = ProcessGroup(dist.get_rank(), dist.get_world_size())
    yield process_group
    dist.barrier()
    dist.destroy_process_group()


def take_part(process_group: ProcessGroup, run: Run, options: Options, slot: int = 0) -> None:
    """This process's part in the run. The first process to fail leaves its error in the run's folder."""
    try:
        _take_part(process_group, run, options, slot)
    except Exception as error:
        message, record = (
            f"process {process_group.rank}: {describe(error)}",
            options.output.run(run.folder).failure,
        )
        with suppress(OSError):  # Another machine may not have the folder.
            if not record.exists():
                storage.write_json(record, {"error": message, "traceback": traceback.format_exc()})
        raise


def _take_part(process_group: ProcessGroup, run: Run, options: Options, slot: int) -> None:
    slot = slot * options.processes + int(os.environ["LOCAL_RANK"])
    device = device_among(run.settings.device, options.processes, slot)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        os.environ[JOBS_VARIABLE] = str(options.jobs * options.processes)
    group = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    with ExitStack() as stack:
        if process_group.rank:
            scratch = OutputFolder(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            scratch.run(run.folder).path.mkdir(parents=True)
            run = replace(run, settings=run.settings.but(loggers=[]))
            options = replace(options, output=scratch, progress_bars=False)
            stack.enter_context(redirect_stderr(stack.enter_context(Path(os.devnull).open("w"))))
        with without_distributed_mode():
            execute(run, options, slot, replace(process_group, group=group))
    dist.barrier()
    dist.destroy_process_group(group)
