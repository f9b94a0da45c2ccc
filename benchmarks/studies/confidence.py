"""The calibration of each finished Gaussian head in an output folder, and its detection of unknown classes.

python benchmarks/studies/confidence.py OUTPUT reports/NAME [--unknown TEXTS.csv]

The runs must have a frozen backbone, whose cached features are used. The result is ``confidence.csv``.
Run it as a script: an imported ``benchmarks`` would count as the user's code, and so name another cache.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from avalanche_subspace import GaussianHead, load_model
from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config.schema import Settings, load_config
from avalanche_subspace.experiments.folder import OutputFolder, RunFolder
from avalanche_subspace.experiments.run.assembly import choose_device
from avalanche_subspace.experiments.run.feature_cache import FeatureCache, attached
from avalanche_subspace.experiments.run.streams import streams_of
from avalanche_subspace.hosts.avalanche.batches import read_batch

METHOD = "gaussian_head"
BINS = 15
BATCH_SIZE = 100


def expected_calibration_error(logits: Tensor, labels: Tensor) -> float:
    confidence, predicted = logits.softmax(dim=1).max(dim=1)
    bins = (BINS * confidence).long().clamp(max=BINS - 1)
    excess = torch.zeros(BINS).index_add(0, bins, confidence - (predicted == labels).float())
    return excess.abs().sum().item() / len(labels)


def tokens_of(file: Path, settings: Settings) -> Tensor:
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(settings.benchmark["tokenizer"])
    length = settings.benchmark["max_length"]
    texts = pd.read_csv(file)["text"].tolist()
    return torch.tensor(encode(texts, padding="max_length", truncation=True, max_length=length)["input_ids"])


@torch.no_grad()
def measure(run: RunFolder, unknown: Path | None) -> dict[str, Any]:
    settings = load_config(run.config).settings(METHOD)
    device = choose_device(settings.device, 0)
    streams, model = streams_of(settings), load_model(run.path).to(device)
    batches = [
        read_batch(experience.dataset.eval(), rows)
        for experience in streams.test
        for rows in torch.arange(len(experience.dataset)).split(BATCH_SIZE)
    ]
    labels = torch.cat([batch[1] for batch in batches])
    with attached(FeatureCache.filled(model, streams, settings, device), model):
        logits = torch.cat([model(batch[0].to(device)).cpu() for batch in batches])
        row = {
            "model": settings.model["name"],
            "order": storage.read_json(run.result)["order"],
            "accuracy": (logits.argmax(dim=1) == labels).float().mean().item(),
            "mean_confidence": logits.softmax(dim=1).amax(dim=1).mean().item(),
            "calibration_error": expected_calibration_error(logits, labels),
        }
        if unknown:
            head = GaussianHead(model)
            inputs = [*(batch[0] for batch in batches), *tokens_of(unknown, settings).split(BATCH_SIZE)]
            scores = torch.cat([head.novelty(each.to(device)).cpu() for each in inputs])
            row["auroc"] = roc_auc_score(torch.arange(len(scores)) >= len(labels), scores)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("report", type=Path)
    parser.add_argument("--unknown", type=Path, help="a CSV file whose column 'text' fits no class")
    arguments = parser.parse_args()
    finished = [run for run in OutputFolder(arguments.output).runs() if run.is_finished()]
    runs = [run for run in finished if storage.read_json(run.result)["method"] == METHOD]
    table = pd.DataFrame(measure(run, arguments.unknown) for run in runs)
    table.to_csv(arguments.report / "confidence.csv", index=False, float_format="%.4f")
    print(table.drop(columns="order").groupby("model").mean())
