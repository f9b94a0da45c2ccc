"""Where a model forgot: by layer and by direction."""

import math
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from avalanche_subspace.analysis.attribution.directions import Directions
from avalanche_subspace.analysis.attribution.integration import BUFFERS, TOLERANCE, LineIntegral
from avalanche_subspace.analysis.attribution.result import Attribution, MeasuredRise
from avalanche_subspace.core.adapters import independent_copy
from avalanche_subspace.core.checks import check_counts
from avalanche_subspace.core.data.loaders import Criterion, Data, Forward, LoaderObjective, draw_batches
from avalanche_subspace.core.data.losses import loss_terms, mean_loss
from avalanche_subspace.core.data.sampling import output_passes
from avalanche_subspace.core.endpoints import Endpoints, comparable_models, untied
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.parallel import ProcessGroup, default_process_group
from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.tensors import at_least_float32, common_slice, fits_within
from avalanche_subspace.core.weights import Weights, module_name
from avalanche_subspace.curvature.block_diagonal import BlockDiagonal
from avalanche_subspace.curvature.curvature import Curvature, squared_change
from avalanche_subspace.curvature.estimation.estimator import Estimator
from avalanche_subspace.curvature.factors import DEFAULT_RANK

# The name under which the effect of a head's growth is reported.
NEW_ROWS = "(new rows)"
# The relative rounding error of a loss in float32, with room for the sums behind it.
_LOSS_ROUNDING = 1e-6


def explain_forgetting(
    start: nn.Module,
    end: nn.Module,
    batches: Data | Curvature,
    *,
    criterion: Criterion | None = None,
    samples: int = 2000,
    rank: int | None = DEFAULT_RANK,
    forward: Forward | None = None,
) -> Attribution:
    """Split the rise of an old task's loss, from ``start`` to ``end``, over the layers and the directions.

    With Δ the change of the weights, and g the loss's mean gradient along the straight line, the rise is
    exactly g · Δ. That sum splits along any orthogonal basis. Here it is the layers, and the eigenvectors of
    the K-FAC approximation of the Fisher information at ``start``. Points are added to the line until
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
        >>> attribution = explain_forgetting(start, model, tasks[0])
        >>> list(attribution.by_layer)
        ['0', '2']
        >>> abs(attribution.unexplained) <= 0.01 * abs(attribution.total)
        True
    """
    check_counts(samples=samples, rank=1 if rank is None else rank)
    earlier, later = comparable_models(start, end)
    if isinstance(batches, Curvature):
        return Attribution(earlier.model, _forecast(batches, earlier, later))
    with private_randomness(derived_seed("explain_forgetting")):
        drawn = draw_batches(batches, earlier, samples, forward, criterion)  # type: ignore[arg-type]
    return attribute(earlier, later, drawn, criterion, rank, forward, default_process_group())


def attribute(
    earlier: Weights,
    later: Weights,
    batches: list[Any],
    criterion: Criterion | None,
    rank: int | None,
    forward: Forward | None,
    process_group: ProcessGroup,
) -> Attribution:
    """``explain_forgetting`` on all of these batches, for two models without adapters."""
    moving = _copy_in_float32(earlier)
    later = _copy_in_float32(later) if _has_16_bit_weights(later.model) else later
    objective = LoaderObjective(moving, batches, forward, criterion, process_group)
    later_objective = LoaderObjective(later, batches, forward, criterion, process_group)
    seed = derived_seed("explain_forgetting")
    with private_randomness(seed), untied(moving, later), full_precision(moving.device):
        endpoints, has_grown = _endpoints(moving, later)
        for name, parameter in moving.parameters().items():
            parameter.requires_grad_(name in endpoints.parameters)
        line = LineIntegral(endpoints, objective, loss_terms(objective, objective.all_samples, 0))
        after = mean_loss(later_objective, loss_terms(later_objective, objective.all_samples, 0))
        end_of_line = line.loss_at(1.0)
        before = line.loss_at(0.0)
        _check_losses(before, end_of_line, after, has_grown)

        gradient = {}
        if endpoints.parameters or endpoints.buffers:
            tolerance = max(TOLERANCE * abs(after - before), _LOSS_ROUNDING * (abs(before) + abs(after)))
            gradient = line.mean_gradient(end_of_line - before, tolerance)
        delta = {name: endpoints.delta(name) for name in endpoints.parameters}
        by_layer = dict.fromkeys(map(module_name, moving.parameters()), 0.0)
        for name in delta:
            by_layer[module_name(name)] += (gradient[name] * delta[name]).sum().item()
        if endpoints.buffers:
            by_layer[BUFFERS] = gradient[BUFFERS].item()
        if has_grown:
            by_layer[NEW_ROWS] = after - end_of_line

        fisher = _fisher(moving, objective, [name for name in delta if gradient[name].any()], rank, seed)
        divergence = sum(form.item() for form in fisher.quadratic_forms(endpoints.delta).values()) / 2
        rise = MeasuredRise(after - before, by_layer, Directions(fisher, gradient, delta), line.points)
        return Attribution(moving.model, divergence, rise)


