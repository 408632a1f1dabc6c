"""The arguments of FlashAttention's cache call, in groups, and what is required of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atomattn import checks, fp8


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


class Planning(NamedTuple):
    """The options that go to `plan`."""

    causal: bool
    left: int
    right: int
    chunk: int = 0
    batch_invariant: bool = False
    sm_margin: int = 0


class Scores(NamedTuple):
    """The options that go to `paged_attention`."""

    scale: float | None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


def new_tokens(k: Any, v: Any, rotary_cos: Tensor | None, rotary_sin: Tensor | None, *rest: Any) -> NewTokens | None:
    if k is not None or v is not None:
        return NewTokens(k, v, rotary_cos, rotary_sin, *rest)
    if rotary_cos is not None or rotary_sin is not None:
        raise ValueError("rotary_cos and rotary_sin need the new k and v")
    return None


@checks.remembered
def plan_options(
    causal: bool, window_size: Sequence[int], chunk: int | None = None, num_splits: int = 0, sm_margin: int = 0
) -> Planning:
    """Servers ask for one split to get results that do not depend on the batch. Any other number is a hint."""
    left, right = checks.window(window_size)
    chunk = checks.chunk(chunk or None)
    return Planning(checks.flag("causal", causal), left, right, chunk, num_splits == 1, sm_margin)


def check_tensors(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None, requests: Requests, new: NewTokens | None
) -> None:
    batch = _check_rows("q", q, "cu_seqlens_q", requests.cu_seqlens_q, None)
    pages, page_size, heads, _size = checks.tensor("k_cache", k_cache, "pages", "page_size", "heads", "head_size").shape
    checks.caches(fp8.cache_model(q, k_cache), ("k_cache", k_cache), ("v_cache", v_cache), page_size, heads, None)
    checks.head_ratio(q.shape[-2], heads, ("q's heads", "k_cache's heads"))
    if out is not None and (out.shape, out.dtype) != (expected := ((*q.shape[:-1], v_cache.shape[3]), q.dtype)):
        raise ValueError(f"out must have the shape and dtype {expected}, not {tuple(out.shape), out.dtype}")

    by_request = {name: getattr(requests, name) for name in ("cache_seqlens", "cache_batch_idx", "cache_leftpad")}
    if new is not None:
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
