"""Rewrites of a legal graph that steer around what Vela 5.2 miscompiles. Each has a test that shows Vela's fault.

They only save trials: whatever gets past them is caught when the command stream is checked.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from armc.dag import Graph, Rule
from armc.quant import INT32, Quant
from armc.tosa import build
from armc.tosa.dialect import Node, fixed_points
from armc.tosa.rescales import INT32_ONLY, legalize

_LAYERS = ("CONV2D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")
_WINDOWS = (*_LAYERS, "MAX_POOL2D", "AVG_POOL2D")
_FUSED, _JOINS = ("RESCALE", "CLAMP", "TABLE"), ("CONCAT", "PAD")
_UNSCALED = ("MAX_POOL2D", "SELECT", "BITWISE_AND", "BITWISE_OR", "BITWISE_XOR")
_U55, _U85 = ("EthosU55", "EthosU65"), ("EthosU85",)


@dataclass(frozen=True)
class Workaround:
    name: str
    families: Sequence[str]
    apply: Callable[[Graph[Node]], None]


WORKAROUNDS: list[Workaround] = []


def avoid_faults(graph: Graph[Node], family: str) -> None:
    for workaround in WORKAROUNDS:
        if family in workaround.families:
            applied = len(graph.rewrites)
            workaround.apply(graph)
            if len(graph.rewrites) > applied:
                legalize(graph)


def _workaround(name: str, families: Sequence[str]) -> Callable[[Rule[Node]], Rule[Node]]:
    def register(rule: Rule[Node]) -> Rule[Node]:
        WORKAROUNDS.append(Workaround(name, families, lambda graph: graph.rewrite([rule])))
        return rule

    return register


def _with_inputs(node: Node, inputs: Sequence[Node]) -> Node:
    return Node(node.op, inputs, node.quant, **node.attrs)


def _integers(op: str, *operands: Node | int, **attrs: bool) -> Node:
    like = next(x for x in operands if isinstance(x, Node))
    tensors = [x if isinstance(x, Node) else build.raw_constant(np.full((1,) * like.rank, x), INT32) for x in operands]
    return Node(op, [build.relabel(x, INT32) for x in tensors], INT32, **attrs)


@_workaround("wrapping cast", _U55)
def wrap_by_subtraction(node: Node) -> Node | None:
    """A CAST from int32 saturates where it should drop the high bits, so those are taken away first."""
    if node.op != "CAST" or node.inputs[0].dtype != "int32" or not node.quant.is_narrow:
        return None
    x, bits = node.inputs[0], 8 * node.quant.storage.itemsize
    turns = _integers("ARITHMETIC_RIGHT_SHIFT", x, bits, rounds=True)
    rest = _integers("SUB", x, _integers("MUL", turns, 2**bits))
    return build.relabel(build.rescale(rest, 1, Quant(node.dtype)), node.quant)


@_workaround("flooring shift", _U55)
def floor_by_rounding(node: Node) -> Node | None:
    """A right shift always rounds. With half a step taken away first, that gives the floor."""
    if node.op != "ARITHMETIC_RIGHT_SHIFT" or node.attrs.get("rounds"):
        return None
    x, bits = node.inputs
    if bits.op == "CONST":
        half = build.raw_constant(1 << bits.attrs["values"].astype(np.int64) >> 1, INT32)
    else:  # by 30 bits, any integer that armc keeps has become 0 or -1
        bits = _integers("MINIMUM", bits, 30)
        half = _integers("ARITHMETIC_RIGHT_SHIFT", 2**30 - 1, _integers("SUB", 31, bits), rounds=True)
    return build.relabel(_integers(node.op, _integers("SUB", x, half), bits, rounds=True), node.quant)


@_workaround("minimum", _U55)
def minimum_from_maximum(node: Node) -> Node | None:
    """Vela makes a minimum of a maximum between two subtractions, and gives those the shapes of their neighbours."""
    if node.op != "REDUCE_MIN":
        return None

    def inverted(x: Node) -> Node:
        codes = build.relabel(x, Quant(x.dtype))
        return Node("SUB", [build.scalar(-1, codes), codes], codes.quant)

    largest = Node("REDUCE_MAX", [inverted(node.inputs[0])], Quant(node.dtype), **node.attrs)
    return build.relabel(inverted(largest), node.quant)


def _is_transparent(node: Node) -> bool:
    """Whether Vela may make it a part of its neighbour, and carry a slice across it."""
    if node.op == "RESHAPE":
        return build.four_axes(node.shape) == build.four_axes(node.inputs[0].shape)
    return node.op in _FUSED


def _readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each with the operand through which it reads."""
    for user in dict.fromkeys(node.users):
        is_seen_through = user.op == "RESCALE" or (user.op == "RESHAPE" and _is_transparent(user))
        yield from _readers(user) if is_seen_through else [(user, node)]


