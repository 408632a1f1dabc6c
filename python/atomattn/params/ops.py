"""Builders of the structs that the small kernels take. They trust their arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from atomattn import _C
from atomattn.params.plan import int_vector

_ELEMENT_TYPES = {
    torch.float16: _C.ElementType.float16,
    torch.bfloat16: _C.ElementType.bfloat16,
    torch.float32: _C.ElementType.float32,
    torch.float8_e4m3fn: _C.ElementType.float8_e4m3fn,
    torch.float8_e5m2: _C.ElementType.float8_e5m2,
}


class Rotary(NamedTuple):
    """The tensors of `append_kv` that serve its rotary embedding."""

    q: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    positions: Tensor | None = None


def append_params(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    rotary: Rotary | None = None,
    interleaved: bool = False,
) -> _C.AppendParams:
    """The params for `append_kv` on these tensors, with scales of 1."""
    params = _C.AppendParams()
    params.k, params.v = _cache_write(k, k_cache), _cache_write(v, v_cache)
    params.slots, params.num_tokens = int_vector(slots), slots.shape[0]
    params.num_pages, params.page_size, params.h_k = k_cache.shape[:3]
    params.new_type, params.cache_type = _ELEMENT_TYPES[k.dtype], _ELEMENT_TYPES[k_cache.dtype]
    q, cos, sin, positions = rotary or Rotary()
    if cos is None or sin is None:
        return params

    tables = params.rotary
    tables.cos_ptr, tables.cos_strides = cos.data_ptr(), cos.stride()
    tables.sin_ptr, tables.sin_strides = sin.data_ptr(), sin.stride()
    tables.num_positions, tables.num_angles = cos.shape
    tables.type, tables.interleaved = _ELEMENT_TYPES[cos.dtype], interleaved
    if positions is not None:
        tables.positions = int_vector(positions)
    if q is not None:
        params.q, params.h = _cache_write(q, q[:, None, :, : 2 * cos.shape[1]]), q.shape[1]
    return params


def cache_scale(scale: float | Tensor) -> _C.CacheScale:
    """For a float, or a contiguous float32 tensor of one value or of one for each KV head."""
    if isinstance(scale, Tensor):
        return _C.CacheScale(1.0, scale.data_ptr(), scale.numel() > 1)
    return _C.CacheScale(scale, 0, 0)


def _cache_write(new: Tensor, cache: Tensor) -> _C.CacheWrite:
    side = _C.CacheWrite()
    side.new_ptr, side.new_strides = new.data_ptr(), new.stride()
    side.cache_ptr, side.cache_strides = cache.data_ptr(), cache.stride()
    side.d, side.scale = cache.shape[3], cache_scale(1.0)
    return side


def sum_params(parts: Sequence[Tensor], counts: Sequence[int]) -> _C.SumParams:
    """The params for adding up dq, dk and dv, whose heads have these numbers of parts."""
    params, gradients = _C.SumParams(), [_C.SplitGradient() for _ in parts]
    for gradient, tensor, count in zip(gradients, parts, counts, strict=True):
        gradient.size = tensor.numel() // count if count > 1 else 0
        gradient.head_stride, gradient.num_parts = tensor.stride(1), count
    params.gradients, params.is_bf16 = gradients, parts[0].dtype == torch.bfloat16
    return params


def merge_params(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> _C.MergeParams:
    """The params for merging up to eight parts into `out` and `lse`. Packed rows are described as [1, T, H]."""
    params = _C.MergeParams()
    params.parts = [_merge_state(*part) for part in zip(outs, lses, strict=True)]
    params.merged = _merge_state(out, lse)
    params.rows = (1, *out.shape[:-1])[-3:]
    params.d = out.shape[-1]
    return params


def moved_merge_params(
    model: _C.MergeParams, outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor
) -> _C.MergeParams:
    """A copy of `model` with the addresses of other tensors, which have the same layouts."""
    params = _C.MergeParams(model)
    parts = params.parts
    for state, values, logits in zip((params.merged, *parts), (out, *outs), (lse, *lses), strict=True):
        state.o_ptr, state.lse_ptr = values.data_ptr(), logits.data_ptr()
    params.parts = parts
    return params


def _merge_state(out: Tensor, lse: Tensor) -> _C.MergeState:
    state = _C.MergeState()
    state.o_ptr, state.lse_ptr = out.data_ptr(), lse.data_ptr()
    state.o_type = _ELEMENT_TYPES[out.dtype]
    if out.dim() == 3:
        state.o_strides, state.lse_strides = (0, *out.stride()), (0, *reversed(lse.stride()))
    else:
        state.o_strides, state.lse_strides = out.stride(), lse.stride()
    return state
