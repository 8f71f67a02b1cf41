"""`as_strided` reads a tensor's storage. armc's tensors have none, so the exported strides say what it holds."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from armc.core.errors import Untraceable

_READERS = (torch.ops.aten.as_strided.default, torch.ops.aten.as_strided_copy.default)


def reads_storage(node: fx.Node) -> bool:
    return node.target in _READERS


def _owner(node: fx.Node) -> fx.Node:
    """The tensor whose storage this one views."""
    source = node.args[0] if node.args else None
    if node.target is operator.getitem and isinstance(source, fx.Node):
        source = source.args[0]
    value = source.meta.get("val") if isinstance(source, fx.Node) else None
    is_view = isinstance(value, Tensor) and value.untyped_storage() is node.meta["val"].untyped_storage()
    return _owner(source) if is_view and isinstance(source, fx.Node) else node


def on_storage(node: fx.Node, values: Mapping[fx.Node, Any]) -> tuple[Any, ...]:
    """The arguments of the same call on the storage itself, as a flat tensor."""
    named = dict(zip(("self", "size", "stride", "storage_offset"), node.args, strict=False)) | node.kwargs
    view: Any = named["self"]
    owner = _owner(view)
    layout = owner.meta["val"]
    order = sorted(range(layout.dim()), key=lambda axis: -layout.stride(axis))
    start = view.meta["val"].storage_offset() if named.get("storage_offset") is None else named["storage_offset"]
    if not layout.permute(order).is_contiguous() or start < layout.storage_offset():
        raise Untraceable("it reads memory that is no part of its operand: call contiguous() first")
    return values[owner].permute(order).flatten(), named["size"], named["stride"], start - layout.storage_offset()
