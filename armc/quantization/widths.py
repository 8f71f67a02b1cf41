"""Which tensors get 16 bits in an 8-bit model."""

import math

from armc.core.dag import Graph
from armc.ir.graph import Input, Node, Scaling
from armc.ops.arithmetic import Add, Affine, Clamp, Mul, Sub
from armc.ops.convolution import Conv
from armc.ops.indexing import Gather
from armc.ops.matmul import MatMul
from armc.ops.normalization import REACH_IN_8_BITS
from armc.ops.reductions import Sum
from armc.ops.tables import Table, sample
from armc.ops.views import Reshape
from armc.quantization.masks import is_softmax_shift
from armc.quantization.sharing import root

# Noise, relative to a normalised row, past which 16 bits are used. Adding them up costs no cycles; a layer that
# reads them takes twice as long.
_FREE_NOISE, _COSTLY_NOISE = 10 ** (-42 / 20), 10 ** (-26 / 20)
_SCORE_NOISE, _GAIN_NOISE = 10 ** (-30 / 20), 10 ** (-36 / 20)


def is_summed_square(node: Node) -> bool:
    is_square = isinstance(node.op, Mul) and node.inputs[0] is node.inputs[1]
    return is_square and node.is_float and node.is_private and isinstance(node.users[0].op, Sum)


def widen_statistics(graph: Graph[Node]) -> None:
    """A sum of squares and a normalising factor span orders of magnitude, however the user spells them."""
    for node in graph.nodes():
        if not isinstance(node.op, Sum) or not node.is_float:
            continue
        (source,) = node.inputs
        is_square = is_summed_square(source)
        source.wide |= is_square
        steps = [node]
        while steps[-1].is_private and isinstance(steps[-1].users[0].op, (Affine, Clamp, Reshape, Table)):
            steps.append(steps[-1].users[0])
        if any(isinstance(step.op, Table) for step in steps):
            is_factor = all(isinstance(user.op, Mul) for user in steps[-1].users)
            for step in (
                steps
                if is_factor and is_square
                else steps[: next(n for n, s in enumerate(steps) if isinstance(s.op, Table))]
            ):
                step.wide = True


def match_operands(graph: Graph[Node]) -> None:
    """Both operands of an elementwise operator have one width. Producing it is cheaper than converting to it."""
    for node in graph.nodes():
        if isinstance(node.op, (Add, Sub, Mul)) and node.is_float and any(_is_wide(x) for x in node.inputs):
            for x in node.inputs:
                if x.is_constant or (x.is_private and not isinstance(x.op, (Input, Table)) and not _is_looked_up(x)):
                    x.wide = True


def _is_looked_up(node: Node) -> bool:
    """An embedding table in 16 bits would double the flash."""
    return isinstance(node.op, Gather) or (node.op.scaling is Scaling.PICK and _is_looked_up(node.inputs[0]))


def _is_wide(node: Node) -> bool:
    return node.wide or (node.op.scaling is Scaling.PICK and _is_wide(node.inputs[0]))


def widen_residual_streams(graph: Graph[Node]) -> None:
    """After calibration. A norm magnifies a quiet row's rounding errors, such as a class token's, with the row."""
    for node in graph.nodes():
        if not isinstance(node.op, Mul):
            continue
        for rows, factor in (node.inputs, node.inputs[::-1]):
            if factor.wide and isinstance(factor.op, Table) and not factor.bounds and factor.size < rows.size:
                source = rows.inputs[0] if isinstance(rows.op, Sub) else rows
                if source.statistics and factor.statistics and source.statistics.is_finite:
                    _widen_stream(source, noise=source.statistics.int8_noise * factor.statistics.range[1])
                node.wide |= _is_coarse_before_gain(node)


def _is_coarse_before_gain(normalised: Node) -> bool:
    """Trained norms have a few loud channels, which their gain turns down again."""
    if not normalised.is_private or not isinstance(normalised.users[0].op, Affine) or not normalised.statistics:
        return False
    return normalised.statistics.int8_noise > _GAIN_NOISE


def _widen_stream(source: Node, noise: float) -> None:
    """The tensor and the terms that it is a sum of."""
    stack = [source]
    while stack:
        node = stack.pop()
        is_read_by_layer = any(isinstance(user.op, (Conv, MatMul)) for user in node.users)
        if (
            not node.wide
            and node.is_float
            and not _is_looked_up(node)
            and noise > (_COSTLY_NOISE if is_read_by_layer else _FREE_NOISE)
        ):
            node.wide = True
            stack += node.inputs if isinstance(node.op, (Add, Sub)) else node.op.carried(node)


def widen_powers(graph: Graph[Node]) -> None:
    """After calibration. A logarithm or a reciprocal does most of its work on the first few codes of a power."""
    for node in graph.nodes():
        if not isinstance(node.op, Table) or node.is_whole or (source := node.inputs[0]).is_whole or source.bounds:
            continue
        seen, results = root(source).statistics, node.statistics
        if not (seen and results and seen.is_finite and results.is_finite and 0 <= seen.low < seen.high):
            continue
        (values, counts), step = seen.distribution(), seen.high / 255
        exact, rough = (
            sample(node.op.function, x).clip(*results.range) for x in (values, (values / step).round() * step)
        )
        if counts @ (rough - exact) ** 2 > _COSTLY_NOISE**2 * (counts @ exact**2):
            _widen_stream(source, noise=math.inf)


def fit_softmaxes(graph: Graph[Node]) -> None:
    """After calibration. An error in a softmax's operand is a relative error of its result, whatever the range."""
    for node in (node for node in graph.nodes() if is_softmax_shift(node) and node.bounds):
        seen = node.inputs[0].statistics
        if seen and seen.is_finite and seen.int8_noise > _SCORE_NOISE:
            _widen_stream(node.inputs[0], noise=math.inf)
        if not any(user.wide for user in node.users):
            node.bounds = (-REACH_IN_8_BITS, 0)
