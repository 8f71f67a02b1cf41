"""One row for each operator, limit or mended fault: what it becomes, and how right it is on unseen samples."""

import zlib
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import NPUS, TOSA_FP, TOSA_INT, U55, U85, Function, build


@dataclass
class Case:
    name: str
    make: object  # gives the module or function, after the seed is set
    inputs: object
    ops: dict = field(default_factory=dict)  # counts in TOSA-1.0+INT, where no price chooses the form
    db: float = 30


def norm(channels, kind=nn.BatchNorm2d):
    layer = kind(channels)
    for tensor, low, high in (
        (layer.weight, 0.5, 1.5),
        (layer.bias, -1, 1),
        (layer.running_mean, -1, 1),
        (layer.running_var, 0.3, 2),
    ):
        nn.init.uniform_(tensor, low, high)
    return layer


def chain(*layers):
    return nn.Sequential(*layers)


def padded_sequence():
    keep = torch.arange(12) < torch.randint(3, 13, (1, 1))
    return torch.randn(1, 2, 12, 8), keep.view(1, 1, 1, 12)


def masked_scores(fill):
    return lambda: lambda x, keep: (x @ x.mT / 3).masked_fill(~keep, fill).softmax(-1) @ x


def masked_then(function):
    return lambda: lambda x, keep: function(x.masked_fill(~keep.mT, -1e9))


def with_level(*shape):
    return lambda: (2 * torch.rand(()) - 1 + 0.5 * torch.randn(shape),)


def quiet_first_token():
    return (torch.randn(1, 9, 32) * torch.tensor([0.02, *[1] * 8]).view(1, 9, 1),)


def with_indices(rows, *shape):
    return lambda: (torch.randn(shape), torch.randint(-rows, rows, (3,)))


