"""Rewrites of a legal graph that change none of its codes, and only what Vela makes of it."""

import functools
from collections.abc import Sequence

from armc.core.dag import Graph
from armc.tosa import build
from armc.tosa.autotuner import Chooser, Form
from armc.tosa.dialect import Node
from armc.tosa.rescales import legalize
from armc.tosa.workarounds import avoid_faults

# For smaller tensors, the start of an operation costs more than its work.
_WORTHWHILE_SIZE = 1024
_ACTIVATIONS = ("RESCALE", "CLAMP", "TABLE")
_PER_CHANNEL = ("DEPTHWISE_CONV2D", "MAX_POOL2D", "AVG_POOL2D")
_CHANNEL_BLOCK = 16


def tune(graph: Graph[Node], choose: Chooser) -> None:
    graph.rewrite([rescale_before_resize])
    if choose.thrifty:
        _slice_widest_layers(graph, choose)
    graph.rewrite([copy_as_multiplication])
    legalize(graph)
    if choose.npu:
        avoid_faults(graph, choose.npu)


def rescale_before_resize(node: Node) -> Node | None:
    """rescale(resize(x))   becomes   resize(rescale(x)), for nearest neighbours"""
    resize = node.inputs[0] if node.op == "RESCALE" and node.quant.is_narrow else node
    if resize is node or resize.op != "RESIZE" or resize.attrs["mode"] != "NEAREST" or not resize.is_private:
        return None
    return Node(
        "RESIZE", [build.rescale(resize.inputs[0], node.attrs["factors"], node.quant)], node.quant, **resize.attrs
    )


def _stands_alone(x: Node) -> bool:
    """Whether no operation can take on what is done to `x` as part of producing it."""
    source = build.viewed(x)
    is_shared = not x.is_private or not source.is_private
    return (
        x.quant.is_narrow
        and x.size >= _WORTHWHILE_SIZE
        and source.op != "CONST"
        and (is_shared or source.op in ("INPUT", "SLICE"))
    )


def copy_as_multiplication(node: Node) -> Node | None:
    """A lone rescale, table or copy runs as a pool. As a multiplication by one, it is up to twice as fast."""
    if (
        node.op == "RESCALE"
        and node.quant.is_narrow
        and len(node.attrs["factors"]) == 1
        and _stands_alone(node.inputs[0])
    ):
        return build.times_one(node.inputs[0], node.attrs["factors"][0], node.quant)
    if node.op == "TABLE" and _stands_alone(x := node.inputs[0]):
        return build.unary("TABLE", build.times_one(x, 1, x.quant), node.quant, node.inputs[1])
    if node.op == "CONCAT" and any(_stands_alone(x) and x.shape[-1] >= _CHANNEL_BLOCK for x in node.inputs):
        parts = [build.reshape(build.times_one(x, 1, x.quant), x.shape) if _stands_alone(x) else x for x in node.inputs]
        return Node("CONCAT", parts, node.quant, **node.attrs)
    return None


def _bytes(node: Node) -> int:
    return node.size * node.quant.storage.itemsize


def _widening_chain(convolution: Node) -> list[Node]:
    """A convolution, and after it a layer that keeps the channels apart, each with its activations."""
    chain = [convolution]
    while chain[-1].is_private and (user := chain[-1].users[0]).op in (*_ACTIVATIONS, *_PER_CHANNEL):
        if user.shape[3] != convolution.shape[3] or (
            user.op in _PER_CHANNEL and any(x.op in _PER_CHANNEL for x in chain)
        ):
            break
        chain.append(user)
    return chain if any(node.op in _PER_CHANNEL for node in chain) and chain[-1].quant.is_narrow else []


def _footprint(chain: Sequence[Node], slices: int) -> int:
    source, result = _bytes(chain[0].inputs[0]), _bytes(chain[-1])
    middle = _bytes(next(node for node in chain if node.op in _PER_CHANNEL).inputs[0])
    return middle + max(source, result) if slices == 1 else source + middle // slices + result


def _slice_widest_layers(graph: Graph[Node], choose: Chooser) -> None:
    """An expansion that a depthwise layer or a pool shrinks again need never be held whole."""
    nodes = graph.nodes()
    chains = [chain for node in nodes if node.op == "CONV2D" and (chain := _widening_chain(node))]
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
            "whole": functools.partial(_in_slices, chain=chain, slices=1),
            "wide layers in slices of channels": functools.partial(_in_slices, chain=chain, slices=slices),
        }
        graph.replace(chain[-1], choose(forms, chain[0].inputs[0], max_slowdown=1.03))


def _in_slices(x: Node, chain: Sequence[Node], slices: int) -> Node:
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
            part = Node(
                node.op,
                [part, *(build.raw_constant(each.attrs["values"], each.quant) for each in constants)],
                node.quant,
                **attrs,
            )
            part.origins = node.origins
        parts.append(part)
    return build.concat(parts, 3)
