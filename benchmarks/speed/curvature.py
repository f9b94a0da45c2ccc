"""Time the tracker against other eigensolvers at keeping a Hessian's top subspace current during training.

python -m benchmarks.speed.curvature [mlp] [cnn] [interval] [--output DIR]

Run it on an idle machine. It needs Linux, for peak memory, and the extra [peers].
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

# The eigenpairs and the samples of one solve, which are the package's defaults.
K = 10
SAMPLES = 2000
# The training of each task.
BATCH = 128
EPOCHS = 5
# The reference solve has ten times the samples, so that its own sampling error is small.
REFERENCE_SAMPLES = 20_000


@dataclass
class Problem:
    """A model and two tasks that it learns in turn. The Hessian is that of the second task.

    Attributes:
        task_heads: whether the head is reinitialised for each task, and left out of the Hessian.
        checked_steps: the steps at which the tracker's basis is compared with a reference solve.
        peer_steps: the steps at which the other solvers run too.
        peer_batch: the batch size of the other solvers.
    """

    model: Any
    tasks: list[Any]
    lr: float
    task_heads: bool
    checked_steps: list[int]
    peer_steps: list[int]
    peer_batch: int = SAMPLES

    def parameters(self) -> dict[str, Tensor]:
        module = self.model.features if self.task_heads else self.model
        return dict(module.named_parameters())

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
        """Yield each SGD step of a task as a function, which the caller must call."""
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
    return Problem(
        MLP(width=width),
        [e.dataset for e in stream],
        lr=0.01,
        task_heads=False,
        checked_steps=steps,
        peer_steps=[10, 200, 1400],
    )


def split_cifar100() -> Problem:
    stream = SplitCIFAR100(10, seed=0, class_ids_from_zero_in_each_exp=True).train_stream
    return Problem(
        CNN(),
        [e.dataset for e in stream[:2]],
        lr=0.001,
        task_heads=True,
        checked_steps=[0, 10, 60, 190],
        peer_steps=[60],
        peer_batch=100,
    )


def other_solvers(problem: Problem, previous: Subspace) -> dict[str, Callable[[], Any]]:
    """The other solvers, each of which returns K eigenvectors. LOBPCG starts from ``previous``."""
    x, y, *_ = read_batch(problem.tasks[1], torch.randperm(len(problem.tasks[1]))[:SAMPLES])
    # On the CNN, small channels-last batches make these solvers four times as fast as one plain batch does.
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


def converged_solve(problem: Problem, samples: int, seed: int) -> Subspace:
    sampler = problem.sampler(samples, seed)
    return krylov.solve(
        sampler.fixed(), K, tolerance=0.01, max_products=500, generator=sampler.generator
    ).subspace


def compare(problem: Problem) -> dict[str, Any]:
    """Measure each solver's time, memory and accuracy while plain SGD trains on the second task."""
    for step in problem.train(0):
        step()
    tracker = Tracker()
    sampler = problem.sampler(SAMPLES, 0)
    track = partial(tracker.solve, sampler, K)
    snapshots = {}
    trials = {}
    tracking_seconds = []
    training_seconds = []
    basis = None
    megabytes = 0.0
    for index, step in enumerate(problem.train(1)):
        previous = basis
        if previous is None:
            basis, first_seconds, megabytes = measured(track)
            tracking_seconds.append(first_seconds)
        else:
            started = time.perf_counter()
            basis = track()
            tracking_seconds.append(time.perf_counter() - started)
        if index in problem.checked_steps:
            snapshots[index] = copy.deepcopy(problem.model.state_dict()), basis
        if index in problem.peer_steps:
            for name, solve in other_solvers(problem, previous).items():
                rows, time_taken, peak = measured(solve)
                print(f"step {index}, {name}: {time_taken:.1f} s", file=sys.stderr)
                trials.setdefault(name, []).append((time_taken, peak, torch.as_tensor(rows).float()))
        training_seconds.append(seconds(step))
    print("Nothing more is timed in this study.", file=sys.stderr)

    checks = []
    references = {}
    for index, (weights, basis) in snapshots.items():
        problem.model.load_state_dict(weights)
        reference = converged_solve(problem, REFERENCE_SAMPLES, 1000 + index)
        references[index] = reference
        checks.append(
            {
                "step": index,
                "tracker_overlap": basis.overlap(reference),
                "fresh_solve_overlap": converged_solve(problem, SAMPLES, 5000 + index).overlap(reference),
                "tracker_eigenvalue_error": (basis.values / reference.values - 1).abs().mean().item(),
            }
        )
        print(checks[-1], file=sys.stderr)

    ours = [(fmean(tracking_seconds), megabytes, snapshots[index][1].vectors) for index in problem.peer_steps]
    solvers = {}
    for name, runs in ({"tracker": ours} | trials).items():
        times, peaks, bases = zip(*runs, strict=True)
        pairs = zip(bases, (references[index] for index in problem.peer_steps), strict=True)
        solvers[name] = {
            "seconds_a_step": fmean(times),
            "in_sgd_steps": fmean(times) / fmean(training_seconds),
            "times_the_tracker": fmean(times) / fmean(tracking_seconds),
            "peak_megabytes": fmean(peaks),
            "overlap": fmean(
                Subspace(rows, reference.values).overlap(reference) for rows, reference in pairs
            ),
        }
    return {
        "sgd_step_seconds": fmean(training_seconds),
        "solvers": solvers,
        "means": {key: fmean(check[key] for check in checks) for key in list(checks[0])[1:]},
        "checks": checks,
    }


def interval(every: int = 16) -> dict[str, Any]:
    """Compare the tracker on the MLP with a fresh solve by hessian-eigenthings' defaults every few steps.

    Only the solves that serve a checked step are made. Those steps cover every age of a basis evenly.
    """
    problem = permuted_mnist()
    tracker = Tracker()
    solve_steps = [every * number for number in (0, 1, 2, 5, 12, 28, 62, 112)]
    ages = range(1, every, 2)
    checked = [solve_step + age for solve_step, age in zip(solve_steps, ages, strict=True)]
    for step in problem.train(0):
        step()
    sampler = problem.sampler(SAMPLES, 0)
    snapshots = {}
    tracking_seconds = []
    solving_seconds = []
    for index, step in enumerate(problem.train(1)):
        started = time.perf_counter()
        basis = tracker.solve(sampler, K)
        tracking_seconds.append(time.perf_counter() - started)
        if index in solve_steps:
            rows, time_taken, _ = measured(other_solvers(problem, basis)["hessian-eigenthings, defaults"])
            solving_seconds.append(time_taken)
        if index in checked:
            snapshots[index] = copy.deepcopy(problem.model.state_dict()), basis, Subspace(rows, basis.values)
        step()
    print("Nothing more is timed in this study.", file=sys.stderr)
    checks = []
    for index, (weights, tracked, solved) in snapshots.items():
        problem.model.load_state_dict(weights)
        reference = converged_solve(problem, REFERENCE_SAMPLES, 1000 + index)
        checks.append(
            {"step": index, "tracker": tracked.overlap(reference), "solves": solved.overlap(reference)}
        )
    return {
        "seconds_a_step": {"tracker": fmean(tracking_seconds), "solves": fmean(solving_seconds) / every},
        "overlap": {key: fmean(check[key] for check in checks) for key in ("tracker", "solves")},
        "checks": checks,
    }


if __name__ == "__main__":
    studies = {"mlp": lambda: compare(permuted_mnist()), "cnn": lambda: compare(split_cifar100())}
    run_studies("curvature", studies | {"interval": interval}, __doc__)
