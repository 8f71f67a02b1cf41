"""Rewrites of a legal graph that steer around what Vela 5.2 miscompiles. Each has a test that shows Vela's fault.

They only save trials: whatever gets past them is caught when the command stream is checked.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from armc.core.dag import Graph, Rule, ordered
from armc.core.qparams import INT32, QParams
from armc.targets import Npu
from armc.tosa import build, hardware_rules
from armc.tosa.dialect import Value, fixed_points, with_size
from armc.tosa.rescales import INT32_ONLY, legalize

_LAYERS = ("CONV2D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")
_WINDOWS = (*_LAYERS, "MAX_POOL2D", "AVG_POOL2D")
_FUSED, _JOINS = ("RESCALE", "CLAMP", "TABLE"), ("CONCAT", "PAD")
_SCALING = (*_LAYERS, *INT32_ONLY, "MATMUL", "TABLE", "RESIZE")
_UNSCALED = ("MAX_POOL2D", "SELECT", "BITWISE_AND", "BITWISE_OR", "BITWISE_XOR")
_CHAINED, _LONGEST_CHAIN = (*(op for op in INT32_ONLY if op != "REDUCE_SUM"), "SELECT"), 4  # on the U85

Affected = Callable[[Npu], bool]


def _all(npu: Npu) -> bool:
    return True


def _u85(npu: Npu) -> bool:
    return npu.family == "EthosU85"


def _u55(npu: Npu) -> bool:
    """The U65 works alike."""
    return not _u85(npu)


def _has_two_cores(npu: Npu) -> bool:
    return npu.cores > 1


@dataclass(frozen=True)
class Workaround:
    name: str
    npus: Affected
    apply: Callable[[Graph[Value]], None]


WORKAROUNDS: list[Workaround] = []


def avoid_faults(graph: Graph[Value], npu: Npu) -> None:
    for workaround in WORKAROUNDS:
        if workaround.npus(npu):
            applied = len(graph.rewrites)
            workaround.apply(graph)
            if len(graph.rewrites) > applied:
                legalize(graph)


def _workaround(name: str, npus: Affected) -> Callable[[Rule[Value]], Rule[Value]]:
    def register(rule: Rule[Value]) -> Rule[Value]:
        WORKAROUNDS.append(Workaround(name, npus, lambda graph: graph.rewrite([rule])))
        return rule

    return register


def _with_inputs(node: Value, inputs: Sequence[Value]) -> Value:
    return Value(node.op, inputs, node.qparams, **node.attrs)


def _integers(op: str, *operands: Value | int, **attrs: bool) -> Value:
    like = next(x for x in operands if isinstance(x, Value))
    tensors = [x if isinstance(x, Value) else build.raw_constant(np.full((1,) * like.rank, x), INT32) for x in operands]
    return Value(op, [build.relabel(x, INT32) for x in tensors], INT32, **attrs)


# These come first, since what they emit may meet the faults below.
_workaround("tall window", _u55)(hardware_rules.turn_tall_window_sideways)
_workaround("sum of bricks", _has_two_cores)(hardware_rules.sum_as_convolution)
_workaround("computed scalar", _u55)(hardware_rules.repeat_computed_scalar)
_workaround("scatter with no wait", _u85)(hardware_rules.copy_before_slice_of_scatter)


@_workaround("wrapping cast", _u55)
def wrap_by_subtraction(node: Value) -> Value | None:
    """A CAST from int32 saturates where it should drop the high bits, so those are taken away first."""
    if node.op != "CAST" or node.inputs[0].dtype != "int32" or not node.qparams.is_narrow:
        return None
    x, bits = node.inputs[0], 8 * node.qparams.storage.itemsize
    turns = _integers("ARITHMETIC_RIGHT_SHIFT", x, bits, rounds=True)
    rest = _integers("SUB", x, _integers("MUL", turns, 2**bits))
    return build.relabel(build.rescale(rest, 1, QParams(node.dtype)), node.qparams)


@_workaround("flooring shift", _u55)
def floor_by_rounding(node: Value) -> Value | None:
    """A right shift always rounds. With half a step taken away first, that gives the floor."""
    if node.op != "ARITHMETIC_RIGHT_SHIFT" or node.attrs.get("rounds"):
        return None
    x, bits = node.inputs
    if bits.op == "CONST":
        half = build.raw_constant(1 << bits.attrs["values"].astype(np.int64) >> 1, INT32)
    else:  # by 30 bits, any integer that armc keeps has become 0 or -1
        bits = _integers("MINIMUM", bits, 30)
        half = _integers("ARITHMETIC_RIGHT_SHIFT", 2**30 - 1, _integers("SUB", 31, bits), rounds=True)
    return build.relabel(_integers(node.op, _integers("SUB", x, half), bits, rounds=True), node.qparams)


@_workaround("minimum", _u55)
def minimum_from_maximum(node: Value) -> Value | None:
    """Vela makes a minimum of a maximum between two subtractions, and gives those the shapes of their neighbours."""
    if node.op != "REDUCE_MIN":
        return None

    def inverted(x: Value) -> Value:
        codes = build.relabel(x, QParams(x.dtype))
        return Value("SUB", [build.scalar(-1, codes), codes], codes.qparams)

    largest = Value("REDUCE_MAX", [inverted(node.inputs[0])], QParams(node.dtype), **node.attrs)
    return build.relabel(inverted(largest), node.qparams)


def _is_transparent(node: Value) -> bool:
    """Whether Vela may make it a part of its neighbour, and carry a slice across it."""
    if node.op == "RESHAPE":
        return len({tuple(itertools.dropwhile(lambda size: size == 1, x.shape)) for x in (node, *node.inputs)}) == 1
    return node.op in _FUSED


def _readers(node: Value) -> Iterator[tuple[Value, Value]]:
    """Each with the operand through which it reads."""
    for user in dict.fromkeys(node.users):
        is_seen_through = user.op == "RESCALE" or (user.op == "RESHAPE" and _is_transparent(user))
        yield from _readers(user) if is_seen_through else [(user, node)]


def _copies_slices(name: str, npus: Affected, loses_offset: Callable[[Value, Value, Value], bool]) -> None:
    """Vela reads a slice in place, and forgets where it starts when it splits or reshapes these readers."""

    @_workaround(name, npus)
    def copy_of_slice(node: Value) -> Value | None:
        is_lost = node.op == "SLICE" and any(loses_offset(node, *each) for each in _readers(node))
        return build.copied(node) if is_lost else None


def _is_reshaped(node: Value, native_axes: Sequence[int]) -> bool:
    """Whether a reduction is other than a pool over one picture's height or width."""
    if not node.op.startswith("REDUCE_"):
        return False
    return (
        node.op == "REDUCE_SUM" or math.prod(node.shape[:-3]) > 1 or node.attrs["axis"] - node.rank not in native_axes
    )


