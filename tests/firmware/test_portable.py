"""Each portable kernel that computes, in C and in PyTorch."""

import math

import numpy as np
import pytest
import torch

from armc.kernels.portable import FORMS
from tests.firmware.portable_calls import in_c
from tests.firmware.test_movement import CALLS as MOVEMENTS

aten = torch.ops.aten
_CHANCE = torch.Generator().manual_seed(0)


def noise(*shape):
    return torch.randn(shape, generator=_CHANCE)


X, ROW, PICTURE = noise(2, 3, 5), noise(5), noise(2, 4, 7, 6)
SHARES, TIES = X.sigmoid(), (X * 2).round()
ODD = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -2.5, 1.5, 2.5, 7.0, -1e-30])
WHOLE, DIVISORS = (X * 20).int(), torch.tensor([3, -3, 7, -1, 2], dtype=torch.int32)
LARGE, BYTES, MASK = WHOLE.long() << 36, WHOLE.to(torch.uint8), X > 0
GRID = noise(2, 3, 4, 2) * 1.2
PICKS = torch.tensor([[[0, 0, 2], [4, 1, 1]]])
PAIRS = [(X, ROW), (WHOLE, DIVISORS), (LARGE, DIVISORS), (WHOLE, ROW), (X[:, :1], TIES[0])]


def overloads(names, overload="default"):
    return [getattr(getattr(aten, name), overload) for name in names.split()]


