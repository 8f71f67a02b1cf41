"""Quantize: calibrate the float graph, and give every tensor a grid. The initial state is only ever read."""

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from armc.core.errors import ArmcError, Refusal, first_line
from armc.data.samples import Samples
from armc.frontend.decompose import matching_pattern
from armc.frontend.edges import mark_stored_tensors, pin_pixel_inputs
from armc.ir.graph import Node
from armc.ir.module import Network
from armc.ops.convolution import Conv
from armc.options import Options
from armc.quantization import equalize, widths
from armc.quantization.masks import saturate_masks
from armc.quantization.observers import Channels, Observer
from armc.quantization.raw_inputs import protect_inputs
from armc.quantization.scales import assign_grids, integer_qparams
from armc.quantization.sharing import find_families
from armc.quantization.weights import outlier_ratio, rounded_layers
from armc.quantization.whole_numbers import mark_whole_numbers

# RESCALE takes 30 bits, and the sum of two such numbers must fit them.
MAX_INTEGER = 2**28


def quantize(network: Network, samples: Samples, options: Options) -> dict[Node, Conv]:
    """Gives each layer's rounded form. The graph itself keeps its float weights until it is placed."""
    graph, target = network.graph, options.resolved_target
    pin_pixel_inputs(network, samples)
    asked = mark_stored_tensors(network)
    for node in graph.nodes():
        if options.explain_error and isinstance(node.op, Conv):
            node.outlier = outlier_ratio(node.op)
        if options.int16 or any(matching_pattern(origin.module, options.int16_layer) for origin in node.origins):
            for each in (node, *node.inputs):
                each.wide = True
    widths.widen_statistics(graph)
    families, links = find_families(graph, network.state_nodes, asked), equalize.find_links(graph)
    ends = {end for family in families.values() for end in family.ends}
    calibrate(network, samples, ends, {equalize.measured_step(link) for link in links})
    if equalized := sum(map(equalize.equalize, links)):
        network.rewrites += ["weight equalization"] * equalized
        calibrate(network, samples, ends)
    masks = saturate_masks(graph)
    mark_whole_numbers(graph, target)
    in_float = [x for x in graph.inputs[: len(network.inputs)] if x.is_float and x not in asked]
    protect_inputs(graph, in_float, target)
    widths.widen_residual_streams(graph)
    widths.widen_powers(graph)
    widths.fit_softmaxes(graph)
    widths.match_operands(graph)
    refuse_what_fits_no_grid(network, masks, quantized=True)
    # Anew: a mask has a range of its own by now, and what stays in float lends no grid.
    assign_grids(graph, find_families(graph, network.state_nodes, asked), target, asked)
    layers = (node for node in graph.nodes() if isinstance(node.op, Conv))
    return rounded_layers(layers, prefer_one_scale=bool(target.core))


def keep_float(network: Network, samples: Samples) -> None:
    """For a float target. Calibration still shows whether int64 values fit int32."""
    nodes = network.graph.nodes()
    if any(node.dtype in (torch.int64, torch.int32) for node in nodes):
        calibrate(network, samples)
        refuse_what_fits_no_grid(network, set(), quantized=False)
    for node in nodes:
        node.qparams = integer_qparams(node.dtype)


def calibrate(
    network: Network, samples: Samples, with_histogram: Collection[Node] = (), by_channel: Collection[Node] = ()
) -> None:
    for node in network.graph.nodes():
        feeds_layer = any(isinstance(user.op, Conv) for user in node.users)
        histogram = node.is_float and node in with_histogram and not node.is_constant
        channels = Channels(node.shape[-1], ranges=node in by_channel) if feeds_layer or node in by_channel else None
        node.statistics = Observer(histogram=histogram, channels=channels)
        if node.is_constant:
            node.statistics.observe(node.example)

    def observe(node: Node, result: Tensor, _: list[Tensor]) -> Tensor:
        assert node.statistics
        node.statistics.observe(result)
        return result

    with running("calibration"):
        for _ in network.run(samples, observe):
            pass


@contextlib.contextmanager
def running(kind: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError) as error:
        raise ArmcError(f"the model fails on a {kind} sample: {first_line(error)}") from error


def refuse_what_fits_no_grid(network: Network, masks: set[Node], *, quantized: bool) -> None:
    for node in network.graph.nodes():
        if not (seen := node.statistics) or node in masks or (node.is_float and not quantized):
            continue
        if node.is_float and not seen.is_finite:
            kind = "NaN" if seen.has_nan else "infinite values"
            refusal = Refusal(f"it meets {kind} in calibration, which no integer can hold", "clamp its operands")
        elif not node.is_float and (peak := max(map(abs, seen.range))) > MAX_INTEGER:
            refusal = Refusal(f"it meets integers up to {peak:.3g}, and int32 arithmetic is safe up to {MAX_INTEGER:,}")
        elif node.dtype.is_complex:
            refusal = Refusal("it works on complex numbers")
        else:
            continue
        for each in (node, *node.users):
            each.refusal = each.refusal or refusal