def _is_split(node: Value) -> bool:
    if node.op not in _WINDOWS:
        return False
    is_padded_batch = node.shape[0] > 1 and any(node.attrs["pad"])
    is_sparse = max(node.attrs["stride"]) > 3 or max(node.attrs.get("dilation", (1,))) > 2
    return node.op == "TRANSPOSE_CONV2D" or is_padded_batch or is_sparse


def _is_left_of_product(part: Value, reader: Value, operand: Value) -> bool:
    """The U55 finds one whole matrix of a batch, and nothing else."""
    is_one_matrix = reader.shape[0] == 1 and part.shape[-2:] == part.inputs[0].shape[-2:]
    return reader.op == "MATMUL" and reader.inputs[0] is operand and not is_one_matrix


_copies_slices("sliced reduction", _u55, lambda _, reader, __: _is_reshaped(reader, [-2]))
_copies_slices("sliced reduction", _u85, lambda _, reader, __: _is_reshaped(reader, [-2, -3]))
_copies_slices("sliced window", _all, lambda _, reader, __: _is_split(reader))
_copies_slices("sliced product", _u55, _is_left_of_product)


def _copies_parts(name: str, npus: Affected, loses_offset: Callable[[Value], bool]) -> None:
    """Likewise, it writes a part of a joined or padded tensor in place, and these writers forget where."""

    def is_lost(part: Value) -> bool:
        while _is_transparent(part) and part.is_private:
            part = part.inputs[0]
        return part.is_private and loses_offset(part)

    @_workaround(name, npus)
    def copies_of_parts(node: Value) -> Value | None:
        if node.op not in _JOINS or not any(map(is_lost, node.inputs)):
            return None
        return _with_inputs(node, [build.copied(x) if is_lost(x) else x for x in node.inputs])


