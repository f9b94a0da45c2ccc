"""Prints how far each method's weights on the second device are from those on the CPU.

Installing the device lasts for the process, so ``test_devices`` runs this in one of its own.
"""

import json
import sys
import traceback
from functools import partial

from tests import second_device

DEVICE = second_device.install()

import torch  # noqa: E402
from avalanche.benchmarks import nc_benchmark  # noqa: E402
from avalanche.training import Replay  # noqa: E402
from avalanche.training.plugins import EvaluationPlugin  # noqa: E402
from torch import nn  # noqa: E402

from avalanche_subspace import CurvaturePath, Protection  # noqa: E402
from avalanche_subspace.models import DyToxTransformer, PODResNet  # noqa: E402
from avalanche_subspace.strategies import AANet, DyTox, PODNet  # noqa: E402
from tests.helpers import blobs, network, seed_everything, strategy_for  # noqa: E402
from tests.plain import flat, mlp, two_tasks  # noqa: E402
from tests.plugins.makers import PLUGINS  # noqa: E402


def with_plugin(make, device):
    model, data = network("growing", nn.BatchNorm1d(8)), blobs(4, 5)
    strategy = strategy_for(model, [make()], Replay, device=device, evaluator=EvaluationPlugin())
    strategy.train(nc_benchmark(data, data, 2, task_labels=False, shuffle=False).train_stream)
    return flat(model)


def with_strategy(kind, device):
    resnet = PODResNet(blocks=2, width=2, proxies=2)
    model = DyToxTransformer(image_size=8, width=8, depth=1, heads=2) if kind is DyTox else resnet
    data = blobs(4, 2)
    data.tensors = torch.rand(8, 3, 8, 8), data.tensors[1]
    options = {
        "finetune_epochs": 1,
        "exemplars_per_class": 1,
        "mixed_precision": False,
        "evaluator": EvaluationPlugin(),
    }
    options |= {DyTox: {"warmup_epochs": 0}, AANet: {"aggregation_lr": 0.1}}.get(kind, {})
    strategy = kind(
        model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.01), device=device, **options
    )
    benchmark = nc_benchmark(data, data, 2, task_labels=False, shuffle=False)
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream[0])
    return flat(strategy.model)


def path_with_compact_factors(device):
    (old, new), (start, end) = (
        two_tasks(),
        (nn.Sequential(mlp(), nn.Linear(3, 1100)).to(device) for _ in range(2)),
    )
    (guard := Protection(end, rank=4)).remember(old)
    guard.remember(new)
    path = CurvaturePath(start, end, old, new, rank=4)
    end.load_state_dict(path.at(0.5))
    return flat(end) * guard.free_share * path.tradeoff(old, new, [0.5]).old_losses[0]


CASES = {
    **{name: partial(with_plugin, make) for name, make in PLUGINS.items()},
    "Hessian protection": partial(with_plugin, partial(PLUGINS["protection"], curvature="hessian", k=2)),
    "EOPC by curvature": partial(
        with_plugin, partial(PLUGINS["EOPC"], family="curvature", epochs=None, switch_point="auto")
    ),
    **{kind.__name__: partial(with_strategy, kind) for kind in (PODNet, AANet, DyTox)},
    "plain forms": path_with_compact_factors,
}


def difference(case):
    weights = []
    for device in (torch.device("cpu"), DEVICE):
        seed_everything()
        try:
            # The stricter rules cover the looser ones.
            with second_device.without_float64():
                weights.append(case(device))
        except Exception:
            return traceback.format_exc()
        assert weights[-1].device.type == device.type
    return (weights[0] - weights[1].cpu()).abs().max().item()


if __name__ == "__main__":
    print(
        json.dumps(
            {name: difference(case) for name, case in CASES.items() if name in (sys.argv[1:] or CASES)}
        )
    )