IMAGE, SEQUENCE, TOKENS = (1, 8, 12, 12), (1, 8, 40), (1, 10, 32)
CASES = [
    # convolutions
    Case(
        "conv bn relu",
        lambda: chain(nn.Conv2d(8, 8, 3, 1, 1), norm(8), nn.ReLU(True)),
        IMAGE,
        {"CONV2D": 1, "RESCALE": 1, "CLAMP": 0},
    ),
    Case(
        "no transpose between convs",
        lambda: chain(nn.Conv2d(8, 8, 3), nn.ReLU6(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1)),
        IMAGE,
        {"TRANSPOSE": 2},
    ),
    Case("depthwise", lambda: nn.Conv2d(8, 8, 3, 2, 1, groups=8), IMAGE, {"DEPTHWISE_CONV2D": 1}),
    Case("depthwise multiplier", lambda: nn.Conv2d(8, 24, 3, groups=8), IMAGE, {"DEPTHWISE_CONV2D": 1}),
    Case("groups", lambda: nn.Conv2d(8, 12, 3, groups=4), IMAGE, {"CONV2D": 4}),
    Case("dilation 4", lambda: nn.Conv2d(8, 8, 3, padding=4, dilation=4), (1, 8, 22, 21)),
    Case("dilation 8 in 1-D", lambda: nn.Conv1d(8, 8, 3, padding=5, dilation=8), (2, 8, 45)),
    Case("patch embedding", lambda: nn.Conv2d(3, 16, 8, 8), (1, 3, 64, 64)),
    Case("stride 4 with overlap", lambda: nn.Conv2d(3, 16, 7, 4, 3), (1, 3, 45, 50)),
    Case("raw audio stem", lambda: nn.Conv1d(1, 16, 80, 16), (1, 1, 2000)),
    Case("kernel 70 high", lambda: nn.Conv2d(2, 4, (70, 1)), (1, 2, 80, 4)),
    Case("same padding, even kernel", lambda: nn.Conv2d(8, 8, 4, padding="same"), IMAGE, {"PAD": 0}),
    Case("causal padding", lambda: chain(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(8, 8, 3)), SEQUENCE, {"PAD": 0}),
    Case("reflect padding", lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), IMAGE),
    Case("transposed", lambda: nn.ConvTranspose2d(8, 4, 4, 2, 1), IMAGE, {"TRANSPOSE_CONV2D": 1}),
    Case("transposed by 3", lambda: nn.ConvTranspose2d(8, 4, 3, 3, 1, 2), IMAGE),
    Case("transposed groups", lambda: nn.ConvTranspose1d(8, 8, 5, 2, groups=2, dilation=2), SEQUENCE),
    Case("3-D", lambda: nn.Conv3d(4, 6, 3, (2, 1, 1), 1, groups=2), (1, 4, 5, 6, 7)),
    Case(
        "tiny weights, large bias",
        lambda: Function(lambda m, x: F.linear(x, m.weight * 1e-9, torch.arange(4.0)), nn.Linear(32, 4)),
        TOKENS,
    ),
    Case(
        "computed weight",
        lambda: Function(lambda m, x: F.linear(x, m.weight.chunk(2)[0] * 2), nn.Linear(32, 8)),
        TOKENS,
        {"MATMUL": 0},
    ),
    Case(
        "flatten into linear",
        lambda: chain(nn.Conv2d(8, 4, 3), nn.Flatten(), nn.Linear(400, 30)),
        IMAGE,
        {"TRANSPOSE": 1},
        28,
    ),
    # batch norm
    Case(
        "batch norm alone",
        lambda: chain(norm(8), nn.Conv2d(8, 8, 3, 1, 1), nn.MaxPool2d(2), norm(8)),
        IMAGE,
        {"DEPTHWISE_CONV2D": 2},
    ),
    Case(
        "batch norm before a layer",
        lambda: chain(norm(8), nn.Conv2d(8, 8, 3)),
        IMAGE,
        {"DEPTHWISE_CONV2D": 0, "MUL": 0},
    ),
    Case("batch norm 1-D", lambda: chain(nn.Linear(32, 16), norm(16, nn.BatchNorm1d)), (8, 32), {"RESCALE": 1}),
    # pooling and resizing
    Case("max pool, ceil mode", lambda: nn.MaxPool2d(3, 2, ceil_mode=True), IMAGE, {"MAX_POOL2D": 1, "RESCALE": 0}),
    Case("max pool, stride 5", lambda: nn.MaxPool2d(7, 5, 2), (1, 8, 30, 30)),
    Case("max pool 5x5", lambda: nn.MaxPool2d(5, 1, 2), (1, 32, 12, 12)),
    Case("average with padding counted", lambda: nn.AvgPool2d(3, 1, 1), IMAGE, {"DEPTHWISE_CONV2D": 1}),
    Case(
        "average without", lambda: nn.AvgPool2d(8, 2, 3, count_include_pad=False), with_level(*IMAGE), {"AVG_POOL2D": 1}
    ),
    Case(
        "average without, 9 wide",
        lambda: nn.AvgPool2d(9, 2, 3, count_include_pad=False),
        with_level(*IMAGE),
        {"AVG_POOL2D": 0},
    ),
    Case("average of large tiles", lambda: nn.AvgPool2d(6), with_level(*IMAGE)),
    Case("adaptive", lambda: nn.AdaptiveAvgPool2d((5, 7)), IMAGE),
    Case("mean of 102,400", lambda: lambda x: x.mean((-2, -1)), with_level(1, 256, 400)),
    Case("mean of a prime count", lambda: lambda x: x.mean(1), with_level(2, 8191, 3)),
    Case("global pooling", lambda: chain(nn.Conv2d(8, 32, 1), nn.AdaptiveAvgPool2d(1)), with_level(1, 8, 70, 70)),
    Case("nearest", lambda: nn.Upsample(scale_factor=2), IMAGE, {"RESIZE": 1}),
    Case("nearest by 3", lambda: nn.Upsample(scale_factor=3), IMAGE),
    Case("bilinear by 2", lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE, {"RESIZE": 1}),
    Case("bilinear by 4", lambda: nn.Upsample(scale_factor=4, mode="bilinear"), lambda: (torch.rand(IMAGE),)),
    Case("bilinear, corners", lambda: nn.Upsample((20, 31), mode="bilinear", align_corners=True), IMAGE),
    # elementwise
    Case(
        "a chain is one table",
        lambda: lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))),
        TOKENS,
        {"TABLE": 1, "MUL": 0},
    ),
    Case("where on one tensor", lambda: lambda x: torch.where(x > 0, x, 0.1 * x), TOKENS, {"TABLE": 1, "SELECT": 0}),
    Case("int32 operators", lambda: lambda x, y: torch.maximum(x.abs(), 3 * y) - torch.minimum(x, y), [TOKENS] * 2),
    Case("comparison into where", lambda: lambda x, y: torch.where(x > 3 * y, x, 3 * y), [TOKENS] * 2),
    Case("division", lambda: lambda x, y: x / (y.abs() + 0.5), [TOKENS] * 2, db=28),
    Case(
        "relu6 beside its input",
        lambda: Function(lambda m, x: torch.cat([x, F.relu6(m(x))], -1), nn.Conv2d(8, 8, 1)),
        lambda: (5 * torch.randn(IMAGE),),
    ),
    Case("prelu", lambda: nn.PReLU(8), IMAGE),
    Case("in-place on a view", lambda: lambda x: (y := x * 2, y[:, 2:5].sigmoid_(), y)[-1], TOKENS),
    # movement and indices
    Case("strided slices", lambda: lambda x: x[:, 1::3, :-1:2, 2:11:4], IMAGE, {"GATHER": 0}),
    Case(
        "slice_scatter",
        lambda: lambda x, y: x.slice_scatter(y[:, :3], 1, 4, 7),
        [IMAGE] * 2,
        {"CONCAT": 1, "SCATTER": 0},
    ),
    Case(
        "slice_scatter by 3",
        lambda: lambda x, y: x.slice_scatter(y[..., :4], -1, 1, None, 3),
        [IMAGE] * 2,
        {"SCATTER": 0},
    ),
    Case(
        "movedim blocks",
        lambda: Function(
            lambda c, m, x: x + m(c(x).movedim(1, -1)).movedim(-1, 1),
            nn.Conv1d(8, 8, 7, 1, 3, groups=8),
            nn.Linear(8, 8),
        ),
        SEQUENCE,
        {"TRANSPOSE": 2},
    ),
    Case("pixel shuffle", lambda: chain(nn.Conv2d(8, 12, 3), nn.PixelShuffle(2)), IMAGE),
    Case("channel shuffle", lambda: chain(nn.Conv2d(8, 8, 1), nn.ChannelShuffle(2), nn.Conv2d(8, 8, 3)), IMAGE),
    Case("rank 7", lambda: lambda x: x.reshape(2, 2, 2, 2, 2, 2, 5).transpose(1, 4).tanh(), (320,)),
    Case(
        "write at an index",
        lambda: lambda x, at: x.index_put((at[:1],), x[:1] * 0.5),
        with_indices(9, 9, 6),
        {"SCATTER": 1},
    ),
    Case(
        "write at three",
        lambda: lambda x, at: x.index_copy(0, at[:1].abs() % 4 + torch.arange(3), -x[:3]),
        with_indices(9, 9, 6),
    ),
    # transformers and recurrent layers
    Case("softmax over channels", lambda: nn.Softmax(1), IMAGE, db=28),
    Case(
        "softmax of 1000",
        lambda: nn.Softmax(-1),
        lambda: (torch.randn(4, 1000).index_fill(1, torch.randint(1000, (3,)), 6),),
        db=28,
    ),
    Case("broadcast matmul", lambda: torch.matmul, [(2, 1, 5, 8), (3, 8, 6)], {"MATMUL": 1}),
    Case("einsum", lambda: lambda x, y: torch.einsum("bqd,bkd->bkq", x, y), [TOKENS] * 2, {"MATMUL": 1}),
    Case(
        "causal attention",
        lambda: lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True),
        [(1, 2, 12, 8)] * 2,
        db=28,
    ),
    Case(
        "grouped queries",
        lambda: lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True),
        [(1, 4, 6, 8), (1, 2, 9, 8)],
        db=28,
    ),
    Case("padding mask", lambda: lambda x, keep: F.scaled_dot_product_attention(x, x, x, keep), padded_sequence, db=28),
    Case("mask of -inf", masked_scores(-torch.inf), padded_sequence, db=28),
    Case("mask of the minimum", masked_scores(torch.finfo(torch.float32).min), padded_sequence, db=28),
    Case(
        "mask by multiplying",
        lambda: lambda x, keep: (x @ x.mT / 3 + (1 - keep.float()) * -1e4).softmax(-1),
        padded_sequence,
        db=26,
    ),
    Case(
        "mask as an input",
        lambda: lambda x, mask: (x @ x.mT / 3 + mask).softmax(-1),
        lambda: (torch.randn(1, 2, 12, 8), padded_sequence()[1].float().log()),
        db=26,
    ),
    Case("masked logsumexp", masked_then(lambda x: x.logsumexp(2)), padded_sequence),
    Case("masked sigmoid", masked_then(torch.sigmoid), padded_sequence),
    Case("masked relu", masked_then(torch.relu), padded_sequence),
    Case("masked maximum", lambda: lambda x, keep: x.masked_fill(~keep.mT, -torch.inf).amax(2), padded_sequence),
    Case("encoder layer", lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), TOKENS, {"MATMUL": 2}, 28),
    Case(
        "multi-head attention",
        lambda: Function(lambda m, x, y: m(x, y, y), nn.MultiheadAttention(32, 4)),
        [(5, 2, 32), (7, 2, 32)],
        db=26,
    ),
    Case(
        "nn.Transformer",
        lambda: Function(
            lambda m, x, keep: m(
                x[0], x[0], m.generate_square_subsequent_mask(12), src_key_padding_mask=~keep.view(1, 12).expand(2, 12)
            ),
            nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        ),
        padded_sequence,
        db=22,
    ),
    Case(
        "layer scale of 1e-6",
        lambda: Function(lambda n, m, x: n(x + 1e-6 * m(n(x))), nn.LayerNorm(32), nn.Linear(32, 32)),
        TOKENS,
    ),
    Case("norm of a norm", lambda: chain(nn.LayerNorm(32), nn.LayerNorm(32)), TOKENS),
    Case("layer norm", lambda: nn.LayerNorm(32), TOKENS),
    Case(
        "layer norm of a quiet token",
        lambda: Function(lambda m, x: m(x + x.roll(1, -1))[:, 0], nn.LayerNorm(32)),
        quiet_first_token,
    ),
    Case("group norm", lambda: nn.GroupNorm(4, 8, affine=False), (2, 8, 6, 6)),
    Case("instance norm", lambda: nn.InstanceNorm2d(8, affine=True), IMAGE),
    Case("rms norm", lambda: nn.RMSNorm(32), TOKENS),
    Case("rms norm by hand", lambda: lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), TOKENS),
    Case(
        "rotary",
        lambda: lambda x, at: x * (at.float()[:, None] / 1.7 ** torch.arange(8)).cos(),
        lambda: (torch.randn(1, 8), torch.randint(2000, (1,))),
    ),
    Case("bilinear layer", lambda: nn.Bilinear(8, 6, 4), [(16, 8), (16, 6)]),
    Case("hypot", lambda: torch.hypot, [(8, 8)] * 2, db=28),
    Case("logaddexp", lambda: torch.logaddexp, [(8, 8)] * 2),
    Case("log of a power spectrum", lambda: lambda a, b: (a * a + b * b + 1e-3).log(), [(16, 32)] * 2, db=26),
    Case("lstm", lambda: nn.LSTM(6, 12, 2, batch_first=True, bidirectional=True), (2, 5, 6), db=25),
    Case("gru", lambda: nn.GRU(6, 12, 2), (6, 2, 6), db=25),
    Case("rnn", lambda: nn.RNN(6, 12, nonlinearity="relu", bias=False), (6, 2, 6), db=25),
    Case("lstm cell", lambda: Function(lambda m, x, h: m(x, (h, h)), nn.LSTMCell(6, 12)), [(4, 6), (4, 12)], db=26),
]


