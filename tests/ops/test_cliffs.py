"""Ordinary lines that once cost many times what they need: each keeps its values, and a bound on its cost."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armc
from armc.core.errors import ArmcError
from armc.ir.graph import Input, Node
from armc.ops.resizing import Bilinear, Nearest
from tests.support import NPUS, TOSA_INT, U55, U85, Function, build


def scratch(built):
    return built.method.delegates[0].scratch_bytes


def test_channels_are_padded_at_the_price_of_a_layer():
    built = build(lambda x: F.pad(x, (1, 3)), (1, 32, 32, 24), calibrations=4)
    assert built.is_whole and built.snr_db > 35 and built.method.npu_cycles < 32 * 32 * 28
    assert not built.actual[0][..., 0].any() and not built.actual[0][..., 25:].any()


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x[..., 1::2], (1, 16, 16, 8)),
        (lambda x: x[:, :, 2::3], (1, 16, 17, 3)),
        (lambda x: x[..., 3:7:2], (1, 16, 16, 8)),
        (lambda x: x.repeat_interleave(3, -1), (1, 16, 16, 8)),
        (lambda x: x.flip(-1), (1, 32, 32, 3)),
    ],
)
def test_values_move_within_short_rows_in_few_cycles(function, shape):
    built = build(function, shape, calibrations=8)
    moved = torch.Size(shape).numel() + built.expected[0][0].numel()
    assert built.is_whole and built.snr_db > 33 and built.method.npu_cycles < moved


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("shuffle", [nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ChannelShuffle(3)])
def test_a_shuffle_between_layers_takes_few_commands(shuffle, target):
    channels = shuffle(torch.zeros(1, 12, 2, 2)).shape[1]
    model = nn.Sequential(nn.Conv2d(4, 12, 1), shuffle, nn.Conv2d(channels, 4, 1))
    built = build(model, (1, 4, 32, 32), target, calibrations=4, strip=True)
    assert built.is_whole and built.snr_db > 30 and len(built.program.data) < 10_000


def test_a_long_running_sum_is_made_in_blocks():
    built = build(lambda x: x.cumsum(0), lambda: (torch.rand(1100, 2),))
    assert built.is_whole and built.snr_db > 35 and built.method.npu_cycles < 40 * 2200


@pytest.mark.parametrize("ends", [(0, 4), (2, 2)])
def test_a_shortcut_with_fewer_channels_is_not_padded(ends):
    def block(first, layer, x):
        x = first(x)
        return (layer(x) + F.pad(x, (0, 0, 0, 0, *ends))).relu()

    built = build(Function(block, nn.Conv2d(3, 12, 1), nn.Conv2d(12, 16, 3, padding=1)), (1, 3, 16, 16))
    assert built.is_whole and built.snr_db > 33
    assert not built.operators["PAD"] and "sum without padded channels" in built.method.rewrites


def test_what_follows_a_short_last_axis_is_stored_densely():
    built = build(lambda x: torch.view_as_complex(x).abs(), (1, 129, 17, 2), calibrations=8)
    assert built.is_whole and built.snr_db > 40 and scratch(built) < 32 * 129 * 17


def test_relu6_is_a_part_of_the_layer_before_it():
    built = build(Function(lambda layer, x: F.relu6(layer(x)), nn.Linear(8, 8)), (4, 8))
    assert built.is_whole and not built.operators["TABLE"] and built.snr_db > 30


def test_slopes_over_one_take_one_maximum_too():
    model = nn.Sequential(nn.Conv2d(8, 16, 1), nn.PReLU(16), nn.Conv2d(16, 8, 3, padding=1))
    model[1].weight.data = torch.linspace(-1.5, 1.5, 16)
    built = build(model, (1, 8, 12, 12))
    assert [built.operators[name] for name in ("DEPTHWISE_CONV2D", "MAXIMUM", "ADD", "CLAMP")] == [1, 1, 0, 0]
    assert built.is_whole and built.snr_db > 30


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2)])
def test_a_convolution_along_time_copies_no_frames(stride, dilation):
    layer = nn.Conv3d(4, 6, (3, 1, 1), (stride, 1, 1), (1, 0, 0), (dilation, 1, 1), groups=2)
    built = build(layer, (2, 4, 7, 3, 5), TOSA_INT)
    assert not built.operators["PAD"] and built.snr_db > 30


def unpooled(rank, kernel, sized):
    pool, unpool = getattr(F, f"max_pool{rank}d"), getattr(F, f"max_unpool{rank}d")

    def model(x):
        values, indices = pool(x.relu(), kernel, return_indices=True)  # after which many windows tie at zero
        return unpool(values + 1, indices, kernel, output_size=x.shape[-rank:] if sized else None)

    return model


@pytest.mark.parametrize(
    ("target", "shape", "kernel", "sized"),
    [
        (U55, (1, 4, 8, 8), 2, False),
        (U85, (2, 3, 7, 9), (3, 2), True),
        (U55, (1, 4, 12), 3, False),
        (U85, (1, 2, 4, 4, 5), 2, True),
    ],
)
def test_an_unpool_needs_no_indices(target, shape, kernel, sized):
    built = build(unpooled(len(shape) - 2, kernel, sized), shape, target)
    assert built.is_whole, built.method.undelegated_operators
    assert not built.operators["SCATTER"] and len(built.program.data) < 32_000
    assert torch.equal(built.actual[0] != 0, built.expected[0] != 0) and built.snr_db > 30


def test_an_unpool_of_overlapping_windows_stays_small():
    def model(x):
        return F.max_unpool2d(*F.max_pool2d(x, 3, 2, return_indices=True), 3, 2)

    built = build(model, (1, 4, 17, 17), calibrations=4)
    assert len(built.program.data) < 64_000 and built.snr_db > 25


@pytest.mark.parametrize("classes", [3, 21, 127])
def test_argmax_over_channels_takes_the_first_of_equals(classes):
    def sample():
        return (torch.randint(-4, 5, (1, 16, 16, classes)) * 0.3,)

    built = build(lambda x: x.argmax(-1), sample, calibrations=2)
    assert built.is_whole and torch.equal(built.actual[0], built.expected[0])
    assert built.method.npu_cycles < 16 * 16 * (4 * classes + 24)


@pytest.mark.parametrize("op", [Nearest(3), Bilinear((20, 9), False), Bilinear((20, 9), True), Bilinear((4, 4), False)])
def test_a_tile_of_a_resize_is_a_part_of_the_whole(op):
    x = torch.randn(1, 7, 5, 2)
    node = op.on(Node(Input("x"), (), x))
    for rows in (range(1), range(1, 3), range(2, node.shape[1])):
        tile, read = op.on_rows(node, rows)
        torch.testing.assert_close(tile.evaluate(x[:, read]), node.example[:, rows])


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_two_narrow_directions_share_their_commands(kind):
    def built(**options):
        layer = kind(6, 8, **options)
        state = (torch.randn(2, 2, 8), torch.randn(2, 2, 8)) if kind is nn.LSTM else torch.randn(2, 2, 8)
        model = Function(lambda layer, x: layer(x, state if layer.bidirectional else None), layer)
        return build(model, (6, 2, 6), calibrations=32, strip=True)

    both, one = built(bidirectional=True), built()
    assert both.is_whole and both.snr_db > 26
    assert both.operators["TABLE"] <= one.operators["TABLE"]


@pytest.mark.parametrize("target", NPUS)
def test_a_spectrum_is_taken_apart_and_put_together_in_one_delegate(target):
    def model(x):
        spectrum = torch.fft.rfft(x)
        return torch.fft.irfft(torch.polar(spectrum.abs(), spectrum.angle()))

    built = build(model, (1, 32), target)
    assert built.is_whole and built.snr_db > 30 and not any("barrier" in name for name in built.method.rewrites)


@torch.library.custom_op("armc_tests::nms", mutates_args=())
def nms(boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    return scores.argsort(descending=True)[:2].clone()


@nms.register_fake
def _(boxes, scores):
    return scores.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def box_iou(first, second):
    sides = torch.minimum(first[:, None, 2:], second[:, 2:]) - torch.maximum(first[:, None, :2], second[:, :2])
    areas = [(boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]) for boxes in (first, second)]
    common = sides[..., 0].relu() * sides[..., 1].relu()
    return common / (areas[0][:, None] + areas[1] - common)


def test_the_line_that_stands_in_for_nms_suppresses():
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30], [21, 20, 30, 31]])
    scores = torch.tensor([0.5, 0.9, 0.8, 0.3])
    with pytest.raises(ArmcError, match="Suppress in the firmware") as refusal:
        armc.compile(Function(lambda *inputs: nms(*inputs)), (boxes, scores), U55)
    line = str(refusal.value).rpartition("overlaps: ")[2]
    names = {"torchvision": SimpleNamespace(ops=SimpleNamespace(box_iou=box_iou)), "threshold": 0.5}
    built = build(eval(f"lambda boxes, scores: {line}", names), lambda: (boxes, scores), calibrations=2, tests=1)
    assert built.is_whole and (built.actual[0] > 0).tolist() == [[False, True, True, False]]


@pytest.mark.parametrize("channels", [24, 32])
def test_a_thin_pointwise_layer_fills_the_multipliers_of_a_u85(channels):
    built = build(nn.Linear(channels, 144), (1, 16, 16, channels), U85, calibrations=4)
    assert built.is_whole and built.snr_db > 33 and "channels as two taps" in built.method.rewrites
    assert built.method.npu_cycles < 0.35 * 144 * 16 * 16
