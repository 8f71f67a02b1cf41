"""torch.cond and torch.while_loop, as region boundaries in the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from armc.core.dag import Origin
from armc.core.errors import Untraceable
from armc.frontend.loop_bounds import is_counted
from armc.ir.flow import Branch, Enter, Fork, Iteration, Loop, Merge, Variable
from armc.ir.graph import Node, Op, Traced, node_of, tensor_of
from armc.ops.prequantized import Requantize
from armc.ops.views import reshaped
from armc.schedule import MAX_ITERATIONS


class Control:
    def __init__(
        self, run: Callable[[fx.GraphModule, Sequence[Any]], Any], placed: set[Node], warn: Callable[[str], None]
    ) -> None:
        """`run` traces a graph, and takes the nodes that are not yet `placed` for its own."""
        self.run, self.placed, self.warn = run, placed, warn
        self.branch: Branch | None = None

    def trace(self, origin: Origin, args: Sequence[Any]) -> Any:
        forms: dict[str, Callable[..., Sequence[Any]]] = {"cond": self._cond, "while_loop": self._while_loop}
        if origin.operator not in forms:
            raise Untraceable("of torch's control flow, armc takes cond and while_loop: write a Python loop, to unroll")
        return forms[origin.operator](origin, *args)

    def _cond(self, origin: Origin, test: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Sequence[Any]:
        if not isinstance(test, Traced):
            return list(self.run(if_true if test else if_false, operands))
        fork, condition = Fork(origin, False, self.branch), _condition(test)
        when_true = self._inside(Branch(fork, True), if_true, operands)
        when_false = self._inside(Branch(fork, False), if_false, operands)
        merged: list[Tensor | None] = []
        for results in zip(when_true, when_false, strict=True):
            if results[0] is None:
                merged.append(None)
                continue
            first, second = (_with_shared_scale(_node(each)) for each in results)
            if first.shape != second.shape:
                raise Untraceable(f"its branches give the shapes {first.shape} and {second.shape}: make them alike")
            merged.append(_merged(fork, condition, first, second))
        return merged

    def _while_loop(
        self, origin: Origin, test: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]
    ) -> Sequence[Any]:
        """The condition is traced twice, before the loop and at the end of its body, so the body is one delegate."""
        firsts = list(map(_node, carried))
        condition = _condition(self.run(test, [*map(tensor_of, firsts), *others]))
        if condition.is_constant and not condition.example:
            return list(map(tensor_of, firsts))
        fork = Fork(origin, True, self.branch)
        branch = Branch(fork, True)
        variables = [self._boundary(Variable(branch, number), (), x.example) for number, x in enumerate(firsts)]
        nexts = list(map(_node, self._inside(branch, body, others, variables)))
        again = _condition(self._inside(branch, test, others, nexts))
        if again.is_constant and again.example:
            raise Untraceable("its condition is always true, so it never ends")
        if not again.is_constant and not is_counted(again, dict(zip(variables, nexts, strict=True))):
            self.warn(
                f"no counter bounds {origin}, and rounding can keep its condition true. "
                f"After {MAX_ITERATIONS:,} iterations the C returns an error, and the .pte leaves the loop: "
                "add a counter and its limit to the condition."
            )
            firsts.append(_node(torch.zeros((), dtype=torch.int32)))
            variables.append(self._boundary(Variable(branch, len(variables)), (), firsts[-1].example))
            count = Traced(variables[-1]) + 1
            nexts.append(node_of(count))
            # One past the limit, so that the host and the C give their error first.
            again = node_of(Traced(again) & (count <= MAX_ITERATIONS))
        pairs = []
        for variable, first, new in zip(variables, firsts, nexts, strict=True):
            if (first.shape, first.dtype) != (new.shape, new.dtype):
                raise Untraceable(f"an iteration turns {first.dtype} {first.shape} into {new.dtype} {new.shape}")
            pairs.append((_with_shared_scale(first), _with_shared_scale(new)))
            for node in (variable, *pairs[-1]) if variable.is_float else ():
                node.tie = variable.op
        iteration = self._boundary(Iteration(branch), (), torch.ones((), dtype=torch.int32))
        loop = Node(Loop(fork), [condition, again, iteration, *(x for pair in pairs for x in pair)], condition.example)
        results = []
        for variable, (first, new) in zip(variables, pairs, strict=True):
            results.append(Node(Merge(fork), [loop, new, first], new.example))
            results[-1].tie = variable.tie
        return list(map(Traced, results[: len(carried)]))

    def _inside(self, branch: Branch, graph: fx.GraphModule, operands: Sequence[Any], own: Sequence[Node] = ()) -> Any:
        """`own` are the graph's first arguments, which are in the branch already."""
        entered = [
            Traced(self._boundary(Enter(branch), [x.node], x.node.example)) if isinstance(x, Traced) else x
            for x in operands
        ]
        self.branch = branch
        results = self.run(graph, [*map(tensor_of, own), *entered])
        self.branch = branch.fork.inside
        return results

    def _boundary(self, op: Op, inputs: Sequence[Node], example: Tensor) -> Node:
        node = Node(op, inputs, example)
        self.placed.add(node)
        return node


def row_at_counter(x: Tensor, axis: int, counter: Tensor) -> Tensor:
    """`x[i]`, where a loop carries `i` as a Python number."""
    index = torch.where(counter < 0, counter + x.shape[axis], counter)
    return x.index_select(axis, index.reshape(1)).squeeze(axis)


def _node(value: Any) -> Node:
    """A counter may be a Python number."""
    return node_of(value if isinstance(value, Tensor) else torch.tensor(value))


def _condition(value: Any) -> Node:
    (value,) = value if isinstance(value, (tuple, list)) else (value,)
    return reshaped(node_of(tensor_of(_node(value)).bool()), ())


def _with_shared_scale(node: Node) -> Node:
    """Whatever fills one buffer must share a scale. This step lets a delegate give it that scale."""
    return Requantize().on(node) if node.is_float else node


def _merged(fork: Fork, condition: Node, first: Node, second: Node) -> Tensor:
    return tensor_of(Merge(fork).on(reshaped(condition, (1,) * first.rank), first, second))