_copies_parts("joined reduction", _u55, lambda writer: _is_reshaped(writer, [-2]))
_copies_parts("joined reduction", _u85, lambda writer: _is_reshaped(writer, [-2, -3]))
_copies_parts("joined transposed convolution", _u55, lambda writer: writer.op == "TRANSPOSE_CONV2D")


def _is_loose(node: Value) -> bool:
    """Whether it is a RESCALE that Vela can make part of neither the arithmetic before it nor that after it."""
    if node.op != "RESCALE" or len(node.attrs["factors"]) > 1:
        return False
    (x,) = node.inputs
    if not x.qparams.is_narrow:
        return not (_is_unshared(x) and build.viewed(x).op in _SCALING)
    if node.dtype != "int32" or not node.is_private or node.users[0].op not in INT32_ONLY:
        return True
    return any((each.inputs[0] if each.op == "RESCALE" else each).dtype != x.dtype for each in node.users[0].inputs)


def _is_unshared(x: Value) -> bool:
    return x.is_private and build.viewed(x).is_private


def _on_its_own(rescale: Value) -> Value:
    return build.times_one(rescale.inputs[0], rescale.attrs["factors"][0], rescale.qparams)


@_workaround("lost clamp", _all)
def rescale_after_a_plain_result(node: Value) -> Value | None:
    """A producer with no scale of its own takes a RESCALE on, and then saturates after it instead of before it."""
    if not _is_loose(node):
        return None
    (x,) = node.inputs
    if not x.qparams.is_narrow or x.qparams.zero_point or not _is_unshared(x):
        return None
    producer = build.viewed(x)
    if producer.op == "RESCALE":
        return _on_its_own(node) if np.all(producer.attrs["factors"] == 1) else None
    widens = node.qparams.storage.itemsize > producer.qparams.storage.itemsize and node.attrs["factors"][0] != 1
    if widens and producer.op == "CAST":
        return _with_inputs(node, [build.reshape(Value("CAST", producer.inputs, QParams(node.dtype)), node.shape)])
    return _on_its_own(node) if widens and producer.op in _UNSCALED else None


def _is_after_join(rescale: Value) -> bool:
    return _is_unshared(rescale.inputs[0]) and build.viewed(rescale.inputs[0]).op in (*_JOINS, "TILE")


def _is_before_join(rescale: Value) -> bool:
    return any(reader.op in _JOINS for reader, _ in _readers(rescale))


@_workaround("rescale between joins", _all)
def rescale_between_joins(node: Value) -> Value | None:
    """A RESCALE is handed to each writer of the joined tensor before it, and forgets its place in the one after it."""
    return _on_its_own(node) if _is_loose(node) and _is_after_join(node) and _is_before_join(node) else None


@_workaround("wide rescale of a part", _u55)
def wide_rescale_beside_a_join(node: Value) -> Value | None:
    """From or to int32, it becomes a multiplication that writes to the start of the joined tensor."""
    is_wide = _is_loose(node) and "int32" in (node.dtype, node.inputs[0].dtype)
    return _on_its_own(node) if is_wide and (_is_after_join(node) or _is_before_join(node)) else None


@_workaround("wide rescale of a slice", _u55)
def wide_rescale_of_a_slice(node: Value) -> Value | None:
    """From int16 to int32, it becomes two operations that read the whole tensor and lose the slice."""
    is_widening = _is_loose(node) and (node.inputs[0].dtype, node.dtype) == ("int16", "int32")
    return _on_its_own(node) if is_widening and build.viewed(node.inputs[0]).op == "SLICE" else None


def _tables_chained_before(x: Value, steps: int = 0) -> Iterator[Value]:
    """Those whose result may reach this tensor inside the NPU, through elementwise operations."""
    if not x.is_private:
        return
    if x.op == "TABLE":
        if steps:
            yield x
    elif _is_transparent(x):
        yield from _tables_chained_before(x.inputs[0], steps)
    elif x.op in _CHAINED and steps + 1 < _LONGEST_CHAIN:
        for operand in x.inputs:
            yield from _tables_chained_before(operand, steps + 1)


