"""Whether a counter ends a loop. Rounding can keep any other condition true for ever."""

from collections.abc import Iterator, Mapping

from armc.core.dag import ordered
from armc.ir.flow import Enter
from armc.ir.graph import Node
from armc.ops.arithmetic import Add, Affine, Sub
from armc.ops.casts import Cast
from armc.ops.logic import Compare, Logic
from armc.ops.views import Reshape


def is_counted(condition: Node, nexts: Mapping[Node, Node]) -> bool:
    """`condition` is the one after an iteration, and `nexts` gives each variable's next value."""
    steps = {_plain(new): _step(variable, _plain(new)) for variable, new in nexts.items()}
    for test in _conjuncts(condition):
        if not isinstance(test.op, Compare) or test.op.relation == "EQUAL":
            continue
        greater, lesser = map(_plain, test.inputs)
        if steps.get(lesser, 0) > 0 and _is_fixed(greater, nexts):
            return True
        if steps.get(greater, 0) < 0 and _is_fixed(lesser, nexts):
            return True
    return False


def _plain(node: Node) -> Node:
    """The same values, before any reshape or exact cast inside the loop."""
    while isinstance(node.op, Reshape) or (isinstance(node.op, Cast) and not node.inputs[0].is_float):
        node = node.inputs[0]
    return node


def _conjuncts(condition: Node) -> Iterator[Node]:
    condition = _plain(condition)
    if condition.op == Logic("and"):
        for operand in condition.inputs:
            yield from _conjuncts(operand)
    else:
        yield condition


def _step(variable: Node, new: Node) -> float:
    """The constant that an iteration adds to a variable of one value, or else 0."""
    if variable.size != 1:
        return 0
    operands = list(map(_plain, new.inputs))
    if isinstance(new.op, Affine) and operands == [variable] and float(new.op.scale) == 1:
        return float(new.op.offset)
    if isinstance(new.op, Add) and operands[1] is variable:
        operands.reverse()
    if isinstance(new.op, (Add, Sub)) and operands[0] is variable and operands[1].is_constant:
        amount = float(operands[1].example)
        return amount if isinstance(new.op, Add) else -amount
    return 0


def _is_fixed(limit: Node, nexts: Mapping[Node, Node]) -> bool:
    """Whether it is the same in each iteration: a constant, or computed from what enters the loop."""
    inside = ordered([limit], inputs_of=lambda node: () if isinstance(node.op, Enter) else node.inputs)
    return not any(node in nexts for node in inside)
