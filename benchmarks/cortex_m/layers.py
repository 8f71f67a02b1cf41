"""Kernel calls for random layers, in each of their forms. They are drawn from `random`, and from no model."""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence

import torch

from armc.backends.cortex_m import Kernels, substitute
from armc.backends.cortex_m.kernels import Form, Quantized
from armc.backends.emitter import Emitter
from armc.core.errors import Refusal
from armc.core.qparams import QParams
from armc.ir.graph import Input, Node
from armc.ir.planned import TensorPlan
from armc.kernels import Call
from armc.kernels.conversions import Dequantize, Quantize
from armc.ops import arithmetic, convolution, movement, pooling, reductions
from armc.ops.kernels import Window
from armc.ops.matmul import MatMul
from armc.ops.normalization import Softmax
from armc.ops.tables import Table
from armc.ops.transposes import Permute
from armc.schedule import SCALAR_TYPES, Tensor
from armc.targets import Core

_MOST_PRODUCTS, _MOST_ELEMENTS = 2_000_000, 60_000


class _EveryForm(Kernels):
    def cheapest(self, forms: Sequence[Form], x: Quantized) -> Quantized:
        return [form(self, x) for form in forms][-1]


def _size(most: int) -> int:
    return round(most ** random.random())


def _channels(most: int = 256) -> int:
    step = random.choice([1, 4, 8])
    return step * _size(most // step)


def _shape(rank: int) -> list[int]:
    return [*(_size(round(2000 ** (1 / rank))) for _ in range(rank - 1)), _channels()]


def _calibrated(node: Node) -> Node:
    return node.twin(node.inputs, plan=TensorPlan(QParams.covering(*map(float, node.example.aminmax()))))


def _tensor(*shape: int) -> Node:
    return _calibrated(Node(Input(""), (), torch.randn(shape)))


def _windows() -> tuple[list[int], Window, list[int]]:
    """Taps, a window, and the height and width of a picture that holds it."""
    taps = random.choice([[1, 1], [3, 3], [3, 3], [5, 5], [1, _size(32)], [_size(10), _size(10)]])
    pads = [random.choice([0, each // 2]) for each in taps]
    window = Window((random.choice([1, 1, 2]),) * 2, (pads[0], pads[0], pads[1], pads[1]))
    height = 1 if taps[0] == 1 < taps[1] else taps[0] + _size(32) - 1
    return taps, window, [height, taps[1] + _size(32 if height > 1 else 200) - 1]


def _convolution(depthwise: bool) -> Node:
    taps, window, picture = _windows()
    groups, inputs, outputs = random.choice([1] * 7 + [2]), _channels(), _channels(128)
    if depthwise:
        groups, inputs, outputs = _channels(), 1, random.choice([1, 1, 1, 1, 2, 4])
    if random.random() < 0.15:
        window = Window(window.stride, window.pad, (random.choice([1, 2]), 2))
        picture = [size + window.reach(axis, taps[axis]) - taps[axis] for axis, size in enumerate(picture)]
    weight = torch.randn(groups * outputs, *taps, inputs)
    if weight.numel() * math.prod(picture) > _MOST_PRODUCTS:
        return _convolution(depthwise)
    layer = convolution.Conv(weight, torch.randn(len(weight)), None, window, groups)
    return layer.on(_tensor(1, *picture, groups * inputs))


def _linear() -> Node:
    weight = torch.randn(_channels(), 1, 1, _channels(1024))
    layer = convolution.Linear(weight, torch.randn(len(weight)), (weight.abs().max() / 127).expand(len(weight)))
    return layer.on(_tensor(_size(16), weight.shape[3]))


def _matmul() -> Node:
    batch, depth = _size(4), _channels(128)
    y = _tensor(batch, depth, _channels(64))
    y = y.twin((), plan=TensorPlan(QParams("int8", y.qparams.scale, random.choice([0, 5]))))
    return MatMul().on(_tensor(batch, _size(32), depth), y)


def _pool() -> Node:
    taps, window, picture = _windows()
    return random.choice([pooling.MaxPool, pooling.AvgPool])(taps, window).on(_tensor(1, *picture, _channels(128)))


def _binary() -> Node:
    shape = _shape(random.randint(1, 4))
    other = random.choice([shape, [random.choice([1, size]) for size in shape]])
    kind = random.choice([arithmetic.Add, arithmetic.Mul, arithmetic.Maximum, arithmetic.Div])
    return kind().on(_tensor(*shape), _tensor(*other))


def _on_axis() -> Node:
    x = _tensor(*_shape(random.randint(2, 6)))
    axis, perm = random.randrange(x.rank), tuple(random.sample(range(x.rank), x.rank))
    if random.random() < 0.2:
        other = _tensor(*x.shape[:axis], _size(x.shape[axis]), *x.shape[axis + 1 :])
        return movement.Concat(axis).on(x, *[other] * _size(3))
    ops = [Permute(perm)] * 4 + [Softmax(axis), movement.Pad(axis, _size(3) - 1, _size(3)), reductions.Sum((axis,))]
    return random.choice(ops).on(x)


def _odd_picture(reaches: Sequence[int], channels: int) -> Node:
    """Often one row, or several pictures, or no larger than a window."""
    sizes = [reach + _size(16) - 1 for reach in reaches]
    sizes[0] = random.choice([reaches[0], sizes[0]])
    return _tensor(random.choice([1, 1, 1, 2, 3]), *sizes, channels)


def _pair(*choices: int) -> tuple[int, ...]:
    return tuple(random.choices(choices, k=2))


def _odd_convolution(depthwise: bool) -> Node:
    taps, pads = _pair(1, 1, 1, 2, 3, 3, 4, 5, 7), random.choices([0, 0, 0, 1, 1, 2, 3, 6], k=4)
    pads[:2] = random.choice([pads[:2], [0, 0], pads[:1] * 2])
    window = Window(_pair(1, 1, 2, 2, 3, 4, 5), tuple(pads), _pair(1, 1, 1, 1, 2, 3))
    groups, inputs, outputs = random.choice([1, 1, 1, 2, 3]), _channels(40), _channels(24)
    if depthwise:
        groups, inputs, outputs = _channels(160), 1, random.choice([1, 1, 1, 2, 3, 4, 8])
    reaches = [max(window.reach(axis, taps[axis]) - sum(pads[2 * axis : 2 * axis + 2]), 1) for axis in (0, 1)]
    weight = torch.randn(groups * outputs, *taps, inputs)
    layer = convolution.Conv(weight, torch.randn(len(weight)), None, window, groups)
    return layer.on(_odd_picture(reaches, groups * inputs))


def _transposed_convolution() -> Node:
    weight, crops = torch.randn(_channels(8), *_pair(1, 2, 3, 4, 5), _channels(24)), random.choices([-1, 0, 1, 2], k=4)
    layer = convolution.ConvTranspose(weight, torch.randn(len(weight)), None, Window(_pair(1, 2, 2, 3), tuple(crops)))
    return layer.on(_odd_picture((5, 5), weight.shape[3]))


def _odd_pool() -> Node:
    taps, stride, ceil_mode = _pair(1, 2, 2, 3, 3, 4, 5, 8), _pair(1, 2, 3, 4), random.random() < 0.5
    pads = [random.randint(0, each // 2) for each in taps]
    x = _odd_picture([max(each - 2 * pad, 1) for each, pad in zip(taps, pads, strict=True)], _channels(40))
    axes = [pooling.Axis(*each, 1, ceil_mode) for each in zip(x.shape[1:3], taps, stride, pads, strict=True)]
    window = Window(stride, tuple(amount for axis in axes for amount in (axis.pad, axis.after)))
    return random.choice([pooling.MaxPool, pooling.AvgPool])(taps, window).on(x)


def _odd_binary() -> Node:
    shape = _shape(random.randint(1, 4))
    shapes = [shape, random.choice([shape, [1] * (len(shape) - 1) + shape[-1:]])]
    kind = random.choice([arithmetic.Sub, arithmetic.Mul, arithmetic.Div, arithmetic.Minimum])
    return kind().on(*(_tensor(*each) for each in random.sample(shapes, 2)))


def _flat_binary() -> Node:
    length = random.randint(1, 3000)
    return random.choice([arithmetic.Maximum, arithmetic.Minimum])().on(_tensor(length), _tensor(length))


def _deep_permute() -> Node:
    x = _tensor(*(random.randint(2, 5) for _ in range(random.randint(4, 6))))
    return Permute(tuple(random.sample(range(x.rank), x.rank))).on(x)


def _unary() -> Node:
    """Some have one axis that is nearly as long as 16 bits can count."""
    shape = random.choice([_shape(random.randint(1, 5))] * 9 + [random.sample([_size(3), _size(60_000)], 2)])
    x, axis = _tensor(*shape), random.randrange(len(shape))
    extremes = [reductions.ReduceMinMax((axis,), largest) for largest in (True, False)]
    return random.choice(
        [Table(torch.tanh, "tanh"), Softmax(axis), reductions.Sum((axis,), 1 / shape[axis]), *extremes]
    ).on(x)


_MAKERS: list[Callable[[], Node]] = [
    *(
        functools.partial(make, depthwise)
        for make in (_convolution, _odd_convolution)
        for depthwise in (False, True) * 2
    ),
    *(_transposed_convolution, _linear, _matmul, _pool, _odd_pool),
    *(_binary, _odd_binary, _flat_binary, _on_axis, _deep_permute, _unary),
]


def _plain_call(emitter: Emitter) -> None:
    """Those that no substitution makes."""
    x, dtype = Tensor("int8", tuple(_shape(random.randint(1, 4)))), random.choice(["int8", "int16"])
    axis, step = random.randrange(len(x.shape)), random.choice([1, 1, 2])
    count, qparams = _size(-(-x.shape[axis] // step)), [0.05, 0, *QParams(dtype).limits, SCALAR_TYPES[dtype][0]]
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    emitter.call("aten::slice_copy.Tensor_out", [x, axis, 0, (count - 1) * step + 1, step], "int8", shape)
    emitter.copy(x, "int8")
    reals, codes, restored = (Tensor(each, x.shape) for each in ("float32", dtype, "float32"))
    emitter.method.steps += [Quantize(reals, *qparams, codes), Dequantize(codes, *qparams, restored)]


def random_layers(count: int) -> Iterator[Node]:
    random.seed(0)
    torch.manual_seed(0)
    for _ in range(count):
        node = random.choice(_MAKERS)()
        if node.size <= _MOST_ELEMENTS and node.example.isfinite().all():
            yield _calibrated(node)


def random_calls(core: Core, layers: int) -> Iterator[Call]:
    for node in random_layers(layers):
        emitter = Emitter()
        with contextlib.suppress(Refusal):
            substitute(_EveryForm(emitter, core), node, [Tensor("int8", x.shape) for x in node.inputs])
        _plain_call(emitter)
        yield from emitter.method.steps
