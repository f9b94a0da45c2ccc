"""Where a model forgot: by layer and by direction."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from avalanche_subspace.analysis.attribution.directions import Directions
from avalanche_subspace.analysis.attribution.integration import BUFFERS, Line
from avalanche_subspace.analysis.attribution.result import Account, Split
from avalanche_subspace.core.checks import check_counts
from avalanche_subspace.core.data.loaders import Criterion, Data, Forward, LoaderObjective, drawn
from avalanche_subspace.core.data.losses import loss_terms, mean_loss
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.parallel import default_process_group
from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.relatives import check_related, untied, without_adapters
from avalanche_subspace.core.tensors import at_least_float32, common_slice, flatten, unflatten
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature import blocks_old as factors
from avalanche_subspace.curvature.curvature import Curvature, check_fits
from avalanche_subspace.curvature.estimation import request as measuring
from avalanche_subspace.curvature.factors import RANK
from avalanche_subspace.curvature.layers.lora import independent_copy

NEW_ROWS = "(new rows)"


def explain_forgetting(
    start: nn.Module,
    end: nn.Module,
    batches: Data | Curvature,
    *,
    criterion: Criterion | None = None,
    samples: int = 2000,
    rank: int | None = RANK,
    forward: Forward | None = None,
) -> Account:
    """Split the rise of an old task's loss, from ``start`` to ``end``, over the layers and the directions.

    With Δ the change of the weights, and g the loss's mean gradient along the straight line, the rise is
    exactly g · Δ. That sum splits along any orthogonal basis. Here it is the layers, and the eigenvectors of
    the Kronecker factors of the softmax's Fisher information at ``start``. Points are added to the line until
    the parts give the measured rise within 1 %. Buffers move along the line too, and what a head has gained
    is added after it. The idea is that of integrated gradients (Sundararajan et al., 2017) and of loss change
    allocation (Lan et al., 2019). Both models stay as they are, and 16-bit weights are measured in float32.

    Args:
        start: the earlier model.
        end: the later one. Its heads may have grown. Adapters from PEFT are merged, in a copy.
        batches: those of the old task, with labels. Its ``Curvature`` gives the forecast alone.
        criterion: ``criterion(outputs, targets)`` gives the loss. By default it is the output's own ``loss``,
            or else the cross-entropy.
        samples: as for ``Curvature``.
        rank: as for ``Curvature``.
        forward: as for ``Curvature``.

    Examples:
        >>> train(model, optimizer, tasks[0])
        >>> start = copy.deepcopy(model)
        >>> train(model, optimizer, tasks[1])
        >>> account = explain_forgetting(start, model, tasks[0])
        >>> list(account.by_layer)
        ['0', '2']
        >>> abs(account.unexplained) <= 0.01 * abs(account.total)
        True
    """
    check_counts(samples=samples, rank=1 if rank is None else rank)
    first, last = (Weights(model) for model in without_adapters(start, end))
    check_related(first, last)
    if isinstance(batches, Curvature):
        check_fits(first, batches.balanced)
        return Account(first.model, _forecast(batches.seen_from(first).in_fisher_norm(), last))
    with private_randomness(derived_seed("explain_forgetting")):
        chosen = drawn(batches, first, samples, forward, criterion)  # type: ignore[arg-type]
    return account_of(first, last, chosen, criterion, rank, forward, default_process_group())


def account_of(
    first: Weights,
    last: Weights,
    batches: list[Any],
    criterion: Criterion | None,
    rank: int | None,
    forward: Forward | None,
    process_group: Any,
) -> Account:
    def prepared(weights: Weights) -> tuple[LoaderObjective, Any]:
        objective = LoaderObjective(weights, batches, forward, criterion, process_group)
        return objective, loss_terms(objective, 2 * objective.population * objective.row_size, 0)

    work, last = _in_float32(first, always_copy=True), _in_float32(last)
    with (
        private_randomness(seed := derived_seed("explain_forgetting")),
        untied(work, last),
        full_precision(work.device),
    ):
        ways, has_grown = _ways(work, last)
        for name, parameter in work.parameters().items():
            parameter.requires_grad_(name in ways)
        objective, terms = prepared(work)
        line = Line(work, ways, objective, terms)
        before, after = line.loss(), mean_loss(*prepared(last))
        with line.at(1.0):
            reached = line.loss()
        noise = _checked_noise(before, reached, after, has_grown)
        total, gradients = (
            after - before,
            line.integrate(reached - before, after - before, noise) if ways else {},
        )
        curvature = Curvature(work, rank=rank)
        if moved := [name for name in work.parameters() if name in ways and gradients[name].any()]:
            request = measuring.Request(
                2 * objective.population * objective.row_size, tuple(moved), rank, kinds=("fisher",)
            )
            moments = measuring.measure(objective, work, request, seed)
            curvature.scaled = factors.true_to_scale(moments, moments.fisher, work)
        curvature.tasks, by_layer = 1, dict[str, float]()
        for name in work.parameters():
            part, layer = (
                (gradients[name] * ways[name]).sum().item() if name in ways else 0.0,
                name.rpartition(".")[0],
            )
            by_layer[layer] = by_layer.get(layer, 0.0) + part
        by_layer |= {BUFFERS: gradients[BUFFERS].item()} if ways.keys() & work.buffers().keys() else {}
        by_layer |= {NEW_ROWS: after - reached} if has_grown else {}
        split = Split(total, by_layer, Directions(curvature, gradients, ways), line.points)
        return Account(work.model, sum(curvature.change_along(ways).values()) / 2, split)


def _forecast(curvature: Curvature, last: Weights) -> float:
    return sum(curvature.change(last.model).values()) / 2


def _checked_noise(before: float, reached: float, after: float, has_grown: bool) -> float:
    """What rounding does to a difference of these losses."""
    if not math.isfinite(before + reached + after):
        raise ValueError(
            f"The loss on the old data goes from {before} to {after}, so its rise cannot be split"
        )
    if not has_grown and not math.isclose(reached, after, rel_tol=1e-3, abs_tol=1e-6):
        raise ValueError(
            f"With end's weights, start has the loss {reached:.4g}, and end has {after:.4g}. Something "
            f"besides "
            "the parameters and buffers differs between the two, such as a setting or a replaced forward()."
        )
    return 1e-6 * (abs(before) + abs(after))


def _ways(start: Weights, end: Weights) -> tuple[dict[str, Tensor], bool]:
    """The change of each tensor that differs, in start's shape, and whether end has more."""
    later, ways = end.groups() | {name: ([b], b.shape) for name, b in end.buffers().items()}, {}
    later = {name: ([p], p.shape) for name, p in end.aliases().items()} | later
    names, has_grown = {id(t): name for name, t in start.tensors().items()}, False
    for name, (tensors, shape) in (
        start.groups() | {n: ([b], b.shape) for n, b in start.buffers().items()}
    ).items():
        if (
            name not in later
            or len(later[name][1]) != len(shape)
            or any(map(int.__lt__, later[name][1], shape))
        ):
            continue
        value = (
            flatten(later[name][0]).view(later[name][1])[common_slice(shape, later[name][1])].to(tensors[0])
        )
        has_grown |= later[name][1] != shape
        for tensor, new in zip(tensors, unflatten(value.flatten(), tensors), strict=True):
            if not torch.equal(tensor, new) and tensor.is_floating_point():
                ways[names[id(tensor)]] = new - tensor.detach()
            elif not torch.equal(tensor, new):  # Such as the mask of a head's active classes.
                has_grown |= not name.endswith("num_batches_tracked")
    return ways, has_grown or not end.groups().keys() <= start.groups().keys()


def _in_float32(weights: Weights, *, always_copy: bool = False) -> Weights:
    is_narrow = any(p.is_floating_point() and p.element_size() < 4 for p in weights.model.parameters())
    if not (is_narrow or always_copy):
        return weights
    model = independent_copy(weights.model)
    if is_narrow:
        widen: Callable[[Tensor], Tensor] = lambda x: at_least_float32(x) if x.is_floating_point() else x  # noqa: E731
        model.float().register_forward_pre_hook(
            lambda _, *given: tree_map_only(Tensor, widen, given), with_kwargs=True
        )
    return type(weights)(model)