_INT8_DB = {}


def _int8_db(case, target):
    return _INT8_DB.get((case.name, target)) or _built(case, target).snr_db


def _built(case, target, **options):
    torch.manual_seed(0)
    return build(case.make(), case.inputs, target, calibrations=32, tests=3, **options)


@pytest.mark.parametrize("target", [*NPUS, TOSA_INT, TOSA_FP])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_whole_and_right(case, target):
    built = _built(case, target)
    _INT8_DB[case.name, target] = built.snr_db
    assert built.is_whole, built.method.undelegated_operators
    assert built.snr_db >= (80 if target == TOSA_FP else case.db)
    if target == TOSA_INT:
        assert {name: built.operators[name] for name in case.ops} == case.ops


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_int16_is_better(case):
    target = NPUS[zlib.crc32(case.name.encode()) % 2]
    built = _built(case, target, int16=True)
    assert built.is_whole, built.method.undelegated_operators
    gain = 3 * (target == U85 or not built.operators["MATMUL"])
    assert built.snr_db >= max(case.db + gain, min(_int8_db(case, target) + gain - 0.5, 60))


@pytest.mark.parametrize("target", NPUS)
def test_argmax_of_a_long_axis(target):
    def sample():
        return (torch.rand(3, 300).scatter(1, torch.randint(300, (3, 1)), 2.0),)

    built = build(lambda x: x.argmax(-1), sample, target)
    assert built.is_whole and torch.equal(built.actual[0], built.expected[0])


