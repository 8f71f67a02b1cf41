"""A recurrent layer as one primitive, so that --stream can carry its state. It is unrolled before any other stage."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from armc.core.dag import Graph
from armc.core.torch_private import OpOverload, pytree
from armc.ir.graph import Node, Op, Traced, node_of, tensor_of
from armc.ops.tracing import Tracer

_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@dataclass(frozen=True, eq=False)
class RecurrentLayer:
    func: OpOverload
    weights: list[Tensor]
    options: tuple[Any, ...]  # has_biases, layers, dropout, training, bidirectional, batch_first
    tracer: Tracer  # that unrolls it

    @property
    def is_bidirectional(self) -> bool:
        return bool(self.options[4])

    @property
    def time_axis(self) -> int:
        return 1 if self.options[5] else 0

    def __call__(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """The sequence of outputs, and then each part of the last state."""
        return tuple(self.func(x, list(state) if len(state) > 1 else state[0], self.weights, *self.options))


@dataclass(frozen=True)
class Recurrent(Op):
    """One result of the layer. Its operands are the sequence and each part of the first state."""

    layer: RecurrentLayer
    result: int

    def evaluate(self, *operands: Tensor) -> Tensor:
        return self.layer(*operands)[self.result]


class RecurrenceKeepingTracer(Tracer):
    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_layer = func.overloadpacket.__name__ in _LAYERS and isinstance(args[3], bool)
        if not is_layer or any(isinstance(weight, Traced) for weight in args[2]):
            return super().dispatch(func, args, kwargs)
        unrolling = Tracer(self.target, quantized=self.quantized, refusal=self.refusal)
        unrolling.weight_scales = copy.copy(self.weight_scales)
        layer = RecurrentLayer(func, list(args[2]), tuple(args[3:]), unrolling)
        operands = pytree.tree_leaves(args[:2])
        return tuple(Recurrent(layer, result)(*operands) for result in range(len(operands)))


def unroll_recurrent_layers(graph: Graph[Node]) -> None:
    unrolled: dict[tuple[RecurrentLayer, tuple[Node, ...]], tuple[Tensor, ...]] = {}

    def unroll(node: Node) -> Node | None:
        if not isinstance(node.op, Recurrent):
            return None
        layer = node.op.layer
        if (layer, node.inputs) not in unrolled:
            with layer.tracer.tracing():
                unrolled[layer, node.inputs] = layer(*map(tensor_of, node.inputs))
        return node_of(unrolled[layer, node.inputs][node.op.result])

    graph.rewrite([unroll])
