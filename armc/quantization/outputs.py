"""Float outputs whose parts differ in range, or lie far from zero. One scale for the whole would ruin some of them.

Where 16 bits mend that, they are used. Otherwise the parts are made alike, and the CPU restores them as it dequantizes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from armc.data.samples import Sample
from armc.ir.graph import Node, constant
from armc.ir.module import Method, Module
from armc.ops.arithmetic import Add, Affine, Clamp, Maximum, Minimum, Sub, is_square
from armc.ops.convolution import Conv
from armc.ops.movement import Concat, Pad
from armc.ops.prequantized import Requantize, Restore
from armc.ops.reductions import Sum
from armc.ops.tables import Table
from armc.quantization.draft import Draft, has_cheap_int16
from armc.quantization.observers import Observations, Observer, running
from armc.targets import Target

# How many times coarser the output's step is than what a part's operands resolve.
_NEEDS_16_BITS, _NEEDS_OWN_SCALE, _NEEDS_OWN_SCALE_IN_8_BITS = 8, 64, 24
_DEAD = 2**24  # past this, a part is float32's own noise
_PART_MARGIN, _CHANNEL_MARGIN = 2, 4  # calibration shows a channel's range only roughly
_FEWEST_VALUES = 8  # that can show an offset, or a channel's range


def _is_plumbing(node: Node) -> bool:
    return (node.only_moves and not isinstance(node.op, Pad)) or isinstance(node.op, Concat)


def _parts(output: Node) -> list[Node]:
    """The tensors whose values an output holds."""
    return list(dict.fromkeys(part for x in output.inputs for part in _parts(x))) if _is_plumbing(output) else [output]


def _terms(node: Node) -> Sequence[Node]:
    """The operands whose offsets add up to its own."""
    return node.inputs if isinstance(node.op, (Add, Sub, Sum)) or (_is_plumbing(node) and len(node.inputs) == 1) else ()


def _count(node: Node) -> float:
    """How many times an offset in its operand reaches its result."""
    return node.inputs[0].size / node.size * node.op.factor if isinstance(node.op, Sum) else 1


def _span(seen: Observations, node: Node) -> float:
    low, high = seen[node].range
    return max(high, 0) - min(low, 0)


def _channel_gains(part: Node) -> tuple[Node, Tensor] | None:
    """For a part that can take a scale for each channel: its operand, and how much of that each channel passes on."""
    op = part.op
    if isinstance(op, Clamp):
        return _channel_gains(part.inputs[0])
    if isinstance(op, Conv) and op.scales is None:
        return part.inputs[0], op.weight.flatten(1).norm(dim=1).reshape(*[1] * (part.rank - 1), -1)
    if isinstance(op, Affine):
        return part.inputs[0], op.scale.abs() if op.axis is not None else op.scale.abs().reshape([1] * part.rank)
    return None


def _resolved_span(seen: Observations, part: Node) -> float:
    """The range whose 255 steps are as fine as the operands make the part's finest channel."""
    found = _channel_gains(part)
    if found:
        source, gains = found
        return _span(seen, source) * float(gains[gains > 0].min()) if gains.any() else 0
    low, high = seen[part].range
    if isinstance(part.op, Table):
        operand = seen[part.inputs[0]]
        if operand.high > operand.low:
            return (high - low) * _span(seen, part.inputs[0]) / (operand.high - operand.low)
    terms = _terms(part)
    if terms:
        return _count(part) * max(seen[term].range[1] - seen[term].range[0] for term in terms)
    return _span(seen, part)


def _coarse_outputs(module: Module, seen: Observations, limit: float) -> Iterator[tuple[Method, int, Node]]:
    for method in module.methods:
        for index, (port, output) in enumerate(zip(method.outputs, method.graph.outputs, strict=False)):
            parts = _parts(output)
            if port.format.dtype or not output.is_float or not all(seen[part].is_finite for part in parts):
                continue
            if not any(isinstance(part.op, Requantize) or part.op.refusal() for part in parts):
                spans = [_resolved_span(seen, part) for part in parts if not part.is_constant]
                if any(span * limit < _span(seen, output) < span * _DEAD for span in spans):
                    yield method, index, output


