"""The `cortex_m::` kernels whose Python references round otherwise than a core does."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_ONE = 2**31  # in Q0.31
_SUM_BITS = 12  # whole bits of a softmax's sum


def _away_from_zero(x: Tensor) -> Tensor:
    return x.sign() * (x.double().abs() + 0.5).floor()


def _average_pool(x: Tensor, taps: list[int], stride: list[int], padding: list[int], ceil: bool, *_: Any) -> Tensor:
    planes = x.permute(0, 3, 1, 2).double()
    return _away_from_zero(F.avg_pool2d(planes, taps, stride, padding, ceil, False)).permute(0, 2, 3, 1)


def _divide(x: Tensor, x_zero: int, y: Tensor, y_zero: int, out_zero: int, factor: float, out: Tensor) -> Tensor:
    quotients = ((x.float() - x_zero) / (y.float() - y_zero)).nan_to_num(0, 0, 0)
    return (_away_from_zero(quotients * factor) + out_zero).clamp(
        torch.iinfo(out.dtype).min, torch.iinfo(out.dtype).max
    )


def _product(a: Any, b: Any) -> np.ndarray:
    return np.asarray((a * b + _ONE // 2) >> 31)


def _halved(x: np.ndarray, times: Any) -> np.ndarray:
    return np.asarray(np.sign(x) * ((np.abs(x) + (1 << times >> 1)) >> times))


def _exponential(x: np.ndarray) -> np.ndarray:
    """From Q5.26 to Q0.31: a Taylor series within a quarter, times a factor for each higher bit."""
    within = x % 2**24 - 2**24
    t = (within << 5) + _ONE // 8
    square = _product(t, t)
    higher = _product(_halved(_product(square, square), 2) + _product(square, t), round(_ONE / 3))
    centre = round(_ONE * math.exp(-1 / 8))
    result = centre + _product(centre, t + _halved(higher + square, 1))
    for bit in range(7):
        factor = round(_ONE * math.exp(-(2.0**bit) / 4))
        result = np.where((within - x) >> (24 + bit) & 1, _product(result, factor), result)
    return np.where(x == 0, _ONE - 1, result)


def _reciprocal(x: np.ndarray) -> np.ndarray:
    """Of a Q1.31 number from 1 to 2, in Q0.31, by three of Newton's steps in Q2.29."""
    half = x // 2
    guess = round(2**29 * 48 / 17) + _product(half, round(2**29 * -32 / 17))
    for _ in range(3):
        guess = guess + 4 * _product(guess, 2**29 - _product(half, guess))
    return np.asarray(np.minimum(2 * guess, _ONE - 1))


def _softmax(x: Tensor, axis: int, _: int, zero: int, multiplier: int, shift: int, least: int, out: Tensor) -> Tensor:
    differences = (x.long() - x.amax(axis, keepdim=True)).numpy()
    by_difference = np.arange(0, -256, -1)
    table = _exponential(_product(np.maximum(by_difference, least) << shift, multiplier)) * (by_difference >= least)
    exponentials = table[-differences]
    sums = _halved(exponentials, _SUM_BITS).sum(axis, keepdims=True)
    bits = np.frexp(sums)[1].astype(np.int64)
    shares = _product(_reciprocal(sums << (32 - bits)), exponentials)
    return torch.from_numpy(_halved(shares, bits + _SUM_BITS - 9) + zero).clamp(-128, 127)


EXACT_KERNELS: dict[str, Callable[..., Tensor]] = {
    "cortex_m::quantized_avg_pool2d_nhwc.out": _average_pool,
    "cortex_m::quantized_div.out": _divide,
    "cortex_m::softmax.out": _softmax,
}
