"""Plain attention: the one definition of what every backend computes.

Everything is computed in the inputs' dtype. Float64 inputs therefore give an oracle, and 16-bit inputs give the
error of ordinary PyTorch code, which is the yardstick for a kernel's error.
"""

import math
from typing import Literal, overload

import torch
from torch import Tensor

__all__ = ["attention", "attention_backward", "paged_attention"]

# Rows are taken in blocks of about this many scores, so that long sequences fit in memory.
_SCORES_PER_BLOCK = 1 << 27


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    causal_offset: int | None = ...,
    window: tuple[int, int] | None = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    causal_offset: int | None = ...,
    window: tuple[int, int] | None = ...,
    scale: float | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    causal_offset: int | None = None,
    window: tuple[int, int] | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of q [B,H,Sq,D] over k [B,Hk,Sk,D] and v [B,Hk,Sk,Dv].

    Row i has position p = i + causal_offset, and the offset defaults to Sk - Sq. `causal` keeps the keys j <= p.
    `window=(l, r)` keeps p - l <= j <= p + r, where -1 leaves a side open. The scale defaults to D ** -0.5.

    The LSE is [B,H,Sq], in float32 (float64 for float64 inputs). A row without keys has output 0 and LSE -inf.
    """
    batch, heads, num_rows, head_dim = q.shape
    num_keys = k.shape[2]
    offset = num_keys - num_rows if causal_offset is None else causal_offset
    scale = head_dim**-0.5 if scale is None else scale
    positions = torch.arange(num_rows, device=q.device) + offset
    block_rows = max(1, _SCORES_PER_BLOCK // max(1, batch * heads * num_keys))

    row_blocks = zip(torch.split(q, block_rows, 2), torch.split(positions, block_rows), strict=True)
    blocks = [
        _attend(q_block, k, v, _visible_keys(block_positions, num_keys, causal, window), scale)
        for q_block, block_positions in row_blocks
    ]
    out, lse = (torch.cat(parts, 2) for parts in zip(*blocks, strict=True))
    return (out, lse) if return_lse else out


def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grad_lse: Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    window: tuple[int, int] | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients (dq, dk, dv) of `attention`, given those of its output and, optionally, of its LSE."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    with torch.enable_grad():
        out, lse = attention(
            q, k, v, causal=causal, causal_offset=causal_offset, window=window, scale=scale, return_lse=True
        )
    grad_lse = torch.zeros_like(lse) if grad_lse is None else grad_lse
    dq, dk, dv = torch.autograd.grad((out, lse), (q, k, v), (grad_out, grad_lse))
    return dq, dk, dv


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    causal: bool = ...,
    window: tuple[int, int] | None = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    causal: bool = ...,
    window: tuple[int, int] | None = ...,
    scale: float | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    causal: bool = True,
    window: tuple[int, int] | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of packed q [T,H,D] over the caches [NB,P,Hk,D] and [NB,P,Hk,Dv], one request at a time.

    `kv_lens` includes the new tokens, and a length of -1 is padding. Rows outside every request have output 0 and
    LSE -inf. The LSE is [H,T]. Only the slots and table entries that some row sees are read.
    """
    tokens, heads, _ = q.shape
    page_size = k_cache.shape[1]
    out = q.new_zeros(tokens, heads, v_cache.shape[3])
    lse = q.new_full((heads, tokens), -math.inf, dtype=_lse_dtype(q))
    offsets = cu_seqlens_q.tolist()
    left = -1 if window is None else window[0]

    for start, end, kv_len, pages in zip(offsets[:-1], offsets[1:], kv_lens.tolist(), block_table, strict=True):
        if end <= start or kv_len <= 0:
            continue
        # Rows are aligned with the last key, so dropping the keys left of every window changes nothing else.
        first_key = 0 if left < 0 else max(0, kv_len - (end - start) - left)
        keys = torch.arange(first_key, kv_len, device=q.device)
        slots = pages[keys // page_size], keys % page_size
        rows, k, v = (x.transpose(0, 1)[None] for x in (q[start:end], k_cache[slots], v_cache[slots]))
        request_out, request_lse = attention(rows, k, v, causal=causal, window=window, scale=scale, return_lse=True)
        out[start:end] = request_out[0].transpose(0, 1)
        lse[:, start:end] = request_lse[0]
    return (out, lse) if return_lse else out


def _visible_keys(positions: Tensor, num_keys: int, causal: bool, window: tuple[int, int] | None) -> Tensor:
    """Boolean [rows, keys]: whether the row at each position sees each key."""
    ahead = torch.arange(num_keys, device=positions.device) - positions[:, None]
    left, right = (-1, -1) if window is None else window
    visible = torch.ones_like(ahead, dtype=torch.bool)
    if causal:
        visible &= ahead <= 0
    if left >= 0:
        visible &= ahead >= -left
    if right >= 0:
        visible &= ahead <= right
    return visible


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    batch, heads, rows, _ = q.shape
    heads_kv = k.shape[1]

    def grouped_matmul(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
        # Stacking a GQA group's rows avoids a copy of K and V for each query head.
        stacked = per_query_head.reshape(batch, heads_kv, heads // heads_kv * rows, per_query_head.shape[3])
        return (stacked @ per_kv_head).view(batch, heads, rows, per_kv_head.shape[3])

    # A softmax over nothing but -inf is NaN, and so is its gradient. Empty rows get scores of 0 and are cleared after.
    empty = ~visible.any(-1, keepdim=True)
    scores = (grouped_matmul(q, k.mT) * scale).masked_fill(~visible, -math.inf).masked_fill(empty, 0)
    out = grouped_matmul(scores.softmax(-1), v).masked_fill(empty, 0)
    lse = scores.to(_lse_dtype(q)).logsumexp(-1).masked_fill(empty[:, 0], -math.inf)
    return out, lse


def _lse_dtype(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)
