"""Which tensors share their quantization parameters."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from armc.core.dag import ordered
from armc.ir.graph import Node, Scaling
from armc.quantization.draft import Draft


@dataclass(eq=False)
class SharedQParams:
    """The `observed` values decide the range. The other members flow into one of them unchanged, or saturate first."""

    observed: list[Node]
    members: list[Node] = field(default_factory=list)
    requantized: list[Node] = field(default_factory=list)  # joined in from scales of their own


def _inherits(node: Node) -> bool:
    """Whether a node has its operand's scale whatever else is chosen."""
    return node.op.scaling in (Scaling.PICK, Scaling.BLEND)


def root(node: Node) -> Node:
    while _inherits(node):
        node = node.inputs[0]
    return node


def _heir(draft: Draft, node: Node) -> Node | None:
    """The one reader whose scale a node can take at no loss: what saturates there would not get past it anyway."""
    if not node.is_private or node in draft.hard.bounds or node.op.given_qparams:
        return None
    user = node.users[0]
    is_carried = user.op.scaling in (Scaling.PICK, Scaling.JOIN) and node in user.op.carried(user)
    return user if is_carried and user not in draft.hard.refusals else None


def _kept_values(read: Node, write: Node) -> list[Node]:
    """The tensors through which a state's old values reach its new ones."""
    reached = {read}
    for node in ordered([write]):
        if any(x in reached for x in node.op.carried(node)):
            reached.add(node)
    path, stack = dict[Node, None](), [write]
    while stack:
        node = stack.pop()
        if node not in path:
            path[node] = None
            stack += [x for x in node.op.carried(node) if x in reached]
    return [read, *path]


def _tied_sets(draft: Draft) -> Iterable[list[Node]]:
    for uses in draft.module.state_nodes.values():
        tied = []
        for read, write in (use for use in uses if use[0].is_float):
            source = root(write.inputs[0])
            tied += _kept_values(read, write)
            if source.inputs and not draft.has_hints(source):
                tied.append(source)
        yield list(map(root, tied))
    ties = defaultdict[Hashable, list[Node]](list)
    for node in draft.nodes:
        if node.tie and not node.is_constant and not _inherits(node):
            ties[node.tie].append(node)
    yield from ties.values()


def find_shared(draft: Draft) -> dict[Node, SharedQParams]:
    """For each float node that does not inherit. An input or output that is stored quantized follows no other."""
    by_observed: dict[Node, SharedQParams] = {}
    for tied in _tied_sets(draft):
        merged = (each for node in tied for each in (by_observed[node].observed if node in by_observed else [node]))
        observed = list(dict.fromkeys(merged))
        by_observed.update(dict.fromkeys(observed, SharedQParams(observed)))
    follows: dict[Node, Node] = {}
    nodes = [node for node in draft.nodes if node.is_float]
    for node in reversed(nodes):
        heir = None if node in by_observed or node in draft.hard.stored_as else _heir(draft, node)
        follows[node] = follows[heir] if heir else node
    found: dict[Node, SharedQParams] = {}
    for node in nodes:
        if not _inherits(node):
            found[node] = by_observed.setdefault(follows[node], SharedQParams([follows[node]]))
        shared = found[root(node)]
        shared.members.append(node)
        if node.op.scaling is Scaling.JOIN and len(shared.observed) == 1:
            shared.requantized += [x for x in node.op.carried(node) if found[root(x)] is not shared]
    return found
