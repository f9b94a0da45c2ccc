"""Forgetting in distilgpt2: the curvature path beside the straight line, from one fine-tuning run.

python -m benchmarks.studies.language TEXT_FOLDER [--seed N] [--output DIR]

TEXT_FOLDER holds e2e/devset.csv and e2e/testset_w_refs.csv, from the E2E data set of Novikova, Dušek and
Rieser (2017), and wikitext-2/test.txt, from Merity et al. (2016). Nothing is tuned.
"""

import argparse
import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from avalanche_subspace import CurvaturePath
from avalanche_subspace.experiments.run.provenance import provenance
from avalanche_subspace.huggingface import own_text

MODEL, LENGTH, STEPS, RATE, MEASURED_TEXTS = "distilbert/distilgpt2", 128, 60, 1e-4, 12
POSITIONS = {"path": (0.5, 0.9, 0.97, 0.99, 0.997), "line": (0.3, 0.5, 0.7, 0.85)}


def batches(tokenizer: Any, text: str, count: int, size: int) -> list[dict[str, Tensor]]:
    """Random pieces of the text."""
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(0, LENGTH, LENGTH)
    return [
        {"input_ids": rows, "labels": rows}
        for rows in tokens[torch.randperm(len(tokens))[:count]].split(size)
    ]


def restaurants(file: Path) -> str:
    table = pd.read_csv(file).sample(frac=1, random_state=0)
    return "\n".join(table["mr"] + " = " + table["ref"])


def study(folder: Path, seed: int) -> dict[str, list[list[float]]]:
    """For each route, the position, the old loss and the new loss of each point."""
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    start = AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False)
    texts = (
        (folder / "wikitext-2/test.txt").read_text(encoding="utf-8"),
        restaurants(folder / "e2e/testset_w_refs.csv"),
    )
    held_out = [batches(tokenizer, text, MEASURED_TEXTS, 4) for text in texts]
    model = copy.deepcopy(start).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    for batch in batches(tokenizer, restaurants(folder / "e2e/devset.csv"), 2 * STEPS, 2):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    path = CurvaturePath(start, model, own_text(start, tokenizer, samples=32, seed=seed))
    ends = path.at(0), path.at(1)

    @torch.no_grad()
    def point(position: float, weights: dict[str, Tensor]) -> list[float]:
        model.eval().load_state_dict(weights)
        return [
            position,
            *(np.mean([model(**batch).loss.item() for batch in each]).item() for each in held_out),
        ]

    first, last = point(0, ends[0]), point(1, ends[1])
    routes = {
        "path": path.at,
        "line": lambda at: {name: w.lerp(ends[1][name], at) for name, w in ends[0].items()},
    }
    return {
        name: [first, *(point(at, route(at)) for at in POSITIONS[name]), last]
        for name, route in routes.items()
    }


def figure(results: dict[str, list[list[float]]]) -> Figure:
    drawn = Figure(figsize=(6, 4), layout="constrained")
    axes = drawn.subplots()
    for points, label in zip(results.values(), ("curvature path", "straight line"), strict=True):
        axes.plot(*np.array(points).T[1:], "o-", label=label)
    axes.set(
        xlabel="old loss (WikiText-2)",
        ylabel="new loss (E2E)",
        title="From pretrained to fine-tuned distilgpt2",
    )
    axes.legend(frameon=False)
    return drawn


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("reports/benchmarks"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    arguments.output.mkdir(parents=True, exist_ok=True)
    results, file = (
        study(arguments.folder, arguments.seed),
        arguments.output / f"language_seed_{arguments.seed}",
    )
    file.with_suffix(".json").write_text(
        json.dumps(provenance(torch.device("cpu")) | {"results": results}, indent=1) + "\n"
    )
    figure(results).savefig(file.with_suffix(".png"), dpi=110)
