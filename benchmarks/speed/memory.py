"""The memory of a protected step, of the path and of measuring, on bfloat16 weights.

python -m benchmarks.speed.memory stack gpt2 [--output DIR]

It counts the bytes of the tensors that are made, so the figures are the same on every machine.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from avalanche_subspace import CurvaturePath, Protection
from benchmarks.common import run_studies


class Meter(TorchDispatchMode):
    """``peak`` is the most that the tensors made inside have taken at once."""

    def __init__(self) -> None:
        super().__init__()
        self.peak, self._live = 0, dict[int, int]()

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operation(*arguments, **(keywords or {}))
        given = {each.data_ptr() for each in _storages((arguments, keywords))}
        for each in _storages(result):
            if each.data_ptr() not in given and each.data_ptr() not in self._live:
                self._live[each.data_ptr()] = each.nbytes()
                weakref.finalize(each, self._live.pop, each.data_ptr(), None)
        self.peak = max(self.peak, sum(self._live.values()))
        return result


def _storages(tree: Any) -> list[Any]:
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def peak(*functions: Callable[[], Any]) -> int:
    with Meter() as meter:
        for function in functions:
            function()
    return meter.peak


def costs(model: nn.Module, batch: Any, loss: Callable[[], Tensor], **settings: Any) -> dict[str, float]:
    """Training is a forward and a backward pass, without the optimiser's state."""
    start, count = copy.deepcopy(model), sum(parameter.numel() for parameter in model.parameters())
    guard, optimizer = Protection(model.train(), **settings), torch.optim.SGD(model.parameters(), lr=0.1)
    training, measuring = peak(lambda: loss().backward()), peak(lambda: guard.remember([batch]))
    with guard.attach(optimizer):
        step = peak(optimizer.step, optimizer.step)
    path = peak(lambda: CurvaturePath(start, model, [batch], **settings).at(0.9))
    return {
        "step_bytes_a_weight": step / count,
        "path_bytes_a_weight": path / count,
        "training_bytes_a_weight": training / count,
        "measuring_in_training_steps": measuring / training,
    }


class Stack(nn.Sequential):
    checkpointed = False

    def forward(self, x: Tensor) -> Tensor:
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


def stack(rows: int = 16, checkpointed: bool = False, width: int = 512) -> dict[str, float]:
    """24 linear layers in six blocks."""

    def layer() -> nn.Module:
        return nn.Sequential(
            nn.Linear(width, width, bias=False), nn.LayerNorm(width, elementwise_affine=False)
        )

    model = Stack(*(nn.Sequential(*(layer() for _ in range(4))) for _ in range(6))).bfloat16()
    model.checkpointed, x = checkpointed, torch.randn(rows, width).bfloat16()
    return costs(model, x, lambda: model(x)[:, 0].mean(), rank=2)


def gpt2() -> dict[str, dict[str, float]]:
    """distilgpt2 at the default rank. The path is measured on few tokens, to leave the activations out."""
    from transformers import AutoModelForCausalLM

    results = {}
    for name, rows in (("16 tokens", (1, 16)), ("1,024 tokens", (8, 128)), ("checkpointed", (8, 128))):
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.bfloat16)
        if name == "checkpointed":
            model.gradient_checkpointing_enable()
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(50_000, rows))
        results[name] = costs(model, batch, lambda model=model, batch=batch: model(**batch).loss)
    return results


def stacks() -> dict[str, dict[str, float]]:
    return {"16 rows": stack(), "4,096 rows": stack(4096), "checkpointed": stack(4096, checkpointed=True)}


if __name__ == "__main__":
    run_studies("memory", {"stack": stacks, "gpt2": gpt2}, __doc__)
