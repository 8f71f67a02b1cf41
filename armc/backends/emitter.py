"""Appends kernel calls to a method."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from armc.core.torch_private import OpOverload, schema
from armc.kernels import Portable
from armc.ops.portable import kernel_for
from armc.schedule import SCALAR_TYPES, Schedule, Tensor
from armc.schedule.tensors import OptionalTensors


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def constant(values: np.ndarray | torch.Tensor) -> Tensor:
    return Tensor.constant(values.numpy() if isinstance(values, torch.Tensor) else values)


class Emitter:
    def __init__(self) -> None:
        self.method = Schedule("forward")

    def call(self, kernel: str, args: Sequence[Any], dtype: str, shape: Sequence[int]) -> Tensor:
        """Of a portable kernel. The result comes twice: as the `out` argument, and as the return value."""
        result = Tensor(dtype, tuple(shape))
        self.method.steps.append(Portable(kernel, [*args, result, result]))
        return result

    def copy(self, x: Tensor, dtype: str) -> Tensor:
        return self.copy_into(x, Tensor(dtype, x.shape))

    def copy_into(self, x: Tensor, result: Tensor) -> Tensor:
        kernel = "_clone_dim_order" if result.dtype == x.dtype else "_to_dim_order_copy"
        args = [x, False, list(range(len(x.shape))), result, result]
        self.method.steps.append(Portable(f"dim_order_ops::{kernel}.out", args))
        return result

    def portable(
        self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Tensor]
    ) -> None:
        """A functional ATen call, as its out variant."""
        kernel = kernel_for(func)
        assert kernel
        given = {**dict(zip((formal.name for formal in schema(func).arguments), args, strict=False)), **kwargs}
        formals = schema(kernel).arguments
        like = next((arg for arg in args if isinstance(arg, Tensor)), results[0])
        values = [_value(given.get(f.name, f.default_value), str(f.real_type), like) for f in formals if not f.is_out]
        as_list = any(formal.is_out and "List" in str(formal.type) for formal in formals)
        outs = [list(results)] if as_list else list(results)
        returned = results[0] if len(results) == 1 and not as_list else list(results)
        self.method.steps.append(Portable(kernel.name(), [*values, *outs, returned]))


def _value(value: Any, kind: str, like: Tensor) -> Any:
    if isinstance(value, torch.dtype):
        return SCALAR_TYPES[dtype_name(value)][0]
    if "MemoryFormat" in kind:
        return None
    if kind == "Tensor" and not isinstance(value, Tensor):
        keeps_type = like.dtype == "float32" or (type(value) is int and like.dtype != "bool")
        return constant(np.array(value, like.dtype if keeps_type else {float: "float32"}.get(type(value))))
    if "List[Optional[Tensor]]" in kind:
        return OptionalTensors(value)
    if "List[int]" in kind and isinstance(value, int):
        return [value]
    if "float" in kind and value is not None:
        return [float(each) for each in value] if isinstance(value, Sequence) else float(value)
    return list(value) if isinstance(value, (list, tuple)) else value
