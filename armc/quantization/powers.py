"""Sums of squares, such as a power spectrum. They span twice the bits of what was squared, so they get 32."""

from collections.abc import Mapping

import torch

from armc.core.dag import ordered
from armc.core.errors import AtTheEdge, Refusal
from armc.core.qparams import QParams
from armc.ir.graph import Node, Scaling
from armc.ops.arithmetic import Add, Affine, Clamp, Sub, is_square
from armc.ops.convolution import Conv, ConvTranspose, Linear
from armc.ops.prequantized import Squared
from armc.ops.reductions import Sum
from armc.ops.spectra import OnFrames, Spectrogram
from armc.ops.tables import Table
from armc.quantization.draft import Draft
from armc.quantization.observers import Observer
from armc.quantization.sharing import root
from armc.quantization.signals import keep_signals_exact, signal_qparams
from armc.tosa.integers import LARGEST_POWER

_HEADROOM = 4  # which is twice the amplitude
_FAINT, _FAINT_IN_8_BITS = 512, 64  # times under the peak, where a value has only a few steps


def _is_filter_bank(node: Node) -> bool:
    layer = node.op
    is_layer = isinstance(layer, Conv) and not isinstance(layer, ConvTranspose) and layer.scales is None
    return is_layer and float(layer.weight.min()) >= 0 and float(layer.bias.min()) >= 0


def _flows(draft: Draft) -> list[Node]:
    """Squares that are added up, and whatever keeps their sums from being negative."""
    found: dict[Node, None] = {}
    for node in (node for node in draft.nodes if node.is_float and draft.seen[node].is_finite):
        if isinstance(node.op, Spectrogram):
            is_power = not node.op.logarithm
        elif is_square(node):
            is_power = any(
                isinstance(user.op, Add) or (isinstance(user.op, Sum) and _is_filtered(user)) for user in node.readers
            )
        elif node.inputs and all(x in found for x in node.inputs):
            is_root = isinstance(node.op, Table) and draft.seen[node].low >= 0
            is_power = is_root or isinstance(node.op, (Add, Sum)) or node.only_moves or _is_filter_bank(node)
        else:
            continue
        if is_power and node not in draft.hard.whole:
            found[node] = None
    return [node for node in found if not is_square(node) or any(user in found for user in node.users)]


def _is_filtered(node: Node) -> bool:
    """If not, a sum over an axis is a norm's statistic, which has cheaper rules of its own."""
    return any(map(_is_filter_bank, node.readers))


def widen_powers(draft: Draft) -> None:
    """Before a root or a logarithm; and before an output, if what was squared has 16 bits anyway."""
    keep_signals_exact(draft)
    flows, is_fine = _flows(draft), dict[Node, bool]()
    for node in flows:
        if isinstance(node.op, Spectrogram):
            is_fine[node] = True
        elif is_square(node):
            source = root(node.inputs[0])
            is_filtered = isinstance(source.op, Conv) and source.inputs[0].shape[-1] == 1  # a transform as a layer
            is_fine[node] = source.min_bits > 8 or (is_filtered and draft.target.core is not None)
        else:
            is_fine[node] = all(is_fine[x] for x in node.inputs)
    for node in reversed(flows):
        if (node.exits and is_fine[node]) or any(isinstance(x.op, Table) or x in draft.powers for x in node.users):
            draft.powers.add(node)
    if not draft.target.has_int16 or draft.target.core:
        _keep_in_float(draft, [node for node in draft.powers if is_fine[node]])
    for table in (user for node in draft.powers for user in node.users if isinstance(user.op, Table)):
        moved = table
        while moved.is_private and moved.users[0].only_moves:
            moved = moved.users[0]
        if _is_mostly_faint(draft.seen[moved], _FAINT_IN_8_BITS):
            draft.preferred_wide.add(table)
    draft.preferred_wide |= draft.powers | {node.inputs[0] for node in draft.powers if is_square(node)}


def _keep_in_float(draft: Draft, powers: list[Node]) -> None:
    """With what they are made from, as far back as a transform, and with the tables that read them."""
    tables = [user for node in powers for user in node.users if isinstance(user.op, Table)]
    ends = {node for node in draft.nodes if node.min_bits <= 8 and node not in powers and not node.only_moves}
    ends |= {x for node in draft.nodes if isinstance(node.op, OnFrames) for x in node.inputs}
    steps = [node for node in ordered(powers, ends) if node.inputs]
    draft.hard.refuse((x for x in steps if x.only_moves and draft.target.core), AtTheEdge("it moves a spectrum"))
    draft.hard.refuse([*steps, *tables], _too_narrow(draft))


def _too_narrow(draft: Draft) -> Refusal:
    return Refusal(f"a spectrum needs more bits than {draft.target.name}'s integer kernels have")


