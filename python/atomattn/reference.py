"""Plain attention: the one definition of what every backend computes.

Products are computed in the inputs' dtype. Float64 inputs therefore give an oracle, and 16-bit inputs give the error of
ordinary PyTorch code, which is the yardstick for a kernel's error. Each call takes the options of its namesake in
`atomattn` that bear on the result. Dropout needs its `dropout_seed`.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal, overload

import torch
from torch import Tensor

from atomattn import dropout

__all__ = ["attention", "attention_backward", "paged_attention", "varlen_attention"]

# Rows are taken in blocks of about this many scores, so that long sequences fit in memory.
_SCORES_PER_BLOCK = 1 << 27


@dataclass(frozen=True)
class _Options:
    causal: bool = False
    window: tuple[int, int] | None = None
    chunk: int | None = None
    spans: Tensor | None = None
    mask: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    dropout_seed: Tensor | None = None

    def of_rows(self, rows: slice) -> "_Options":
        spans = None if self.spans is None else self.spans[rows]
        mask = self.mask if self.mask is None or self.mask.shape[-2:-1] in ((), (1,)) else self.mask[..., rows, :]
        return replace(self, spans=spans, mask=mask)


@overload
def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **options: Any) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal_offset: int | None = None, return_lse: bool = False, **options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of q [B,H,Sq,D] over k [B,Hk,Sk,D] and v [B,Hk,Sk,Dv].

    The LSE is [B,H,Sq], in float32 (float64 for float64 inputs).
    """
    offset = k.shape[2] - q.shape[2] if causal_offset is None else causal_offset
    positions, keys = torch.arange(q.shape[2], device=q.device) + offset, torch.arange(k.shape[2], device=q.device)
    out, lse = _attend(q, k, v, positions, keys, _flat_indices(q, *q.shape[:3]), _Options(**options))
    return (out, lse) if return_lse else out


