"""What FlashAttention's two dialects share: its layouts, and its ways to give options."""

from typing import Any

import torch
from torch import Tensor

from atomattn import attention, checks, varlen_attention


def dense(q: Tensor, k: Tensor, v: Tensor, with_lse: bool, **options: Any) -> tuple[Tensor, Any]:
    """Attention on [B, S, H, D] tensors. Returns the output, and the LSE if it is asked for."""
    if not (isinstance(q, Tensor) and q.dim() == 4):
        checks.tensor("q", q, "batch", "length", "heads", "head_size")
    result = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), return_lse=with_lse, **options)
    out, lse = result if isinstance(result, tuple) else (result, None)
    # Callers merge the last two dimensions with `view`, whatever the layout of q was.
    return out.transpose(1, 2).contiguous(), lse


def packed(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, with_lse: bool, **options: Any
) -> tuple[Tensor, Any]:
    result = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, return_lse=with_lse, **options)
    out, lse = result if isinstance(result, tuple) else (result, None)
    return out.contiguous(), lse


def unstack(name: str, stacked: Tensor, count: int, *leading: str) -> tuple[Tensor, ...]:
    if checks.tensor(name, stacked, *leading, str(count), "heads", "head_size").shape[-3] != count:
        raise ValueError(f"{name} must stack {count} tensors before its heads, not {stacked.shape[-3]}")
    return stacked.unbind(-3)


def used_parts(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, seqused_q: Tensor | None, seqused_k: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Offsets that cut each sequence in three: its used part, its spare queries alone, and its spare keys alone."""
    if seqused_q is None and seqused_k is None:
        return cu_seqlens_q, cu_seqlens_k
    q_ends, k_ends = _used_ends("seqused_q", cu_seqlens_q, seqused_q), _used_ends("seqused_k", cu_seqlens_k, seqused_k)
    q_cuts = torch.stack([q_ends, cu_seqlens_q[1:], cu_seqlens_q[1:]], 1)
    k_cuts = torch.stack([k_ends, k_ends, cu_seqlens_k[1:]], 1)
    return torch.cat([cu_seqlens_q[:1], q_cuts.flatten()]), torch.cat([cu_seqlens_k[:1], k_cuts.flatten()])


def _used_ends(name: str, offsets: Tensor, used: Tensor | None) -> Tensor:
    if used is None:
        return offsets[1:]
    if checks.integers(name, used, "batch", device=offsets.device).shape[0] != offsets.shape[0] - 1:
        raise ValueError(f"{name} must have an entry for each of {offsets.shape[0] - 1} sequences, not {used.shape[0]}")
    return torch.clamp(offsets[:-1] + used, offsets[:-1], offsets[1:])


def by_head(name: str, values: Tensor | None) -> Tensor | None:
    """The one row of a [B, H] tensor that repeats it. Rows in memory of their own cannot be compared without a wait."""
    if not isinstance(values, Tensor) or values.dim() != 2:
        return values
    if values.shape[0] != 1 and values.stride(0) != 0:
        raise ValueError(f"{name} must be the same for every request: pass [heads], or expand that to [batch, heads]")
    return values[0]
