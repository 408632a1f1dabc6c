"""Paged attention for callers that hold no plan. An eager call updates one of a few plans that are kept for it."""

import functools
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atomattn import _C, Plan, layouts, paged_attention, plan, tracing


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


# cu_seqlens_q, kv_lens and the block table. Without the first, the requests share the tokens evenly. Without the last,
# request i has the one page i.
Batch = tuple[Tensor | None, Tensor, Tensor | None]


@dataclass
class _Kept:
    plan: Plan | None = None
    even_offsets: Tensor | None = None
    own_pages: Tensor | None = None


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: Batch,
    planning: Planning,
    scores: Scores,
    out: Tensor | None,
    with_lse: bool,
) -> tuple[Tensor, Any]:
    """Returns the output, and the LSE if it is asked for. The caller has checked the tensors' ranks."""
    if not tracing.is_traced(q):
        offsets, kv_lens, table = batch
        sizes = q.shape, v_cache.shape, k_cache.dtype, kv_lens.shape if table is None else table.shape
        kept = _kept_for(_queue(q), planning, sizes, offsets is None)
        return _attend(kept, q, k_cache, v_cache, batch, planning, scores, out, with_lse)
    result, lse = torch.ops.atomattn.unplanned_attention(q, k_cache, v_cache, *batch, *planning, *scores)
    return result if out is None else out.copy_(result), lse


def _attend(
    kept: _Kept,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: Batch,
    planning: Planning,
    scores: Scores,
    out: Tensor | None = None,
    with_lse: bool = True,
) -> tuple[Tensor, Any]:
    scale, softcap, alibi_slopes, sinks, k_scale, v_scale = scores
    result = paged_attention(
        q,
        k_cache,
        v_cache,
        _current_plan(kept, q, k_cache, v_cache, batch, planning),
        out=out,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        k_scale=k_scale,
        v_scale=v_scale,
        return_lse=with_lse,
    )
    return result if isinstance(result, tuple) else (result, None)


# Each holds a plan's scratch memory. A model's layers take turns between a few at most.
@functools.lru_cache(maxsize=4)
def _kept_for(*key: object) -> _Kept:
    return _Kept()


def _queue(q: Tensor) -> tuple[int, ...]:
    """Calls with the same result run one after another, so they can share a plan.

    Each capture has plans of its own: they lie in the graph's memory, which others may use between its replays.
    """
    if not q.is_cuda:
        return (threading.get_ident(),)
    device = q.get_device()
    stream = torch._C._cuda_getCurrentRawStream(device)
    return threading.get_ident(), device, stream, _C.capture_id(device, stream)


def _current_plan(kept: _Kept, q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: Batch, planning: Planning) -> Plan:
    offsets, kv_lens, table = batch
    if kept.plan is None:
        requests = len(kv_lens)
        if offsets is None:
            kept.even_offsets = torch.arange(requests + 1, device=q.device) * (len(q) // max(1, requests))
        if table is None:
            kept.own_pages = torch.arange(requests, device=q.device)[:, None]
    metadata: Any = (
        kept.even_offsets if offsets is None else offsets,
        kv_lens,
        kept.own_pages if table is None else table,
    )
    if kept.plan is not None:
        kept.plan.update_if_changed(*metadata)
        return kept.plan

    kept.plan = plan(
        *metadata,
        max_tokens=q.shape[0],
        heads_q=q.shape[1],
        heads_kv=v_cache.shape[2],
        head_dim=q.shape[2],
        head_dim_v=v_cache.shape[3],
        page_size=v_cache.shape[1],
        kv_dtype=k_cache.dtype,
        causal=planning.causal,
        window=(planning.left, planning.right),
        chunk=planning.chunk or None,
        share_prefixes=False,  # A plan that shares is made anew by every update.
        batch_invariant=planning.batch_invariant,
        sm_margin=planning.sm_margin,
    )
    return kept.plan


@tracing.op(
    "unplanned_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? cu_seqlens_q, Tensor kv_lens, "
    "Tensor? block_table, bool causal, SymInt left, SymInt right, SymInt chunk, bool batch_invariant, "
    "SymInt sm_margin, float? scale, float? softcap, Tensor? alibi_slopes, Tensor? sinks, Tensor? k_scale, "
    "Tensor? v_scale) -> (Tensor, Tensor)",
    lambda q, k_cache, v_cache, *_: (q.new_empty(*q.shape[:2], v_cache.shape[3]), layouts.empty_lse(q)),
)
def _attend_op(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    # The compiler's own CUDA graphs raise if anything but their results outlives them in their memory.
    return _attend(_Kept(), q, k_cache, v_cache, rest[:3], Planning(*rest[3:9]), Scores(*rest[9:]))
