"""Which of the authors' settings earn EOPC's gain, on a small PODNet that rehearses for long.

python -m benchmarks.studies.rehearsed [ours] [authors] [--output DIR]

Accuracy is on training images that were held out. The first call trains the model pairs, in runs/rehearsed.
"""

from functools import partial
from typing import Any

from benchmarks.common import run_studies
from benchmarks.pairs import compare, rehearsed_pairs

# Each weight gets as much noise as the authors' radius of 6 gives one of ResNet-32.
_CODE = {"recipe": "code", "radius": 3.7, "ensemble_radius": 3.7}
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "ours": {
        "default": {},
        "default, 3 epochs": {"epochs": 3},
        "line": {"family": "line"},
        "line, stop at 0.75": {"family": "line", "head_start": "trained", "switch_point": 0.75},
        "default, stop at 0.75": {"head_start": "trained", "switch_point": 0.75},
    },
    "authors": {
        "code": _CODE,
        "code, short fit": _CODE | {"epochs": 3, "points": 2, "sampling": "random", "lr": 0.01},
        "code, no noise": _CODE | {"radius": 0, "ensemble_radius": 0},
        "code, trained head": _CODE | {"head_start": "trained"},
    },
}


def study(name: str) -> dict[str, Any]:
    return compare(rehearsed_pairs(3), VARIANTS[name])


if __name__ == "__main__":
    run_studies("rehearsed", {name: partial(study, name) for name in VARIANTS}, __doc__)
