"""How much memory a measurement may use."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

# The runner sets this to the number of runs that start together, and so see the same free memory.
JOBS_VARIABLE = "AVALANCHE_SUBSPACE_JOBS"
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of cgroups: its folder, its limit, and the entry of memory.stat that cannot be dropped.
_CGROUP_FILES = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))


def available_bytes(device: torch.device) -> int:
    """This run's share of what is free."""
    jobs = int(os.environ.get(JOBS_VARIABLE, "1"))
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] // jobs + cached
    limits = [psutil.virtual_memory().available // jobs]
    if psutil.LINUX:
        limits += [room // jobs for room in _room_in_cgroups()]
        process = psutil.Process()
        if (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(address_space - process.memory_info().vms)
    return max(min(limits), 0)


def require(needed: int, device: torch.device, subject: str, remedy: str) -> None:
    if needed > (free := available_bytes(device)):
        shared = " for each of the runs" if os.environ.get(JOBS_VARIABLE, "1") != "1" else ""
        raise MemoryError(
            f"{subject} needs about {needed / 1e9:.1f} GB on this model, and {free / 1e9:.1f} GB is free "
            f"on {device}{shared}. {remedy}"
        )


def _room_in_cgroups() -> Iterator[int]:
    """A container or a cluster job may be allowed far less than the machine has, at any level above it."""
    memberships = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    groups = [PurePosixPath(line.split(":", 2)[2].lstrip("/")) for line in memberships]
    for level in {level for group in groups for level in (group, *group.parents)}:
        for root, limit_name, held_name in _CGROUP_FILES:
            limit, usage = (_CGROUPS / root / level / name for name in (limit_name, "memory.stat"))
            if limit.exists() and (allowed := limit.read_text().strip()).isdigit():
                held = dict(map(str.split, usage.read_text().splitlines())) if usage.exists() else {}
                yield int(allowed) - int(held.get(held_name, psutil.Process().memory_info().rss))
