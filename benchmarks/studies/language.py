"""Fine-tune distilgpt2 on E2E, and measure what it forgets of WikiText-2, with seven methods.

python -m benchmarks.studies.language tune TEXT_FOLDER            # on validation data
python -m benchmarks.studies.language test TEXT_FOLDER --seed N   # with the settings that tune chose
python -m benchmarks.studies.language report                      # the table and the figure
python -m benchmarks.studies.language long TEXT_FOLDER            # 300 steps, with nothing tuned

TEXT_FOLDER holds e2e/devset.csv and e2e/testset_w_refs.csv, from the E2E data set of Novikova, Dušek and
Rieser (2017), and wikitext-2/valid.txt and test.txt, from Merity et al. (2016). The protocol is shortened.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from avalanche_subspace.experiments.run.provenance import provenance
from benchmarks.studies.fine_tuning import RATE, Study

TUNING_SEED, TRIALS, WANTED_GAIN, LONG_STEPS = 10, 4, 0.9, 300
# Each method has one setting, which is a learning rate or the odds of a position. Its search starts here.
FIRST_TRIALS = {
    "path": 30.0,
    "line": 2.0,
    "lower rate": 6e-5,
    "protection": 3e-4,
    "LoRA": 2e-3,
    "OSF": 5e-5,
    "replay": 8e-5,
}
CURVES = {"path": (0.3, 3, 300), "line": (0.3, 1, 5)}
OTHER_RANKS = {"path, rank 32": 32, "path, whole factors": None}


def tune(folder: Path) -> dict[str, Any]:
    """Bisect for the wanted gain, and take the trial that reaches it and forgets least."""
    study, results = Study(folder, TUNING_SEED, "validation"), {}
    for method, setting in FIRST_TRIALS.items():
        trials = []
        for halving in range(TRIALS):
            trials.append(study.trial(method, setting))
            setting *= (10 if method == "path" else 2.5) ** (
                (-1 if trials[-1]["gain"] >= WANTED_GAIN else 1) / 2**halving
            )
        best = max(trials, key=lambda trial: (min(trial["gain"], WANTED_GAIN), -trial["forgetting"]))
        results[method] = {"chosen": best["setting"], "trials": trials}
    return results


def test(folder: Path, seed: int, tuned: dict[str, Any]) -> dict[str, Any]:
    study = Study(folder, seed, "test")
    chosen = {method: study.trial(method, found["chosen"]) for method, found in tuned.items()}
    curves = {method: [study.trial(method, odds) for odds in each] for method, each in CURVES.items()}
    if seed == 0:
        for name, rank in OTHER_RANKS.items():
            study.use_rank(rank)
            curves[name] = [study.trial("path", odds) for odds in (*CURVES["path"], tuned["path"]["chosen"])]
    return {"ends": study.ends, "chosen": chosen, "curves": curves}


def long(folder: Path, seed: int) -> dict[str, Any]:
    """Every method has the rate of plain fine-tuning, and the line the position that 30 steps chose."""
    study, settings = (
        Study(folder, seed, "test", LONG_STEPS),
        {"consolidation": RATE, "replay": RATE, "line": 2.0},
    )
    return {"ends": study.ends, "chosen": {name: study.trial(name, each) for name, each in settings.items()}}


def table(seeds: list[dict[str, Any]]) -> pd.DataFrame:
    rows = [{"method": method, **trial} for seed in seeds for method, trial in seed["chosen"].items()]
    return pd.DataFrame(rows).groupby(["method", "setting"], sort=False).agg(["mean", "std"])


def figure(seeds: list[dict[str, Any]]) -> Figure:
    """The curves are means over the seeds, and each marker is one seed."""
    drawn = Figure(figsize=(7, 4.2), layout="constrained")
    axes = drawn.subplots()
    ends = np.mean([seed["ends"] for seed in seeds], axis=0)
    for index, (method, marker) in enumerate(zip(FIRST_TRIALS, "osv^D<P", strict=True)):
        points = np.array([[seed["chosen"][method][key] for key in ("old", "new")] for seed in seeds])
        axes.scatter(*points.T, marker=marker, color=f"C{index}", label=method, alpha=0.8, zorder=3)
        if method in CURVES:
            trials = pd.DataFrame([t for s in seeds for t in (*s["curves"][method], s["chosen"][method])])
            means = trials.groupby("setting")[["old", "new"]].mean().to_numpy()
            axes.plot(*np.vstack([ends[0], means, ends[1]]).T, color=f"C{index}")
    for name, point, side in zip(("pretrained", "fine-tuned"), ends, ("left", "right"), strict=True):
        axes.plot(*point, "k*")
        axes.annotate(name, point, xytext=(0, 6), textcoords="offset points", ha=side)
    axes.axhline(
        ends[0, 1] + WANTED_GAIN * (ends[1, 1] - ends[0, 1]), color="grey", ls=":", label="90 % of the gain"
    )
    axes.set(xlabel="old loss (WikiText-2)", ylabel="new loss (E2E)", title="Fine-tuning distilgpt2")
    axes.margins(y=0.1)
    axes.legend(frameon=False)
    return drawn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=["tune", "test", "report", "long"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("text"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("reports/language"))
    arguments = parser.parse_args()
    output: Path = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    def read(file: Path) -> Any:
        return json.loads(file.read_text())["results"]

    if arguments.stage == "report":
        seeds = [read(file) for file in sorted(output.glob("seed-*.json"))]
        print(table(seeds).round(4).to_string())
        figure(seeds).savefig(output / "tradeoff.png", dpi=110)
        return
    origin = provenance(torch.device("cpu"))
    if arguments.stage == "tune":
        name, results = "tuning", tune(arguments.folder)
    elif arguments.stage == "long":
        name, results = "long", long(arguments.folder, arguments.seed)
    else:
        name, results = (
            f"seed-{arguments.seed}",
            test(arguments.folder, arguments.seed, read(output / "tuning.json")),
        )
    (output / f"{name}.json").write_text(json.dumps(origin | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
