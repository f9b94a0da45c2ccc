"""How much memory a solve may use."""

from pathlib import Path

import psutil
import torch

# What a container or a cluster job is allowed, which may be far less than the machine has.
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    process = psutil.Process()
    limits = [psutil.virtual_memory().available]
    if psutil.LINUX:
        if (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(address_space - process.memory_info().vms)
        if _CGROUP_LIMIT.exists() and (allowed := _CGROUP_LIMIT.read_text().strip()).isdigit():
            limits.append(int(allowed) - process.memory_info().rss)
    return max(min(limits), 0)
