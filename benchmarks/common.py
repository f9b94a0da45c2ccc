"""What the benchmark scripts share."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from avalanche_subspace.experiments.provenance import provenance


def seconds(function: Callable[[], Any]) -> float:
    started = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def record(output: Path, name: str, results: Any, device: str = "cpu") -> None:
    """Print the results, and store them with the code and machine that gave them."""
    print(json.dumps({name: results}, indent=1), flush=True)
    output.mkdir(parents=True, exist_ok=True)
    content = {**provenance(torch.device(device)), "results": results}
    (output / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
