"""Rewrites of a legal graph that change none of its codes, and only what Vela makes of it."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from armc.core.dag import Graph
from armc.core.qparams import INT16
from armc.targets import Npu
from armc.tosa import build
from armc.tosa.autotuner import Autotuner, Choices, Form, Rival, Site
from armc.tosa.dialect import Value
from armc.tosa.rescales import legalize
from armc.tosa.workarounds import avoid_faults, keeps_no_room_for_tables

_ACTIVATIONS = ("RESCALE", "CLAMP", "TABLE")
_PER_CHANNEL = ("DEPTHWISE_CONV2D", "MAX_POOL2D", "AVG_POOL2D")
_CHANNEL_BLOCK = 16
_MIDDLE_ENTRY = 256  # of a 16-bit table: the one for zero
_BRANCH_FIRST, _SHORTCUT_FIRST = "branches before shortcuts", "shortcuts before branches"
_WHOLE, _IN_SLICES = "whole", "wide layers in slices of channels"


def tune(graph: Graph[Value], choose: Autotuner, region: str) -> None:
    """`region` is the name of its first node."""
    _order_operands(graph, choose, Site(f"order in {region}", 0))
    choose.next_site = Site(f"region of {region}", 0)
    _pair_tables(graph, choose.npu)
    graph.rewrite([rescale_before_resize])
    if choose.optimize:
        _slice_widest_layers(graph, choose)
    graph.rewrite([copy_as_multiplication])
    legalize(graph)
    if choose.npu:
        avoid_faults(graph, choose.npu)


def for_stripes(choices: Choices, rivals: Mapping[Site, list[Rival]]) -> list[Choices]:
    """Changes that may let Vela run more layers in stripes, each with those before it."""
    whole = {site: _WHOLE for site, name in choices.items() if name == _IN_SLICES}
    order = {site: _BRANCH_FIRST for site, others in rivals.items() if any(x.name == _BRANCH_FIRST for x in others)}
    attempts: list[Choices] = [whole] if whole else []
    if order:
        attempts.append(whole | order)
    return attempts


def _order_operands(graph: Graph[Value], choose: Autotuner, site: Site) -> None:
    """Vela schedules a sum's operands in their order, and carries stripes through the first alone."""
    depths: dict[Value, int] = {}
    for node in graph.nodes():
        depths[node] = max((depths[x] for x in node.inputs), default=0) + ("CONV" in node.op)
    sums = [x for x in depths if x.op == "ADD" and x.inputs[0].shape == x.inputs[1].shape]
    sums = [x for x in sums if depths[x.inputs[0]] != depths[x.inputs[1]] and all(each.inputs for each in x.inputs)]
    orders = {_BRANCH_FIRST: True, _SHORTCUT_FIRST: False}
    others = [
        name
        for name, is_deeper_first in orders.items()
        if any((depths[x.inputs[0]] > depths[x.inputs[1]]) != is_deeper_first for x in sums)
    ]
    if not others:
        return
    name = choose.untried(site, ["operands as written", *others])
    if name in orders:
        for node in sums:
            node.inputs = tuple(sorted(node.inputs, key=depths.__getitem__, reverse=orders[name]))


def _pair_tables(graph: Graph[Value], npu: Npu | None) -> None:
    """A 16-bit table takes 2 KiB. One that is read below zero alone can share it with one that is read above."""
    tables = [node for node in graph.nodes() if node.op == "TABLE" and node.attrs.get("reads")]
    later = itertools.dropwhile(lambda node: node not in tables[:1], graph.nodes())
    if npu and keeps_no_room_for_tables(npu) and any(node.op == "TRANSPOSE" for node in later):
        return  # a transpose overwrites the table there, and Vela does not load it again
    kinds = defaultdict[tuple[range, bytes], list[Value]](list)
    for node in tables:
        kinds[node.attrs["reads"], node.inputs[1].attrs["values"].tobytes()].append(node)
    lower = [nodes for (reads, _), nodes in kinds.items() if reads[-1] <= _MIDDLE_ENTRY]
    upper = [nodes for (reads, _), nodes in kinds.items() if reads[0] > _MIDDLE_ENTRY]
    for first, second in zip(lower, upper, strict=False):
        below, above = (nodes[0].inputs[1].attrs["values"] for nodes in (first, second))
        joined = np.concatenate([below[: _MIDDLE_ENTRY + 1], above[_MIDDLE_ENTRY + 1 :]])
        if np.abs(np.diff(joined.astype(np.int32))).max() < 2**15:
            for node in (*first, *second):
                graph.replace(node, Value("TABLE", [node.inputs[0], build.raw_constant(joined, INT16)], node.qparams))


def rescale_before_resize(node: Value) -> Value | None:
    """rescale(resize(x))   becomes   resize(rescale(x)), for nearest neighbours"""
    resize = node.inputs[0] if node.op == "RESCALE" and node.qparams.is_narrow else node
    if resize is node or resize.op != "RESIZE" or resize.attrs["mode"] != "NEAREST" or not resize.is_private:
        return None
    return Value(
        "RESIZE", [build.rescale(resize.inputs[0], node.attrs["factors"], node.qparams)], node.qparams, **resize.attrs
    )


