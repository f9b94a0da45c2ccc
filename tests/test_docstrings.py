"""Each public name has an example, and it runs."""

import copy
import doctest
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from avalanche.training import Naive, Replay
from avalanche.training.plugins import EvaluationPlugin

import avalanche_subspace
from tests import plain
from tests.helpers import network, split_blobs


def run_example(target, **names):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    names |= {name: getattr(avalanche_subspace, name) for name in avalanche_subspace.__all__}
    names |= {"copy": copy, "torch": torch, "Naive": Naive, "Replay": Replay, target.__name__: target}
    names |= {"model": model, "optimizer": optimizer, "tasks": plain.two_tasks(), "train": plain.train}
    names |= {
        "benchmark": split_blobs(),
        "options": {
            "criterion": torch.nn.CrossEntropyLoss(),
            "train_mb_size": 20,
            "evaluator": EvaluationPlugin(),
        },
    }
    example = doctest.DocTestParser().get_doctest(target.__doc__, names, target.__name__, None, None)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "compare")) for n in avalanche_subspace.__all__]
)
@pytest.mark.filterwarnings("ignore:Left out")
def test_the_example(name, tmp_path):
    run_example(
        getattr(avalanche_subspace, name),
        folder=tmp_path,
        finished=Path(__file__).parent / "experiments" / "stored_run_1",
    )


@pytest.mark.parametrize("name", ["ConsolidationCallback", "ProtectionCallback", "own_text"])
def test_the_hugging_face_example(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    from avalanche_subspace import huggingface

    class Trainer(transformers.Trainer):
        def log(self, *_, **__):
            pass

    run_example(
        getattr(huggingface, name),
        own_text=huggingface.own_text,
        language_model=plain.tiny_gpt2(),
        tokenizer=SimpleNamespace(bos_token_id=0),
        Trainer=Trainer,
        arguments=transformers.TrainingArguments(
            tmp_path, max_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
        ),
        sentences=plain.sentences(1, 20),
    )
