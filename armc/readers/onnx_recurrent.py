"""ONNX's LSTM, GRU and RNN, as torch's own layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.ir.graph import Traced
from armc.readers.network import constant_values, require
from armc.readers.onnx_operators import reads

# torch's layer: from the steps, the first states, its weights and whether it is bidirectional, to all its results.
Run = Callable[[Tensor, list[Tensor], list[Tensor], bool], Sequence[Tensor]]


def _recurrent(
    run: Run,
    gate_order: Sequence[int],
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    direction: str,
    layout: int,
) -> list[Tensor]:
    """`gate_order` gives ONNX's place of each of torch's gates."""
    input_weight, hidden_weight, bias = weights
    directions, rows, width = hidden_weight.shape
    require(directions == (2 if direction == "bidirectional" else 1), "its weights do not suit its direction")
    if layout:
        x, initial = x.transpose(0, 1), [None if each is None else each.transpose(0, 1) for each in initial]
    if lengths is not None:
        require(set(constant_values(lengths, "sequence length")) == {len(x)}, "its sequences have different lengths")
    states = [torch.zeros(directions, x.shape[1], width) if each is None else each for each in initial]
    bias = torch.zeros(directions, 2 * rows) if bias is None else bias
    reordered = []
    for side in range(directions):
        for tensor in (input_weight[side], hidden_weight[side], *bias[side].chunk(2)):
            gates = tensor.chunk(len(gate_order))
            reordered.append(torch.cat([gates[at] for at in gate_order]))
    is_reversed = direction == "reverse"
    steps, *finals = run(x.flip(0) if is_reversed else x, states, reordered, directions == 2)
    steps = (steps.flip(0) if is_reversed else steps).unflatten(2, (directions, width))
    if layout:
        return [steps.transpose(0, 1), *(each.transpose(0, 1) for each in finals)]
    return [steps.transpose(1, 2), *finals]


def _torch_layer(layer: Any) -> Run:
    def run(x: Tensor, states: list[Tensor], weights: list[Tensor], bidirectional: bool) -> Sequence[Tensor]:
        return layer(x, states if len(states) > 1 else states[0], weights, True, 1, 0.0, False, bidirectional, False)

    return run


def _require_activations(given: Sequence[str], usual: list[str]) -> None:
    names = [name.lower() for name in given]
    require(names in ([], usual, usual + usual), f"its activations are {', '.join(given)}")


@reads("LSTM")
def lstm(
    x: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    _require_activations(activations, ["sigmoid", "tanh", "tanh"])
    require(not input_forget, "it couples its input and forget gates")
    require(peepholes is None or not (isinstance(peepholes, Traced) or peepholes.any()), "it has peepholes")
    weights = input_weight, hidden_weight, bias
    return _recurrent(_torch_layer(torch.lstm), (0, 2, 3, 1), x, weights, lengths, [hidden, cell], direction, layout)


@reads("GRU")
def gru(
    x: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    _require_activations(activations, ["sigmoid", "tanh"])
    run = _torch_layer(torch.gru) if linear_before_reset else _gru_that_resets_first
    return _recurrent(run, (1, 0, 2), x, (input_weight, hidden_weight, bias), lengths, [hidden], direction, layout)


def _gru_that_resets_first(
    x: Tensor, states: list[Tensor], weights: list[Tensor], bidirectional: bool
) -> Sequence[Tensor]:
    """ONNX's default. torch's GRU applies the reset gate after the hidden layer."""
    sides, finals = [], []
    for side, hidden in enumerate(states[0].unbind()):
        input_weight, hidden_weight, input_bias, hidden_bias = weights[4 * side : 4 * side + 4]
        gates = 2 * hidden.shape[-1]
        steps = F.linear(x, input_weight, input_bias + hidden_bias).unbind()
        outputs = []
        for step in reversed(steps) if side else steps:
            reset, update = torch.sigmoid(step[:, :gates] + F.linear(hidden, hidden_weight[:gates])).chunk(2, 1)
            candidate = torch.tanh(step[:, gates:] + F.linear(reset * hidden, hidden_weight[gates:]))
            hidden = candidate + update * (hidden - candidate)
            outputs.append(hidden)
        sides.append(torch.stack(outputs[::-1] if side else outputs))
        finals.append(hidden)
    return torch.cat(sides, 2), torch.stack(finals)


@reads("RNN")
def rnn(
    x: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    is_relu = [name.lower() for name in activations[:1]] == ["relu"]
    _require_activations(activations, ["relu" if is_relu else "tanh"])
    run = _torch_layer(torch.rnn_relu if is_relu else torch.rnn_tanh)
    return _recurrent(run, (0,), x, (input_weight, hidden_weight, bias), lengths, [hidden], direction, layout)
