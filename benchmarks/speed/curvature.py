"""The tracker beside other ways to keep a Hessian's top subspace current. Run it on an idle machine.

python -m benchmarks.speed.curvature [mlp] [cnn] [interval] [--output DIR]

It needs Linux, for peak memory, and the extra [peers].
"""

import copy
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import hessian_eigenthings
import numpy as np
import pyhessian
import torch
import torch.nn.functional as F
from avalanche.benchmarks import PermutedMNIST, SplitCIFAR100
from curvlinops import HessianLinearOperator
from scipy.sparse.linalg import LinearOperator, eigsh, lobpcg
from torch import Tensor, nn

from avalanche_subspace.core.tensors import flatten
from avalanche_subspace.curvature import HessianSampler, Lanczos, Subspace, Tracker
from avalanche_subspace.curvature.hessian import krylov
from avalanche_subspace.hosts.avalanche.batches import read_batch
from avalanche_subspace.models import CNN, MLP
from benchmarks.common import measured, run_studies, seconds

K, SAMPLES, BATCH, EPOCHS = 10, 2000, 128, 5
REFERENCE_SAMPLES = 20_000


@dataclass
class Problem:
    """Two tasks in a row. With task heads, the head starts afresh and is not in the Hessian."""

    model: Any
    tasks: list[Any]
    lr: float
    task_heads: bool
    checked_steps: list[int]
    peer_steps: list[int]
    peer_batch: int = SAMPLES

    def parameters(self) -> dict[str, Tensor]:
        return dict((self.model.features if self.task_heads else self.model).named_parameters())

    def sampler(self, samples: int, seed: int) -> HessianSampler:
        return HessianSampler(
            lambda batch: F.cross_entropy(self.model(batch[0]), batch[1]),
            self.parameters(),
            partial(read_batch, self.tasks[1]),
            len(self.tasks[1]),
            samples=samples,
            seed=seed,
        )

    def train(self, task: int) -> Iterator[Callable[[], None]]:
        """Yields each plain SGD step of a task, for the caller to take."""
        optimizer = torch.optim.SGD(self.model.parameters(), lr=self.lr)
        if self.task_heads:
            self.model.classifier.reset_parameters()

        def step(x: Tensor, y: Tensor, *_: Tensor) -> None:
            optimizer.zero_grad()
            F.cross_entropy(self.model(x), y).backward()
            optimizer.step()

        for _ in range(EPOCHS):
            for indices in torch.randperm(len(self.tasks[task])).split(BATCH):
                yield partial(step, *read_batch(self.tasks[task], indices))


def permuted_mnist(width: int = 100) -> Problem:
    stream = PermutedMNIST(2, seed=0, train_transform=None, eval_transform=None).train_stream
    steps = [0, 1, 3, 6, 10, 15, 22, 30, 45, 60, 90, 130, 200, 300, 450, 700, 1000, 1400, 1800, 2300]
    return Problem(MLP(width=width), [e.dataset for e in stream], 0.01, False, steps, [10, 200, 1400])


def split_cifar100() -> Problem:
    stream = SplitCIFAR100(10, seed=0, class_ids_from_zero_in_each_exp=True).train_stream
    return Problem(CNN(), [e.dataset for e in stream[:2]], 0.001, True, [0, 10, 60, 190], [60], 100)


def peers(problem: Problem, previous: Subspace) -> dict[str, Callable[[], Any]]:
    """Solves on 2,000 samples, each giving k rows. LOBPCG starts from the ``previous`` step's basis."""
    x, y, *_ = read_batch(problem.tasks[1], torch.randperm(len(problem.tasks[1]))[:SAMPLES])
    # On the CNN, small channels-last batches make the peers four times as fast as one plain batch does.
    x = x.contiguous(memory_format=torch.channels_last)
    batches = list(zip(x.split(problem.peer_batch), y.split(problem.peer_batch), strict=True))
    model = copy.deepcopy(problem.model).to(memory_format=torch.contiguous_format)
    model.zero_grad()
    model.classifier.requires_grad_(not problem.task_heads)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    theirs = hessian_eigenthings.HessianOperator(
        model,
        batches,
        hessian_eigenthings.supervised_loss(F.cross_entropy),
        param_filter=lambda name, _: name in trainable,
    )

    def eigenthings(**options: Any) -> Tensor:
        return hessian_eigenthings.lanczos(theirs, k=K, **options).eigenvectors

    def curvlinops() -> np.ndarray:
        operator = HessianLinearOperator(
            model, nn.CrossEntropyLoss(), [*trainable.values()], batches, check_deterministic=False
        )
        return eigsh(operator.to_scipy(), k=K, which="LA", tol=1e-3)[1].T

    def power_iteration() -> Tensor:
        source = {"dataloader": batches} if len(batches) > 1 else {"data": batches[0]}
        hessian = pyhessian.hessian(copy.deepcopy(model), F.cross_entropy, **source, cuda=False)
        return torch.stack([flatten(pieces) for pieces in hessian.eigenvalues(top_n=K)[1]])

    def warm_lobpcg() -> np.ndarray:
        ours = problem.sampler(SAMPLES, 1).fixed()

        def multiply(columns: np.ndarray) -> np.ndarray:
            return ours.multiply(torch.from_numpy(columns.T.copy()).float().view(-1, ours.size)).numpy().T

        operator = LinearOperator((ours.size,) * 2, matvec=multiply, matmat=multiply, dtype=np.float32)
        return lobpcg(operator, previous.vectors.T.numpy().copy(), tol=0.1 * previous.values[-1].item())[1].T

    return {
        "hessian-eigenthings, defaults": eigenthings,
        "hessian-eigenthings, 5k steps": partial(
            eigenthings, max_iter=5 * K, which="LA", reorthogonalize=True
        ),
        "curvlinops with eigsh": curvlinops,
        "PyHessian": power_iteration,
        "warm LOBPCG on our products": warm_lobpcg,
        "our lanczos": lambda: Lanczos().solve(problem.sampler(SAMPLES, 2), K).vectors,
    }


