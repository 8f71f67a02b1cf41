"""Refuses a tensor that is past the limit before PyTorch allocates it."""

import math
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from armc.core.dag import Origin
from armc.core.sources import frames_of, user_line
from armc.core.torch_private import HigherOrderOperator, OpOverload, TorchDispatchMode, pytree
from armc.options import MAX_TENSOR_ELEMENTS, check_size


class SizeGuard(TorchDispatchMode):
    """While it lasts, each operator runs on the meta device first."""

    supports_higher_order_operators = True

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self.folder = folder

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # torch.cond compiles its branches

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, OpOverload) and not func.is_view:
            size = _largest_result(func, args, kwargs)
            if size > MAX_TENSOR_ELEMENTS:
                frames = ((frame.filename, frame.lineno or 0) for frame in traceback.extract_stack())
                _refuse(func, user_line(frames, self.folder), size)
        if isinstance(func, HigherOrderOperator):  # torch leaves this mode for as long as a branch or a loop runs
            args = [self._guarded(each) if callable(each) else each for each in args]
        return func(*args, **kwargs)

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any) -> Any:
            with SizeGuard(self.folder):
                return function(*args)

        return guarded


def check_traced_sizes(module: fx.GraphModule, folder: Path | None) -> None:
    """The trace has the shapes in the branches that the example does not take, too."""
    for graph in (each.graph for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in (node for node in graph.nodes if isinstance(node.target, OpOverload)):
            value = node.meta.get("val")
            if isinstance(value, Tensor) and isinstance(value.numel(), int) and value.numel() > MAX_TENSOR_ELEMENTS:
                line = user_line(frames_of(node.meta.get("stack_trace") or ""), folder)
                _refuse(node.target, line, value.numel())


def _refuse(func: OpOverload, line: str, size: int) -> None:
    check_size(f"the result of {Origin(0, func.overloadpacket.__name__.strip('_'), source=line)}", size)


def _largest_result(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> int:
    try:
        if torch.Tag.pointwise in func.tags:
            return math.prod(np.broadcast_shapes(*(x.shape for x in pytree.tree_leaves(args) if isinstance(x, Tensor))))
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: torch.empty_like(x, device="meta"), (args, kwargs))
        results = func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
    except Exception:  # its shape depends on the data, or the real call will say what is wrong
        return 0
    return max((x.numel() for x in pytree.tree_leaves(results) if isinstance(x, Tensor)), default=0)
