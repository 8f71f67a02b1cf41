"""Operators whose results are whole numbers, indices or some of their operands: these must be exact."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import M55, NPUS, TOSA_FP, U55, U85, build


def assert_exact(built):
    for ours, theirs in zip(built.actual, built.expected, strict=True):
        assert torch.equal(ours, theirs)


def integers(low, high, dtype=torch.int64, shape=(4, 64)):
    return torch.randint(low, high, shape).to(dtype)


def rounded_quotients(x):
    """A product with the float32 reciprocal falls short at each of these divisors."""
    x = x.float()
    return (
        x // 41.0,
        (x / 47).long(),
        (x / -55).trunc(),
        (x / 61).flip(0).clamp(max=1).floor(),
        ((x + 3) / 41 + 1).floor(),
        (-x / 47).ceil(),
    )


@pytest.mark.parametrize("target", [U55, M55, TOSA_FP])
def test_a_rounded_quotient_by_a_constant(target):
    built = build(rounded_quotients, lambda: (torch.arange(-100, 124).view(4, -1),), target, calibrations=1, tests=1)
    assert_exact(built)
    assert built.is_whole == (target == U55)


def test_a_truncated_quotient_of_inputs_is_a_division_on_the_cpu():
    sample = [(torch.arange(1.0, 97) * 3, torch.arange(1.0, 97))]
    built = build(lambda x, y: ((x / y).long(), (y / 47).int()), lambda: sample[0])
    assert_exact(built)
    assert built.method.cpu_operators["aten::div"] == 2


@pytest.mark.parametrize("target", NPUS)
def test_a_remainder_by_a_tensor(target):
    def sample():
        return 16 * torch.rand(4, 64) - 8, (1 + torch.rand(4, 64)) * torch.randn(4, 64).sign()

    built = build(lambda x, y: (x % y, x.fmod(y), x // y), sample, target, calibrations=4)
    assert built.is_whole and bool(built.operators["INTDIV"]) == (target == U85)
    for ours, theirs in zip(built.actual, built.expected, strict=True):
        assert ((ours - theirs).abs() < 0.04).float().mean() > 0.99  # a few lie too near a multiple


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16], ids=str)
def test_narrow_integers_wrap_around(dtype, target):
    def function(x, y, bits):
        return x << bits, x >> bits, x << 3, x + y, x * y, -x, ~x, x.abs(), (x.int() * 5).to(dtype)

    def sample():
        return integers(-(2**15), 2**15, dtype), integers(-(2**15), 2**15, dtype), integers(-2, 20, dtype)

    built = build(function, sample, target, calibrations=1, tests=1)
    assert built.is_whole and built.operators["LOGICAL_LEFT_SHIFT"] == 2
    assert_exact(built)


@pytest.mark.parametrize("target", NPUS)
def test_an_integer_equals_no_fraction(target):
    built = build(lambda x: (x == 2.5, x != 0.3, x == 2.0, x > 2.5), lambda: (integers(0, 6),), target)
    assert built.is_whole
    assert_exact(built)


@pytest.mark.parametrize(("count", "target"), [(5, U55), (9, U85), (6, M55)])
def test_a_median_filter_is_minima_and_maxima(count, target):
    built = build(lambda x: x.unfold(-1, count, 1).median(-1).values, lambda: (torch.rand(1, 64),), target)
    assert built.is_whole == (target != M55)
    assert (built.actual[0] - built.expected[0]).abs().max() < 1 / 255


@pytest.mark.parametrize("count", [1, 7, 12])
def test_a_short_axis_is_sorted_on_the_npu(count):
    built = build(lambda x: x.sort(0, descending=True).values + 1, lambda: (integers(-9, 9, shape=(count, 50)),))
    assert built.is_whole
    assert_exact(built)


def test_as_strided_reads_the_storage_and_not_the_view():
    def function(x):
        return x.t().as_strided((2, 2), (1, 4)), x[1:, 2:].as_strided((2, 3), (5, 1)), (x.t() + 1).as_strided([9], [2])

    built = build(function, lambda: (integers(-99, 99, shape=(4, 6)),))
    assert built.is_whole
    assert_exact(built)


def test_indices_and_long_axes_are_sorted_on_the_cpu_with_ties_in_order():
    def function(x):
        return *x.sort(stable=True), x.argsort(dim=0, descending=True, stable=True), x.median(), x.kthvalue(9).values

    built = build(function, lambda: (integers(-5, 5, torch.float32),), calibrations=1)
    assert not built.method.delegates and "TOSA cannot sort" in built.method.undelegated_operators[0].reason
    assert_exact(built)


def test_among_ties_any_index_of_the_right_value_will_do():
    x = integers(0, 3, torch.float32)
    built = build(lambda x: x.kthvalue(30), lambda: (x,), calibrations=1, tests=1)
    assert torch.equal(x.gather(1, built.actual[1].T), built.expected[0].T)


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (nn.MaxPool3d(3, 2, 1, return_indices=True, ceil_mode=True), (2, 2, 5, 6, 7)),
        (nn.MaxPool3d(2, 1, dilation=2, return_indices=True), (2, 4, 5, 4)),
        (nn.AdaptiveMaxPool1d(4, return_indices=True), (1, 3, 11)),
        (nn.AdaptiveMaxPool2d((3, 2), return_indices=True), (2, 3, 7, 6)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_the_indices_of_a_pool(pool, shape):
    built = build(pool, lambda: (integers(-9, 9, torch.float32, shape),), calibrations=2)
    assert torch.equal(built.actual[1], built.expected[1]) and built.snr_db > 30
    assert len(built.method.delegates) == 1 and built.method.cpu_operators["aten::argmax"] == 1


@pytest.mark.parametrize(("mode", "target"), [("sum", U55), ("mean", U55), ("mean", U85), ("max", U85)])
def test_bags_with_computed_offsets_padding_and_empty_ones(mode, target):
    def sample():
        return integers(0, 20, shape=(9,)), F.pad(integers(0, 10, shape=(3,)).sort().values, (1, 0))

    tests = [sample(), (sample()[0], torch.tensor([0, 0, 4, 9]))]
    built = build(nn.EmbeddingBag(20, 8, mode=mode, padding_idx=3), sample, target, calibrations=32, tests=tests)
    assert built.is_whole and built.snr_db > 28


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_writes_that_accumulate(dtype, target):
    def function(x, at, values):
        return x.index_put((at,), values, accumulate=True), x.index_add(0, torch.tensor([1, 1, 0, 1, 3, 0, 2]), values)

    def sample():
        return (9 * torch.randn(4, 6)).to(dtype), integers(-4, 4, shape=(7,)), (9 * torch.randn(7, 6)).to(dtype)

    built = build(function, sample, target, calibrations=32)
    assert built.is_whole and not built.operators["SCATTER"]
    assert built.snr_db > (30 if dtype.is_floating_point else 200)
