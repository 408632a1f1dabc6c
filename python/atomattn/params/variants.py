"""Builders of the structs for masks and score variants."""

from torch import Tensor

from atomattn import _C
from atomattn.params.ops import cache_scale
from atomattn.params.walk import Scratch


def mask_params(mask: Tensor) -> _C.Mask:
    """For a 4-D mask with a size of 1 where it broadcasts."""
    params = _C.Mask()
    params.ptr, params.type = mask.data_ptr(), getattr(_C.MaskType, str(mask.dtype).removeprefix("torch."))
    params.batches, params.heads, params.rows, params.columns = mask.shape
    params.batch_stride, params.head_stride, params.row_stride, params.column_stride = mask.stride()
    return params


def packed_mask_bytes(mask: Tensor) -> int:
    batches, heads, rows, columns = mask.shape
    block: int = _C.MASK_BLOCK
    blocks = batches * heads * ((rows + block - 1) // block) * ((columns + block - 1) // block)
    return int(_C.PACKED_BLOCK_BYTES) * blocks


def reserve_lists(walk: _C.Walk, mask: _C.Mask, scratch: Scratch) -> None:
    """Makes a dense walk skip what the mask hides."""
    walk.listed_tiles = scratch.take(_C.tile_list_bytes(walk, mask))


def variant_params(
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
) -> _C.Variants:
    params = _C.Variants()
    params.softcap, params.p_dropout = softcap, dropout_p
    params.k_scale, params.v_scale = cache_scale(k_scale), cache_scale(v_scale)
    for field, tensor in (("alibi_slopes_ptr", alibi_slopes), ("sinks_ptr", sinks), ("dropout_seed_ptr", dropout_seed)):
        if tensor is not None:
            setattr(params, field, tensor.data_ptr())
    return params
