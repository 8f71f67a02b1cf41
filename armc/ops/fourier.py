"""Fourier transforms, short-time ones too: one dense product, or two small ones where that is cheaper."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import Refusal, Untraceable
from armc.core.qparams import QParams
from armc.ir.graph import Lowering, Node, Op, Scaling, Traced, node_of, wide
from armc.ops.arithmetic import Add, Affine, Mul, Sub
from armc.ops.complex_pairs import pair, parts
from armc.ops.convolution import Conv, dense
from armc.ops.convolution_forms import convolution
from armc.ops.kernels import ConvParams
from armc.ops.registry import converts, converts_complex, declare
from armc.ops.transposes import transpose
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.dialect import Value

MAX_POINTS = 4096
_LIMITS = f"up to {MAX_POINTS:,} points"
_SMALLEST_FACTORED = 64
_RADICES = (8, 16, 32)
_FINER = 8  # times the resolution of int8 weights


def _as_real(matrix: np.ndarray, inputs: int, outputs: int) -> np.ndarray:
    """A complex [..., out, in] matrix for vectors that hold their real parts and then, if 2, their imaginary ones."""
    rows = [[matrix.real, -matrix.imag][:inputs], [matrix.imag, matrix.real][:inputs]]
    return np.block(rows[:outputs])


@dataclass(frozen=True, eq=False)
class Fourier(Op):
    """result[k] = sum(x[n] * window[n] * exp(sign * 2 pi i * n * k / points)), for k < count, over the last axis.

    That axis holds the real parts, and then any imaginary ones.
    """

    points: int
    sign: int
    window: np.ndarray
    count: int
    input_parts: int
    output_parts: int

    def _turns(self, products: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(self.sign * 2j * np.pi / self.points * (products % self.points)))

    @functools.cached_property
    def matrix(self) -> np.ndarray:
        turns = self._turns(np.outer(np.arange(self.count), np.arange(len(self.window))))
        return _as_real(turns * self.window, self.input_parts, self.output_parts).astype(np.float32)

    def evaluate(self, x: Tensor) -> Tensor:
        return F.linear(x, torch.from_numpy(self.matrix))

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        if x.dtype == "int16" and not ctx.target.has_int16:
            raise Refusal(f"it needs 16 bits, and {ctx.target.name} has 8")
        forms: dict[str, Form] = {"dense Fourier transform": lambda x: self._dense(ctx, x, node.qparams)}
        if self.points >= _SMALLEST_FACTORED and x.dtype == "int16":
            for radix in sorted({build.largest_factor(self.points, limit) for limit in _RADICES} - {1, 2}):
                if 2 * self.points >= radix**2:
                    form = functools.partial(self._factored, ctx, out=node.qparams, radix=radix)
                    forms[f"factored Fourier transform, {radix}"] = form
        return build.reshape(ctx.choose(forms, build.reshape(x, (-1, x.shape[-1]))), node.shape)

    def _dense(self, ctx: Lowering, x: Value, out: QParams) -> Value:
        """Each weight makes up for the rounding of the one before, so that loud low tones leak less into other bins."""
        if out.is_float:
            return dense(ctx, x, ConvParams.exact(self.matrix[:, None, None], 1, out))
        scales = np.maximum(np.abs(self.matrix).max(1), np.abs(self.matrix).max() / 256).astype(np.float64) / 126
        codes = np.diff(np.rint(np.cumsum(self.matrix / scales[:, None], 1)), prepend=0)
        return dense(ctx, x, ConvParams(codes[:, None, None], scales, np.zeros(len(scales)), out))

    def _factored(self, ctx: Lowering, x: Value, out: QParams, radix: int) -> Value:
        """Cooley and Tukey's, once: every radix-th sample makes a short transform, and a second one joins those.

        The window and the twiddle factors go into the weights of the first.
        """
        rows, length, blocks = x.shape[0], self.points // radix, -(-len(self.window) // radix)
        padding, joined = blocks * radix - len(self.window), -(-self.count // length)
        samples = np.arange(blocks * radix).reshape(blocks, radix).T[:, None]
        first = self._turns(samples * np.arange(length)[:, None]) * np.pad(self.window, (0, padding))[samples]
        first = _as_real(first, self.input_parts, 2).reshape(2 * self.points, -1)
        second = _as_real(self._turns(np.outer(np.arange(joined), np.arange(radix)) * length), 2, self.output_parts)
        second = second.reshape(-1, 2, radix).swapaxes(1, 2).reshape(-1, 2 * radix)

        reach = np.abs(first).sum(1).max() * x.qparams.bounds[1]
        if self.count > self.points // 2 and self.output_parts == 2:  # then each is a mean of some results
            reach = min(reach, math.sqrt(2) * max(map(abs, out.bounds)))
        x = build.pad(build.reshape(x, (rows, self.input_parts, -1)), 2, 0, padding)
        x = transpose(ctx, build.reshape(x, (rows, -1, radix)), (0, 2, 1))
        x = _finely_weighted(ctx, x, first, QParams.covering(-reach, reach, "int16"))
        x = dense(ctx, transpose(ctx, build.reshape(x, (rows, 2 * radix, length)), (0, 2, 1)), _best_fit(second, out))
        bins = build.reshape(transpose(ctx, x, (0, 2, 1)), (rows, self.output_parts, -1))
        return build.narrow(bins, 2, 0, self.count)


def _finely_weighted(ctx: Lowering, x: Value, weight: np.ndarray, out: QParams) -> Value:
    """A layer for each group of x [rows, groups, depth]. A quieter copy of x takes what int8 weights leave out."""
    step, groups = np.abs(weight).max() / 127, x.shape[1]
    coarse = np.rint(weight / step)
    codes = np.concatenate([coarse, np.rint((weight / step - coarse) * _FINER)], 1)
    both = build.concat([x, build.times_one(x, 1 / _FINER, x.qparams)], 2)
    kernel = ConvParams.exact(codes[:, None, None], step, out, groups=groups)
    return convolution(ctx, build.as_rows(both, groups * codes.shape[1]), kernel)


def _best_fit(weight: np.ndarray, out: QParams) -> ConvParams:
    """A short transform has few different weights, and some step fits them all closely."""
    steps = 1 / np.arange(64, 127.01, 0.125)
    step = min(steps, key=lambda step: np.square(np.rint(weight / step) * step - weight).sum())
    return ConvParams.exact(np.rint(weight / step)[:, None, None], step, out)


def _wide_signal(x: Tensor) -> Tensor:
    """Quiet sound needs 16 bits from the microphone on: through framing, gains, masks and filters of one channel."""
    stack, done = [node_of(x)], set[Node]()
    while stack:
        node = stack.pop()
        if node not in done and node.is_float and not node.is_constant:
            done.add(node.hinted(min_bits=16))
            is_filter = isinstance(node.op, Conv) and len(node.op.weight) == node.inputs[0].shape[-1] == 1
            is_linear = is_filter or isinstance(node.op, (Add, Sub, Mul, Affine))
            stack += node.inputs if is_linear else node.op.carried(node)
    return x


def _transform(x: Tensor, points: int, sign: int, window: Tensor, count: int, *, real: bool = False) -> Tensor:
    """Along the last axis, which is as long as the window."""
    if points > MAX_POINTS:
        raise Untraceable(f"it transforms {points:,} points, and armc takes {MAX_POINTS:,} at the most")
    given = parts(x) if x.is_complex() else [x.float()]
    op = Fourier(points, sign, window.double().numpy(), count, len(given), 1 if real else 2)
    result = wide(op(_wide_signal(torch.cat(list(given), -1))))
    return result if real else pair(*result.chunk(2, -1))


def _gain(points: int, normalization: int) -> float:
    return float(points ** (-normalization / 2))


def _to_real(z: Tensor, points: int, gain: float) -> Tensor:
    """Each bin but the first and the middle one also stands for its conjugate."""
    bins = torch.arange(min(z.shape[-1], points // 2 + 1))
    return _transform(z[..., : len(bins)], points, 1, gain * (1.0 + (2 * bins % points > 0)), points, real=True)


@converts_complex("_fft_c2c")
def complex_to_complex(_: Any, z: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    for dim in dims:
        points = z.shape[dim]
        window = torch.full([points], _gain(points, normalization))
        z = _transform(z.movedim(dim, -1), points, -1 if forward else 1, window, points).movedim(-1, dim)
    return z


@converts("_fft_r2c", is_direct=True)
def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    points = x.shape[dims[-1]]
    window, count = torch.full([points], _gain(points, normalization)), points // 2 + 1 if onesided else points
    z = _transform(x.movedim(dims[-1], -1), points, -1, window, count).movedim(-1, dims[-1])
    return complex_to_complex(None, z, dims[:-1], normalization, forward=True)


@converts_complex("_fft_c2r")
def complex_to_real(_: Any, z: Tensor, dims: Sequence[int], normalization: int, points: int) -> Tensor:
    z = complex_to_complex(None, z, dims[:-1], normalization, forward=False)
    return _to_real(z.movedim(dims[-1], -1), points, _gain(points, normalization)).movedim(-1, dims[-1])


def _window(window: Tensor | None, length: int | None, points: int) -> Tensor:
    if isinstance(window, Traced):
        raise Untraceable("its window is computed from the model's inputs: keep it in a buffer")
    window = torch.ones(length or points) if window is None else window.float()
    return F.pad(window, ((points - len(window)) // 2, (points - len(window) + 1) // 2))


@dataclass(frozen=True)
class Frames(Op):
    """As `unfold` on the last axis, from as few slices as a frame has hops."""

    size: int
    hop: int
    scaling, moves_data = Scaling.PICK, True

    def evaluate(self, x: Tensor) -> Tensor:
        return x.unfold(-1, self.size, self.hop)

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        count, hops, x = node.shape[-2], -(-self.size // self.hop), build.reshape(x, (-1, x.shape[-1]))
        length = (count + hops - 1) * self.hop
        if length != x.shape[1]:  # Vela copies a long row five times faster as a product
            zeros = (
                [build.constant(np.zeros((x.shape[0], length - x.shape[1])), x.qparams)] if length > x.shape[1] else []
            )
            x = build.concat([build.copied(build.narrow(x, 1, 0, min(length, x.shape[1]))), *zeros], 1)
        blocks = build.reshape(x, (x.shape[0], -1, self.hop))
        parts = (build.narrow(blocks, 1, n, count) for n in range(hops))
        columns = [build.narrow(part, 2, 0, min(self.size - n * self.hop, self.hop)) for n, part in enumerate(parts)]
        return build.reshape(build.concat(columns, 2), node.shape)


@converts("stft", _LIMITS, is_direct=True)
def stft(
    x: Tensor, points: int, hop: Any = None, length: Any = None, window: Any = None, *rest: Any, **named: Any
) -> Tensor:
    is_centring = len(rest) > 1 and isinstance(rest[1], str)  # torch.stft pads by itself, and calls the other overload
    names = ["normalized", "onesided", "return_complex"]
    options = dict(zip(["center", "pad_mode", *names] if is_centring else names, rest, strict=False)) | named
    if options.get("center"):
        x = F.pad(x.unsqueeze(-2), (points // 2, points // 2), options.get("pad_mode", "reflect")).squeeze(-2)
    window = _window(window, length, points) * _gain(points, bool(options.get("normalized")))
    onesided = not x.is_complex() and options.get("onesided") is not False
    framed = Frames(points, hop or points // 4)
    frames = pair(*map(framed, parts(x))) if x.is_complex() else framed(x)
    z = _transform(frames, points, -1, window, points // 2 + 1 if onesided else points).mT
    return torch.view_as_real(z) if options.get("return_complex") is False else z


converts_complex("stft")(lambda _, *args, **kwargs: stft(*args, **kwargs))


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """The sum of frames [..., count, size] that start a hop apart."""
    count, size = frames.shape[-2:]
    blocks = F.pad(frames, (0, -size % hop)).split(hop, -1)
    terms = (F.pad(block, (0, 0, n, len(blocks) - 1 - n)) for n, block in enumerate(blocks))
    return functools.reduce(lambda total, term: wide(total + term), terms).flatten(-2)[..., : (count - 1) * hop + size]


@converts_complex("istft")
def istft(
    _: Any,
    z: Tensor,
    points: int,
    hop: int | None = None,
    window_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    hop, window = hop or points // 4, _window(window, window_length, points)
    gain, start = _gain(points, 1 if normalized else 2), points // 2 if center else 0
    envelope = _overlapped(window.square().expand(z.shape[-1], -1), hop)
    kept = slice(start, start + length if length else len(envelope) - start)

    def signal(frames: Tensor) -> Tensor:
        samples = wide(_overlapped(wide(frames * window), hop)[..., kept] / envelope[kept])
        return F.pad(samples, (0, length - samples.shape[-1])) if length else samples

    if return_complex:
        return pair(*map(signal, parts(_transform(z.mT, points, 1, torch.full([points], gain), points))))
    return signal(_to_real(z.mT, points, gain))


declare("istft fft_fft fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2", __name__, _LIMITS)