def attention_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *, grad_lse: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients (dq, dk, dv) of `attention`, given those of its output and, optionally, of its LSE."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    with torch.enable_grad():
        out, lse = attention(q, k, v, return_lse=True, **options)
    grad_lse = torch.zeros_like(lse) if grad_lse is None else grad_lse
    dq, dk, dv = torch.autograd.grad((out, lse), (q, k, v), (grad_out, grad_lse))
    return dq, dk, dv


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Attention of packed q [T,H,D] over k [Tk,Hk,D] and v [Tk,Hk,Dv], one sequence at a time. The LSE is [H,T]."""
    results = _PackedResults(q, v, _Options(**options))
    for rows, seen in zip(_slices(cu_seqlens_q), _slices(cu_seqlens_k), strict=True):
        keys = torch.arange(len(k[seen]), device=q.device)
        positions = torch.arange(len(keys) - len(q[rows]), len(keys), device=q.device)
        results.attend(rows, k[seen], v[seen], positions, keys)
    return (results.out, results.lse) if return_lse else results.out


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    causal: bool = True,
    tree_mask: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Attention of packed q [T,H,D] over the caches [NB,P,Hk,D] and [NB,P,Hk,Dv], one request at a time.

    `kv_lens` includes the new tokens, and a length of -1 is padding. The LSE is [H,T]. Slots and table entries before
    the first key that some row sees are not read. A request with more tokens than `tree_mask` has columns is no tree.
    """
    results, page_size = _PackedResults(q, v_cache, _Options(causal, **options)), k_cache.shape[1]
    for rows, kv_len, pages in zip(_slices(cu_seqlens_q), kv_lens.tolist(), block_table, strict=True):
        tokens = rows.stop - rows.start
        if tokens <= 0 or kv_len <= 0:
            continue
        cached = kv_len - tokens
        keys = torch.arange(_first_key(cached, results.options.of_rows(rows)), kv_len, device=q.device)
        slots = pages[keys // page_size], keys % page_size
        k, v = _widened(k_cache[slots], k_scale, q.dtype), _widened(v_cache[slots], v_scale, q.dtype)
        positions, mask = torch.arange(cached, kv_len, device=q.device), None
        if tree_mask is not None and tokens <= tree_mask.shape[1]:
            tree = tree_mask[rows, :tokens]
            positions, node = cached + tree.sum(-1) - 1, (keys - cached).clamp(min=0)
            keys, mask = keys.where(keys < cached, positions[node]), (keys < cached) | tree[:, node]
        results.attend(rows, k, v, positions, keys, mask)
    return (results.out, results.lse) if return_lse else results.out


class _PackedResults:
    """Starts with the results of rows without keys."""

    def __init__(self, q: Tensor, v: Tensor, options: _Options) -> None:
        tokens, heads, _ = q.shape
        self.q, self.options, self.indices = q, options, _flat_indices(q, 1, heads, tokens)
        self.out = q.new_zeros(tokens, heads, v.shape[-1])
        self.lse = q.new_full((heads, tokens), -math.inf, dtype=_wide(q.dtype))
        if options.sinks is not None:
            sinks = options.sinks[:, None]
            self.lse[:] = sinks.masked_fill(sinks.isneginf(), -math.inf)  # No gradient at -inf.

    def attend(
        self, rows: slice, k: Tensor, v: Tensor, positions: Tensor, keys: Tensor, mask: Tensor | None = None
    ) -> None:
        q, k, v = (x.transpose(0, 1)[None] for x in (self.q[rows], k, v))
        options = replace(self.options.of_rows(rows), mask=mask)
        out, lse = _attend(q, k, v, positions, keys, self.indices[..., rows], options)
        self.out[rows], self.lse[:, rows] = out[0].transpose(0, 1), lse[0]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, keys: Tensor, indices: Tensor, options: _Options
) -> tuple[Tensor, Tensor]:
    """Takes the positions of the rows and of the keys, and the rows' flat indices into the LSE."""
    size = max(1, _SCORES_PER_BLOCK // max(1, q.shape[0] * q.shape[1] * len(keys)))
    blocks = [
        _attend_block(q[:, :, rows], k, v, positions[rows, None], keys, indices[..., rows, None], options.of_rows(rows))
        for rows in (slice(first, first + size) for first in range(0, max(1, len(positions)), size))
    ]
    out, lse = (torch.cat(parts, 2) for parts in zip(*blocks, strict=True))
    return out, lse


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, keys: Tensor, indices: Tensor, options: _Options
) -> tuple[Tensor, Tensor]:
    batch, heads, rows, head_dim = q.shape
    heads_kv, wide = k.shape[1], _wide(q.dtype)

    def grouped_matmul(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
        # Stacking a GQA group's rows avoids a copy of K and V for each query head.
        stacked = per_query_head.reshape(batch, heads_kv, heads // heads_kv * rows, per_query_head.shape[3])
        return _matmul(stacked, per_kv_head).view(batch, heads, rows, per_kv_head.shape[3])

    scores = grouped_matmul(q, k.mT) * (head_dim**-0.5 if options.scale is None else options.scale)
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.alibi_slopes is not None:
        scores = scores - options.alibi_slopes.to(wide)[:, None, None] * (positions - keys).abs()
    if options.mask is not None and options.mask.is_floating_point():
        scores = scores + options.mask.to(wide)
    scores = scores.masked_fill(~_visible(positions, keys, options), -math.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.to(wide)[:, None, None].expand(batch, heads, rows, 1)], -1)

    # A softmax over nothing but -inf is NaN, and so is its gradient. Empty rows get scores of 0 and are cleared after.
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1)[..., : len(keys)]
    if options.dropout_p:
        if options.dropout_seed is None:
            raise ValueError("dropout_seed must be given with dropout_p")
        kept = dropout.kept(options.dropout_seed, options.dropout_p, indices, keys)
        weights = weights * kept / (1 - options.dropout_p)
    out = grouped_matmul(weights.to(v.dtype), v).masked_fill(empty, 0)
    return out, scores.to(wide).logsumexp(-1).masked_fill(empty[..., 0], -math.inf)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """A 16-bit product sums in float32 and rounds once. Most CPUs do that far faster when it is spelled out."""
    return (a.to(_wide(a.dtype)) @ b.to(_wide(b.dtype))).to(a.dtype) if a.is_cpu else a @ b


def _visible(positions: Tensor, keys: Tensor, options: _Options) -> Tensor:
    """Whether the row at each of a column of positions sees each key."""
    ahead = keys - positions
    left, right = options.window or (-1, -1)
    visible = torch.ones_like(ahead, dtype=torch.bool)
    if options.causal:
        visible &= ahead <= 0
    if left >= 0:
        visible &= ahead >= -left
    if right >= 0:
        visible &= ahead <= right
    if options.chunk:
        visible &= keys // options.chunk == positions // options.chunk
    if options.spans is not None:
        visible |= (options.spans[:, :1] <= keys) & (keys < options.spans[:, 1:])
    if options.mask is None:
        return visible
    return visible & (~options.mask.isneginf() if options.mask.is_floating_point() else options.mask)


def _first_key(first_position: int, options: _Options) -> int:
    """No row from this position on sees an earlier key."""
    left, _ = options.window or (-1, -1)
    first = 0 if left < 0 else first_position - left
    if options.chunk:
        first = max(first, first_position // options.chunk * options.chunk)
    if options.spans is not None:
        first = min([first, *(start for start, end in options.spans.tolist() if start < end)])
    return max(0, first)


def _widened(values: Tensor, scale: float | Tensor | None, dtype: torch.dtype) -> Tensor:
    """What [keys, heads, columns] of a cache stand for."""
    if scale is None:
        return values.to(dtype)
    by_head = torch.as_tensor(scale, dtype=_wide(dtype), device=values.device).reshape(-1, 1)
    return (values.to(by_head.dtype) * by_head).to(dtype)


def _slices(offsets: Tensor) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(offsets.tolist())]


def _flat_indices(q: Tensor, *shape: int) -> Tensor:
    return torch.arange(math.prod(shape), device=q.device).view(shape)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
