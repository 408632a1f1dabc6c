"""The cache call behind both of FlashAttention's dialects: append the new tokens, then attend to the cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from atomattn import checks, layouts, tracing
from atomattn.compat import slots
from atomattn.compat.cache_arguments import NewTokens, Planning, Requests, Scores, check_tensors
from atomattn.compat.cache_steps import Appender, Attender
from atomattn.planning import queue_of
from atomattn.scoring import check_scoring, with_scales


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
    if tracing.is_traced(q, k_cache, v_cache, out, *requests, *scores, *(new or ())):
        check_tensors(q, k_cache, v_cache, out, requests, new)
        op = torch.ops.atomattn.attend_to_cache if new is None else torch.ops.atomattn.append_and_attend
        result, lse = op(q, k_cache, v_cache, *requests, *planning, *scores, *(new or ()))
    else:
        target = None if requests.cu_seqlens_q is None else out
        call = _kept(_call_maker(q, k_cache, v_cache, out, requests, new, planning), queue_of(q))
        result, lse = call(q, k_cache, v_cache, requests, new, scores, target, with_lse)
    return result if out is None or out is result else out.copy_(result), lse


def attend_packed(
    tensors: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor, Tensor],
    seqused_k: Tensor | None,
    table: Tensor,
    planning: Planning,
    scores: Scores,
    with_lse: bool,
    *,
    dropout_p: float = 0.0,
    out: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """A packed call whose k and v are paged caches."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise ValueError("attention with a block_table or page_table has no gradients: call it under torch.no_grad()")
    if dropout_p:
        raise ValueError(f"dropout_p must be 0 with a block_table, not {dropout_p}")
    requests = Requests(offsets[1].diff() if seqused_k is None else seqused_k, table, offsets[0])
    return attend(*tensors, requests, None, planning, scores, out, with_lse)


class _Call:
    """The calls with one combination of layouts and options, which run one after another."""

    def __init__(self, planning: Planning, result: Tensor, no_rows: Tensor) -> None:
        self._append, self._attend = Appender(planning), Attender(planning, result, no_rows.device)
        self._no_rows = no_rows

    def __call__(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        requests: Requests,
        new: NewTokens | None,
        scores: Scores,
        out: Tensor | None = None,
        with_lse: bool = True,
    ) -> tuple[Tensor, Any]:
        scale, softcap, slopes, sinks, k_scale, v_scale = scores
        scoring = check_scoring(self._no_rows, scale, softcap, slopes, sinks)
        if k_scale is not None or v_scale is not None:
            scoring = with_scales(scoring, k_cache, k_scale, v_scale)
        lengths, table, offsets, batch_idx, leftpad = requests
        if batch_idx is not None:
            table = batch_idx[:, None] if table is None else _chosen_rows(table, batch_idx)
        if new is not None:
            q, lengths = self._append(q, k_cache, v_cache, (offsets, lengths, table), new, scores)
        if leftpad is not None:
            k_cache, v_cache, table = _pages_of_one(k_cache, v_cache, table, leftpad)
            lengths = lengths - leftpad
        out, lse = self._attend(q, k_cache, v_cache, (offsets, lengths, table), scoring, out, with_lse)
        if with_lse and offsets is None:
            lse = lse.view(out.shape[2], *out.shape[:2]).transpose(0, 1).contiguous()
        return out, lse


def _call_maker(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor | None,
    requests: Requests,
    new: NewTokens | None,
    planning: Planning,
) -> Callable[[], _Call]:
    """Checks the tensors. Calls with the same layouts and options get the same result, which makes their `_Call`."""
    if new is None:
        return _maker_for((planning, False), q, k_cache, v_cache, out, *requests)
    return _maker_for((planning, new.interleaved), q, k_cache, v_cache, out, *requests, *new[:-1])


@layouts.by_layout
def _maker_for(
    options: tuple[Planning, bool], q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None, *rest: Any
) -> Callable[[], _Call]:
    planning, interleaved = options
    checks.flag("rotary_interleaved", interleaved)
    check_tensors(q, k_cache, v_cache, out, Requests(*rest[:5]), NewTokens(*rest[5:]) if rest[5:] else None)
    result = q.new_empty(*q.shape[:-1], v_cache.shape[3], device="meta")
    return functools.partial(_Call, planning, result, q.new_empty(0, *q.shape[-2:]))


# Each holds a plan's scratch memory. A model's layers take turns between a few at most.
@functools.lru_cache(maxsize=4)
def _kept(make: Callable[[], _Call], _queue: tuple[int, ...]) -> _Call:
    return make()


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


def _pages_of_one(
    k_cache: Tensor, v_cache: Tensor, table: Tensor | None, leftpad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The caches with a page for each token, and a table that starts after each request's padding."""
    page_size, requests = k_cache.shape[1], leftpad.shape[0]
    capacity = page_size * (1 if table is None else table.shape[1])
    every = slots.locate(requests * capacity, page_size, leftpad, None, table)[0]
    return k_cache.flatten(0, 1)[:, None], v_cache.flatten(0, 1)[:, None], every.view(requests, capacity)


def _empty_results(q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:-1], v_cache.shape[3]), layouts.empty_lse(q if q.dim() == 3 else q.transpose(1, 2))


_SHARED_SCHEMA = (
    "Tensor cache_seqlens, Tensor? page_table, Tensor? cu_seqlens_q, Tensor? cache_batch_idx, Tensor? cache_leftpad, "
    "bool causal, SymInt left, SymInt right, SymInt chunk, bool batch_invariant, SymInt sm_margin, "
    "float? scale, float? softcap, Tensor? alibi_slopes, Tensor? sinks, Tensor? k_scale, Tensor? v_scale"
)


@tracing.op(
    f"attend_to_cache(Tensor q, Tensor k_cache, Tensor v_cache, {_SHARED_SCHEMA}) -> (Tensor, Tensor)", _empty_results
)
@tracing.op(
    f"append_and_attend(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_SHARED_SCHEMA}, Tensor k, Tensor v, "
    "Tensor? cos, Tensor? sin, Tensor? cu_seqlens_k, Tensor? rotary_seqlens, bool interleaved) -> (Tensor, Tensor)",
    _empty_results,
)
def _attend_op(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    requests, new = Requests(*rest[:5]), NewTokens(*rest[17:]) if rest[17:] else None
    # Nothing is kept: the compiler's own CUDA graphs raise if anything but their results outlives them in their memory.
    call = _call_maker(q, k_cache, v_cache, None, requests, new, Planning(*rest[5:11]))()
    return call(q, k_cache, v_cache, requests, new, Scores(*rest[11:17]))
