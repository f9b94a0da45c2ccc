"""torch's recurrent layers and cells, unrolled into calls of linear layers.

Each time step counts as one use of a matrix, as each position does in a convolution.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

_FORWARDS = [kind.forward for kind in (nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell)]
# The hidden state h, and for an LSTM the cell state c too.
State = tuple[Tensor, ...]
Layers = Mapping[str, nn.Module]


def matrices(module: nn.Module) -> dict[str, str | None]:
    if getattr(module.forward, "__func__", None) not in _FORWARDS:
        return {}
    names = getattr(module, "_flat_weights_names", ("weight_ih", "weight_hh"))
    return {name: name.replace("weight", "bias") for name in names if name.startswith("weight")}


def forward(module: Any, layers: Layers, input: Any, hx: Any = None) -> Any:
    """What the module gives in evaluation mode. The arguments have torch's names."""
    state = (hx,) if isinstance(hx, Tensor) else hx
    if isinstance(module, nn.RNNCellBase):
        state = state or _zero_state(module, input, input.shape[:-1])
        return _as_given(_step(module, layers, "", layers["weight_ih"](input), state))
    if isinstance(input, PackedSequence):
        state = state and _reordered(state, input.sorted_indices)
        rows, state = _run_stack(module, layers, input.data, input.batch_sizes.tolist(), state)
        return input._replace(data=rows), _as_given(_reordered(state, input.unsorted_indices))
    if input.ndim == 2:  # One sequence, without a batch.
        state = state and tuple(part[:, None] for part in state)
        rows, state = _run_stack(module, layers, input, [1] * len(input), state)
        return rows, _as_given(tuple(part[:, 0] for part in state))
    by_time = input.transpose(0, 1) if module.batch_first else input
    steps, batch = by_time.shape[:2]
    rows, state = _run_stack(module, layers, by_time.flatten(0, 1), [batch] * steps, state)
    outputs = rows.unflatten(0, (steps, batch))
    return outputs.transpose(0, 1) if module.batch_first else outputs, _as_given(state)


def _run_stack(
    module: Any, layers: Layers, rows: Tensor, batch_sizes: list[int], state: State | None
) -> tuple[Tensor, State]:
    """Run all layers and directions on ``rows``, which are laid out as in a ``PackedSequence``."""
    directions = ("", "_reverse") if module.bidirectional else ("",)
    state = state or _zero_state(module, rows, (module.num_layers * len(directions), batch_sizes[0]))
    initial_states = zip(*state, strict=True)
    final_states = []
    for depth in range(module.num_layers):
        outputs = []
        for direction in directions:
            suffix = f"_l{depth}{direction}"
            output, final = _run_direction(module, layers, suffix, rows, batch_sizes, next(initial_states))
            outputs.append(output)
            final_states.append(final)
        rows = torch.cat(outputs, dim=1)
    return rows, tuple(map(torch.stack, zip(*final_states, strict=True)))


def _run_direction(
    module: Any, layers: Layers, suffix: str, rows: Tensor, batch_sizes: list[int], state: State
) -> tuple[Tensor, State]:
    order = -1 if suffix.endswith("_reverse") else 1
    outputs = []
    for from_input in layers[f"weight_ih{suffix}"](rows).split(batch_sizes)[::order]:
        active = len(from_input)  # The other sequences are shorter, and keep their state.
        new = _step(module, layers, suffix, from_input, tuple(part[:active] for part in state))
        state = tuple(torch.cat([part, old[active:]]) for part, old in zip(new, state, strict=True))
        outputs.append(new[0])
    return torch.cat(outputs[::order]), state


def _step(module: Any, layers: Layers, suffix: str, from_input: Tensor, state: State) -> State:
    from_hidden = layers[f"weight_hh{suffix}"](state[0])
    if isinstance(module, nn.GRU | nn.GRUCell):
        reset, update, _ = (from_input + from_hidden).sigmoid().chunk(3, dim=-1)
        candidate = (from_input.chunk(3, dim=-1)[2] + reset * from_hidden.chunk(3, dim=-1)[2]).tanh()
        return ((1 - update) * candidate + update * state[0],)
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, dim=-1)
        cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        projection = layers.get(f"weight_hr{suffix}")
        return hidden if projection is None else projection(hidden), cell
    return (getattr(torch, module.nonlinearity)(from_input + from_hidden),)


def _zero_state(module: Any, like: Tensor, leading_shape: Sequence[int]) -> State:
    sizes = [getattr(module, "proj_size", 0) or module.hidden_size]
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        sizes.append(module.hidden_size)
    return tuple(like.new_zeros(*leading_shape, size) for size in sizes)


def _reordered(state: State, indices: Tensor | None) -> State:
    return state if indices is None else tuple(part[:, indices] for part in state)


def _as_given(state: State) -> Tensor | State:
    """torch gives a single state without a tuple."""
    return state[0] if len(state) == 1 else state
