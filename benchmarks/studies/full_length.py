"""What other settings of EOPC would have given in single experiences of cifar100_podnet_full.

python -m benchmarks.studies.full_length settings [--output DIR]

While podnet_eopc finetunes at the end of an experience, copy its checkpoint.pt into runs/full_length,
under any name that ends in .pt. Each file there gives one pair. Accuracy is on the test set, so this
study explains that run's result, and must not be used to choose settings.
"""

from pathlib import Path
from typing import Any

from benchmarks import pairs
from benchmarks.common import run_studies

CHECKPOINTS = Path("runs/full_length")
VARIANTS: dict[str, dict[str, Any]] = {
    "defaults": {},
    **{f"stop at {at}": {"head_start": "trained", "switch_point": at} for at in (0.4, 0.5, 0.6, 0.8)},
    "previous head, stop at 0.8": {"head_start": "previous", "switch_point": 0.8},
    "line": {"family": "line"},
    "the authors' code": {"recipe": "code"},
}


def settings() -> dict[str, Any]:
    if not (files := sorted(CHECKPOINTS.glob("*.pt"))):
        raise SystemExit(f"There is no checkpoint in {CHECKPOINTS}. --help says where to get one.")
    method = pairs.settings("cifar100_podnet_full", "podnet_eopc")
    results = pairs.compare((pairs.interrupted_pair(method, file) for file in files), VARIANTS)
    return {"checkpoints": [file.name for file in files]} | results


if __name__ == "__main__":
    run_studies("full_length", {"settings": settings}, __doc__)
