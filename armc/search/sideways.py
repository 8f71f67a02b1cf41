"""A tall, narrow picture, such as a spectrogram of few bands, laid on its side. Every value stays what it was.

An NPU computes two or four neighbouring columns at once, so a width of 5 leaves many of its multipliers idle.
"""

from armc.ir.graph import Node, Op
from armc.ir.interfaces import Turnable
from armc.ir.module import Module
from armc.ops.transposes import Permute, is_reshape
from armc.ops.views import Reshape

_SWAP = (0, 2, 1, 3)
_WASTEFUL_WIDTHS = (3, 5, 7)


def is_mostly_narrow(module: Module) -> bool:
    layers = [node for node in module.nodes() if node.rank == 4 and node.op.products(node)]
    narrow = [node for node in layers if node.shape[2] in _WASTEFUL_WIDTHS and node.shape[1] > node.shape[2]]
    has_branches = any(node.op.is_gate for node in module.nodes())
    return 2 * sum(node.size for node in narrow) > sum(node.size for node in layers) and not has_branches


def on_its_side(module: Module) -> Module:
    """Of a module to which a plan has been applied. A tensor is turned upright again only for what needs it so."""
    turned: dict[Node, Node] = {}

    def remake(node: Node, upright: list[Node]) -> Node:
        op = _turned_op(node, follows=any(x in turned for x in node.inputs))
        if op is None:
            return node.twin(upright, plan=node.plan)
        for x, twin in zip(node.inputs, upright, strict=True):
            turned[x] = turned.get(x) or _swapped(twin, node)
        turned[node] = node.twin([turned[x] for x in node.inputs], op, node.plan)
        turned[node].example = node.example.permute(_SWAP)
        return _swapped(turned[node], node)

    module = module.copy(remake)
    for method in module.methods:
        method.rewrites.append("pictures on their side")
    return module.freeze()


def _turned_op(node: Node, *, follows: bool) -> Op | None:
    """Layers with windows lead, and what works on any layout follows them."""
    if not node.inputs or node.plan.refusal or any(x.rank != 4 for x in (node, *node.inputs)):
        return None
    permuted: Op | None = node.op.permuted(_SWAP)
    if permuted:
        return permuted if follows else None
    return node.op.sideways() if isinstance(node.op, Turnable) else None


def _swapped(x: Node, cause: Node) -> Node:
    example = x.example.permute(_SWAP)
    if x.is_constant:
        return Node(x.op, (), example, x.plan)
    op = Reshape(tuple(example.shape)) if is_reshape(x.shape, _SWAP) else Permute(_SWAP)
    swapped = Node(op, [x], example, x.plan)
    swapped.origins = cause.origins
    return swapped
