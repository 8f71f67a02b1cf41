"""Which tensors share a grid."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from armc.core.dag import Graph, ordered
from armc.ir.graph import Node, Scaling
from armc.ops.prequantized import Requantize


@dataclass(eq=False)
class Family:
    """The values of the `ends` decide the range. The other members flow into an end unchanged, or saturate first."""

    ends: list[Node]
    members: list[Node] = field(default_factory=list)
    guests: list[Node] = field(default_factory=list)  # joined in from grids of their own


def _inherits(node: Node) -> bool:
    """Whether a node is on its operand's grid whatever else is chosen."""
    return node.op.scaling in (Scaling.PICK, Scaling.BLEND)


def root(node: Node) -> Node:
    while _inherits(node):
        node = node.inputs[0]
    return node


def _heir(node: Node) -> Node | None:
    """The one reader whose grid a node can take at no loss: what saturates there would not get past it anyway."""
    if not node.is_private or node.bounds or (isinstance(node.op, Requantize) and node.op.qparams):
        return None
    user = node.users[0]
    is_carried = user.op.scaling in (Scaling.PICK, Scaling.JOIN) and node in user.op.carried(user)
    return user if is_carried and not user.refusal else None


def _kept_values(read: Node, write: Node) -> list[Node]:
    """The tensors through which a state's old values reach its new ones."""
    reached = {read}
    for node in ordered([write]):
        if any(x in reached for x in node.op.carried(node)):
            reached.add(node)
    path, stack = dict[Node, None](), [write]
    while stack:
        if (node := stack.pop()) not in path:
            path[node] = None
            stack += [x for x in node.op.carried(node) if x in reached]
    return [read, *path]


def _tied_sets(graph: Graph[Node], states: Sequence[tuple[Node, Node]]) -> Iterable[Iterable[Node]]:
    for read, write in states:
        if read.is_float:
            source = root(write.inputs[0])
            yield map(root, [*_kept_values(read, write), *[source] * bool(source.inputs and not source.has_hints)])
    ties = defaultdict[Hashable, list[Node]](list)
    for node in graph.nodes():
        if node.tie and node.inputs and not _inherits(node):
            ties[node.tie].append(node)
    yield from ties.values()


def find_families(
    graph: Graph[Node], states: Sequence[tuple[Node, Node]], fixed: Collection[Node]
) -> dict[Node, Family]:
    """For each float node that does not inherit. The `fixed` ones take no other node's grid."""
    by_end: dict[Node, Family] = {}
    for tied in _tied_sets(graph, states):
        ends = list(dict.fromkeys(end for node in tied for end in (by_end[node].ends if node in by_end else [node])))
        by_end.update(dict.fromkeys(ends, Family(ends)))
    end_of: dict[Node, Node] = {}
    nodes = [node for node in graph.nodes() if node.is_float]
    for node in reversed(nodes):
        heir = None if node in by_end or node in fixed else _heir(node)
        end_of[node] = end_of[heir] if heir else node
    families: dict[Node, Family] = {}
    for node in nodes:
        if not _inherits(node):
            families[node] = by_end.setdefault(end_of[node], Family([end_of[node]]))
        family = families[root(node)]
        family.members.append(node)
        if node.op.scaling is Scaling.JOIN and len(family.ends) == 1:
            family.guests += [x for x in node.op.carried(node) if families[root(x)] is not family]
    return families
