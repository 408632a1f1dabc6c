"""Attention on a paged KV cache, which runs a plan once a layer."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from atomattn import checks, fp8, layouts, tracing
from atomattn.backends import RunPlan, choice
from atomattn.paged import Plan, spec_of
from atomattn.params import PlanSpec
from atomattn.scoring import check_scoring, with_scales


class _Keywords(TypedDict, total=False):
    out: Tensor | None
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    plan: Plan,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[_Keywords],
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, plan: Plan, *, return_lse: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, plan: Plan, *, return_lse: bool, **options: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    plan: Plan,
    *,
    out: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends q [T, H, D] to the caches [NB, P, Hk, D] and [NB, P, Hk, Dv], outside autograd.

    Returns the output [T, H, Dv], and with `return_lse` also the LSE [H, T]. A token outside every request gets the
    output 0 and the LSE -inf, or its sink. `softcap`, `alibi_slopes` and `sinks` are as in `attention`.
    `k_scale` and `v_scale` multiply an FP8 cache's values: one for all, or one for each KV head.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a Plan from atomattn.plan, not {type(plan).__name__}")
    if alibi_slopes is not None and plan.spec.tree_size:
        raise ValueError("alibi_slopes must be None with a plan that has a tree_mask")
    options = plan.spec, plan.device, plan.named_backend
    if tracing.is_traced(q, k_cache, v_cache, out, alibi_slopes, sinks, k_scale, v_scale):
        _check(options, q, k_cache, v_cache, out)
        out = q.new_empty(q.shape[0], plan.spec.heads_q, plan.spec.head_dim_v) if out is None else out
        lse = layouts.empty_lse(q) if return_lse else None
        scores = scale, softcap, alibi_slopes, sinks, *fp8.to_op_arguments(k_scale, v_scale)
        torch.ops.atomattn.paged_attention(
            q, k_cache, v_cache, out, lse, plan.workspace, plan.spec_fields, plan.named_backend, *scores
        )
    else:
        launch, new_out = _launches(options, q, k_cache, v_cache, out)
        scoring = check_scoring(q, scale, softcap, alibi_slopes, sinks)
        if k_scale is not None or v_scale is not None:
            scoring = with_scales(scoring, k_cache, k_scale, v_scale)
        if out is None:
            out = new_out()
        else:
            torch._C._increment_version((out,))
        lse = layouts.empty_lse(q) if return_lse else None
        launch(q, k_cache, v_cache, out, lse, plan.workspace, scoring)
    return out if lse is None else (out, lse)


def prepare_launch(plan: Plan, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None) -> RunPlan:
    """What `paged_attention` runs for tensors laid out like these."""
    return _launches((plan.spec, plan.device, plan.named_backend), q, k_cache, v_cache, out)[0]


_Options = tuple[PlanSpec, torch.device, str | None]


def _check(options: _Options, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None) -> None:
    spec, device, _ = options
    checks.tensor("q", q, "tokens", "heads", "head_size", device=device)
    tokens = checks.like("q", q, q, tokens=None, heads=spec.heads_q, head_size=spec.head_dim).shape[0]
    if tokens > spec.max_tokens:
        raise ValueError(f"q has {tokens} tokens, but the plan's max_tokens is {spec.max_tokens}")
    model = fp8.cache_model(q, k_cache)
    checks.caches(model, ("k_cache", k_cache), ("v_cache", v_cache), spec.page_size, spec.heads_kv, spec.head_dim_v)
    if out is not None:
        checks.writable("out", checks.like("out", out, q, tokens=tokens, heads=spec.heads_q, head_size=spec.head_dim_v))


@layouts.by_layout
def _launches(
    options: _Options, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None
) -> tuple[RunPlan, Callable[[], Tensor]]:
    """The launch, and what allocates its output."""
    spec, device, backend = options
    dtype = checks.tensor("q", q, "tokens", "heads", "head_size", device=device).dtype
    backend = choice.select(device, dtype, (spec.head_dim, spec.head_dim_v), backend).backend
    _check(options, q, k_cache, v_cache, out)
    if out is None:
        out = torch.empty(q.shape[0], spec.heads_q, spec.head_dim_v, dtype=q.dtype, device="meta")
    prepare = choice.implementation(backend).prepare_plan
    return prepare(spec, q, k_cache, v_cache, out), layouts.allocator(out, device)


@tracing.op(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor(a!) out, Tensor(b!)? lse, Tensor(c!) workspace, "
    "SymInt[] spec, str? backend, float? scale, float? softcap, Tensor? alibi_slopes, Tensor? sinks, "
    f"{fp8.SCALES_SCHEMA}) -> ()"
)
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    workspace: Tensor,
    spec: Sequence[int],
    backend: str | None,
    *rest: Any,
) -> None:
    options = spec_of(spec), q.device, backend
    launch, scoring = _launches(options, q, k, v, out)[0], check_scoring(q, *rest[:4])
    launch(q, k, v, out, lse, workspace, with_scales(scoring, k, *fp8.from_op_arguments(*rest[4:])))
