"""The rule that turns any function of one tensor into one table."""

from torch import Tensor

from armc.ir.graph import Node, Op
from armc.ops.arithmetic import MASKED, Add, Affine, is_square
from armc.ops.reductions import Sum
from armc.ops.tables import Table
from armc.rewrites.folding import normalizes_raw_readings


def _is_added_square(node: Node) -> bool:
    """A sum of squares wants them in 16 or 32 bits, which a product gives more cheaply than a table."""

    def adds_squares(total: Node) -> bool:
        return isinstance(total.op, Add) and all(is_square(x.unmoved) or adds_squares(x.unmoved) for x in total.inputs)

    return is_square(node) and (any(isinstance(x.op, Sum) for x in node.users) or any(map(adds_squares, node.readers)))


def _sources(node: Node) -> set[Node] | None:
    """What a node reads besides scalars, if it treats every element alike."""
    if not node.op.pointwise or node.op.moves_data or (isinstance(node.op, Affine) and node.op.axis is not None):
        return None
    if node.op.divides_whole or _is_added_square(node) or normalizes_raw_readings(node):
        return None
    # A mask's stand-in for minus infinity has to stay in sight.
    if any(x.is_constant and (x.size > 1 or (x.is_float and abs(x.example.item()) >= -MASKED)) for x in node.inputs):
        return None
    return {x for x in node.inputs if not x.is_constant}


def one_table_for_a_chain(node: Node) -> Node | None:
    """x * sigmoid(1.7 * x)   becomes   table(x), which is one pass and rounds once"""
    if not node.is_float or not _sources(node):
        return None
    # The deepest root that serves, though a shallower one may be the only one that all the operands share.
    for depth in (3, 2, 1, 0):
        steps, roots = _steps(node, depth)
        if len(roots) == 1 and (len(steps) > 1 or len(node.inputs) > 1):
            (root,) = roots
            if root.is_float:
                return Table(_Chain(steps, root)).on(root)
    return None


def _steps(node: Node, depth: int) -> tuple[list[Node], set[Node]]:
    steps, roots = list[Node](), set[Node]()
    for operand in dict.fromkeys(x for x in node.inputs if not x.is_constant):
        if depth and operand.is_private and len(_sources(operand) or ()) == 1:
            inner, reads = _steps(operand, depth - 1)
            steps, roots = steps + inner, roots | reads
        else:
            roots.add(operand)
    return [*steps, node], roots


class _Chain:
    """The steps as a function that holds on to no tensor but scalars."""

    def __init__(self, steps: list[Node], root: Node) -> None:
        places = {node: place for place, node in enumerate([root, *steps])}
        self.steps: list[tuple[Op, list[int | Tensor]]] = [
            (step.op, [x.example.reshape(()) if x.is_constant else places[x] for x in step.inputs]) for step in steps
        ]

    def __call__(self, x: Tensor) -> Tensor:
        values = [x]
        for op, operands in self.steps:
            values.append(op.evaluate(*(values[each] if isinstance(each, int) else each for each in operands)))
        return values[-1]
