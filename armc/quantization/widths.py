"""Which tensors get 16 bits in an 8-bit model."""

from armc.dag import Graph
from armc.ops.arithmetic import Add, Affine, Clamp, Mul, Sub
from armc.ops.base import Input, Node, Scaling
from armc.ops.reductions import Sum
from armc.ops.tables import Table
from armc.ops.views import Reshape


def widen_statistics(graph: Graph[Node]) -> None:
    """A sum of squares and a normalising factor span orders of magnitude, however the user spells them."""
    for node in graph.nodes():
        if not isinstance(node.op, Sum) or not node.is_float:
            continue
        (source,) = node.inputs
        is_square = isinstance(source.op, Mul) and source.inputs[0] is source.inputs[1]
        source.wide |= is_square
        steps = [node]
        while steps[-1].is_private and isinstance(steps[-1].users[0].op, (Affine, Clamp, Reshape, Table)):
            steps.append(steps[-1].users[0])
        if any(isinstance(step.op, Table) for step in steps):
            is_factor = all(isinstance(user.op, Mul) for user in steps[-1].users)
            for step in (
                steps
                if is_factor and is_square
                else steps[: next(n for n, s in enumerate(steps) if isinstance(s.op, Table))]
            ):
                step.wide = True


def match_operands(graph: Graph[Node]) -> None:
    """Both operands of an elementwise operator have one width. Producing it is cheaper than converting to it."""
    for node in graph.nodes():
        if isinstance(node.op, (Add, Sub, Mul)) and node.is_float and any(_is_wide(x) for x in node.inputs):
            for x in node.inputs:
                if x.is_constant or (x.is_private and not isinstance(x.op, (Input, Table))):
                    x.wide = True


def _is_wide(node: Node) -> bool:
    return node.wide or (node.op.scaling is Scaling.PICK and _is_wide(node.inputs[0]))