def root_of_a_power(output: Node, seen: Mapping[str, Observer]) -> Node | None:
    """For a spectrum that is an output, if most of it would be lost: its root, which the CPU squares."""
    if output.name not in seen:
        return None
    moves, power = list[Node](), output
    while power.only_moves and len(power.inputs) == 1:
        moves, power = [power, *moves], power.inputs[0]
    observer = next((seen[x.name] for x in (power, *moves) if seen[x.name].counts is not None), None)
    if not (observer and observer.is_finite and _is_spectrum(power)):
        return None
    if not _is_mostly_faint(observer, _FAINT):
        return None
    result = Table(torch.sqrt).on(power).hinted(min_bits=16)
    result.origins = power.origins
    for move in moves:
        result = move.op.on(result)
        result.origins = move.origins
    return Squared().on(result)


def _is_mostly_faint(seen: Observer, ratio: float) -> bool:
    values, counts = seen.distribution()
    return seen.low >= 0 and bool(counts[values < seen.high / ratio].sum() > counts.sum() / 2)


def _is_spectrum(node: Node) -> bool:
    if is_square(node):
        return root(node.inputs[0]).min_bits > 8
    is_sum = isinstance(node.op, (Add, Sum)) or _is_filter_bank(node)
    return (is_sum or node.only_moves) and all(map(_is_spectrum, node.inputs))


def widen_features(draft: Draft) -> None:
    """A model that is only a front end gives 16 bits, whose headroom holds sound much quieter than calibration's."""
    features = set[Node]()
    for node in (node for node in draft.nodes if node.is_float and node.inputs and node not in draft.powers):
        if isinstance(node.op, Spectrogram):
            is_feature = node.op.logarithm is not None
        elif isinstance(node.op, Table):
            is_feature = node.inputs[0] in draft.powers or (node.inputs[0] in features and bool(node.inputs[0].bounds))
        else:
            is_linear = node.op.scaling is not Scaling.OWN or isinstance(node.op, (Add, Sub, Affine, Linear))
            is_feature = is_linear and not isinstance(node.op, Clamp) and not features.isdisjoint(node.inputs)
        if is_feature:
            features.add(node)
    for node in (node for node in reversed(draft.nodes) if node in features):
        if node.exits or not draft.features.isdisjoint(node.users):
            draft.features.add(node)
    draft.preferred_wide |= draft.features
    if draft.target.core:  # which gives 16 bits only where they are asked for
        draft.asked_wide |= draft.features
    for node in (node for node in draft.nodes if node in draft.features and not draft.target.has_int16):
        if node.inputs[0] in draft.hard.refusals:
            draft.hard.refuse([node], _too_narrow(draft))


def _in_32_bits(draft: Draft, qparams: Mapping[Node, QParams]) -> list[Node]:
    """Those that come from squares and end in tables by way of each other alone."""
    hard = draft.hard
    if draft.target.core:  # whose kernels have 16 bits at the most
        return []
    kept = {
        node
        for node in draft.powers
        if qparams[node].dtype != "int8" and not (node.exits or isinstance(node.op, Table))
        if node not in hard.refusals and node not in hard.bounds and not node.tie
        if draft.target.has_int16 or not isinstance(node.op, Conv)
    }

    def fits(node: Node) -> bool:
        is_read = all(x in kept or (isinstance(x.op, Table) and x not in hard.refusals) for x in node.users)
        return is_read and (node.inputs[0] not in kept if is_square(node) else kept.issuperset(node.inputs))

    while misfits := {node for node in kept if not fits(node)}:
        kept -= misfits
    return [node for node in draft.nodes if node in kept]


def power_qparams(draft: Draft, qparams: Mapping[Node, QParams]) -> dict[Node, QParams]:
    """No input can take a sum past LARGEST_POWER. A layer saturates there."""
    reach: dict[Node, float] = {}
    for node in _in_32_bits(draft, qparams):
        op, x = node.op, node.inputs[0]
        if is_square(node):
            reach[node] = max(map(abs, qparams[x].bounds)) ** 2 * op.factor
        elif isinstance(op, Conv):
            gain, tone = float(op.weight.flatten(1).sum(1).max()), float(op.weight.max()) / 2
            reach[node] = max(_HEADROOM * draft.seen[node].high, reach[x] * tone, reach[x] * gain * 2**-13, 1e-30)
        elif isinstance(op, Sum):
            reach[node] = reach[x] * op.factor * x.size / node.size
        else:
            reach[node] = sum(reach[x] for x in node.inputs)
    # A term that is made on its sum's scale needs no rescale of its own.
    for node in (node for node in reversed(reach) if isinstance(node.op, (Add, Sum))):
        for term in (x for x in node.inputs if x.is_private and (is_square(x) or isinstance(x.op, Add))):
            reach[term] = reach[node] / getattr(node.op, "factor", 1)
    sums = {node: QParams("int32", value / LARGEST_POWER) for node, value in reach.items()}
    return sums | signal_qparams(draft, qparams)