EXACT = [
    *((f, x) for f in overloads("abs neg sign ceil floor round trunc relu logical_not") for x in (X, WHOLE, TIES)),
    *((f, x) for f in overloads("abs ceil floor round trunc relu isnan isinf reciprocal") for x in (ODD, BYTES)),
    *((aten.bitwise_not.default, x) for x in (MASK, WHOLE, BYTES)),
    *((f, *pair) for f in overloads("add sub mul div fmod remainder eq ne lt le gt ge", "Tensor") for pair in PAIRS),
    *((f, x, 3) for f in overloads("add sub rsub mul div fmod remainder", "Scalar") for x in (X, WHOLE, BYTES)),
    *((f, x, 0.5) for f in overloads("eq ne lt le gt ge", "Scalar") for x in (ODD, WHOLE)),
    *((f, *pair) for f in overloads("maximum minimum floor_divide") for pair in PAIRS),
    *((f, ODD, ODD.flip(0)) for f in overloads("maximum minimum logical_and logical_or logical_xor")),
    *((aten.div.Tensor_mode, *pair, {"rounding_mode": mode}) for pair in PAIRS for mode in (None, "floor", "trunc")),
    (aten.div.Scalar_mode, WHOLE, -4, {"rounding_mode": "floor"}),
    (aten.mul.Tensor, WHOLE << 20, WHOLE << 8),
    (aten.sub.Tensor, WHOLE, DIVISORS, {"alpha": 3}),
    (aten.add.Tensor, MASK, MASK[0]),
    *((f, x, x[1]) for f in overloads("bitwise_and bitwise_or bitwise_xor", "Tensor") for x in (MASK, LARGE)),
    *((f, WHOLE, 6) for f in overloads("bitwise_and bitwise_or bitwise_xor", "Scalar")),
    *((f, LARGE, DIVISORS.abs()) for f in overloads("bitwise_left_shift bitwise_right_shift", "Tensor")),
    *((f, WHOLE, 3) for f in overloads("bitwise_left_shift bitwise_right_shift", "Tensor_Scalar")),
    *((aten.pow.Tensor_Scalar, x, power) for x, power in ((X, 2), (WHOLE, 2), (WHOLE, 3))),
    *((aten.where.self, MASK, x, y) for x, y in PAIRS),
    *((aten.masked_fill.Scalar, x, MASK[0], value) for x, value in ((X, -math.inf), (LARGE, -(2**63)), (WHOLE, 2.7))),
    *((aten.clamp.default, x, *limits) for x in (ODD, WHOLE) for limits in ((-1, 2), (None, 2), (0, None), (3, 1))),
    (aten.clamp.Tensor, X, ROW, TIES),
    (aten.hardtanh.default, X, -0.5, 1),
    (aten.leaky_relu.default, X, 0.2),
    *((aten.tril.default, x, diagonal) for x, diagonal in ((X, 1), (MASK, -1))),
    *((aten.bucketize.Tensor, TIES, torch.arange(-2.0, 3), {"right": right}) for right in (False, True)),
    *((f, x, [0, -1], True) for f in overloads("amax amin") for x in (X, WHOLE)),
    *((f, x, axis) for f in overloads("argmax argmin") for x, axis in ((TIES, 1), (TIES, None), (ODD, 0), (BYTES, -1))),
    *((f, x) for f in overloads("max min any") for x in (ODD, WHOLE)),
    *((f, TIES, -2) for f in (aten.max.dim, aten.min.dim, aten.any.dim, aten.cummin.default)),
    (aten.any.dims, MASK, [0, 2]),
    (aten.sum.dim_IntList, MASK, [1]),
    (aten.prod.default, WHOLE[0, 0]),
    (aten.cumsum.default, WHOLE, 1),
    (aten.mm.default, WHOLE[0], WHOLE[1].T),
    *((aten.topk.default, X, k, axis, largest) for k, axis in ((2, 1), (5, -1)) for largest in (True, False)),
    (aten.max_pool2d_with_indices.default, PICTURE.round(), [3, 2], [2, 1], [1, 0], [1, 2], True),
    (aten.max_pool2d_with_indices.default, PICTURE[0], [2]),
    (aten.scatter_add.default, WHOLE, 2, PICKS, -WHOLE),
    (aten.index_put.default, WHOLE, [None, PICKS[0, 0]], DIVISORS, True),
    (aten.masked_scatter.default, X, MASK[0], PICTURE),
    (aten.roll.default, X, [4]),
    (aten.copy.default, X, DIVISORS),
    *((f, X, 2.5) for f in (aten.fill.Scalar, aten.full_like.default)),
    (aten.fill.Tensor, WHOLE, torch.tensor(4)),
    (aten.full.default, [2, 3], 7),
]
CLOSE = [
    *((f, SHARES) for f in overloads("acos asin atanh log log10 log1p log2 sqrt rsqrt logit")),
    *((f, X) for f in overloads("asinh atan cos cosh sin sinh tan tanh erf exp expm1 sigmoid gelu")),
    (aten.acosh.default, SHARES + 1),
    (aten.sin.default, WHOLE),
    (aten.logit.default, X, 0.1),
    (aten.gelu.default, X, {"approximate": "tanh"}),
    (aten.elu.default, X, 1.5, 0.7, 2),
    (aten.glu.default, PICTURE, 1),
    (aten.atan2.default, X, ROW),
    (aten.add.Tensor, X, ROW, {"alpha": -0.3}),
    (aten.pow.Tensor_Scalar, SHARES, -1.5),
    (aten.pow.Tensor_Tensor, SHARES, ROW),
    (aten.pow.Scalar, 10, X),
    *((f, X, axes, True) for f in (aten.sum.dim_IntList, aten.mean.dim) for axes in ([0, 2], [-1], None)),
    (aten.mean.default, X),
    (aten.prod.dim_int, X, 1),
    (aten.cumsum.default, X, -1),
    (aten.var.dim, X, [1], False),
    *((f, X, [0, 2], {"correction": 2}) for f in (aten.var.correction, aten.var_mean.correction)),
    *((f, X.masked_fill(X < -1.5, -math.inf), 1, False) for f in overloads("_softmax _log_softmax")),
    (aten.native_layer_norm.default, X + 100, [5], ROW, -ROW, 1e-5),
    (aten.native_layer_norm.default, X, [3, 5], None, None, 1e-3),
    (aten.native_group_norm.default, PICTURE, ROW[:4], ROW[1:], 2, 4, 42, 2, 1e-5),
    (aten._native_batch_norm_legit_no_training.default, X, ROW[:3], None, ROW[1:4], SHARES[0, 0, :3], 0.1, 1e-3),
    (aten.mm.default, X[0], X[1].T),
    (aten.bmm.default, X, X.mT),
    *((aten.addmm.default, bias, X[0].T, X[1], {"beta": 2, "alpha": -1}) for bias in (ROW, ROW[:, None])),
    (aten.convolution.default, PICTURE, noise(6, 2, 3, 2), noise(6), [2, 1], [1, 2], [1, 2], False, [0, 0], 2),
    (aten.convolution.default, PICTURE, noise(4, 3, 3, 2), None, [2, 3], [1, 0], [1, 2], True, [1, 0], 2),
    (aten.convolution.default, X, noise(2, 3, 2), None, [1], [0], [1], False, [0], 1),
    (aten.convolution.default, PICTURE[None], noise(2, 2, 2, 2, 3), None, [1], [1], [1], False, [0], 1),
    *((aten._cdist_forward.default, X, X[1, :2], power, None) for power in (0, 1, 2, 3.5, math.inf)),
    (aten._pdist_forward.default, PICTURE[0, 0], 2),
    (aten._adaptive_avg_pool2d.default, PICTURE, [3, 8]),
    *((aten.avg_pool2d.default, PICTURE, [3, 2], [2], [1], True, *rest) for rest in ([True], [False], [True, 5])),
    *((aten.upsample_bilinear2d.vec, PICTURE, [12, 4], corners, None) for corners in (False, True)),
    (aten.upsample_bilinear2d.vec, PICTURE, None, False, [1.7, 2.0]),
    *((f, PICTURE, [3, 11], False) for f in overloads("_upsample_bilinear2d_aa _upsample_bicubic2d_aa")),
    *(
        (aten.grid_sampler_2d.default, PICTURE, GRID, mode, padding, corners)
        for mode in range(3)
        for padding in range(3)
        for corners in (False, True)
    ),
]


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return in_c(EXACT, tmp_path_factory.mktemp("exact"), "-ffp-contract=fast", "-O1")


