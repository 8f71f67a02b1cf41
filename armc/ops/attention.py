"""Scaled dot-product attention."""

import math

import torch
from torch import Tensor

from armc.ir.graph import Traced
from armc.ops.registry import converts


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