def _copies_slices(name: str, families: Sequence[str], loses_offset: Callable[[Node, Node, Node], bool]) -> None:
    """Vela reads a slice in place, and forgets where it starts when it splits or reshapes these readers."""

    @_workaround(name, families)
    def copy_of_slice(node: Node) -> Node | None:
        is_lost = node.op == "SLICE" and any(loses_offset(node, *each) for each in _readers(node))
        return build.copied(node) if is_lost else None


def _is_reshaped(node: Node, native_axes: Sequence[int]) -> bool:
    """Whether a reduction is other than a pool over one picture's height or width."""
    if not node.op.startswith("REDUCE_"):
        return False
    return (
        node.op == "REDUCE_SUM" or math.prod(node.shape[:-3]) > 1 or node.attrs["axis"] - node.rank not in native_axes
    )


def _is_split(node: Node) -> bool:
    if node.op not in _WINDOWS:
        return False
    is_padded_batch = node.shape[0] > 1 and any(node.attrs["pad"])
    is_sparse = max(node.attrs["stride"]) > 3 or max(node.attrs.get("dilation", (1,))) > 2
    return node.op == "TRANSPOSE_CONV2D" or is_padded_batch or is_sparse


def _is_left_of_product(part: Node, reader: Node, operand: Node) -> bool:
    """The U55 finds one whole matrix of a batch, and nothing else."""
    is_one_matrix = reader.shape[0] == 1 and part.shape[-2:] == part.inputs[0].shape[-2:]
    return reader.op == "MATMUL" and reader.inputs[0] is operand and not is_one_matrix


_copies_slices("sliced reduction", _U55, lambda _, reader, __: _is_reshaped(reader, [-2]))
_copies_slices("sliced reduction", _U85, lambda _, reader, __: _is_reshaped(reader, [-2, -3]))
_copies_slices("sliced window", _U55 + _U85, lambda _, reader, __: _is_split(reader))
_copies_slices("sliced product", _U55, _is_left_of_product)


def _copies_parts(name: str, families: Sequence[str], loses_offset: Callable[[Node], bool]) -> None:
    """Likewise, it writes a part of a joined or padded tensor in place, and these writers forget where."""

    def is_lost(part: Node) -> bool:
        while _is_transparent(part) and part.is_private:
            part = part.inputs[0]
        return part.is_private and loses_offset(part)

    @_workaround(name, families)
    def copies_of_parts(node: Node) -> Node | None:
        if node.op not in _JOINS or not any(map(is_lost, node.inputs)):
            return None
        return _with_inputs(node, [build.copied(x) if is_lost(x) else x for x in node.inputs])


_copies_parts("joined reduction", _U55, lambda writer: _is_reshaped(writer, [-2]))
_copies_parts("joined reduction", _U85, lambda writer: _is_reshaped(writer, [-2, -3]))
_copies_parts("joined transposed convolution", _U55, lambda writer: writer.op == "TRANSPOSE_CONV2D")


