"""LSTM, GRU and plain RNN layers, unrolled over their steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import Untraceable
from armc.ir.graph import Traced, tied
from armc.ops.prequantized import given_scales
from armc.ops.registry import converts
from armc.ops.tracing import active

State = tuple[Tensor, ...]
Share = Callable[[str, Tensor], Tensor]  # gives a tensor the qparams that the same tensor has in the other steps
Cell = Callable[[Tensor, State, Tensor, Tensor | None, Share], State]
_NARROW = 32  # hidden values

PACKED_SEQUENCE = "pack_padded_sequence gives a tensor whose shape depends on the lengths."
PACKED_SEQUENCE_REMEDY = (
    "For one direction, run the layer on the padded batch and take output[torch.arange(len(lengths)), lengths - 1]. "
    "For both, step an LSTMCell or a GRUCell, and skip the padding with torch.where(lengths[:, None] > step, new, old)."
)


def _lstm(projected: Tensor, state: State, weight: Tensor, bias: Tensor | None, share: Share) -> State:
    hidden, memory = state
    recurrent = F.linear(hidden, weight, bias)
    width = memory.shape[-1]
    sizes = [2 * width, width, width]  # the first two gates are neighbours, so one operation opens both
    pairs = zip(projected.split(sizes, -1), recurrent.split(sizes, -1), strict=True)
    gates = [share(f"gate {n}", own + fed_back) for n, (own, fed_back) in enumerate(pairs)]
    share("recurrent", recurrent)
    write, keep = share("write and keep", gates[0].sigmoid()).chunk(2, -1)
    show = share("show", gates[2].sigmoid())
    news = share("news", write * share("candidate", gates[1].tanh()))
    memory = share("memory", share("kept", keep * memory) + news if _is_set(memory) else news)
    return share("hidden", show * share("squashed", memory.tanh())), memory


def _gru(projected: Tensor, state: State, weight: Tensor, bias: Tensor | None, share: Share) -> State:
    (hidden,) = state
    sizes = [2 * hidden.shape[-1], hidden.shape[-1]]
    own_gates, own_news = projected.split(sizes, -1)
    fed_gates, fed_news = share("recurrent", F.linear(hidden, weight, bias)).split(sizes, -1)
    reset, update = share("openings", share("gates", own_gates + fed_gates).sigmoid()).chunk(2, -1)
    candidate = share("candidate", share("news", own_news + share("reset", reset * fed_news)).tanh())
    return (share("hidden", candidate + share("kept", update * share("change", hidden - candidate))),)


def _plain(activation: Callable[[Tensor], Tensor]) -> Cell:
    def cell(projected: Tensor, state: State, weight: Tensor, bias: Tensor | None, share: Share) -> State:
        total = projected + share("recurrent", F.linear(state[0], weight, bias))
        return (share("hidden", activation(total)),)

    return cell


def _is_set(state: Tensor) -> bool:
    return isinstance(state, Traced) or bool(state.any())


def _in_blocks(steps: Tensor, hidden_weight: Tensor) -> list[Tensor]:
    """One product projects a block of steps, and reads the input weights once for all of them.

    Longer blocks would be a little faster still, but their gates would outgrow the layer's whole output in scratch.
    """
    gates, width = hidden_weight.shape
    return list(steps.split(min(max(len(steps) * width // gates, 2), 4)))


def _layer(
    cell: Cell, blocks: list[Tensor], state: State, weights: Sequence[Tensor], has_biases: bool, backwards: bool
) -> tuple[list[Tensor], State]:
    """Blocks are [steps, batch, features]."""
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias = rest[:2] if has_biases else (None, None)
    projection = rest[2:] if has_biases else rest
    layer, order = object(), slice(None, None, -1 if backwards else 1)

    def share(role: str, tensor: Tensor) -> Tensor:
        return tied(tensor, (layer, role))

    results = []
    for block in blocks[order]:
        outputs = []
        for projected in share("projected", F.linear(block, input_weight, input_bias)).split(1)[order]:
            state = cell(projected, state, hidden_weight, hidden_bias, share)
            if projection:
                state = (share("projection", F.linear(state[0], projection[0])), *state[1:])
            outputs.append(state[0])
        results.append(torch.cat(outputs[order]))
    return results[order], state


def _is_worth_pairing(weights: Sequence[Tensor], has_biases: bool) -> bool:
    """For the weights of both directions. On an NPU, a narrow step costs its commands, and next to no arithmetic."""
    has_projection = len(weights) > (8 if has_biases else 4)
    are_free = not any(isinstance(each, Traced) or given_scales(each, len(each)) is not None for each in weights)
    return bool(active().target.npu) and are_free and not has_projection and weights[1].shape[1] <= _NARROW


def _both_directions(
    cell: Cell, blocks: list[Tensor], states: Sequence[State], weights: Sequence[Tensor], has_biases: bool
) -> tuple[list[Tensor], list[State]]:
    """As one layer of twice the width, whose second half reads the sequence from its end."""
    width, half = weights[1].shape[1], len(weights) // 2

    def paired(ahead: Tensor, back: Tensor) -> Tensor:
        join = torch.block_diag if ahead.dim() == 2 else lambda *biases: torch.cat(biases)
        return torch.cat([join(*gate) for gate in zip(ahead.split(width), back.split(width), strict=True)])

    wide_weights = [paired(*pair) for pair in zip(weights[:half], weights[half:], strict=True)]
    wide_state = tuple(torch.cat(pair, -1) for pair in zip(*states, strict=True))
    sequence = torch.cat(blocks)
    wide_blocks = _in_blocks(torch.cat([sequence, sequence.flip(0)], -1), wide_weights[1])
    outputs, final = _layer(cell, wide_blocks, wide_state, wide_weights, has_biases, backwards=False)
    ahead, back = torch.cat(outputs).chunk(2, -1)
    finals = list(zip(*(part.chunk(2, -1) for part in final), strict=True))
    return _in_blocks(torch.cat([ahead, back.flip(0)], -1), weights[1]), finals


def _each_direction(
    cell: Cell, blocks: list[Tensor], states: Sequence[State], weights: Sequence[Tensor], has_biases: bool
) -> tuple[list[Tensor], list[State]]:
    count, sides, finals = len(weights) // len(states), [], []
    for direction, state in enumerate(states):
        own = weights[direction * count : (direction + 1) * count]
        outputs, final = _layer(cell, blocks, state, own, has_biases, backwards=direction == 1)
        sides.append(outputs)
        finals.append(final)
    return [torch.cat(pair, -1) for pair in zip(*sides, strict=True)], finals


def _register(name: str, cell: Cell) -> None:
    @converts(name, "stacked and bidirectional too; unrolled, so the program grows with the sequence")
    def network(x: Tensor, initial: Any, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
        if not isinstance(options[0], bool):
            raise Untraceable(f"{PACKED_SEQUENCE} {PACKED_SEQUENCE_REMEDY}")
        has_biases, depth, dropout, training, bidirectional, batch_first = options
        initial = list(initial) if isinstance(initial, Sequence) else [initial]
        directions, finals = 2 if bidirectional else 1, list[State]()
        count = len(weights) // depth
        blocks = _in_blocks(x.transpose(0, 1) if batch_first else x, weights[1])
        for level in range(depth):
            blocks = [torch.dropout(block, dropout, training and level > 0) for block in blocks]
            places = range(level * directions, (level + 1) * directions)
            states = [tuple(part[at : at + 1] for part in initial) for at in places]
            own = weights[level * count : (level + 1) * count]
            run = _both_directions if bidirectional and _is_worth_pairing(own, has_biases) else _each_direction
            blocks, ends = run(cell, blocks, states, own, has_biases)
            finals += ends
        sequence = torch.cat(blocks)
        return sequence.transpose(0, 1) if batch_first else sequence, *map(torch.cat, zip(*finals, strict=True))

    @converts(f"{name}_cell")
    def step(
        x: Tensor,
        state: Any,
        input_weight: Tensor,
        hidden_weight: Tensor,
        input_bias: Any = None,
        hidden_bias: Any = None,
    ) -> Any:
        state = tuple(state) if isinstance(state, Sequence) else (state,)
        state = cell(F.linear(x, input_weight, input_bias), state, hidden_weight, hidden_bias, lambda _, tensor: tensor)
        return state if len(state) > 1 else state[0]


_register("lstm", _lstm)
_register("gru", _gru)
_register("rnn_tanh", _plain(torch.tanh))
_register("rnn_relu", _plain(torch.relu))
