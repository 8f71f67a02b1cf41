"""Plan: each tensor's quantization parameters and each layer's rounded weights, as one value."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from armc.core.errors import Refusal
from armc.core.qparams import QParams
from armc.data.samples import Sample
from armc.ir.graph import Node, Scaling
from armc.ir.module import Module
from armc.ir.planned import TensorPlan
from armc.ops.convolution import Conv
from armc.options import Options
from armc.quantization import widths
from armc.quantization.calibration import Calibration
from armc.quantization.divisors import keep_steep_division_in_float
from armc.quantization.draft import Draft, Overrides
from armc.quantization.masks import saturate_masks
from armc.quantization.observers import observe
from armc.quantization.raw_inputs import protect_inputs
from armc.quantization.scales import choose_qparams, integer_qparams
from armc.quantization.weights import rounded_layers
from armc.quantization.whole_numbers import mark_whole_numbers

# RESCALE takes 30 bits, and the sum of two such numbers must fit them.
MAX_INTEGER = 2**28


@dataclass(frozen=True)
class Plan:
    module: Module
    tensors: Mapping[Node, TensorPlan]
    layers: Mapping[Node, Conv]  # with their weights rounded, and the step of each channel

    def is_quantized(self, node: Node) -> bool:
        """A result of the CPU's float kernels is so only if an integer kernel reads it."""
        return not self.tensors[node].refusal or any(not self.tensors[user].refusal for user in node.users)


def plan(calibration: Calibration, options: Options, overrides: Overrides | None = None) -> Plan:
    overrides = overrides or Overrides()
    draft = Draft(calibration.module, calibration.seen, options, overrides)
    masked = saturate_masks(draft)
    mark_whole_numbers(draft)
    protect_inputs(draft)
    keep_steep_division_in_float(draft)
    _refuse_what_no_integer_holds(draft, (node for node in draft.nodes if node not in masked))
    widths.choose_widths(draft)
    qparams = choose_qparams(draft)
    return Plan(draft.module, _tensors(draft, qparams), rounded_layers(draft, qparams, overrides.weight_steps))


def float_plan(module: Module, samples: Iterable[Sample], options: Options) -> Plan:
    """For a float target. The samples still show whether int64 values fit int32."""
    has_integers = any(node.dtype in (torch.int64, torch.int32) for node in module.nodes())
    draft = Draft(module, observe(module, samples) if has_integers else {}, options, Overrides())
    _refuse_what_no_integer_holds(draft, (node for node in draft.seen if not node.is_float))
    return Plan(module, _tensors(draft, {node: integer_qparams(node.dtype) for node in draft.nodes}), {})


def _tensors(draft: Draft, qparams: Mapping[Node, QParams]) -> dict[Node, TensorPlan]:
    hard, tensors = draft.hard, {}
    for node in draft.nodes:
        seen = draft.seen.get(node)
        tensors[node] = TensorPlan(
            qparams[node],
            seen.range if seen else None,
            hard.bounds.get(node),
            node in hard.whole,
            node in hard.masks,
            hard.refusals.get(node),
            bool(seen and seen.has_nan),
            _tolerance(draft, node),
        )
    return tensors


def _tolerance(draft: Draft, node: Node) -> float:
    """A tensor that was widened for its noise needs a few more bits and not all 8, which can take a second table."""
    if node not in draft.widened or node.min_bits > 8 or not draft.seen[node].is_finite:
        return 0.0
    return draft.seen[node].int8_noise / 2


def _refuse_what_no_integer_holds(draft: Draft, nodes: Iterable[Node]) -> None:
    for node in nodes:
        seen = draft.seen[node]
        peak = max(map(abs, seen.range))
        if node.is_float and not seen.is_finite:
            kind = "NaN" if seen.has_nan else "infinite values"
            refusal = Refusal(f"it meets {kind} in calibration, which no integer can hold", "clamp its operands")
        elif not node.is_float and peak > MAX_INTEGER:
            refusal = Refusal(f"it meets integers up to {peak:.3g}, and int32 arithmetic is safe up to {MAX_INTEGER:,}")
            if node.dtype == torch.int32 or (
                node.is_constant and all(x.op.scaling is Scaling.JOIN for x in node.users)
            ):
                # What only picks or moves them, as a clamp does, needs no room to spare.
                draft.hard.refuse((x for x in (node, *node.users) if x.inputs and x.op.scaling is Scaling.OWN), refusal)
                continue
        else:
            continue
        draft.hard.refuse((node, *node.users), refusal)
