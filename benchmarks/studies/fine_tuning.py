"""The data and the methods of the ``language`` study."""

import copy
from functools import cached_property
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import peft
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from avalanche_subspace import Consolidation, CurvaturePath, Protection
from avalanche_subspace.core.precision import fast_dtype
from avalanche_subspace.huggingface import own_text

MODEL, LAYERS = "distilbert/distilgpt2", ["c_attn", "c_proj", "c_fc"]
# Each step has two texts, and replay adds half a text, which is a fifth of its tokens.
LENGTH, STEPS, RATE = 128, 30, 1e-4
OWN_TEXTS, MEASURED_TEXTS = 32, 16
LORA_RANK, STRENGTH = 16, 1.0


class Study:
    """One seed. Gain and forgetting are shares of those of plain fine-tuning at ``RATE``."""

    def __init__(self, folder: Path, seed: int, split: str, steps: int = STEPS) -> None:
        self._seed, self._tokenizer = seed, AutoTokenizer.from_pretrained(MODEL)
        self.start = AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False)
        training, new, old = _texts(folder, split)
        self._training = self._pieces(training, 2 * steps, seed).split(2)
        self.held_out = [self._pieces(text, MEASURED_TEXTS, 0).split(4) for text in (old, new)]
        self.end = self._trained("lower rate", RATE)
        self.ends = [self.losses(model) for model in (self.start, self.end)]
        self._path: CurvaturePath | None = None

    @cached_property
    def _own(self) -> list[Any]:
        return own_text(self.start, self._tokenizer, samples=OWN_TEXTS, seed=self._seed)

    def use_rank(self, rank: int | None) -> CurvaturePath:
        self._path = CurvaturePath(self.start, self.end, self._own, rank=rank)
        return self._path

    def trial(self, method: str, setting: float) -> dict[str, float]:
        model = (
            self._between(method, setting) if method in ("path", "line") else self._trained(method, setting)
        )
        (old, new), (first, last) = self.losses(model), self.ends
        forgetting, gain = ((x - a) / (b - a) for x, a, b in zip((old, new), first, last, strict=True))
        print(f"{method} at {setting:.3g}: gain {gain:.3f}, forgetting {forgetting:.3f}", flush=True)
        return {"setting": setting, "old": old, "new": new, "gain": gain, "forgetting": forgetting}

    def _between(self, method: str, odds: float) -> nn.Module:
        model, at = copy.deepcopy(self.start), odds / (1 + odds)
        if method == "path":
            model.load_state_dict((self._path or self.use_rank(128)).at(at))
        else:
            for weight, end in zip(model.parameters(), self.end.parameters(), strict=True):
                weight.data.lerp_(end.data, at)
        return model

    def _trained(self, method: str, rate: float) -> nn.Module:
        torch.manual_seed(self._seed)
        model: Any = copy.deepcopy(self.start)
        if method == "LoRA":
            config = peft.LoraConfig(
                r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=LAYERS, fan_in_fan_out=True
            )
            model = peft.get_peft_model(model, config)
        elif method == "OSF":
            model = peft.get_peft_model(_with_linear_layers(model), peft.OSFConfig(target_modules=LAYERS))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate, fused=True)
        if method == "protection":
            protection = Protection(model, strength=STRENGTH)
            protection.load_state_dict(self._remembered)
            protection.attach(optimizer)
        elif method == "consolidation":
            consolidation = Consolidation(model)
            consolidation.consolidate(self._own)
            consolidation.attach(optimizer)
        own_texts = [batch["input_ids"] for batch in self._own] if method == "replay" else self._training
        replayed = cycle(torch.cat(own_texts).view(-1, 1, LENGTH // 2))
        model.train()
        for tokens, own in zip(self._training, replayed, strict=False):
            loss = _loss(model, tokens)
            (0.8 * loss + 0.2 * _loss(model, own) if method == "replay" else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        if method == "consolidation":
            consolidation.consolidate([{"input_ids": tokens} for tokens in self._training[: OWN_TEXTS // 2]])
        return model

    @cached_property
    def _remembered(self) -> dict[str, Any]:
        protection = Protection(self.start, strength=STRENGTH)
        protection.remember(self._own)
        return protection.state_dict()

    @torch.no_grad()
    def losses(self, model: nn.Module) -> list[float]:
        return [fmean(_loss(model.eval(), tokens).item() for tokens in each) for each in self.held_out]

    def _pieces(self, text: str, count: int, seed: int) -> Tensor:
        tokens = torch.tensor(self._tokenizer(text, verbose=False)["input_ids"]).unfold(0, LENGTH, LENGTH)
        return tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(seed))[:count]]


def _loss(model: nn.Module, tokens: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=fast_dtype(next(model.parameters())) is not None):
        return model(input_ids=tokens, labels=tokens).loss


def _texts(folder: Path, split: str) -> list[str]:
    """To train on, and the new and the old text to measure on. A tenth of the restaurants validate."""
    known, test = (pd.read_csv(folder / "e2e" / name) for name in ("devset.csv", "testset_w_refs.csv"))
    validates = known["mr"].isin(known["mr"].unique()[::10])
    new, old = (known[validates], "valid.txt") if split == "validation" else (test, "test.txt")
    tables = (table.sample(frac=1, random_state=0) for table in (known[~validates], new))
    old_text = (folder / "wikitext-2" / old).read_text(encoding="utf-8")
    return [*("\n".join(table["mr"] + " = " + table["ref"]) for table in tables), old_text]


def _with_linear_layers(model: nn.Module) -> nn.Module:
    """PEFT's OSF takes ``nn.Linear`` only. The model computes the same."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            twin = nn.Linear(*layer.weight.shape)
            twin.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            model.set_submodule(name, twin)
    return model
