"""Runs a graph in torch, one node after another, down the branches that its conditions choose."""

from collections.abc import Sequence

import torch
from torch import Tensor

from armc.core.dag import Graph
from armc.core.errors import ArmcError
from armc.ir.flow import Block, Branch, Flow, structure
from armc.ir.graph import Node, Step, Visitor
from armc.schedule import MAX_ITERATIONS

Values = dict[Node, Tensor]


def walk(graph: Graph[Node], inputs: Sequence[Tensor], step: Step, rows: int | None = None) -> list[Tensor]:
    """`step` gives a node's value from its operands', or an input's from the one given. Constants are as they are.

    With `rows`, every other value is that many samples, stacked. A branch sees only the rows that take it.
    """
    values = {node: step(node, [value]) for node, value in zip(graph.inputs, inputs, strict=True)}
    _run(structure(graph), values, step, rows)
    return _operands(graph.outputs, values)


def evaluate(graph: Graph[Node], inputs: Sequence[Tensor], visit: Visitor | None = None) -> list[Tensor]:
    """Run the graph in float. `visit` sees each result, and may return another in its place."""

    def step(node: Node, operands: list[Tensor]) -> Tensor:
        result = node.op.evaluate(*operands) if node.inputs else operands[0]
        return visit(node, result, operands) if visit else result

    return walk(graph, inputs, step)


def _operands(nodes: Sequence[Node], values: Values) -> list[Tensor]:
    return [node.example if node.is_constant else values[node] for node in nodes]


def _run(block: Block, values: Values, step: Step, rows: int | None) -> None:
    last_reader, kept = {x: each for each in block.steps for x in each.inputs}, set(block.results)
    for each in block.steps:
        if isinstance(each, Node):
            value = step(each, _operands(each.inputs, values))
            values[each] = value if rows is None else value.expand(rows, *value.shape[1:])
        elif rows is not None:
            values |= _run_flow(each, values, step, rows)
        else:
            stacked = {x: values[x][None] for x in each.inputs if not x.is_constant}
            values |= {node: value[0] for node, value in _run_flow(each, stacked, _on_one_row(step), 1).items()}
        for x in each.inputs:
            if last_reader[x] is each and x not in kept:
                values.pop(x, None)


def _on_one_row(step: Step) -> Step:
    def stacked(node: Node, operands: list[Tensor]) -> Tensor:
        pairs = zip(node.inputs or [node], operands, strict=True)
        return step(node, [value if x.is_constant else value[0] for x, value in pairs])[None]

    return stacked


def _run_flow(flow: Flow, outer: Values, step: Step, rows: int) -> Values:
    """The values of its closing boundaries. A branch's result is zero in the rows that did not take it."""
    results = [x for block in flow.branches.values() for x in block.results]
    values = {x: outer[x] for x in flow.inputs if not x.is_constant}
    values |= {x: torch.zeros(rows, *x.shape, dtype=x.dtype) for x in results}

    def of(node: Node) -> Tensor:
        return node.example.expand(rows, *node.shape) if node.is_constant else values[node]

    def run_branch(branch: Branch, taken: Tensor, given: Values) -> None:
        inner = {}
        for node in (node for node in flow.openings if node.op.branch == branch):
            inner[node] = step(node, [(of(node.inputs[0]) if node.inputs else given[node])[taken]])
        _run(flow.branches[branch], inner, step, int(taken.sum()))
        values.update({x: values[x].index_put((taken,), inner[x]) for x in flow.branches[branch].results})

    taken = of(flow.condition).reshape(rows)
    if flow.fork.is_loop:
        (body,), iteration = flow.branches, 0
        while taken.any():
            iteration += 1
            if iteration > MAX_ITERATIONS:
                raise ArmcError(f"{flow.fork.origin} has not ended after {MAX_ITERATIONS:,} iterations")
            given = {node: of(first if iteration == 1 else new) for node, (first, new) in flow.variables.items()}
            given[flow.iteration] = torch.full((rows,), iteration, dtype=flow.iteration.dtype)
            run_branch(body, taken, given)
            taken = taken & of(flow.again).reshape(rows)
    else:
        for branch in flow.branches:
            chosen = taken == branch.when
            if chosen.any():
                run_branch(branch, chosen, {})
    for node in flow.closings:
        values[node] = step(node, _operands(node.inputs, values))
    return {node: values[node] for node in flow.closings}