@_workaround("two tables in a chain", _u85)
def table_apart_from_chain(node: Value) -> Value | None:
    """A chain's tables are all loaded before it starts, and a 16-bit one fills their memory. A pool ends a chain."""
    if node.op != "TABLE":
        return None
    x, table = node.inputs
    if not any(_cannot_both_be_loaded(table, other.inputs[1]) for other in _tables_chained_before(x)):
        return None
    picture = build.reshape(x, x.shape if x.rank == 4 else build.four_axes(x.shape))
    copy = Value("MAX_POOL2D", [picture], x.qparams, kernel=(1, 1), stride=(1, 1), pad=(0, 0, 0, 0))
    return _with_inputs(node, [build.reshape(copy, x.shape), table])


def _cannot_both_be_loaded(first: Value, second: Value) -> bool:
    is_wide = "int16" in (first.dtype, second.dtype)
    return is_wide and not np.array_equal(first.attrs["values"], second.attrs["values"])


@_workaround("shared rescale", _all)
def reshape_before_shared_rescale(node: Value) -> Value | None:
    """Each reader gets a RESCALE of its own, which takes the old shape and gives the reader's."""
    if node.op != "RESHAPE" or _is_transparent(node):
        return None
    (rescale,) = node.inputs
    if not _is_loose(rescale) or rescale.exits:
        return None
    if any(user.op != "RESHAPE" or user.shape != node.shape for user in rescale.users) or _is_unshared(node):
        return None
    moved = _with_inputs(rescale, [build.reshape(rescale.inputs[0], node.shape)])
    return build.relabel(moved, node.qparams)


def _shapes_of(node: Value) -> Iterator[tuple[int, ...]]:
    yield node.shape
    for view in (user for user in node.users if user.op == "RESHAPE"):
        yield from _shapes_of(view)


def _is_ambiguous(x: Value) -> bool:
    """Whether readers see a tensor in several shapes. Vela stores it in the last of them."""
    x = x.inputs[0] if x.op == "RESCALE" and x.dtype == "int32" else x
    return not _is_unshared(x) and len(set(_shapes_of(build.viewed(x)))) > 1


def _from_copies(node: Value) -> Value | None:
    def copy(x: Value) -> Value:
        is_widened = x.op == "RESCALE" and x.dtype == "int32"
        return _with_inputs(x, [build.copied(x.inputs[0])]) if is_widened else build.copied(x)

    if not any(map(_is_ambiguous, node.inputs)):
        return None
    return _with_inputs(node, [copy(x) if _is_ambiguous(x) else x for x in node.inputs])


@_workaround("select", _u85)
def select_from_copies(node: Value) -> Value | None:
    """SELECT takes each operand in the shape in which it is stored, and not in the one in which it is read."""
    return _from_copies(node) if node.op == "SELECT" else None


@_workaround("double broadcast", _u55)
def broadcast_from_copies(node: Value) -> Value | None:
    """So does an elementwise operator that has to broadcast both of its operands."""
    is_double = node.op in INT32_ONLY and len(node.inputs) == 2 and all(x.size < node.size for x in node.inputs)
    return _from_copies(node) if is_double else None


def keeps_no_room_for_tables(npu: Npu) -> bool:
    return _u55(npu) and npu.macs <= 64


@_workaround("table past the end", keeps_no_room_for_tables)
def table_apart_from_transpose(node: Value) -> Value | None:
    """A table that is fused into a transpose is loaded past the end of their memory."""
    if node.op != "TABLE" or build.viewed(node.inputs[0]).op != "TRANSPOSE":
        return None
    return _with_inputs(node, [build.copied(node.inputs[0]), node.inputs[1]])


@_workaround("empty input", _all)
def padding_as_constants(node: Value) -> Value | None:
    """A dilation over 2 is split by its phases. One that reads padding alone gets an input of no size."""
    if node.op not in _LAYERS or max(node.attrs.get("dilation", (1,))) <= 2:
        return None
    x, pad = node.inputs[0], list(node.attrs["pad"])
    for axis, (step, stride) in enumerate(zip(node.attrs["dilation"], node.attrs["stride"], strict=True)):
        if step > 1 and x.shape[1 + axis] < step * stride:
            ends = [with_size(x.shape, 1 + axis, size) for size in pad[2 * axis : 2 * axis + 2]]
            before, after = ([build.constant(np.zeros(shape), x.qparams)] if min(shape) else [] for shape in ends)
            x, pad[2 * axis : 2 * axis + 2] = build.concat([*before, x, *after], 1 + axis), (0, 0)
    if tuple(pad) == tuple(node.attrs["pad"]):
        return None
    return Value(node.op, [x, *node.inputs[1:]], node.qparams, **node.attrs | {"pad": tuple(pad)})


