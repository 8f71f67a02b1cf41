"""LSTM, GRU and plain RNN layers, unrolled over their steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import Untraceable
from armc.ir.graph import Traced, tied
from armc.ops.registry import converts

State = tuple[Tensor, ...]
Share = Callable[[str, Tensor], Tensor]  # gives a tensor the grid that the same tensor has in the other steps
Cell = Callable[[Tensor, State, Tensor, Tensor | None, Share], State]


def _lstm(projected: Tensor, state: State, weight: Tensor, bias: Tensor | None, share: Share) -> State:
    hidden, memory = state
    recurrent = F.linear(hidden, weight, bias)
    gates = [
        share(f"gate {n}", a + b)
        for n, (a, b) in enumerate(zip(projected.chunk(4, -1), recurrent.chunk(4, -1), strict=True))
    ]
    share("recurrent", recurrent)
    write, keep, show = (share(f"opening {n}", gates[n].sigmoid()) for n in (0, 1, 3))
    news = share("news", write * share("candidate", gates[2].tanh()))
    memory = share("memory", share("kept", keep * memory) + news if _is_set(memory) else news)
    return share("hidden", show * share("squashed", memory.tanh())), memory


def _gru(projected: Tensor, state: State, weight: Tensor, bias: Tensor | None, share: Share) -> State:
    (hidden,) = state
    own, recurrent = projected.chunk(3, -1), share("recurrent", F.linear(hidden, weight, bias)).chunk(3, -1)
    reset, update = (share(f"opening {n}", share(f"gate {n}", own[n] + recurrent[n]).sigmoid()) for n in (0, 1))
    candidate = share("candidate", share("gate 2", own[2] + share("reset", reset * recurrent[2])).tanh())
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
    (input_bias, hidden_bias), projection = rest[:2] if has_biases else (None, None), rest[2 * has_biases :]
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


def _register(name: str, cell: Cell) -> None:
    @converts(name, "stacked and bidirectional too; unrolled, so the program grows with the sequence")
    def network(x: Tensor, initial: Any, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
        if not isinstance(options[0], bool):
            raise Untraceable("a packed sequence has no static shape; pass the padded tensor")
        has_biases, depth, dropout, training, bidirectional, batch_first = options
        initial = list(initial) if isinstance(initial, Sequence) else [initial]
        directions, finals = 1 + bidirectional, []
        each = len(weights) // (depth * directions)
        blocks = _in_blocks(x.transpose(0, 1) if batch_first else x, weights[1])
        for first in range(0, depth * directions, directions):
            blocks = [torch.dropout(block, dropout, training and first > 0) for block in blocks]
            sides = []
            for at in range(first, first + directions):
                state = tuple(part[at : at + 1] for part in initial)
                outputs, state = _layer(
                    cell, blocks, state, weights[at * each : (at + 1) * each], has_biases, at > first
                )
                sides.append(outputs)
                finals.append(state)
            blocks = [torch.cat(pair, -1) for pair in zip(*sides, strict=True)]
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
