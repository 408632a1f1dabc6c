"""The cache call behind both of FlashAttention's dialects: append the new tokens, then attend to the cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atomattn import append_kv, checks, fp8, layouts, tracing
from atomattn.compat import slots, unplanned
from atomattn.compat.unplanned import Planning, Scores
from atomattn.scoring import check_scoring


class Requests(NamedTuple):
    """Where each request's queries and keys lie, under FlashAttention 3's names."""

    cache_seqlens: Any
    page_table: Tensor | None
    cu_seqlens_q: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None


class NewTokens(NamedTuple):
    k: Tensor
    v: Tensor
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    cu_seqlens_k_new: Tensor | None = None
    rotary_seqlens: Tensor | None = None
    interleaved: bool = True


def new_tokens(k: Any, v: Any, rotary_cos: Tensor | None, rotary_sin: Tensor | None, *rest: Any) -> NewTokens | None:
    if k is not None or v is not None:
        return NewTokens(k, v, rotary_cos, rotary_sin, *rest)
    if rotary_cos is not None or rotary_sin is not None:
        raise ValueError("rotary_cos and rotary_sin need the new k and v")
    return None


def plan_options(
    causal: bool, window_size: Sequence[int], chunk: int | None = None, num_splits: int = 0, sm_margin: int = 0
) -> Planning:
    """Servers ask for one split to get results that do not depend on the batch. Any other number is a hint."""
    left, right = checks.window(window_size)
    chunk = checks.chunk(chunk or None)
    return Planning(checks.flag("causal", causal), left, right, chunk, num_splits == 1, sm_margin)


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    requests: Requests,
    new: NewTokens | None,
    planning: Planning,
    scores: Scores,
    out: Tensor | None = None,
    with_lse: bool = False,
) -> tuple[Tensor, Any]:
    """q is [B, Sq, H, D] with an LSE of [B, H, Sq], or packed as [T, H, D] with an LSE of [H, T]."""
    if not isinstance(requests.cache_seqlens, Tensor):
        requests = requests._replace(cache_seqlens=_equal_lengths(q, k_cache, requests, new))
    is_traced = tracing.is_traced(q)
    check = _check if is_traced else _check_once
    check(None, q, k_cache, v_cache, out, *requests, *(() if new is None else new[:-1]))
    lengths, table, offsets, batch_idx, leftpad = requests
    if batch_idx is not None:
        table = batch_idx[:, None] if table is None else _chosen_rows(table, batch_idx)

    rows = q.flatten(0, 1) if offsets is None else q
    if new is not None:
        if not is_traced:
            check_scoring(rows, *scores[:4])  # A bad option must not leave the cache changed.
        rows, lengths = _append(rows, k_cache, v_cache, (offsets, lengths, table), new, planning, scores)
    if leftpad is not None:
        k_cache, v_cache, table = _pages_of_one(k_cache, v_cache, table, leftpad)
        lengths = lengths - leftpad

    batch = offsets, lengths, table
    if offsets is not None:
        return unplanned.attend(rows, k_cache, v_cache, batch, planning, scores, out, with_lse)
    result, lse = unplanned.attend(rows, k_cache, v_cache, batch, planning, scores, None, with_lse)
    size, length, heads, _ = q.shape
    result = result.view(size, length, heads, result.shape[2])
    lse = lse.view(heads, size, length).transpose(0, 1).contiguous() if with_lse else None
    return result if out is None else out.copy_(result), lse


def _equal_lengths(q: Tensor, k_cache: Tensor, requests: Requests, new: NewTokens | None) -> Tensor:
    length, table, offsets = requests[:3]
    if length is None and new is not None:
        raise ValueError("cache_seqlens must be given with the new k and v")
    if length is None:
        length = k_cache.shape[1] * (1 if table is None else table.shape[1])
    batch = q.shape[0] if offsets is None else offsets.shape[0] - 1
    return torch.full((batch,), checks.whole("cache_seqlens", length, 0), device=q.device)


def _chosen_rows(table: Tensor, indices: Tensor) -> Tensor:
    """A row that the table lacks has no pages. Plain indexing would take another request's, or end the process."""
    return torch.nn.functional.pad(table, (0, 0, 0, 1), value=-1)[indices.clamp(-1, table.shape[0])]