def widen_outputs(draft: Draft) -> None:
    for *_, output in _coarse_outputs(draft.module, draft.seen, _NEEDS_16_BITS):
        draft.preferred_wide.add(output)
        stack = _parts(output)
        while stack:
            for term in _terms(stack.pop()):
                low, high = draft.seen[term].range
                if term not in draft.preferred_wide and _span(draft.seen, term) > 2 * (high - low):
                    draft.preferred_wide.add(term)
                    stack.append(term)


def widen_distances(draft: Draft) -> None:
    """An output that is one distance, such as an anomaly score, is there to be larger than in calibration.

    No sample shows that need, so it and the difference that it comes from get 16 bits for their headroom.
    """
    outputs = (node for method in draft.module.methods for node in method.graph.outputs[: len(method.outputs)])
    for output in (node for node in outputs if node.size == 1 and node.is_float and draft.target.has_int16):
        steps = [output]
        while steps[-1].only_moves or isinstance(steps[-1].op, (Sum, Table, Affine)) or is_square(steps[-1]):
            steps.append(steps[-1].inputs[0])
            if any(map(_is_magnitude, steps[:-1])) and not steps[-1].only_moves:
                break
        if any(map(_is_magnitude, steps[:-1])) and any(isinstance(step.op, Sum) for step in steps):
            draft.distances.update(step for step in steps if step.inputs)
    draft.asked_wide |= draft.distances - draft.asked_narrow


def _is_magnitude(node: Node) -> bool:
    return is_square(node) or (isinstance(node.op, Table) and node.op.name == "abs")


@dataclass
class _Extent:
    """Of a part, in the shape of what it can take a scale for."""

    low: Tensor
    high: Tensor
    takes_offset: bool = False


def balance_outputs(
    module: Module, twin: Module, seen: Observations, samples: Iterable[Sample], target: Target
) -> bool:
    """Rewrites `twin`, a copy of the module. Whether it changed."""
    limit = _NEEDS_OWN_SCALE if has_cheap_int16(target) else _NEEDS_OWN_SCALE_IN_8_BITS
    found = list(_coarse_outputs(module, seen, limit))
    extents = (
        _extents(module, seen, samples, {part for *_, output in found for part in _parts(output)}) if found else {}
    )
    changed, by_name = False, {node.name: observer for node, observer in seen.items()}
    for method, index, _ in found:
        own = twin.methods[module.methods.index(method)]
        output = own.graph.outputs[index]
        balanced = _balanced(output, {part: extents[part.name] for part in _parts(output)}, by_name)
        if balanced is not None:
            own.graph.outputs[index], changed = balanced, True
            own.graph.link()
            own.rewrites.append("a scale for each part of an output")
    return changed


def _extents(module: Module, seen: Observations, samples: Iterable[Sample], parts: set[Node]) -> dict[str, _Extent]:
    extents = {
        part.name: _Extent(torch.tensor(seen[part].range[0]), torch.tensor(seen[part].range[1])) for part in parts
    }
    shapes = {}
    for part in parts:
        found = _channel_gains(part)
        if seen[part].samples < 2 or seen[part].samples * part.size < _FEWEST_VALUES * (
            found[1].numel() if found else 1
        ):
            continue
        if found:
            shapes[part] = found[1].shape
            low, high = (torch.full(found[1].shape, end) for end in (torch.inf, -torch.inf))
            extents[part.name] = _Extent(low, high, takes_offset=True)
        extents[part.name].takes_offset |= isinstance(part.op, Table) or bool(_terms(part))

    def watch(node: Node, result: Tensor, _: list[Tensor]) -> Tensor:
        if node in shapes:
            extent, others = extents[node.name], [1 + axis for axis, size in enumerate(shapes[node]) if size == 1]
            extent.low = torch.minimum(extent.low, result[None].amin([0, *others], keepdim=True)[0])
            extent.high = torch.maximum(extent.high, result[None].amax([0, *others], keepdim=True)[0])
        return result

    with running("calibration"):
        for _ in module.run(samples, watch) if shapes else ():
            pass
    return extents


