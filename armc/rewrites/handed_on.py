"""For --tflite: that file has no CPU to copy an input to an output or a state, so the NPU has to."""

from dataclasses import dataclass

from torch import Tensor

from armc.ir.graph import Lowering, Node, Op, Scaling
from armc.ir.module import Method
from armc.tosa import build
from armc.tosa.dialect import Value


@dataclass(frozen=True)
class Copy(Op):
    scaling, pointwise = Scaling.PICK, True

    def evaluate(self, x: Tensor) -> Tensor:
        return x

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        return build.copied(build.requantize(x, node.qparams))


def copy_inputs_that_are_handed_on(method: Method) -> None:
    """state = view(input)  ->  state = Copy(view(input)), as for a model that keeps the previous frame."""
    graph = method.graph
    unchanged = {read for read, write in method.state_nodes if read is write}
    for index, output in enumerate(graph.outputs):
        source = output
        while source.inputs and source.op.is_view:
            source = source.inputs[0]
        is_kept_as_it_is = index >= len(method.outputs) and output in unchanged
        if source in graph.inputs and not is_kept_as_it_is:
            graph.outputs[index] = Node(Copy(), [output], output.example)
    graph.link()
