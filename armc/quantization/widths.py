"""Which tensors had better get 16 bits in an 8-bit model. These are preferences, which a caller can override."""

import math

from armc.ir.flow import structure
from armc.ir.graph import Input, Node, Scaling
from armc.ops.arithmetic import Add, Affine, Clamp, Mul, Sub, is_square
from armc.ops.convolution import Conv
from armc.ops.matmul import MatMul
from armc.ops.normalization import REACH_IN_8_BITS
from armc.ops.reductions import Sum
from armc.ops.tables import Table
from armc.ops.views import Reshape
from armc.quantization.draft import Draft
from armc.quantization.masks import is_softmax_shift
from armc.quantization.outputs import widen_distances, widen_outputs
from armc.quantization.powers import widen_features, widen_powers
from armc.quantization.sharing import SharedQParams, root
from armc.targets import Target

# Noise, relative to a normalised row, past which 16 bits are used. Adding them up costs no cycles; a layer that
# reads them takes twice as long.
_FREE_NOISE, _COSTLY_NOISE = 10 ** (-42 / 20), 10 ** (-26 / 20)
_SCORE_NOISE = 10 ** (-30 / 20)


def choose_widths(draft: Draft) -> None:
    widen_statistics(draft)
    widen_powers(draft)
    for layer in (root(node.inputs[0]) for node in draft.powers if is_square(node)):
        if isinstance(layer.op, Conv) and layer.inputs[0].shape[-1] == 1:  # a Fourier transform as a convolution
            _widen_stream(draft, layer.inputs[0], noise=math.inf)
    widen_features(draft)
    widen_outputs(draft)
    widen_distances(draft)
    _widen_residual_streams(draft)
    _widen_iterations(draft)
    shifts = [node for node in draft.nodes if is_softmax_shift(node) and node.bounds]
    # An error in a softmax's operand is a relative error of its result, whatever the range.
    for scores in (node.inputs[0] for node in shifts):
        if draft.seen[scores].is_finite and draft.seen[scores].int8_noise > _SCORE_NOISE:
            _widen_stream(draft, scores, noise=math.inf)
    draft.preferred_wide |= draft.asked_wide  # only now, so that asking for bits takes none away elsewhere
    for node in shifts:
        if not any(map(draft.is_wide, node.users)):
            draft.hard.bounds[node] = (-REACH_IN_8_BITS, 0)
    _match_operands(draft)


def can_be_wide(shared: SharedQParams, target: Target) -> bool:
    if target.core:
        return target.has_int16
    readers = [reader for node in shared.observed for reader in node.readers]
    is_only_multiplied = all(isinstance(x.op, MatMul) for x in readers) and not any(x.exits for x in shared.observed)
    return not is_only_multiplied or (target.has_int16 and target.has_int16_matmul)


def is_summed_square(node: Node) -> bool:
    return is_square(node) and node.is_float and node.is_private and isinstance(node.users[0].op, Sum)


def widen_statistics(draft: Draft) -> None:
    """A sum of squares and a normalising factor span orders of magnitude, however the user spells them."""
    for node in draft.nodes:
        if not isinstance(node.op, Sum) or not node.is_float:
            continue
        is_of_squares = is_summed_square(node.inputs[0])
        if is_of_squares:
            draft.preferred_wide.add(node.inputs[0])
        steps = [node]
        while steps[-1].is_private and isinstance(steps[-1].users[0].op, (Affine, Clamp, Reshape, Table)):
            steps.append(steps[-1].users[0])
        tables = [at for at, step in enumerate(steps) if isinstance(step.op, Table)]
        if tables:
            is_factor = all(isinstance(user.op, Mul) for user in steps[-1].users)
            draft.preferred_wide.update(steps if is_factor and is_of_squares else steps[: tables[0]])


def _match_operands(draft: Draft) -> None:
    """Both operands of an elementwise operator have one width. Producing it is cheaper than converting to it."""

    def is_wide(node: Node) -> bool:
        return draft.is_wide(node) or (node.op.scaling is Scaling.PICK and is_wide(node.inputs[0]))

    for node in draft.nodes:
        if isinstance(node.op, (Add, Sub, Mul)) and node.is_float and any(map(is_wide, node.inputs)):
            for x in node.inputs:
                if x.is_constant or (x.is_private and not isinstance(x.op, (Input, Table)) and not _is_looked_up(x)):
                    draft.preferred_wide.add(x)


def _is_looked_up(node: Node) -> bool:
    """An embedding table in 16 bits would double the flash."""
    return node.op.is_lookup or (node.op.scaling is Scaling.PICK and _is_looked_up(node.inputs[0]))


def _widen_residual_streams(draft: Draft) -> None:
    """A norm magnifies a quiet row's rounding errors, such as a class token's, with the row."""
    for node in (node for node in draft.nodes if isinstance(node.op, Mul)):
        for rows, factor in (node.inputs, node.inputs[::-1]):
            is_factor = isinstance(factor.op, Table) and factor not in draft.hard.bounds and factor.size < rows.size
            if is_factor and draft.is_wide(factor):
                source = rows.inputs[0] if isinstance(rows.op, Sub) else rows
                if draft.seen[source].is_finite:
                    _widen_stream(draft, source, noise=draft.seen[source].int8_noise * draft.seen[factor].range[1])


def _widen_stream(draft: Draft, source: Node, noise: float) -> None:
    """The tensor and the terms that it is a sum of."""
    stack = [source]
    while stack:
        node = stack.pop()
        is_read_by_layer = any(user.op.products(user) for user in node.users)
        is_new = node not in draft.preferred_wide and node not in draft.hard.wide
        if (
            is_new
            and node.is_float
            and not _is_looked_up(node)
            and noise > (_COSTLY_NOISE if is_read_by_layer else _FREE_NOISE)
        ):
            draft.preferred_wide.add(node)
            stack += node.inputs if isinstance(node.op, (Add, Sub)) else node.op.carried(node)


def _widen_iterations(draft: Draft) -> None:
    """A loop's errors add up from one iteration to the next, and one scale serves them all.

    With no layer in it, bits are cheap.
    """
    flows = (flow for method in draft.module.methods for flow in structure(method.graph).flows())
    for flow in (flow for flow in flows if flow.fork.is_loop):
        (body,) = flow.branches.values()
        if all(isinstance(step, Node) and not step.op.products(step) for step in body.steps):
            draft.preferred_wide.update(x for x in (*flow.variables, *body.steps) if isinstance(x, Node) and x.is_float)
            for first, _ in flow.variables.values():
                _widen_stream(draft, first, noise=_COSTLY_NOISE)
