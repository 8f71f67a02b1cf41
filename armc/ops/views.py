"""Operators that cost nothing anywhere: copies, reshapes, and constants made in another tensor's likeness."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from armc.core.errors import Untraceable
from armc.ir.graph import Lowering, Node, Scaling, Shape, node_of, tensor_of
from armc.ir.interfaces import ChannelWise
from armc.ops.registry import converts, declare
from armc.tosa import build
from armc.tosa.dialect import Value

aten = torch.ops.aten


@dataclass(frozen=True)
class Reshape(ChannelWise):
    shape: Shape
    scaling, moves_data, is_view = Scaling.PICK, True, True

    def evaluate(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape)

    def commutes_with_channel_scales(self, node: Node) -> bool:
        return node.shape[-1:] == node.inputs[0].shape[-1:]

    def with_channels(self, kept: Tensor) -> Self:
        return replace(self, shape=(*self.shape[:-1], len(kept)))

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        return build.reshape(x, self.shape)


def reshaped(x: Node, shape: Sequence[int]) -> Node:
    if isinstance(x.op, Reshape) and not x.has_hints and not x.tie:
        x = x.inputs[0]
    return x if x.shape == tuple(shape) else Reshape(tuple(shape)).on(x)


def blank(x: Tensor) -> Tensor:
    """A plain tensor of the same shape and type that holds no memory."""
    return torch.zeros((), dtype=x.dtype).expand(x.shape)


@converts(
    "clone alias detach contiguous lift_fresh_copy alias_copy detach_copy resolve_conj resolve_neg positive",
    is_direct=True,
)
def identity(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return tensor_of(node_of(x))


@converts(
    "dropout feature_dropout alpha_dropout feature_alpha_dropout", "in eval mode, where it does nothing", is_direct=True
)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise Untraceable("dropout is active, so the model is random: pass training=self.training, and use eval()")
    return identity(x)


@converts("view reshape _unsafe_view view_copy", is_direct=True)
def reshape(x: Tensor, shape: Sequence[int]) -> Any:
    if isinstance(shape, torch.dtype):
        return NotImplemented
    return tensor_of(reshaped(node_of(x), blank(x).reshape(shape).shape))


@converts("squeeze squeeze_copy", is_direct=True)
def squeeze(x: Tensor, *dims: Any) -> Tensor:
    return x.reshape(blank(x).squeeze(*dims).shape)


@converts("unsqueeze unsqueeze_copy", is_direct=True)
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return x.reshape(blank(x).unsqueeze(dim).shape)


def _register_factory(name: str, stand_in: str) -> None:
    @converts(name, is_direct=True)
    def factory(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(aten, stand_in)(blank(x), *args, **kwargs)


for _name in ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"):
    _register_factory(_name, _name)
_register_factory("empty_like", "zeros_like")
_register_factory("new_empty", "new_zeros")
_register_factory("zero", "zeros_like")

declare("flatten unflatten view_as reshape_as ravel atleast_1d atleast_2d atleast_3d", __name__)
