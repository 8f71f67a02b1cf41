"""Refuses a tensor that is past the limit before PyTorch allocates it."""

import math
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.core.dag import Origin
from armc.core.sources import user_line
from armc.core.torch_private import OpOverload, TorchDispatchMode, pytree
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
        if (
            isinstance(func, OpOverload)
            and not func.is_view
            and (size := _largest_result(func, args, kwargs)) > MAX_TENSOR_ELEMENTS
        ):
            line = user_line(((x.filename, x.lineno or 0) for x in traceback.extract_stack()), self.folder)
            check_size(f"the result of {Origin(0, func.overloadpacket.__name__.strip('_'), source=line)}", size)
        return func(*args, **kwargs)


def _largest_result(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> int:
    try:
        if torch.Tag.pointwise in func.tags:
            return math.prod(np.broadcast_shapes(*(x.shape for x in pytree.tree_leaves(args) if isinstance(x, Tensor))))
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: torch.empty_like(x, device="meta"), (args, kwargs))
        results = func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
    except Exception:  # its shape depends on the data, or the real call will say what is wrong
        return 0
    return max((x.numel() for x in pytree.tree_leaves(results) if isinstance(x, Tensor)), default=0)