def _producer_taking(rescale: Node) -> Node | None:
    """The operator into which Vela would fuse a RESCALE of 8 or 16 bits, as its reader cannot take it."""
    if rescale.op != "RESCALE" or len(rescale.attrs["factors"]) > 1 or not (x := rescale.inputs[0]).quant.is_narrow:
        return None
    if rescale.dtype == "int32" and rescale.is_private:
        operands = [each.inputs[0] if each.op == "RESCALE" else each for each in rescale.users[0].inputs]
        if rescale.users[0].op in INT32_ONLY and {each.dtype for each in operands} == {x.dtype}:
            return None
    return build.viewed(x) if x.is_private and build.viewed(x).is_private else None


def _on_its_own(rescale: Node) -> Node:
    return build.times_one(rescale.inputs[0], rescale.attrs["factors"][0], rescale.quant)


@_workaround("lost clamp", _U55 + _U85)
def rescale_after_a_plain_result(node: Node) -> Node | None:
    """A producer with no scale of its own takes a RESCALE on, and then saturates after it instead of before it."""
    if not (producer := _producer_taking(node)) or node.inputs[0].quant.zero_point:
        return None
    if producer.op == "RESCALE":
        return _on_its_own(node) if np.all(producer.attrs["factors"] == 1) else None
    widens = node.quant.storage.itemsize > producer.quant.storage.itemsize and node.attrs["factors"][0] != 1
    if widens and producer.op == "CAST":
        return _with_inputs(node, [build.reshape(Node("CAST", producer.inputs, Quant(node.dtype)), node.shape)])
    return _on_its_own(node) if widens and producer.op in _UNSCALED else None


@_workaround("rescaled parts", _U55 + _U85)
def rescale_of_joined_parts(node: Node) -> Node | None:
    """A RESCALE is handed to each writer of a joined tensor. If it widens or is joined in turn, they go astray."""
    if not (producer := _producer_taking(node)) or producer.op not in (*_JOINS, "TILE"):
        return None
    is_joined = any(reader.op in _JOINS for reader, _ in _readers(node))
    return _on_its_own(node) if is_joined or node.dtype == "int32" else None


def _shapes_of(node: Node) -> Iterator[tuple[int, ...]]:
    yield node.shape
    for view in (user for user in node.users if user.op == "RESHAPE"):
        yield from _shapes_of(view)


@_workaround("select", _U85)
def select_from_copies(node: Node) -> Node | None:
    """SELECT takes each operand in the shape that its tensor was last given, whichever reader gave it."""

    def is_ambiguous(x: Node) -> bool:
        source = build.viewed(x)
        return not (x.is_private and source.is_private) and len(set(_shapes_of(source))) > 1

    if node.op != "SELECT" or not any(map(is_ambiguous, node.inputs)):
        return None
    return _with_inputs(node, [build.copied(x) if is_ambiguous(x) else x for x in node.inputs])


def distinguish_tied_layers(graph: Graph[Node]) -> None:
    """Layers with equal weights and scales get the first one's bias. A last bit of a multiplier tells them apart."""
    tied = defaultdict[object, dict[bytes, list[Node]]](lambda: defaultdict(list))
    for node in graph.nodes():
        if node.op == "RESCALE" and (layer := build.viewed(node.inputs[0])).op in _LAYERS:
            weight, bias = (x.attrs["values"].tobytes() for x in layer.inputs[1:])
            tied[weight, *map(tuple, fixed_points(node))][bias].append(node)
    for by_bias in tied.values():
        for number, nodes in list(enumerate(by_bias.values()))[1:]:
            for node in nodes:
                graph.replace(node, _nudged(node, number, len(by_bias)))


def _nudged(node: Node, number: int, count: int) -> Node:
    """The digits of `number` go to one channel each, so that no multiplier moves far."""
    channels = node.shape[-1]
    multipliers, shifts = (np.broadcast_to(each, channels).astype(np.int64) for each in fixed_points(node))
    base, usable = max(math.ceil(count ** (1 / channels)), 2), np.argsort(multipliers == 0, kind="stable")
    for channel in usable:
        number, digit = divmod(number, base)
        multipliers[channel] += 2 * digit
    return Node("RESCALE", node.inputs, node.quant, factors=np.ldexp(multipliers, -shifts))


WORKAROUNDS.append(Workaround("tied biases", _U55 + _U85, distinguish_tied_layers))