def _balanced(output: Node, extents: Mapping[Node, _Extent], seen: Mapping[str, Observer]) -> Node | None:
    offsets, reaches = {}, {}
    for part, extent in extents.items():
        peak = torch.maximum(extent.low.abs(), extent.high.abs())
        around_middle = (extent.high - extent.low) / 2 * _CHANNEL_MARGIN
        is_centred = (around_middle * 2 < peak) & extent.takes_offset
        offsets[part] = torch.where(is_centred, (extent.low + extent.high) / 2, 0)
        margin = _CHANNEL_MARGIN if peak.numel() > 1 else _PART_MARGIN
        reaches[part] = peak * ~is_centred, torch.where(is_centred, around_middle, peak * margin), is_centred
    # The loudest part stays as it is, and the others are brought up to it.
    loudest = max(float(torch.where(is_centred, reach, peak).max()) for peak, reach, is_centred in reaches.values())
    scales = {part: (reach / loudest).clamp(max=1).where(reach > 0, 1) for part, (_, reach, _) in reaches.items()}
    if not loudest or not any(bool((scales[part] < 1).any() or offsets[part].any()) for part in extents):
        return None

    def rebuilt(node: Node) -> tuple[Node, Tensor, Tensor]:
        """The node from the balanced parts, and the scale and offset that restore each of its elements."""
        if node in extents:
            new = _then_affine(node, 1 / scales[node], -offsets[node] / scales[node], seen)
            return new, scales[node].expand(node.shape), offsets[node].expand(node.shape)
        inputs, *constants = zip(*map(rebuilt, node.inputs), strict=True)
        scale, offset = (node.op.evaluate(*each) for each in constants)
        return _in_place_of(node, node.op.on(*inputs)), scale, offset

    balanced, scale, offset = rebuilt(output)
    if offset.any():
        balanced.hinted(min_bits=16, bounds=(-loudest, loudest))
    return Restore(_without_repeats(scale), _without_repeats(offset)).on(balanced)


def _in_place_of(old: Node, new: Node) -> Node:
    new.origins = old.origins if new.inputs else ()
    return new.hinted(min_bits=old.min_bits)


def _then_affine(part: Node, scale: Tensor, offset: Tensor, seen: Mapping[str, Observer]) -> Node:
    """part * scale + offset, with both taken up by the operator that brought the offset in."""
    op, terms = part.op, _terms(part)
    if bool((scale == 1).all()) and not offset.any():
        return part
    if isinstance(op, Clamp):
        new = _clamped(_then_affine(part.inputs[0], scale, offset, seen), *(end * scale + offset for end in op.limits))
    elif terms and offset.any():
        # Each term but the first is centred, and the first takes what is left.
        middles = [-scale * sum(seen[term.name].range) / 2 for term in terms[1:]]
        rest = offset / _count(part) - sum(middles) * (-1 if isinstance(op, Sub) else 1)
        new = op.on(*(_then_affine(x, scale, own, seen) for x, own in zip(terms, [rest, *middles], strict=True)))
    elif isinstance(op, Conv) and op.scales is None:
        new = op.then_affine(*(each.flatten().expand(len(op.bias)) for each in (scale, offset))).on(*part.inputs)
    elif isinstance(op, Affine):
        new = Affine(op.scale * scale, op.offset * scale + offset).on(*part.inputs)
    elif isinstance(op, Table):
        new = Table(lambda x: op.function(x) * float(scale) + float(offset)).on(*part.inputs)
    else:
        new = Affine(scale.reshape([1] * part.rank), offset.reshape([1] * part.rank)).on(part)
    return _in_place_of(part, new)


def _clamped(x: Node, low: Tensor, high: Tensor) -> Node:
    for op, bound in ((Maximum(), low), (Minimum(), high)):
        if bound.unique().numel() > 1:
            x = op.on(x, constant(bound))
    return Clamp(float(low.min()), float(high.max())).on(x)


def _without_repeats(values: Tensor) -> Tensor:
    for axis in range(values.dim()):
        first = values.narrow(axis, 0, 1)
        if bool((values == first).all()):
            values = first
    return values.contiguous()
