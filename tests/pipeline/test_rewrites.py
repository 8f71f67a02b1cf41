"""Each rule on the float graph: the primitives that are left, and the same float values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armc.frontend.decompose import decompose
from armc.frontend.export import export
from armc.frontend.model import Model
from armc.ir.walk import evaluate
from armc.options import Options
from armc.rewrites import folding, movement, tables
from armc.rewrites.simplify import simplify
from tests.support import U55, Function

ROW, COLUMN = torch.linspace(0.5, 2, 8), torch.linspace(-1, 1, 8).view(8, 1, 1)


def with_layer(function, make=lambda: nn.Linear(8, 8)):
    return lambda: Function(function, make())


def conv(**options):
    return lambda: nn.Conv2d(8, 8, 3, **options)


RULES = {
    "merge_scales_and_offsets": (lambda: Function(lambda x: (x * ROW + 1) * 3 - ROW), "Affine"),
    "merge_clamps": (lambda: Function(lambda x: x.relu().clamp(-1, 2)), "Clamp"),
    "constant_divisor_as_a_factor": (lambda: Function(lambda x: x / (ROW + COLUMN + 1)), "Mul"),
    "square_of_a_root": (lambda: Function(lambda x: x.exp().sqrt() ** 2), "Table"),
    "scale_and_offset_into_the_layer_before": (with_layer(lambda m, x: m(x) * ROW - 2), "Linear"),
    "scale_and_offset_into_the_layer_after": (with_layer(lambda m, x: m(x * ROW - 2)), "Linear"),
    "factor_into_the_scales": (lambda: Function(lambda x: (x * 0.5) @ x.mT * 3), "MatMul"),
    "padding_into_the_convolution": (
        with_layer(lambda m, x: m(F.pad(x, (2, 0, 1, 1))), conv()),
        "Permute Conv Permute",
    ),
    "transpose_before_preparation": (
        with_layer(lambda m, x: m(x * 2 + COLUMN), conv(padding=1)),
        "Permute Affine Conv Permute",
    ),
    "transpose_into_the_weights": (
        with_layer(lambda m, x: m(x.permute(0, 2, 3, 1).flatten(1)), lambda: nn.Linear(512, 3)),
        "Linear",
    ),
    "packed_layer_split": (
        with_layer(lambda m, x: torch.mul(*m(x).tanh().chunk(2, -1))),
        "Linear Table Linear Table Mul",
    ),
    "slice_before_reshape": (
        with_layer(lambda m, x: torch.mul(*m(x).unflatten(-1, (2, 4)).unbind(-2))),
        "Linear Linear Mul",
    ),
    "weighted_sum_as_a_layer": (lambda: Function(lambda x: (x * ROW + 1).mean(-1)), "Linear"),
    "activation_before_reshape": (with_layer(lambda m, x: m(x).flatten(1, 2) * ROW), "Linear"),
    "merge_reshapes": (lambda: Function(lambda x: x.flatten().tanh().view(2, -1)), "Table"),
    "merge_transposes": (
        with_layer(lambda m, x: m(x.permute(0, 2, 1, 3).permute(0, 1, 3, 2) + 1).mT, conv()),
        "Permute Conv Permute",
    ),
    "merge_slices": (lambda: Function(lambda x: torch.cat([x, -x], 1)[:, 1:7][:, ::2]), "Slice"),
    "whole_for_its_slices": (lambda: Function(lambda x: torch.cat(x.tanh().split(3, 2), 2)), "Table"),
    "merge_concatenations": (
        lambda: Function(lambda x: torch.cat([x, torch.cat([x.tanh(), x], 1)], 1)),
        "Table Concat",
    ),
    "skip_broadcast_copy": (lambda: Function(lambda x: x * x[:, :1].expand_as(x)), "Slice Mul"),
    "one_table_for_a_chain": (lambda: Function(lambda x: x * F.relu6(x + 3) / 6), "Table"),
    "product_by_rows": (lambda: Function(lambda x: x @ x.permute(0, 3, 2, 1)), "Permute MatMul"),
    "extreme_for_a_choice": (lambda: Function(lambda x: torch.where(x <= (y := x.mT), x, y)), "Permute Minimum"),
    "normalize_after_product": (
        lambda: Function(lambda x: x.softmax(-1) @ x),
        "ReduceMinMax Sub Table Permute MatMul Sum Table Mul",
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_rule(name):
    make, expected = RULES[name]
    module, x, options = make(), torch.randn(1, 8, 8, 8), Options(U55, int8=True)
    network = decompose(export(Model.of(module, x)), options, quantized=True, warn=pytest.fail).methods[0]
    simplify(network, options.resolved_target, quantized=True)
    left = [type(node.op).__name__ for node in network.graph.nodes() if node.inputs]
    assert [kind for kind in left if kind != "Reshape"] == expected.split()
    assert name in (rule.__name__ for rule in network.graph.rewrites) or name in (
        "merge_reshapes",
        "merge_transposes",
    )  # which the layout may do first
    other = torch.randn_like(x)
    torch.testing.assert_close(evaluate(network.graph, [other])[0], module(other).detach(), atol=1e-4, rtol=1e-4)


def test_no_rule_lacks_a_row():
    assert {rule.__name__ for rule in (*folding.RULES, *movement.RULES, tables.one_table_for_a_chain)} <= RULES.keys()