def _undone_transpose_of_output(node: Value) -> Value | None:
    if node.op != "TRANSPOSE" or node.inputs[0].op != "TRANSPOSE":
        return None
    (first,) = node.inputs
    (x,) = first.inputs
    is_undone = np.array_equal(np.take(first.attrs["perm"], node.attrs["perm"]), range(node.rank))
    return x if is_undone and build.viewed(x).exits else None


def copy_transposed_outputs(graph: Graph[Value]) -> None:
    """Vela drops an output whose transpose is undone: by another, or by a MATMUL, as its second operand."""
    graph.rewrite([_undone_transpose_of_output])
    for at, output in enumerate(graph.outputs):
        source = build.viewed(output)
        swaps = [x for x, _ in _readers(source) if x.op == "TRANSPOSE" and x.attrs["perm"][-1] != x.rank - 1]
        readers = [each for swap in swaps for each in _readers(swap)]
        is_undone = any(user.op == "TRANSPOSE" or (user.op == "MATMUL" and user.inputs[1] is x) for user, x in readers)
        if is_undone and source.op != "INPUT":
            _give_a_copy(graph, at)


def copy_masks_that_leave(graph: Graph[Value]) -> None:
    """Inside the NPU, true is -1. Vela makes it 1 in an output, for the readers inside too."""
    for at, output in enumerate(graph.outputs):
        source = build.viewed(output)
        if output.dtype == "bool" and source.op != "INPUT" and any(_readers_of_bytes(source)):
            _give_a_copy(graph, at)


def _readers_of_bytes(node: Value) -> Iterator[Value]:
    for user in node.users:
        yield from _readers_of_bytes(user) if user.op == "RESHAPE" else [user]


def _give_a_copy(graph: Graph[Value], at: int) -> None:
    output = graph.outputs[at]
    source = build.viewed(output)
    graph.outputs[at] = build.reshape(build.copied(source), output.shape, output.qparams)
    for made in (x for x in ordered(graph.outputs[at : at + 1]) if not x.origins):
        made.origins = source.origins
    graph.link()
    legalize(graph)


def distinguish_tied_layers(graph: Graph[Value]) -> None:
    """Layers with equal weights and scales get the first one's bias. A last bit of a multiplier tells them apart."""
    tied = defaultdict[object, dict[bytes, list[Value]]](lambda: defaultdict(list))
    for node in graph.nodes():
        if node.op == "RESCALE" and build.viewed(node.inputs[0]).op in _LAYERS:
            layer = build.viewed(node.inputs[0])
            weight, bias = (x.attrs["values"].tobytes() for x in layer.inputs[1:])
            tied[weight, *map(tuple, fixed_points(node))][bias].append(node)
    for by_bias in tied.values():
        for number, nodes in list(enumerate(by_bias.values()))[1:]:
            for node in nodes:
                graph.replace(node, _nudged(node, number, len(by_bias)))


def _nudged(node: Value, number: int, count: int) -> Value:
    """The digits of `number` go to one channel each, so that no multiplier moves far."""
    channels = node.shape[-1]
    multipliers, shifts = (np.broadcast_to(each, channels).astype(np.int64) for each in fixed_points(node))
    base, usable = max(math.ceil(count ** (1 / channels)), 2), np.argsort(multipliers == 0, kind="stable")
    for channel in usable:
        number, digit = divmod(number, base)
        multipliers[channel] += 2 * digit
    return Value("RESCALE", node.inputs, node.qparams, **node.attrs | {"factors": np.ldexp(multipliers, -shifts)})


WORKAROUNDS.append(Workaround("tied biases", _all, distinguish_tied_layers))
WORKAROUNDS.append(Workaround("lost output", _all, copy_transposed_outputs))
WORKAROUNDS.append(Workaround("mask that leaves", _u85, copy_masks_that_leave))
