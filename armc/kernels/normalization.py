"""The portable kernels that normalize, in float.

Their results are quantized again, where the last bit can tip a code over, and a transformer has dozens. So the host
does layer and group norm with the very operations of the C, in the same order.
"""

import math
from typing import Any

import numpy as np

from armc.c.arrays import loops, number, operand, require_floats, result, use_math, use_product
from armc.c.code import Code
from armc.kernels.portable import portable
from armc.schedule import Tensor


def _normalized(
    groups: np.ndarray, weight: np.ndarray | None, bias: np.ndarray | None, epsilon: float
) -> list[np.ndarray]:
    """`groups` is [batch, group, channel, place]. Gives the result, the means and the reciprocal deviations."""
    count = np.float32(math.prod(groups.shape[2:]))

    def mean_of(values: np.ndarray) -> np.ndarray:
        in_order = values.reshape(*values.shape[:2], -1).cumsum(-1, np.float32)
        return np.asarray(in_order[..., -1, None, None] / count)

    means = mean_of(groups)
    deviations = groups - means
    factors = np.float32(1) / np.sqrt(mean_of(deviations * deviations) + np.float32(epsilon))
    out = deviations * factors
    if weight is not None:
        out = out * weight.reshape(*groups.shape[1:3], 1)
    if bias is not None:
        out = out + bias.reshape(*groups.shape[1:3], 1)
    return [out, means, factors]


def _normalize(
    c: Code,
    x: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *outs: Tensor,
) -> None:
    """`shape` is that of `_normalized`'s groups."""
    require_floats(x, weight, bias, *outs)
    use_math(c, "sqrtf")
    use_product(c)
    batch, groups, channels, places = shape
    source, out = operand(c, "x", x, shape), result(c, "out", outs[0], shape)
    means, factors = (
        result(c, name, each, shape[:2]) for name, each in zip(("means", "factors"), outs[1:], strict=True)
    )
    element, count = source["n", "g", "i", "j"], number(c, channels * places, "float32")
    value = f"product({element} - mean, factor)"
    if weight:
        value = f"product({value}, {operand(c, 'weight', weight, shape[1:3])['g', 'i']})"
    if bias:
        value += f" + {operand(c, 'bias', bias, shape[1:3])['g', 'i']}"
    within = {"i": channels, "j": places}
    with loops(c, {"n": batch, "g": groups}):
        c.add("float mean = 0.0f, squares = 0.0f, factor;")
        with loops(c, within):
            c.add(f"mean += {element};")
        c.add(f"mean /= {count};")
        with loops(c, within):
            c.add(f"squares += product({element} - mean, {element} - mean);")
        c.add(f"factor = 1.0f / sqrtf(squares / {count} + {number(c, epsilon, 'float32')});")
        with loops(c, within):
            c.add(f"{out['n', 'g', 'i', 'j']} = {value};")
        c.add(f"{means['n', 'g']} = mean;", f"{factors['n', 'g']} = factor;")


def _layer_shape(size: int, normalized_shape: list[int]) -> tuple[int, ...]:
    channels = math.prod(normalized_shape)
    return size // channels, 1, channels, 1


def _layer_norm_on_host(x: np.ndarray, normalized_shape: list[int], *rest: Any) -> list[np.ndarray]:
    return _normalized(x.reshape(_layer_shape(x.size, normalized_shape)), *rest[:3])


@portable("aten::native_layer_norm.out", reference=_layer_norm_on_host, is_in_place=True)
def _layer_norm(c: Code, x: Tensor, normalized_shape: list[int], *rest: Any) -> None:
    _normalize(c, x, _layer_shape(x.size, normalized_shape), *rest)


def _group_norm_on_host(x: np.ndarray, weight: np.ndarray | None, bias: np.ndarray | None, *rest: Any) -> Any:
    batch, channels, places, groups, epsilon = rest[:5]
    return _normalized(x.reshape(batch, groups, channels // groups, places), weight, bias, epsilon)


@portable("aten::native_group_norm.out", reference=_group_norm_on_host, is_in_place=True)
def _group_norm(c: Code, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> None:
    batch, channels, places, groups, epsilon, *outs = rest
    _normalize(c, x, (batch, groups, channels // groups, places), weight, bias, epsilon, *outs)


@portable("aten::_native_batch_norm_legit_no_training.out")
def _batch_norm(c: Code, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> None:
    mean, variance, _, epsilon, out, *_ = rest
    require_floats(x, weight, bias, mean, variance)
    use_math(c, "sqrtf")
    c.is_exact = False
    batch, channels, places = shape = x.around(1)

    def of_channel(name: str, tensor: Tensor | None, otherwise: str = "") -> str:
        return operand(c, name, tensor)["i"] if tensor else otherwise

    source = operand(c, "x", x, shape)
    target = result(c, "out", out, shape)
    deviation = f"sqrtf({of_channel('variance', variance)} + {number(c, epsilon, 'float32')})"
    factor, offset = f"{of_channel('weight', weight, '1.0f')} / {deviation}", of_channel("bias", bias, "0.0f")
    centred = f"{source['n', 'i', 'j']} - {of_channel('mean', mean)}"
    with loops(c, {"n": batch, "i": channels}):
        c.add(f"const float factor = {factor};")
        with loops(c, {"j": places}):
            c.add(f"{target['n', 'i', 'j']} = ({centred}) * factor + {offset};")
