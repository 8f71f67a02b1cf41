"""Every private name of torch's that armc uses. The exact pin makes them tolerable, and an upgrade starts here."""

import contextlib
import functools
import importlib
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDispatchMode", "pytree"]

TRACED_ROOT = re.compile(r"^(L\['self'\]\.?)?(_export_root\.?)?")  # what a strict export puts before a module's path
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
wrapper_subclass = torch.Tensor._make_wrapper_subclass


def schema(func: OpOverload) -> torch.FunctionSchema:
    return func._schema


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """Writing to it runs no hook."""
    return module._buffers


def is_composite(func: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"))


def decompositions(func: OpOverload) -> Iterator[Callable[..., Any]]:
    from torch._decomp import decomposition_table

    if is_composite(func):
        yield functools.partial(func._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    if func in decomposition_table:
        yield decomposition_table[func]


def call_explicit_kernel(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def load_quantized_operators() -> None:
    """A saved quantized model names them."""
    importlib.import_module("torch.ao.quantization.fx._decomposed")


def load_export() -> None:
    """What `torch.export.export` would import on its first call."""
    importlib.import_module("torch.export._trace")


def recording_frames(
    chosen: Callable[[traceback.StackSummary], traceback.StackSummary],
) -> contextlib.AbstractContextManager[object]:
    """While it lasts, a traced node's stack trace holds the frames that `chosen` gives."""
    return mock.patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", lambda _, stack: chosen(stack))


@contextlib.contextmanager
def plain_transformers() -> Iterator[None]:
    """nn.Transformer's shortcuts zero the padded rows, and read the mask's values, which a trace cannot."""
    with (
        mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
        mock.patch.object(nn.modules.transformer, "_detect_is_causal_mask", lambda _, hint=None, *__: hint is True),
    ):
        yield
