"""Builders of the forward kernel's params, which mirror FlashAttention's `Flash_fwd_params`."""

import math

import torch
from torch import Tensor

from atomattn import _C
from atomattn.params import walk
from atomattn.params.hardware import Hardware, hardware
from atomattn.params.plan import choose_tile
from atomattn.params.variants import mask_params, reserve_lists

_MAX_SPLITS = 128
_MANY_ROWS_PER_SM = 512  # below this, tall tiles make too few waves
_WIDE_SPLIT_US = 4  # to zero the counters, and to run a merge whose code lies in no cache


def forward_params(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    plan: _C.PlanParams,
    *,
    lse: Tensor | None = None,
    scale: float | None = None,
) -> _C.ForwardParams:
    """The params that run a plan. q and out are [T, H, D]; k and v are [NB, P, Hk, D], or packed as [Tk, Hk, D]."""
    keys, values = (k, v) if plan.is_paged else (k[None], v[None])
    tile = _C.forward_tile(hardware(q.device).arch, q.shape[-1], v.shape[-1], plan.tile_rows)
    params = _tensor_params(q[None], keys, values, out[None], tile, lse, scale)
    if k.numel():
        params.box_rows = plan.box_rows if plan.is_paged else plan.tile_keys
    workspace = walk.follow_plan(params, plan)
    params.workspace, params.arrivals = plan.workspace, workspace.arrivals
    params.block_table = workspace.block_table if plan.max_columns else 0
    params.oaccum_ptr, params.partial_stats = workspace.partial_out, workspace.partial_stats
    return params


def dense_params(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    band: walk.Band,
    *,
    mask: Tensor | None = None,
    lse: Tensor | None = None,
    scale: float | None = None,
) -> tuple[_C.ForwardParams, int]:
    """The params for [B, H, S, D] tensors, and the bytes of workspace that a launch must bring."""
    q, k, v, out = (x.transpose(1, 2) for x in (q, k, v, out))
    rows = q.shape[1] * q.shape[2] // k.shape[2]
    machine, scratch = hardware(q.device), walk.Scratch()
    has_many_rows = q.shape[:3].numel() >= _MANY_ROWS_PER_SM * machine.num_sm
    tile = choose_tile(machine, q.shape[-1], v.shape[-1], rows if has_many_rows else 0)
    params = _tensor_params(q, k, v, out, tile, lse, scale)
    is_narrow = rows <= _C.NARROW_ROWS
    if k.numel():
        params.box_rows = params.tile_keys
    walk.derive_atoms(params, band)
    if not params.num_atoms:
        return params, 0

    params.workspace = walk.STAND_IN_ADDRESS
    if mask is not None and mask.numel():
        params.mask = mask_params(mask)
        reserve_lists(params, params.mask, scratch)
    splits = _choose_splits(params, machine, is_narrow)
    draws = walk.spread(params, machine, splits, head_bytes=2 * params.page_size * (params.d + params.dv))
    params.partial_stride = min(rows, params.tile_rows)
    partial_rows = params.num_atoms * params.partial_stride if splits > 1 else 0
    params.num_counters = partial_rows + draws
    if params.num_counters:
        params.arrivals = scratch.take(4 * params.num_counters)
        params.draws = params.arrivals + 4 * partial_rows if draws else 0
        params.partial_stats = scratch.take(8 * partial_rows)
        params.oaccum_ptr = scratch.take(4 * partial_rows * params.dv_rounded)
    return params, scratch.bytes


def describe_maths(
    params: _C.ForwardParams | _C.BackwardParams, q: Tensor, v: Tensor, tile: _C.Tile, scale: float | None
) -> None:
    params.d, params.dv, params.d_rounded, params.dv_rounded = q.shape[-1], v.shape[-1], tile.head_dim, tile.head_dim_v
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    params.scale_softmax, params.scale_softmax_log2 = scale, scale * math.log2(math.e)
    params.is_bf16 = q.dtype == torch.bfloat16


def _tensor_params(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, tile: _C.Tile, lse: Tensor | None, scale: float | None
) -> _C.ForwardParams:
    """Describes tensors of the form [batch or page, row, head, column]."""
    params = _C.ForwardParams()
    for name, tensor in {"q": q, "k": k, "v": v, "o": out}.items():
        setattr(params, f"{name}_ptr", tensor.data_ptr())
        for dim, stride in zip(("batch", "row", "head"), tensor.stride(), strict=False):
            setattr(params, f"{name}_{dim}_stride", stride)
    if k.itemsize == 1:
        params.kv_type = getattr(_C.CacheType, str(k.dtype).removeprefix("torch."))
    params.softmax_lse_ptr = 0 if lse is None else lse.data_ptr()
    params.b, params.total_q, params.h = q.shape[:3]
    params.num_pages, params.page_size, params.h_k = k.shape[:3]
    params.h_h_k_ratio = params.h // params.h_k
    params.tile_rows, params.tile_keys, params.box_rows = tile.rows, tile.keys, 1
    describe_maths(params, q, v, tile, scale)
    return params


def _choose_splits(params: _C.ForwardParams, machine: Hardware, is_narrow: bool) -> int:
    """The number of parts for each row tile's keys that ends the launch soonest."""
    atoms: int = params.num_atoms
    if atoms >= 4 * machine.num_sm:
        return 1
    lengths = walk.sample_key_tiles(params)
    tile_bytes: int = 2 * params.tile_keys * (params.d_rounded + params.dv_rounded)
    alone_us: float = tile_bytes * (
        1 / machine.sm_bytes_per_us if is_narrow else params.tile_rows / machine.sm_flops_per_us
    )

    def launch_us(splits: int) -> float:
        tiles = [-(-length // splits) for length in lengths]
        # The parts of a single wave share their merges.
        is_shared = is_narrow or atoms * splits <= machine.num_sm
        merge = splits * (_C.OWNED_MERGE_COST if is_shared else _C.WIDE_MERGE_COST)
        overhead = _C.WIDE_ATOM_COST + (splits > 1) * _C.WIDE_PART_COST + merge
        if not is_narrow:
            atoms_us = [(count + overhead) * alone_us for count in tiles]
            return walk.busy_us(params, machine, splits, atoms_us) + (splits > 1) * _WIDE_SPLIT_US

        def wave_us(ctas: int) -> float:
            return float(max(tiles) * max(alone_us, ctas * tile_bytes / machine.bytes_per_us) + overhead * alone_us)

        waves, rest = divmod(atoms * splits, machine.num_sm)
        return waves * wave_us(machine.num_sm) + bool(rest) * wave_us(rest)

    # Small counts, and the largest that fit in half a wave or in a number of whole ones.
    counts = {1, 2, 4, 8, *(half_waves * machine.num_sm // 2 // atoms for half_waves in (1, 2, 4, 6, 8, 12, 16))}
    most = min(max(lengths), _MAX_SPLITS, 8 * machine.num_sm // atoms)
    return min(sorted({max(1, min(count, most)) for count in counts}), key=launch_us)
