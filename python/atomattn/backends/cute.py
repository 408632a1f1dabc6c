"""Launches the CuTe kernels. A `prepare` function returns the launch for any tensors laid out like its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from atomattn import _C, layouts, planning
from atomattn.backends import Attend, Differentiate, Offsets, RunPlan, Scoring, devices
from atomattn.params import Band, PlanSpec, backward_params, dense_params, forward_params, head_tensor, packed_batch
from atomattn.params.hardware import hardware
from atomattn.params.ops import sum_params
from atomattn.params.plan import packed_spec
from atomattn.params.variants import mask_params, packed_mask_bytes, variant_params
from atomattn.params.walk import STAND_IN_ADDRESS

_NO_SCALE = Scoring._field_defaults["k_scale"]


def prepare_plan(spec: PlanSpec, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> RunPlan:
    """The launch also takes a q and an out that can only be viewed like these."""
    plan = planning.params_at(spec, q.device, STAND_IN_ADDRESS)
    return _prepare_forward(lambda q, k, v, out: forward_params(q, k, v, out, plan), q, k, v, out)


def prepare_attention(
    band: Band,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    sequences: int | None,
    mask: Tensor | None,
    has_dropout: bool,
) -> Attend:
    band = _aligned_for(band, has_dropout)
    if sequences is None:
        build = functools.partial(dense_params, band=band, mask=_without_data(mask))
        params, size = build(q, k, v, out)
        launch = _prepare_forward(lambda *tensors: build(*tensors)[0], q, k, v, out, params)
    else:
        spec = packed_spec(band, sequences, len(q), len(k), (q.shape[1], k.shape[1]), (q.shape[2], v.shape[2]))
        planning.check_limits(spec)
        launch, size = prepare_plan(spec, q, k, v, out), planning.workspace_bytes(spec, q.device)
    new_workspace = _workspace_allocator(size, q.device)

    def attend(
        q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, out: Tensor, lse: Tensor | None, scoring: Scoring
    ) -> None:
        workspace = new_workspace() if size else None
        if offsets is not None and workspace is not None:
            planning.fill(spec, workspace, _packed_batch(*offsets))
        launch(q, k, v, out, lse, workspace, scoring)

    return attend


def _prepare_forward(
    build: Callable[[Tensor, Tensor, Tensor, Tensor], _C.ForwardParams],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    built: _C.ForwardParams | None = None,
) -> RunPlan:
    params, device = built or build(q, k, v, out), q.get_device()
    run = _C.launcher(params, hardware(q.device).arch, device)
    widens = any(x.shape[-1] * x.itemsize % 16 for x in (k, v))  # FP8 rows that end inside 16 bytes
    in_place, is_empty = not widens and all(map(layouts.has_aligned_rows, (q, k, v, out))), not out.numel()
    q_shape, out_shape = q.shape, out.shape

    def launch(
        q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, workspace: Tensor | None, scoring: Scoring
    ) -> None:
        if is_empty:
            return
        variants, mask, packed = _unpack(scoring)
        stream = torch._C._cuda_getCurrentRawStream(device)
        if in_place and run((q, k, v, out, lse, workspace, mask, packed), scoring.scale, variants, stream):
            return
        with torch.no_grad():
            q, out = q.view(q_shape), out.view(out_shape)
            q, k, v = (layouts.aligned(x.to(q.dtype) if widens else x) for x in (q, k, v))
            result = out if layouts.is_aligned(out) else out.new_empty(out.shape)
            _prepare_forward(build, q, k, v, result)(q, k, v, result, lse, workspace, scoring)
            out.copy_(result)

    return launch


def prepare_backward(
    band: Band, deterministic: bool, sequences: int | None, mask: Tensor | None, has_dropout: bool, *tensors: Tensor
) -> Differentiate:
    """The tensors are grad_out, q, k, v and out, and none is empty."""
    grad_out, q, k, v, out = tensors
    params, size, query_plan, key_plan = backward_params(
        grad_out,
        q,
        k,
        v,
        out,
        _aligned_for(band, has_dropout),
        mask=mask,
        sequences=sequences,
        deterministic=deterministic,
    )
    prepare = functools.partial(prepare_backward, band, deterministic, sequences, _without_data(mask), has_dropout)
    in_place, device = all(map(layouts.has_aligned_rows, tensors)), q.get_device()
    splits = max(1, params.over_queries.num_splits), params.over_keys.num_splits, params.over_keys.num_splits
    parts = [layouts.following(x, heads_times=count) for x, count in zip((q, k, v), splits, strict=True)]
    params.grad_q, params.grad_k, params.grad_v = map(head_tensor, parts)
    new_dq, new_dk, new_dv = (layouts.allocator(x, q.device) for x in parts)
    sums = sum_params(parts, splits) if max(splits) > 1 else None
    totals = [layouts.allocator(layouts.following(x), q.device) for x in (q, k, v)]
    new_workspace, run = _workspace_allocator(size, q.device), _C.launcher(params, hardware(q.device).arch, device)
    plans = [(plan, plan.workspace - STAND_IN_ADDRESS) for plan in (key_plan, query_plan) if plan is not None]

    def differentiate(
        tensors: tuple[Tensor, ...], lse: Tensor, grad_lse: Tensor | None, offsets: Offsets, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        dq, dk, dv, workspace = new_dq(), new_dk(), new_dv(), new_workspace()
        if offsets is not None:
            cu_q, cu_k, spans = offsets
            for (plan, place), sides in zip(plans, ((cu_k, cu_q), (cu_q, cu_k)), strict=False):
                planning.run(planning.placed(plan, workspace.data_ptr() + place), _packed_batch(*sides, spans), device)
        variants, raw, packed = _unpack(scoring)
        stream = torch._C._cuda_getCurrentRawStream(device)
        arguments = *tensors, dq, dk, dv, lse, grad_lse, workspace, raw, packed
        if not (in_place and run(arguments, scoring.scale, variants, stream)):
            del arguments, dq, dk, dv, workspace
            return _on_copies(prepare, tensors, lse, grad_lse, offsets, scoring)
        if sums is not None:
            parts = dq, dk, dv
            dq, dk, dv = [new() if count > 1 else x for x, count, new in zip(parts, splits, totals, strict=True)]
            _C.sum_parts(sums, (*parts, dq, dk, dv), device, stream)
        if not scoring.needs_deltas:
            return dq, dk, dv, None
        deltas = workspace[params.dsoftmax_sum - STAND_IN_ADDRESS :][: lse.nbytes]
        return dq, dk, dv, deltas.view(lse.dtype).view(lse.shape)

    return differentiate


def _on_copies(
    prepare: Callable[..., Differentiate], tensors: tuple[Tensor, ...], *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    copies = tuple(map(layouts.aligned, tensors))
    dq, dk, dv, deltas = prepare(*copies)(copies, *rest)
    return _laid_out_like(tensors[1], dq), _laid_out_like(tensors[2], dk), _laid_out_like(tensors[3], dv), deltas


def empty_packed_mask(mask: Tensor) -> Tensor:
    """Room for `pack_mask`'s result. The mask's sizes may be symbolic."""
    return mask.new_empty(packed_mask_bytes(mask), dtype=torch.uint8)


def pack_mask(mask: Tensor) -> Tensor:
    """For a mask as `Scoring` holds it, which is not empty."""
    params, new_packed = _packing(None, mask)
    packed, device = new_packed(), mask.get_device()
    addresses = mask.data_ptr(), packed.data_ptr()
    _C.pack_mask(params, addresses, device, torch._C._cuda_getCurrentRawStream(device))
    return packed


@layouts.by_layout
def _packing(_: None, mask: Tensor) -> tuple[_C.Mask, Callable[[], Tensor]]:
    devices.backend_of(mask.device)  # It raises if this build has no kernels for the GPU.
    return mask_params(mask), _workspace_allocator(packed_mask_bytes(mask), mask.device)


def _packed_batch(cu_q: Tensor, cu_k: Tensor, spans: Tensor | None) -> _C.Batch:
    """A model's layers pass the same offsets, and finding their description is faster than making it."""
    return _batch_at((cu_q.data_ptr(), cu_k.data_ptr(), spans is not None and spans.data_ptr()), cu_q, cu_k, spans)


