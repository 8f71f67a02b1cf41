"""The first stage of a network on one tile of rows after the other, so that its largest tensors are never whole.

The rows where tiles overlap are computed twice. Every value stays what it was.
"""

import itertools

from armc.core.dag import ordered
from armc.core.errors import ArmcError
from armc.ir.graph import Node, Op
from armc.ir.interfaces import on_rows
from armc.ir.module import Module
from armc.ops.movement import Concat, Slice
from armc.search.recipe import RowTiles

_ENDS, _COUNTS = 2, (2, 4)


def _is_local(node: Node) -> bool:
    return node.rank == 4 and bool(node.inputs) and on_rows(node, range(1)) is not None


def _stage(end: Node) -> list[Node] | None:
    """What leads to a tensor by local operators, if nothing else reads any of it."""
    sources = {node for node in ordered([end]) if not _is_local(node)}
    nodes = ordered([end], sources)
    inside = set(nodes)
    is_closed = all(not node.exits and inside.issuperset(node.users) for node in nodes[:-1])
    return nodes if is_closed and len(nodes) > 1 else None


def candidates(module: Module) -> list[RowTiles]:
    """Stages that hold the largest tensor, and end as soon as the tensors have shrunk."""
    nodes = [node for node in module.nodes() if node.inputs]
    peak = max(nodes, key=lambda node: node.size * _is_local(node), default=None)
    found, smallest = list[RowTiles](), peak.size if peak else 0
    for end in (node for node in nodes if _is_local(node) and not (node.is_private and node.users[0].op.limits)):
        if end.size < smallest and len(found) < _ENDS * len(_COUNTS) and peak in (_stage(end) or ()):
            smallest = end.size
            found += [RowTiles(end.name, count) for count in _COUNTS if 2 * count <= end.shape[1]]
    return found


def in_row_tiles(module: Module, tiles: RowTiles) -> Module:
    """Of a module to which a plan has been applied."""
    module = module.copy(lambda node, inputs: node.twin(inputs, plan=node.plan))
    for method in module.methods:
        graph = method.graph
        for end in [node for node in graph.nodes() if node.name == tiles.until]:
            stage = _stage(end)
            if not stage or not 1 < tiles.count <= end.shape[1]:
                raise ArmcError(f"the layers up to {end.name} cannot run in {tiles.count} tiles")
            cuts = [end.shape[1] * number // tiles.count for number in range(tiles.count + 1)]
            parts = [_tile(stage, range(start, stop)) for start, stop in itertools.pairwise(cuts)]
            graph.replace(end, _like(end, Concat(1), parts, end.shape[1]))
            graph.link()
            method.rewrites.append(f"layers in {tiles.count} tiles of rows")
    return module.freeze()


def _like(node: Node, op: Op, inputs: list[Node], height: int) -> Node:
    twin = node.twin(inputs, op, node.plan)
    twin.name, twin.example = "", node.example[:, :height]
    return twin


def _tile(stage: list[Node], rows: range) -> Node:
    needed, steps = {stage[-1]: rows}, {}
    for node in reversed(stage):
        found = on_rows(node, needed[node])
        assert found
        steps[node] = found
        for x in node.inputs:
            known = needed.get(x, found[1])
            needed[x] = range(min(known.start, found[1].start), max(known.stop, found[1].stop))
    made: dict[Node, Node] = {}

    def part(x: Node, rows: range) -> Node:
        if x.rank < 4 or x.shape[1] == 1:  # it is broadcast
            return x
        whole, held = (made[x], needed[x]) if x in made else (x, range(x.shape[1]))
        return whole if rows == held else _like(x, Slice(1, rows.start - held.start, len(rows)), [whole], len(rows))

    for node in stage:
        op, read = steps[node]
        made[node] = _like(node, op, [part(x, read) for x in node.inputs], len(needed[node]))
    return made[stage[-1]]
