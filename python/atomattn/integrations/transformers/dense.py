"""One layer's attention in a forward pass or in `generate`."""

from typing import Any

import torch
from torch import Tensor

from atomattn import attention, varlen_attention
from atomattn.integrations.transformers.masks import CausalMask
from atomattn.integrations.transformers.models import refuse_unsupported, written_for


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | CausalMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] tensors and returns [B, Sq, H, Dv]. As in eager attention, the mask decides the window."""
    refuse_unsupported(others)
    mask, causal, offset, window = attention_mask, False, 0, None
    if isinstance(mask, CausalMask):
        if cu_seq_lens_q is None:
            cu_seq_lens_q = cu_seq_lens_k = mask.documents
        causal, offset, window = True, mask.offset, None if mask.window is None else (mask.window - 1, 0)
        mask = None if mask.padding is None else mask.padding.to(query.device)
    elif mask is None and query.shape[2] > 1:
        is_marked = getattr(module, "is_causal", True) if is_causal is None else is_causal
        causal = bool(is_marked) and written_for(type(getattr(module, "config", None))) != "eager"
    if position_bias is not None:
        mask = _biased(mask, position_bias)

    options: Any = {
        "causal": causal,
        "window": window,
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout_p": dropout,
        "deterministic": bool(others.get("deterministic")),
    }
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        offsets = cu_seq_lens_q.to(query.device), cu_seq_lens_k.to(query.device)
        if mask is None:
            q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
            out = varlen_attention(q, k, v, *offsets, **options).contiguous()
            return out.view(query.shape[0], query.shape[2], *out.shape[1:]), None
        mask = _within_documents(mask, query, key, *offsets)
    return attention(query, key, value, causal_offset=offset, mask=mask, **options).transpose(1, 2).contiguous(), None


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _within_documents(mask: Tensor, query: Tensor, key: Tensor, offsets_q: Tensor, offsets_k: Tensor) -> Tensor:
    """The mask, hiding other documents' keys too."""

    def documents(x: Tensor, offsets: Tensor) -> Tensor:
        tokens = torch.arange(x.shape[0] * x.shape[2], device=x.device).view(x.shape[0], 1, -1)
        return torch.bucketize(tokens, offsets, right=True)

    same = documents(query, offsets_q)[..., None] == documents(key, offsets_k)[..., None, :]
    return mask & same if mask.dtype == torch.bool else _biased(same, mask)