def _append(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: unplanned.Batch,
    new: NewTokens,
    planning: Planning,
    scores: Scores,
) -> tuple[Tensor, Tensor]:
    """Returns q, rotated if that is asked for, and the requests' new lengths."""
    (offsets, cached, table), (k, v, cos, sin, new_offsets, rotary_starts, interleaved) = batch, new
    if new_offsets is None:
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    places, positions, lengths = slots.locate(k.shape[0], k_cache.shape[1], cached, new_offsets, table)
    options: Any = {"k_scale": scores.k_scale, "v_scale": scores.v_scale}
    if cos is None:
        append_kv(k, v, k_cache, v_cache, places, **options)
        return q, lengths

    starts = cached if rotary_starts is None else rotary_starts
    rotary: Any = {"cos": cos, "sin": sin, "interleaved": interleaved}
    if rotary_starts is not None:
        positions = _positions(k, starts, new_offsets)
    # Queries that see every key all take the position of their request's first.
    is_banded = planning.causal or planning.left >= 0 or planning.right >= 0 or planning.chunk > 0
    counts_up = is_banded or (offsets is None and q.shape[0] == cached.shape[0])
    if counts_up and offsets is new_offsets and q.shape[0] == k.shape[0]:
        q = options["q"] = q.clone()
    else:
        q_positions = _positions(q, starts, offsets)
        if not counts_up:
            q_positions = q_positions - _positions(q, torch.zeros_like(starts), offsets)
        q = _rotated(q, q_positions, rotary)
    append_kv(k, v, k_cache, v_cache, places, positions=positions, **rotary, **options)
    return q, lengths


def _positions(rows: Tensor, starts: Tensor, offsets: Tensor | None) -> Tensor:
    return slots.locate(rows.shape[0], 1, starts, offsets, None)[1]


def _rotated(q: Tensor, positions: Tensor, rotary: Any) -> Tensor:
    """A rotated copy of q, from an append that stores nothing."""
    q, one_head = q.clone(), q[:, :1]
    cache, nowhere = q.new_empty(1, 1, 1, q.shape[2]), torch.full_like(positions, -1)
    append_kv(one_head, one_head, cache, torch.empty_like(cache), nowhere, q=q, positions=positions, **rotary)
    return q


def _pages_of_one(
    k_cache: Tensor, v_cache: Tensor, table: Tensor | None, leftpad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The caches with a page for each token, and a table that starts after each request's padding."""
    page_size, requests = k_cache.shape[1], leftpad.shape[0]
    capacity = page_size * (1 if table is None else table.shape[1])
    every = slots.locate(requests * capacity, page_size, leftpad, None, table)[0]
    return k_cache.flatten(0, 1)[:, None], v_cache.flatten(0, 1)[:, None], every.view(requests, capacity)


def _check(_: None, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None, *rest: Any) -> None:
    requests = Requests(*rest[:5])
    batch = _check_rows("q", q, "cu_seqlens_q", requests.cu_seqlens_q, None)
    pages, page_size, heads, _size = checks.tensor("k_cache", k_cache, "pages", "page_size", "heads", "head_size").shape
    model = q.new_empty(0, dtype=k_cache.dtype) if k_cache.dtype in fp8.DTYPES else q
    checks.like("k_cache", k_cache, model, pages=None, page_size=None, heads=None, head_size=q.shape[-1])
    size_v = checks.like(
        "v_cache", v_cache, model, pages=pages, page_size=page_size, heads=heads, head_size=None
    ).shape[3]
    checks.head_ratio(q.shape[-2], heads, ("q's heads", "k_cache's heads"))
    if out is not None and (out.shape, out.dtype) != (expected := ((*q.shape[:-1], size_v), q.dtype)):
        raise ValueError(f"out must have the shape and dtype {expected}, not {tuple(out.shape), out.dtype}")

    by_request = {name: getattr(requests, name) for name in ("cache_seqlens", "cache_batch_idx", "cache_leftpad")}
    if rest[5:]:
        new = NewTokens(*rest[5:])
        _check_new_tokens(new, batch, q.device)
        by_request["rotary_seqlens"] = new.rotary_seqlens
    for name, values in by_request.items():
        if values is not None and checks.integers(name, values, "batch", device=q.device).shape[0] != batch:
            raise ValueError(f"{name} must have an entry for each of the {batch} requests, not {values.shape[0]}")
    if requests.page_table is not None:
        pages = checks.integers("the page table", requests.page_table, "batch", "columns", device=q.device).shape[0]
        if requests.cache_batch_idx is None and pages != batch:
            raise ValueError(f"the page table must have a row for each of the {batch} requests, not {pages}")
    elif requests.cache_batch_idx is None and pages < batch:
        raise ValueError(f"k_cache must have a batch of at least {batch} without a page table, not {pages}")


_check_once = layouts.by_layout(_check)


def _check_new_tokens(new: NewTokens, batch: int, device: torch.device) -> None:
    for name, x in (("k", new.k), ("v", new.v)):
        if (count := _check_rows(name, x, "cu_seqlens_k_new", new.cu_seqlens_k_new, device)) != batch:
            raise ValueError(f"{name} must hold new tokens for each of the {batch} requests, not for {count}")
    if (new.rotary_cos is None) != (new.rotary_sin is None):
        raise ValueError("rotary_cos and rotary_sin must be given together")


def _check_rows(name: str, rows: Tensor, offsets_name: str, offsets: Tensor | None, device: torch.device | None) -> int:
    """Returns the number of requests."""
    if offsets is None:
        return checks.tensor(name, rows, "batch", "length", "heads", "head_size", device=device).shape[0]
    checks.tensor(name, rows, "tokens", "heads", "head_size", device=device)
    return checks.integers(offsets_name, offsets, "batch + 1", device=rows.device).shape[0] - 1
