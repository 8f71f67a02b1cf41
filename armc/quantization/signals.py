"""On a Cortex-M: the samples on their way to a transform, and those that are kept for the next call, lose no bits."""

from collections.abc import Iterator, Mapping

from armc.core.dag import ordered
from armc.core.errors import AtTheEdge
from armc.core.qparams import QParams
from armc.ir.graph import Node
from armc.ops.prequantized import Requantize
from armc.ops.spectra import OnFrames
from armc.quantization.draft import Draft
from armc.quantization.sharing import root

_IN_FLOAT = AtTheEdge("it moves the samples of a transform, which takes floats as they are")


def keep_signals_exact(draft: Draft) -> None:
    """Calibration cannot show what much quieter sound would lose, so filters before a transform get 16 bits."""
    signals = [x for node in draft.nodes if isinstance(node.op, OnFrames) for x in node.inputs]
    draft.asked_wide.update(ordered(signals, {x for x in draft.nodes if x.min_bits <= 8 and not x.only_moves}))
    for pcm, path in _paths(draft):
        if pcm:
            draft.hard.stored_as.update(dict.fromkeys(path, "int16"))
        else:
            draft.hard.refuse(path, _IN_FLOAT)


def signal_qparams(draft: Draft, qparams: Mapping[Node, QParams]) -> dict[Node, QParams]:
    """With the input's own scale all the way, each step is a plain copy."""
    found: dict[Node, QParams] = {}
    for pcm, path in _paths(draft):
        if pcm:
            roots = {pcm, *map(root, path)}
            own = _for_quiet_sound(draft, pcm, qparams[pcm])
            found |= {node: own for node in draft.nodes if node.is_float and root(node) in roots}
    return found


def _for_quiet_sound(draft: Draft, pcm: Node, chosen: QParams) -> QParams:
    """Each bit of headroom is lost to the quietest frames, so one must do, unless the format gives the scale."""
    ports = (port for method in draft.module.methods for port, node in method.port_nodes if node is pcm)
    peak = max(map(abs, draft.seen[pcm].range))
    if next(ports).format.scale or draft.seen[pcm].is_pcm or pcm in draft.hard.whole or not peak:
        return chosen
    return min(chosen, QParams.covering(0, 2 * peak, "int16"), key=lambda qparams: qparams.scale)


def _paths(draft: Draft) -> Iterator[tuple[Node | None, list[Node]]]:
    """For each transform: the int16 input of which its samples are plain copies, if any, and the moves before it."""
    writes = {read: [write for _, write in uses] for uses in draft.module.state_nodes.values() for read, _ in uses}
    inputs = {node for method in draft.module.methods for node in method.graph.inputs[: len(method.inputs)]}
    for transform in (node for node in draft.nodes if isinstance(node.op, OnFrames)):
        path: list[Node] = []
        sources: set[Node] = set()
        waiting = list(transform.inputs)
        while waiting:
            node = waiting.pop()
            if node in path or node.is_constant:
                continue
            if node in writes:
                waiting += writes[node]
            elif node.op == Requantize() or (node.op.moves_data and not node.op.is_gate):
                waiting += node.op.carried(node)
            else:
                sources.add(node)
                continue
            path.append(node)
        is_pcm = len(sources) == 1 and sources <= inputs and draft.hard.stored_as.get(next(iter(sources))) == "int16"
        yield (sources.pop() if is_pcm else None), path
