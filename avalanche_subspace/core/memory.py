"""Finding how much memory is free, so that a measurement that cannot fit is refused before it starts."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

# The runner sets this to the number of runs that start together, and so see the same free memory.
JOBS_VARIABLE = "AVALANCHE_SUBSPACE_JOBS"
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# For cgroups v2 and v1: the subfolder, the limit's file, and the memory.stat entry for unreclaimable memory.
_CGROUP_FILES = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))


def available_bytes(device: torch.device) -> int:
    """The free memory on ``device``, divided among the runs that were started together."""
    jobs = int(os.environ.get(JOBS_VARIABLE, "1"))
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] // jobs + cached
    limits = [psutil.virtual_memory().available // jobs]
    if psutil.LINUX:
        limits += [free // jobs for free in _free_bytes_in_cgroups()]
        process = psutil.Process()
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            limits.append(address_space - process.memory_info().vms)
    return max(min(limits), 0)


def require(needed: int, device: torch.device, subject: str, remedy: str) -> None:
    """Raise a MemoryError that names ``subject`` and ``remedy`` if fewer than ``needed`` bytes are free."""
    free = available_bytes(device)
    if needed > free:
        shared = " for each of the runs" if os.environ.get(JOBS_VARIABLE, "1") != "1" else ""
        raise MemoryError(
            f"{subject} needs about {needed / 1e9:.1f} GB on this model, and {free / 1e9:.1f} GB is free "
            f"on {device}{shared}. {remedy}"
        )


def _free_bytes_in_cgroups() -> Iterator[int]:
    """Yield the bytes left under each cgroup limit on this process, such as a container's or a job's."""
    memberships = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    groups = [PurePosixPath(line.split(":", 2)[2].lstrip("/")) for line in memberships]
    for level in {level for group in groups for level in (group, *group.parents)}:
        for subfolder, limit_name, usage_key in _CGROUP_FILES:
            limit_file = _CGROUPS / subfolder / level / limit_name
            if not limit_file.exists():
                continue
            limit = limit_file.read_text().strip()
            if not limit.isdigit():  # Without a limit, the file says "max".
                continue
            usage_file = limit_file.with_name("memory.stat")
            lines = usage_file.read_text().splitlines() if usage_file.exists() else []
            usage = dict(map(str.split, lines))
            yield int(limit) - int(usage.get(usage_key, psutil.Process().memory_info().rss))
