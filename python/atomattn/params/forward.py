"""Builders of the forward kernel's params, which mirror FlashAttention's `Flash_fwd_params`."""

import math

import torch
from torch import Tensor

from atomattn import _C
from atomattn.params.hardware import Hardware, hardware

DEBUG_FLAGS = 0
TRACE = 0
_MAX_SPLITS = 32
# Starting and finishing an atom, and writing and merging a partial result, in key tiles.
_ATOM_COST, _SPLIT_COST = 0.5, 2.5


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
    params = _tensor_params(q[None], keys, values, out[None], lse, scale)
    params.is_causal = plan.is_causal
    params.window_size_left, params.window_size_right = plan.window_size_left, plan.window_size_right
    params.is_paged = plan.is_paged
    if k.numel():
        params.box_rows = plan.box_rows if plan.is_paged else plan.tile_keys

    workspace = _C.Workspace(plan)
    params.workspace, params.num_sm = plan.workspace, plan.num_sm
    params.atoms, params.num_atoms, params.schedule = workspace.atoms, workspace.max_atoms, workspace.schedule
    params.block_table = workspace.block_table if plan.max_columns else 0
    params.covered, params.arrivals = workspace.covered, workspace.arrivals
    params.oaccum_ptr, params.partial_stats = workspace.partial_out, workspace.partial_stats
    return params


def dense_params(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    *,
    causal: bool = False,
    causal_offset: int | None = None,
    window: tuple[int, int] = (-1, -1),
    lse: Tensor | None = None,
    scale: float | None = None,
) -> tuple[_C.ForwardParams, int]:
    """The params for [B, H, S, D] tensors, and the bytes of workspace that a launch must bring."""
    params = _tensor_params(*(x.transpose(1, 2) for x in (q, k, v, out)), lse, scale)
    params.is_causal, (params.window_size_left, params.window_size_right) = causal, window
    params.causal_offset = params.page_size - params.total_q if causal_offset is None else causal_offset

    machine = hardware(q.device)
    rows = params.total_q * params.h_h_k_ratio
    is_narrow = rows <= _C.NARROW_ROWS
    if k.numel():
        params.box_rows = 16 if is_narrow else params.tile_keys
    heads, row_tiles = params.b * params.h_k, -(-rows // params.tile_rows)
    params.num_splits = params.section_heads = 1
    if not heads * row_tiles:
        return params, 0

    params.num_atoms = heads * row_tiles
    key_tiles = [_key_tiles(params, tile) for tile in (0, row_tiles // 2, row_tiles - 1)]
    params.num_splits = _choose_splits(params, machine, max(key_tiles), is_narrow)
    params.num_atoms *= params.num_splits
    params.num_sm = min(machine.num_sm, params.num_atoms)
    params.partial_stride = min(max(rows, _C.MAX_MATH_WARPS), params.tile_rows)

    # Uneven atoms are drawn longest first, from sections large enough that the last one evens out the SMs.
    draws = min(key_tiles) < max(key_tiles) and params.num_atoms > machine.num_sm
    if draws:
        head_bytes = 2 * params.page_size * (params.d + params.dv)
        params.section_heads = max(1, min(heads, -(-6 * machine.num_sm // row_tiles), machine.l2_bytes // 2 // head_bytes))
    return params, _place_scratch(params, draws)


def _tensor_params(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, scale: float | None) -> _C.ForwardParams:
    """Describes tensors of the form [batch or page, row, head, column]."""
    params = _C.ForwardParams()
    describe_tensors(params, q=q, k=k, v=v, o=out)
    params.softmax_lse_ptr = 0 if lse is None else lse.data_ptr()
    params.b, params.total_q, params.h, params.d = q.shape
    params.num_pages, params.page_size, params.h_k, params.dv = v.shape
    params.h_h_k_ratio = params.h // params.h_k
    tile = _C.forward_tile(params.d, params.dv)
    params.d_rounded, params.dv_rounded = tile.head_dim, tile.head_dim_v
    params.tile_rows, params.tile_keys, params.box_rows = tile.rows, tile.keys, 1
    scale = params.d**-0.5 if scale is None else scale
    params.scale_softmax, params.scale_softmax_log2 = scale, scale * math.log2(math.e)
    params.is_bf16 = q.dtype == torch.bfloat16
    params.debug_flags, params.trace = DEBUG_FLAGS, TRACE
    return params


def describe_tensors(params: object, **tensors: Tensor) -> None:
    """Sets x_ptr, x_batch_stride, x_row_stride and x_head_stride for each tensor x."""
    for name, tensor in tensors.items():
        setattr(params, f"{name}_ptr", tensor.data_ptr())
        for dim, stride in zip(("batch", "row", "head"), tensor.stride(), strict=False):
            setattr(params, f"{name}_{dim}_stride", stride)


def _key_tiles(params: _C.ForwardParams, index: int) -> int:
    atom = _C.dense_atom(params, index)
    return max(1, -(-(atom.key_end - atom.key_begin) // params.tile_keys))  # type: ignore[no-any-return]


def _choose_splits(params: _C.ForwardParams, machine: Hardware, key_tiles: int, is_narrow: bool) -> int:
    """The number of parts for each row tile's keys that ends the launch soonest."""
    if params.num_atoms >= 4 * machine.num_sm:
        return 1
    tile_bytes = 2 * params.tile_keys * (params.d_rounded + params.dv_rounded)

    def wave_us(atoms: int) -> float:
        if is_narrow:
            return float(tile_bytes * max(1 / machine.sm_bytes_per_us, atoms / machine.bytes_per_us))
        return float(tile_bytes * params.tile_rows / machine.sm_flops_per_us)

    def launch_us(splits: int) -> float:
        waves, rest = divmod(params.num_atoms * splits, machine.num_sm)
        loop = -(-key_tiles // splits) * (waves * wave_us(machine.num_sm) + bool(rest) * wave_us(rest))
        return float(loop + (waves + bool(rest)) * (_ATOM_COST + (splits > 1) * _SPLIT_COST) * wave_us(1))

    most = min(key_tiles, _MAX_SPLITS, 8 * machine.num_sm // params.num_atoms)
    return min(range(1, most + 1), key=lambda splits: launch_us(splits) * (1 + 0.003 * splits))


def _place_scratch(params: _C.ForwardParams, draws: bool) -> int:
    """Lays out counters and partial results at a stand-in address, which the launch moves. Returns their size."""
    rows: int = params.num_atoms * params.partial_stride if params.num_splits > 1 else 0
    params.num_counters = rows + draws
    if not params.num_counters:
        return 0
    params.workspace = params.arrivals = 256
    params.draws = params.arrivals + 4 * rows if draws else 0
    params.partial_stats = params.arrivals + (4 * rows // 256 + 1) * 256
    params.oaccum_ptr = params.partial_stats + (8 * rows // 256 + 1) * 256
    return int(params.oaccum_ptr + 4 * rows * params.dv_rounded - params.workspace)
