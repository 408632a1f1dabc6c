"""Every way into the library, as a call from dense q, k and v to the dense output and its LSE, if it gives one.

The packed and paged ones lay the batch out as their callers do, with NaN wherever nothing may be read.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import atomattn
from atomattn.compat import bhsd, flash_attn, flash_attn_3, sdpa

PAGE_SIZE, SPARE_ROWS = 16, 2


class Entry(NamedTuple):
    attend: Callable
    options: tuple[str, ...] = ("causal", "window")
    is_differentiable: bool = True


def dense(q, k, v, **options):
    return atomattn.attention(q, k, v, return_lse=True, **options)


def gqa_prefill(q, k, v, causal=False, mask=None):
    return bhsd.gqa_prefill_attn(q, k, v, None if mask is None else mask[:, 0], causal, k.shape[2] - q.shape[2]), None


def torch_style(q, k, v, mask=None):
    return sdpa.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True), None


def flash_dense(dialect, q, k, v, causal=False, window=(-1, -1)):
    inputs = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, *_ = dialect.flash_attn_func(*inputs, causal=causal, window_size=window, return_attn_probs=True)
    return out.transpose(1, 2), lse


def packed(q, k, v, **options):
    offsets = _offsets(q), _offsets(k)
    return _as_dense(q, *atomattn.varlen_attention(*map(_packed, (q, k, v)), *offsets, return_lse=True, **options))


def flash_packed(dialect, q, k, v, causal=False, window=(-1, -1)):
    offsets = _offsets(q), _offsets(k)
    longest = (x[1] for x in offsets)  # Callers do pass tensors.
    options = {"causal": causal, "window_size": window, "return_attn_probs": True}
    return _as_dense(q, *dialect.flash_attn_varlen_func(*map(_packed, (q, k, v)), *offsets, *longest, **options)[:2])


def paged(q, k, v, causal=False, **options):
    rows, (k_cache, v_cache, lengths, table) = _packed(q), _paged(k, v)
    sizes = {"heads_q": q.shape[1], "heads_kv": k.shape[1], "head_dim": q.shape[3], "page_size": PAGE_SIZE}
    plan = atomattn.plan(_offsets(q), lengths, table, max_tokens=len(rows), causal=causal, **sizes, **options)
    return _as_dense(q, *atomattn.paged_attention(rows, k_cache, v_cache, plan, return_lse=True))


def by_atoms(q, k, v, causal=False):
    rows, (k_cache, v_cache, lengths, table) = _packed(q), _paged(k, v)
    atoms = atomattn.build_atoms([q.shape[2]] * len(q), lengths.tolist(), table, page_size=PAGE_SIZE)
    out = torch.empty_like(rows)
    atomattn.flash_attn_by_atoms(out, rows, k_cache, v_cache, atoms, q.shape[3] ** -0.5, causal)
    return _as_dense(q, out, None)


def flash_rows(q, k, v, causal=False, window=(-1, -1)):
    caches = (_with_nan_after(x.transpose(1, 2), SPARE_ROWS) for x in (k, v))
    options = {"cache_seqlens": k.shape[2], "causal": causal, "window_size": window, "return_softmax_lse": True}
    out, lse = flash_attn.flash_attn_with_kvcache(q.transpose(1, 2), *caches, **options)
    return out.transpose(1, 2), lse


def flash_pages(q, k, v, causal=False, window=(-1, -1)):
    k_cache, v_cache, lengths, table = _paged(k, v)
    requests = {"cache_seqlens": lengths, "page_table": table, "cu_seqlens_q": _offsets(q)}
    options = {"causal": causal, "window_size": window, "return_softmax_lse": True}
    return _as_dense(q, *flash_attn_3.flash_attn_with_kvcache(_packed(q), k_cache, v_cache, **requests, **options)[:2])


ENTRIES = {
    "dense": Entry(dense, ("causal", "window", "mask")),
    "gqa_prefill": Entry(gqa_prefill, ("causal", "mask")),
    "sdpa": Entry(torch_style, ("mask",)),
    "fa2": Entry(functools.partial(flash_dense, flash_attn)),
    "fa3": Entry(functools.partial(flash_dense, flash_attn_3)),
    "packed": Entry(packed),
    "fa2-packed": Entry(functools.partial(flash_packed, flash_attn)),
    "fa3-packed": Entry(functools.partial(flash_packed, flash_attn_3)),
    "paged": Entry(paged, is_differentiable=False),
    "batch-invariant": Entry(functools.partial(paged, batch_invariant=True), is_differentiable=False),
    "atoms": Entry(by_atoms, ("causal",), is_differentiable=False),
    "fa2-cache": Entry(flash_rows, is_differentiable=False),
    "fa3-cache": Entry(flash_pages, is_differentiable=False),
}


def _with_nan_after(x, rows):
    return torch.nn.functional.pad(x, (0, 0, 0, 0, 0, rows), value=math.nan)


def _packed(x):
    return _with_nan_after(x.transpose(1, 2).flatten(0, 1), SPARE_ROWS)


def _offsets(x):
    return torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[2]


def _paged(k, v):
    """The caches, the lengths, and a table with no column to spare."""
    batch, heads, keys, size = k.shape
    columns = math.ceil(keys / PAGE_SIZE)
    caches = (_with_nan_after(x.transpose(1, 2), -keys % PAGE_SIZE) for x in (k, v))
    caches = (x.reshape(batch * columns, PAGE_SIZE, heads, size).flip(0) for x in caches)
    table = torch.arange(batch * columns, dtype=torch.int32, device=k.device).flip(0).view(batch, columns)
    return *caches, _offsets(k).diff(), table


def _as_dense(q, out, lse):
    batch, heads, rows, _ = q.shape
    assert not out[-SPARE_ROWS:].any(), "rows outside every sequence must be zero"
    out = out[:-SPARE_ROWS].unflatten(0, (batch, rows)).transpose(1, 2)
    return out, None if lse is None else lse[:, :-SPARE_ROWS].view(heads, batch, rows).transpose(0, 1)
