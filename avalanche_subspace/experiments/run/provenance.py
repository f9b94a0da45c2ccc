"""Records which code and which machine produced a result."""

import json
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from avalanche_subspace.experiments.records import Hardware, Provenance

_PACKAGES = ("avalanche-subspace", "avalanche-lib", "hessian-eigenthings", "torch", "torchvision", "numpy")
_CHECKOUT = Path(__file__).parents[3]


def provenance(device: torch.device, processes: int = 1) -> Provenance:
    """Return the package versions, this package's commit, and the hardware."""
    versions = {"python": platform.python_version()} | {name: metadata.version(name) for name in _PACKAGES}
    hardware: Hardware = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "processes": processes,
    }
    return {"versions": versions, "commit": _commit(), "hardware": hardware}


def _commit() -> str | None:
    if not (_CHECKOUT / ".git").exists():  # pip records the commit when it installs from a Git URL.
        origin = metadata.distribution("avalanche-subspace").read_text("direct_url.json")
        return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=_CHECKOUT, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        match = re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.MULTILINE)
        if match:
            return match[1]
    return platform.processor() or platform.machine()