def converged(problem: Problem, samples: int, seed: int) -> Subspace:
    sampler = problem.sampler(samples, seed)
    return krylov.solve(
        sampler.fixed(), K, tolerance=0.01, max_products=500, generator=sampler.generator
    ).subspace


def compare(problem: Problem) -> dict[str, Any]:
    """Along plain SGD's path through the second task, from its first step."""
    for step in problem.train(0):
        step()
    tracker, sampler = Tracker(), problem.sampler(SAMPLES, 0)
    track = partial(tracker.solve, sampler, K)
    stops, trials, tracking, training = {}, {}, [], []
    basis, megabytes = None, 0.0
    for index, step in enumerate(problem.train(1)):
        previous = basis
        if previous is None:
            basis, first_seconds, megabytes = measured(track)
            tracking.append(first_seconds)
        else:
            started = time.perf_counter()
            basis = track()
            tracking.append(time.perf_counter() - started)
        if index in problem.checked_steps:
            stops[index] = copy.deepcopy(problem.model.state_dict()), basis
        for name, solve in peers(problem, previous).items() if index in problem.peer_steps else ():
            rows, time_taken, peak = measured(solve)
            print(f"step {index}, {name}: {time_taken:.1f} s", file=sys.stderr)
            trials.setdefault(name, []).append((time_taken, peak, torch.as_tensor(rows).float()))
        training.append(seconds(step))
    print("Nothing more is timed in this study.", file=sys.stderr)

    checks, truths = [], {}
    for index, (weights, basis) in stops.items():
        problem.model.load_state_dict(weights)
        truths[index] = truth = converged(problem, REFERENCE_SAMPLES, 1000 + index)
        checks.append(
            {
                "step": index,
                "tracker_overlap": basis.overlap(truth),
                "fresh_solve_overlap": converged(problem, SAMPLES, 5000 + index).overlap(truth),
                "tracker_eigenvalue_error": (basis.values / truth.values - 1).abs().mean().item(),
            }
        )
        print(checks[-1], file=sys.stderr)

    ours = [(fmean(tracking), megabytes, stops[index][1].vectors) for index in problem.peer_steps]
    solvers = {}
    for name, runs in ({"tracker": ours} | trials).items():
        times, peaks, bases = zip(*runs, strict=True)
        pairs = zip(bases, (truths[index] for index in problem.peer_steps), strict=True)
        solvers[name] = {
            "seconds_a_step": fmean(times),
            "in_sgd_steps": fmean(times) / fmean(training),
            "times_the_tracker": fmean(times) / fmean(tracking),
            "peak_megabytes": fmean(peaks),
            "overlap": fmean(Subspace(rows, truth.values).overlap(truth) for rows, truth in pairs),
        }
    return {
        "sgd_step_seconds": fmean(training),
        "solvers": solvers,
        "means": {key: fmean(check[key] for check in checks) for key in list(checks[0])[1:]},
        "checks": checks,
    }


def interval(every: int = 16) -> dict[str, Any]:
    """The tracker beside a fresh solve with hessian-eigenthings' defaults every few steps, on the MLP.

    Only the solves that serve a checked step are made. Those steps cover every age of a basis evenly.
    """
    problem, tracker = permuted_mnist(), Tracker()
    checked = [
        every * solve + age
        for age, solve in zip(range(1, every, 2), (0, 1, 2, 5, 12, 28, 62, 112), strict=True)
    ]
    for step in problem.train(0):
        step()
    sampler, stops, tracking, solving = problem.sampler(SAMPLES, 0), {}, [], []
    for index, step in enumerate(problem.train(1)):
        started = time.perf_counter()
        basis = tracker.solve(sampler, K)
        tracking.append(time.perf_counter() - started)
        if index in (each - each % every for each in checked):
            rows, time_taken, _ = measured(peers(problem, basis)["hessian-eigenthings, defaults"])
            solving.append(time_taken)
        if index in checked:
            stops[index] = copy.deepcopy(problem.model.state_dict()), basis, Subspace(rows, basis.values)
        step()
    print("Nothing more is timed in this study.", file=sys.stderr)
    checks = []
    for index, (weights, tracked, solved) in stops.items():
        problem.model.load_state_dict(weights)
        truth = converged(problem, REFERENCE_SAMPLES, 1000 + index)
        checks.append({"step": index, "tracker": tracked.overlap(truth), "solves": solved.overlap(truth)})
    return {
        "seconds_a_step": {"tracker": fmean(tracking), "solves": fmean(solving) / every},
        "overlap": {key: fmean(check[key] for check in checks) for key in ("tracker", "solves")},
        "checks": checks,
    }


if __name__ == "__main__":
    studies = {"mlp": lambda: compare(permuted_mnist()), "cnn": lambda: compare(split_cifar100())}
    run_studies("curvature", studies | {"interval": interval}, __doc__)
