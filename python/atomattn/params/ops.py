"""Builders of the structs that the append and merge kernels take. They trust their arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atomattn import _C
from atomattn.params.plan import int_vector

_ELEMENT_TYPES = {
    torch.float16: _C.ElementType.float16,
    torch.bfloat16: _C.ElementType.bfloat16,
    torch.float32: _C.ElementType.float32,
}


def append_params(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> _C.AppendParams:
    """The params for `append_kv` on these tensors."""
    params = _C.AppendParams()
    for side, new, cache in ((params.k, k, k_cache), (params.v, v, v_cache)):
        side.new_ptr, side.new_strides = new.data_ptr(), new.stride()
        side.cache_ptr, side.cache_strides = cache.data_ptr(), cache.stride()
        side.d = cache.shape[3]
    params.slots, params.num_tokens = int_vector(slots), slots.shape[0]
    params.num_pages, params.page_size, params.h_k = k_cache.shape[:3]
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