def _fisher(
    weights: Weights, objective: LoaderObjective, names: list[str], rank: int | None, seed: int
) -> BlockDiagonal:
    """The K-FAC approximation of the Fisher information of these parameters."""
    if not names:
        return BlockDiagonal()
    estimator = Estimator(weights, names, rank, metrics=("fisher",), with_traces=("fisher",))
    moments = estimator.measure(output_passes(objective, objective.all_samples, seed))
    return moments.true_scale_blocks(weights, "fisher").for_model(weights)


def _forecast(curvature: Curvature, earlier: Weights, later: Weights) -> float:
    """δᵀ·F·δ / 2, the second-order estimate of the Kullback–Leibler divergence."""
    fisher = curvature.sum.fisher
    if fisher is None or not curvature.tasks:
        raise ValueError("A forecast needs a Curvature with scaled=True, to which a task has been added")
    fisher.check_fits(earlier)
    return sum(squared_change(fisher, earlier.model, later.model).values()) / 2


def _check_losses(before: float, end_of_line: float, after: float, has_grown: bool) -> None:
    if not math.isfinite(before + end_of_line + after):
        raise ValueError(
            f"The loss on the old data goes from {before} to {after}, so its rise cannot be split"
        )
    if not has_grown and not math.isclose(end_of_line, after, rel_tol=1e-3, abs_tol=1e-6):
        raise ValueError(
            f"With end's weights, start has the loss {end_of_line:.4g}, and end has {after:.4g}. Something "
            "besides the parameters and buffers differs between the two, such as a setting or a replaced "
            "forward()."
        )


def _endpoints(start: Weights, end: Weights) -> tuple[Endpoints, bool]:
    """The line from the live ``start`` to ``end`` in start's shapes, and whether end has more than that."""
    later = end.aliases() | end.by_group(end.parameters()) | end.buffers()
    has_grown = not end.groups().keys() <= start.groups().keys()
    targets: dict[str, Tensor] = {}
    for name, group in start.groups().items():
        if name in later and fits_within(group.shape, later[name].shape):
            targets |= group.split(later[name][common_slice(group.shape, later[name].shape)])
            has_grown |= later[name].shape != group.shape
    for name, buffer in start.buffers().items():
        if name in later and fits_within(buffer.shape, later[name].shape):
            targets[name] = later[name]
            has_grown |= later[name].shape != buffer.shape
    endpoints = Endpoints(start, end=targets)
    # Integers cannot move along the line. Besides BatchNorm's counter, they say which classes a head has.
    integers = set(endpoints.changed) - {*endpoints.parameters, *endpoints.buffers}
    return endpoints, has_grown or any(not name.endswith("num_batches_tracked") for name in integers)


def _has_16_bit_weights(model: nn.Module) -> bool:
    return any(p.is_floating_point() and p.element_size() < 4 for p in model.parameters())


def _copy_in_float32(weights: Weights) -> Weights:
    """A copy of the model in float32 at least, which converts its inputs too."""

    def widen(tensor: Tensor) -> Tensor:
        return at_least_float32(tensor) if tensor.is_floating_point() else tensor

    model = independent_copy(weights.model)
    if _has_16_bit_weights(model):
        model.float().register_forward_pre_hook(
            lambda _, *inputs: tree_map_only(Tensor, widen, inputs), with_kwargs=True
        )
    return type(weights)(model)