def _stands_alone(x: Value) -> bool:
    """Whether no operation can take on what is done to `x` as part of producing it."""
    source = build.viewed(x)
    is_shared = not x.is_private or not source.is_private
    return x.qparams.is_narrow and source.op != "CONST" and (is_shared or source.op in ("INPUT", "SLICE"))


def copy_as_multiplication(node: Value) -> Value | None:
    """A lone rescale, table or copy runs as a pool. As a multiplication by one, it is up to twice as fast."""
    if (
        node.op == "RESCALE"
        and node.qparams.is_narrow
        and len(node.attrs["factors"]) == 1
        and _stands_alone(node.inputs[0])
    ):
        return build.times_one(node.inputs[0], node.attrs["factors"][0], node.qparams)
    if node.op == "TABLE" and _stands_alone(node.inputs[0]):
        x, table = node.inputs
        return build.unary("TABLE", build.times_one(x, 1, x.qparams), node.qparams, table)
    if node.op == "CONCAT" and any(_stands_alone(x) and x.shape[-1] >= _CHANNEL_BLOCK for x in node.inputs):
        parts = [
            build.reshape(build.times_one(x, 1, x.qparams), x.shape) if _stands_alone(x) else x for x in node.inputs
        ]
        return Value("CONCAT", parts, node.qparams, **node.attrs)
    return None


def _bytes(node: Value) -> int:
    return node.size * node.qparams.storage.itemsize


def _widening_chain(convolution: Value) -> list[Value]:
    """A convolution, and after it a layer that keeps the channels apart, each with its activations."""
    chain = [convolution]
    while chain[-1].is_private and chain[-1].users[0].op in (*_ACTIVATIONS, *_PER_CHANNEL):
        user = chain[-1].users[0]
        if user.shape[3] != convolution.shape[3] or (
            user.op in _PER_CHANNEL and any(x.op in _PER_CHANNEL for x in chain)
        ):
            break
        chain.append(user)
    return chain if any(node.op in _PER_CHANNEL for node in chain) and chain[-1].qparams.is_narrow else []


def _footprint(chain: Sequence[Value], slices: int) -> int:
    source, result = _bytes(chain[0].inputs[0]), _bytes(chain[-1])
    middle = _bytes(next(node for node in chain if node.op in _PER_CHANNEL).inputs[0])
    return middle + max(source, result) if slices == 1 else source + middle // slices + result


def _slice_widest_layers(graph: Graph[Value], choose: Autotuner) -> None:
    """An expansion that a depthwise layer or a pool shrinks again need never be held whole."""
    nodes = graph.nodes()
    chains = list(filter(None, (_widening_chain(node) for node in nodes if node.op == "CONV2D")))
    counts = {
        chain[0]: [n for n in (1, 2, 3, 4, 6) if n == 1 or chain[0].shape[3] % (n * _CHANNEL_BLOCK) == 0]
        for chain in chains
    }
    inside = {node for chain in chains for node in chain}
    layers = [
        node for node in nodes if node.inputs and node not in inside and node.op not in (*_ACTIVATIONS, "RESHAPE")
    ]
    others = (node.size + sum(x.size for x in node.inputs if x.op != "CONST") for node in layers)
    # No slicing gets under this, so only the chains above it are worth the trouble.
    floor = max([0, *others, *(min(_footprint(chain, n) for n in counts[chain[0]]) for chain in chains)])
    for chain in (chain for chain in chains if _footprint(chain, 1) > 1.1 * floor):
        slices = next(n for n in counts[chain[0]] if _footprint(chain, n) <= floor)
        forms: dict[str, Form] = {
            _WHOLE: functools.partial(_in_slices, chain=chain, slices=1),
            _IN_SLICES: functools.partial(_in_slices, chain=chain, slices=slices),
        }
        graph.replace(chain[-1], choose(forms, chain[0].inputs[0], max_slowdown=1.03))


def _in_slices(x: Value, chain: Sequence[Value], slices: int) -> Value:
    width, parts = chain[0].shape[3] // slices, []
    for start in range(0, slices * width, width):
        part = x
        for node in chain:
            axes = {"CONV2D": (0, 0), "DEPTHWISE_CONV2D": (2, 0)}.get(node.op)
            constants = (
                [build.narrow(each, axis, start, width) for each, axis in zip(node.inputs[1:], axes, strict=True)]
                if axes
                else node.inputs[1:]
            )
            attrs = dict(node.attrs)
            if len(attrs.get("factors", ())) > 1:
                attrs["factors"] = attrs["factors"][start : start + width]
            part = Value(
                node.op,
                [part, *(build.raw_constant(each.attrs["values"], each.qparams) for each in constants)],
                node.qparams,
                **attrs,
            )
            part.origins = node.origins
        parts.append(part)
    return build.concat(parts, 3)