_batch_at = layouts.by_layout(lambda _, *offsets: packed_batch(*offsets))


def _unpack(scoring: Scoring) -> tuple[_C.Variants | None, Tensor | None, Tensor | None]:
    """The variants, the mask and its packing."""
    _, softcap, slopes, sinks, dropout_p, seed, mask, packed, k_scale, v_scale = scoring
    is_plain = slopes is sinks is seed is None and not softcap and k_scale is v_scale is _NO_SCALE
    variants = None if is_plain else variant_params(softcap, slopes, sinks, dropout_p, seed, k_scale, v_scale)
    if mask is None or not mask.numel():
        return variants, None, None
    return variants, mask, pack_mask(mask) if packed is None else packed


def _aligned_for(band: Band, has_dropout: bool) -> Band:
    """One draw serves a thread's keys in a block of 16."""
    return band._replace(key_alignment=16) if has_dropout else band


def _without_data(mask: Tensor | None) -> Tensor | None:
    """A prepared launch outlives the mask, and must not keep its memory."""
    return None if mask is None else torch.empty_strided(mask.shape, mask.stride(), dtype=mask.dtype, device="meta")


def _laid_out_like(model: Tensor, gradient: Tensor) -> Tensor:
    target = layouts.empty_following(model)
    return gradient if gradient.stride() == target.stride() else target.copy_(gradient)


def _workspace_allocator(size: int, device: torch.device) -> Callable[[], Tensor]:
    return layouts.allocator(torch.empty(size, dtype=torch.uint8, device="meta"), device)