@pytest.mark.parametrize(("target", "rows", "left_out"), [(U85, 9000, []), (U55, 500, []), (U55, 9000, ["embedding"])])
def test_embedding_is_an_int8_table_wherever_it_runs(target, rows, left_out):
    model = chain(nn.Embedding(rows, 32), nn.Linear(32, 8))
    built = build(model, lambda: (torch.randint(rows, (1, 6)),), target, calibrations=64)
    assert [each.operator for each in built.method.undelegated_operators] == left_out
    assert len(built.method.delegates) == 1 and built.operators["GATHER"] == (target == U85)
    assert len(built.program.data) < 1.1 * rows * 32 + 8000 and built.snr_db > 30


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode, target):
    built = build(nn.EmbeddingBag(50, 16, mode=mode), lambda: (torch.randint(50, (2, 6)),), target)
    assert built.is_whole and built.snr_db > 30


def test_a_mask_that_calibration_never_used_still_masks():
    def sample(length=12):
        return torch.randn(1, 2, 12, 8), (torch.arange(12) < length).view(1, 1, 1, 12)

    built = build(
        lambda x, keep: (x @ x.mT / 3 + (1 - keep.float()) * -1e9).softmax(-1), sample, U55, tests=[sample(4)]
    )
    assert built.actual[0][..., 4:].abs().max() == 0
    assert built.snr_db > 20
