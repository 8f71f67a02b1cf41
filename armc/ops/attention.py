"""Scaled dot-product attention."""

import math

import torch
from torch import Tensor

from armc.ir.graph import Traced, tensor_of
from armc.ops.movement import Expand
from armc.ops.registry import converts
from armc.ops.views import Reshape


@converts("scaled_dot_product_attention", "boolean, additive and causal masks; grouped queries")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    keys, values = _before_repeats(key), _before_repeats(value)
    if keys is not None and values is not None and _can_group(query, keys, values, attn_mask):
        key, value, enable_gqa = keys, values, True
    if enable_gqa and _can_group(query, key, value, attn_mask):
        # The heads that share a key become more rows of one head, so no key or value is copied.
        times, rows = query.shape[1] // key.shape[1], query.shape[2]
        mask = torch.ones(rows, key.shape[2], dtype=torch.bool).tril() if is_causal else attn_mask
        if mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
            mask = torch.cat([mask] * times, -2)
        grouped = query.reshape(*key.shape[:2], times * rows, -1)
        return attention(grouped, key, value, mask, dropout_p, scale=scale).reshape(*query.shape[:3], -1)
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    if mask is None or (not isinstance(mask, Traced) and bool((mask if mask.dtype == torch.bool else mask == 0).all())):
        return torch.dropout(scores.softmax(-1), dropout_p, True) @ value
    # A finite stand-in for minus infinity keeps NaN out of the rows that see nothing. PyTorch gives zeros there.
    lowest = torch.finfo(torch.float32).min
    if mask.dtype == torch.bool:
        sees, mask = mask.any(-1, keepdim=True), torch.where(mask, 0.0, lowest)
    else:
        sees = torch.tensor(True) if isinstance(mask, Traced) else (mask > -math.inf).any(-1, keepdim=True)
        mask = mask.clamp(min=lowest)
    result = torch.dropout((scores + mask).softmax(-1), dropout_p, True) @ value
    return result if not isinstance(sees, Traced) and bool(sees.all()) else result * sees


def _before_repeats(x: Tensor) -> Tensor | None:
    """The keys or values of which `x` repeats each head, in the way that transformers spells it."""
    if not isinstance(x, Traced) or x.dim() != 4 or not isinstance(x.node.op, Reshape):
        return None
    (repeated,) = x.node.inputs
    if not isinstance(repeated.op, Expand) or repeated.rank != 5:
        return None
    batch, heads, times, *rest = repeated.shape
    (source,) = repeated.inputs
    is_repeat = source.shape == (batch, heads, 1, *rest) and x.shape == (batch, heads * times, *rest)
    return tensor_of(source).squeeze(2) if is_repeat else None


def _can_group(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    is_same_for_all_heads = mask is None or mask.dim() < 3 or mask.shape[-3] == 1
    is_plain = query.dim() == key.dim() == 4 and key.shape[:2] == value.shape[:2] and len(query) == len(key)
    return is_plain and is_same_for_all_heads and query.shape[1] > key.shape[1]
