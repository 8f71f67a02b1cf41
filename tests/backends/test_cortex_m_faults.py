"""Shapes that the real kernels get wrong and their Python references do not, and the form that armc gives each."""

import numpy as np
import pytest
import torch
from torch import nn

from armc.backends.cortex_m.kernels import multiplier_of
from armc.core.errors import Refusal
from tests.support import M55, U55, build, calls

M4 = "cortex-m4"


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ((8, 4, 4, 2, 1), (1, 8, 6, 6)),  # the crop is no multiple of the stride
        ((8, 4, 3, 2, 2), (1, 8, 6, 6)),  # it is over the taps less the stride
        ((24, 4, 2, 2, 2), (1, 24, 6, 6)),  # it is over the taps
        ((15, 2, (1, 2), (4, 2), (1, 0), (3, 1)), (3, 15, 7, 6)),  # the stride is over the taps
    ],
)
def test_a_transposed_convolution_is_a_plain_one_for_each_row_of_its_stride(arguments, shape):
    layer = nn.ConvTranspose2d(*arguments)
    built = build(layer, shape, M55)
    assert len(calls(built, "quantized_conv2d")) == layer.stride[0] and not calls(built, "transpose_conv")
    assert built.method.fully_delegated and built.snr_db > 30


@pytest.mark.parametrize(("taps", "stride", "padding", "length"), [(3, 2, 1, 20), (3, 4, 0, 37), (5, 3, 2, 21)])
def test_a_row_with_spare_samples_is_convolved_as_a_column(taps, stride, padding, length):
    built = build(nn.Conv1d(8, 8, taps, stride, padding), (1, 8, length), M55, calibrations=64)
    ((x, weight, *_),) = calls(built, "conv2d")
    assert x.shape == (1, length, 1, 8) and weight.shape == (8, taps, 1, 8) and built.snr_db > 30


def test_a_row_is_padded_before_its_convolution():
    built = build(nn.Conv1d(32, 4, 9, padding=4), (1, 32, 200), M55)
    ((x, _, _, _, padding, *_),) = calls(built, "conv2d")
    assert x.shape == (1, 1, 208, 32) and padding == [0, 0] and built.snr_db > 30


def test_a_lone_tap_has_no_dilation():
    """With one, a strided 1x1 convolution would take Helium's path for a row."""
    built = build(nn.Conv2d(8, 4, 1, (1, 4), dilation=(2, 1)), (1, 8, 1, 27), M55, calibrations=64)
    assert calls(built, "conv2d")[0][5] == [1, 1] and built.snr_db > 30


@pytest.mark.parametrize(
    ("core", "shape", "given"),
    [
        (M55, (8, 9362), (8, 9362)),
        (M55, (8, 9363), (1, 8, 9363)),
        (M55, (3, 224 * 224), (1, 3, 224 * 224)),
        (M4, (3, 224 * 224), (3, 224 * 224)),
        (M4, (65536, 2), (1, 65536, 2)),
    ],
)
def test_a_matrix_that_outgrows_16_bits_is_transposed_with_three_axes(core, shape, given):
    built = build(lambda x: x.T.contiguous(), shape, core, calibrations=2)
    assert [call[0].shape for call in calls(built, "transpose")] == [given] and built.snr_db > 35


@pytest.mark.parametrize(
    ("make", "shape", "longest"),
    [
        (lambda: nn.Conv1d(8, 8, 5, groups=8), (1, 8, 40000), 32767),
        (lambda: nn.Conv1d(16, 32, 4, 3, 6, 2, groups=16), (1, 16, 32766), 32767),
        (lambda: lambda x: x * torch.tensor([[1.0], [-2.0]]).repeat(20, 1), (1, 40, 40000), 32767),
        (lambda: nn.Conv1d(2, 2, 3, padding=1), (1, 2, 70000), 65535),
    ],
)
def test_a_long_convolution_runs_in_pieces(make, shape, longest):
    built = build(make(), shape, M4, calibrations=2)
    sizes = [max(call[0].shape) for call in calls(built, "conv2d")]
    assert len(sizes) == 2 and max(sizes) <= longest and built.method.fully_delegated and built.snr_db > 32


@pytest.mark.parametrize(("taps", "padding", "left"), [((1, 3), (3, 0), [0, 0]), ((3, 3), (5, 1), [2, 1])])
def test_no_window_lies_wholly_in_a_kernels_own_padding(taps, padding, left):
    built = build(nn.Conv2d(4, 4, taps, 2, padding, groups=4), (1, 4, 5, 12), M4, calibrations=64)
    assert calls(built, "depthwise")[0][4] == left and built.snr_db > 30


def test_an_average_has_no_window_longer_than_its_padded_axis():
    built = build(nn.AvgPool2d((2, 5), (1, 2), ceil_mode=True), (3, 8, 5, 4), M55)
    assert calls(built, "avg_pool")[0][1] == [2, 4] and built.snr_db > 28


@pytest.mark.parametrize("target", [M55, U55])
def test_an_average_over_one_column_reads_no_padding_beside_it(target):
    built = build(nn.AvgPool2d(5, (1, 3), (1, 2)), (1, 1, 5, 1), target, calibrations=256, tests=8)
    assert built.method.fully_delegated and built.snr_db > 30
    assert [call[1].shape for call in calls(built, "conv2d")] == [(1, 5, 1, 1)] * (target == M55)


@pytest.mark.parametrize(
    ("make", "shape", "reason"),
    [
        (lambda: nn.Conv2d(7283, 1, 3), (1, 7283, 3, 5), "values in its window is 65,547"),
        (lambda: nn.Softmax(1), (1, 8192), "length of its axis is 8,192"),
    ],
)
def test_what_would_wrap_a_kernels_counter_stays_portable(make, shape, reason):
    built = build(make(), shape, "cortex-m0plus", calibrations=2)
    (left,) = built.method.undelegated_operators
    assert reason in left.reason and left.runs_on == "portable" and built.snr_db > 30


def test_a_rescale_may_not_shift_its_operand_out_of_32_bits():
    assert multiplier_of(2.0**14, 255**2) == (2**30, 15)
    with pytest.raises(Refusal, match="left shift is 16"):
        multiplier_of(2.0**15, 255**2)


def _conversions(built):
    """For each quantize: its type, and the sign of its scale."""
    return [(call[-1].dtype, np.sign(call[1])) for call in calls(built, "::quantize_per_tensor")]


@pytest.mark.parametrize(("target", "stored"), [(M55, "int8"), (U55, "int16")])
@pytest.mark.parametrize("fill", [-torch.inf, -1e4])
def test_a_mask_is_clipped_before_it_is_quantized(target, stored, fill):
    def sample():
        return torch.randn(16, 16), torch.full((16, 16), fill).triu(1)

    built = build(lambda scores, mask: (scores + mask).softmax(-1), sample, target)
    assert _conversions(built)[1:] == [("int16", -1), (stored, 1)] and built.method.fully_delegated
    assert built.snr_db > 27 and not built.actual[0].triu(1).any()


@pytest.mark.parametrize(("loudest", "clipping"), [(3.0, []), (1e3, [("int16", 1)]), (-1e3, [("int16", -1)])])
def test_only_an_input_that_calibration_saw_far_off_its_grid_is_clipped(loudest, clipping):
    def sample():
        return (torch.cat([torch.randn(255), torch.tensor([loudest])]),)

    built = build(nn.Hardtanh(), sample, M55)
    assert _conversions(built) == [*clipping, ("int8", 1)] and built.snr_db > 30