@pytest.fixture(scope="module")
def close(tmp_path_factory):
    return in_c(CLOSE, tmp_path_factory.mktemp("close"), "-O1")


def test_those_that_claim_to_be_exact_give_pytorchs_values(exact):
    assert exact.is_exact
    for call, in_torch, actual, _ in exact.results:
        np.testing.assert_array_equal(actual, in_torch, str(call), strict=True)


def test_the_others_differ_in_the_last_bits(close):
    assert not close.is_exact
    for call, in_torch, actual, _ in close.results:
        np.testing.assert_allclose(actual, in_torch, 1e-4, 1e-4, err_msg=str(call), strict=True)


def test_no_kernel_with_a_form_in_c_goes_untested(exact, close, tmp_path):
    moved = in_c(MOVEMENTS, tmp_path, builds=False).kernels
    assert {name for name in FORMS if name.startswith("aten::")} - exact.kernels - close.kernels - moved == {
        "aten::copy_"
    }


def test_norms_and_ties_give_the_hosts_very_bytes(tmp_path):
    calls = [
        (aten.native_layer_norm.default, noise(9, 300) + 3, [300], noise(300), noise(300), 1e-5),
        (aten.native_group_norm.default, PICTURE, ROW[:4], None, 2, 4, 42, 2, 1e-5),
        *((aten.topk.default, noise(3, 200).round(), 50, 1, largest) for largest in (True, False)),
        *((aten.topk.default, ODD, 8, 0, largest) for largest in (True, False)),
    ]
    found = in_c(calls, tmp_path, "-ffp-contract=fast", "-march=native")
    assert found.is_exact
    for call, _, actual, on_host in found.results:
        np.testing.assert_array_equal(actual, on_host, str(call), strict=True)
