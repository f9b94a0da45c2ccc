"""The suite for defaults: each method with no settings, on streams that it was not made for.

python -m benchmarks.suite run STREAM... --banking77 FOLDER [--output DIR]   # or development, or held_out
python -m benchmarks.suite table                                             # from reports/suite/runs.csv

Plain and joint training each get their best of three learning rates, and every other method gets plain's. On
the held-out half, the peers also run, at their defaults and tuned for the stream. Tuning has a draw of the
stream of its own.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas as pd

from avalanche_subspace import load_results
from avalanche_subspace.experiments.launch.sweep import sweep
from avalanche_subspace.experiments.request import Request
from benchmarks.suite.streams import DEVELOPMENT, HELD_OUT, STREAMS

ORDERS, SEARCH = [0, 1], {"orders": [100], "validation": 0.2}
OURS = {
    "consolidation": {"plugins": ["ConsolidationPlugin"]},
    "protection": {"plugins": ["SubspaceProtectionPlugin"]},
    "path": {"plugins": ["CurvaturePathPlugin"]},
    "both": {"plugins": ["CurvaturePathPlugin", "SubspaceProtectionPlugin"]},
}


def peers(rate: float) -> dict[str, Any]:
    """EWC and LwF have no default weight, and get 1."""
    grids = {
        "ewc": ({"strategy": {"type": "EWC", "ewc_lambda": 1}}, "strategy.ewc_lambda", [0.1, 1, 10, 100]),
        "gpm": ({"plugins": ["GPMPlugin"]}, "plugins.0.threshold", [0.8, 0.9, 0.97, 0.995]),
        "lwf": (
            {"strategy": {"type": "LwF", "alpha": 1, "temperature": 2}},
            "strategy.alpha",
            [0.3, 1, 3, 10],
        ),
        "replay": ({"strategy": {"type": "Replay", "mem_size": 200}}, "optimizer.lr", _around(rate)),
    }
    tuned = {
        f"{name}_tuned": method | {"grid": {key: values}} for name, (method, key, values) in grids.items()
    }
    return {name: method for name, (method, _, _) in grids.items()} | tuned


def _around(rate: float) -> list[float]:
    return [float(f"{rate * factor:.2g}") for factor in (1 / 3, 1, 3)]


def run(name: str, output: Path, banking77: Path | None, jobs: int) -> pd.DataFrame:
    stream = STREAMS[name]
    data = {"banking77": str(banking77)} if stream.is_text else {}
    rates = {"optimizer.lr": _around(stream.optimizer["lr"])}
    config: dict[str, Any] = {
        "benchmark": {"type": "benchmarks.suite.streams.benchmark", "name": name, **data},
        "model": stream.model,
        "optimizer": stream.optimizer,
        "training": {"train_epochs": stream.epochs, "train_mb_size": stream.batch},
        "metrics": [],
        "threads": 1,
        "orders": ORDERS[:1] if stream.is_text else ORDERS,
        "search": SEARCH,
        "baseline": "plain",
        "methods": {"plain": {"grid": rates}, "joint": {"strategy": "JointTraining", "grid": rates}},
    }
    sweep(Request(config, output / name, jobs=jobs))
    rate = float(load_results(output / name).set_index("method").loc[["plain"], "optimizer.lr"].iloc[0])
    config["optimizer"] = stream.optimizer | {"lr": rate}
    config["methods"] |= OURS | (peers(rate) if name in HELD_OUT else {})
    sweep(Request(config, output / name, jobs=jobs))
    rows, runs = [], load_results(output / name)
    for folder in runs["folder"][runs["order"].isin(config["orders"])]:
        result = json.loads(Path(folder, "result.json").read_text())
        kept = (
            "method",
            "order",
            "seed",
            "grid",
            "average_accuracy",
            "accuracy_matrix",
            "commit",
            "hardware",
        )
        rows.append({"stream": name, "rate": rate} | {key: result[key] for key in kept})
    return pd.DataFrame(rows)


def table(runs: pd.DataFrame, streams: list[str]) -> pd.DataFrame:
    """The final accuracy in %, and last the mean share of the gap from plain to joint training that is
    closed.
    """
    accuracy = 100 * runs.pivot_table("average_accuracy", "method", "stream", sort=False).reindex(
        columns=streams
    )
    shares = (accuracy - accuracy.loc["plain"]) / (accuracy.loc["joint"] - accuracy.loc["plain"])
    return accuracy.assign(gap_closed=100 * shares.mean(axis=1, skipna=False)).dropna(how="all").round(1)


def main() -> None:
    halves = {"development": list(DEVELOPMENT), "held_out": list(HELD_OUT)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["run", "table"])
    parser.add_argument("streams", nargs="*", metavar="STREAM")
    parser.add_argument("--banking77", type=Path, help="the folder with its train.csv and test.csv")
    parser.add_argument("--output", type=Path, default=Path("runs/suite"))
    parser.add_argument("--record", type=Path, default=Path("reports/suite/runs.csv"))
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    names = [name for given in arguments.streams for name in halves.get(given, [given])]
    if unknown := set(names) - set(STREAMS):
        parser.error(f"unknown streams {sorted(unknown)}. There are {', '.join(STREAMS)}")
    if not arguments.banking77 and any(STREAMS[name].is_text for name in names):
        parser.error("the encoder's streams need --banking77")
    record: Path = arguments.record
    for name in names:
        new = run(name, arguments.output, arguments.banking77, arguments.jobs)
        old = [pd.read_csv(record).query("stream != @name")] if record.exists() else []
        record.parent.mkdir(parents=True, exist_ok=True)
        pd.concat([*old, new]).to_csv(record, index=False)
    for half, streams in halves.items():
        if set(streams) & set((runs := pd.read_csv(record))["stream"]):
            print(f"{half}\n{table(runs, streams).to_string()}\n")


if __name__ == "__main__":
    main()
