"""The builder of the backward kernels' params."""

import math
from typing import NamedTuple

from torch import Tensor

from atomattn import _C
from atomattn.params import walk
from atomattn.params.forward import describe_maths
from atomattn.params.hardware import Hardware, hardware
from atomattn.params.plan import packed_spec, plan_params
from atomattn.params.variants import mask_params, reserve_lists

# Fusing saves two of seven products, but its sum for grad_q costs memory traffic and slows the other five. By
# architecture and padded head size, it pays from this many keys a query on.
_FUSED_MIN_KEYS = {(90, 64): 1100, (90, 128): 3000, (80, 64): 160, (80, 128): 160, (80, 192): 160, (80, 256): 160}

_ATOM_US = 3  # to start and finish an atom
_SUM_US = 7  # to launch the sum of the parts


class BackwardLaunch(NamedTuple):
    """The params, less the gradients' tensors, and what a launch must provide."""

    params: _C.BackwardParams
    workspace_bytes: int
    # For packed sequences: the plans to make first. The second takes the two sides' offsets swapped.
    query_plan: _C.PlanParams | None
    key_plan: _C.PlanParams | None


def backward_params(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    band: walk.Band,
    *,
    mask: Tensor | None = None,
    sequences: int | None = None,
    deterministic: bool = False,
    scale: float | None = None,
) -> BackwardLaunch:
    """For tensors that are dense, [B, H, S, D], or hold this many packed `sequences`, [T, H, D]. None may be empty."""
    params, scratch, machine = _C.BackwardParams(), walk.Scratch(), hardware(q.device)
    tile = _C.backward_tile(machine.schedules, q.shape[-1], v.shape[-1])
    machine = machine.running(tile)
    params.grad_o, params.q, params.k, params.v, params.o = map(head_tensor, (grad_out, q, k, v, out))
    params.b, params.seqlen_q, params.h, _ = _rows_first(q).shape
    _, params.seqlen_k, params.h_k, _ = _rows_first(k).shape
    describe_maths(params, q, v, tile, scale)
    if mask is not None:
        params.mask = mask_params(mask)

    rows = params.b * params.h * params.seqlen_q
    params.workspace = params.counters = scratch.take(256)
    params.softmax_lse_log2_ptr, params.dsoftmax_sum = scratch.take(4 * rows), scratch.take(4 * rows)
    fused = not deterministic and _fusing_pays(params, machine, band, sequences)
    if fused:
        params.dq_accum_ptr = scratch.take(4 * -(-rows // 8) * 8 * params.d_rounded)  # rows may lie in blocks of 8

    def build(over: _C.Walk, heads: int, own_rows: int, streamed_rows: int, band: walk.Band) -> _C.PlanParams | None:
        over.b, over.h_k, over.h_h_k_ratio = params.b, heads, 1
        over.total_q, over.page_size, over.tile_rows, over.tile_keys = own_rows, streamed_rows, tile.rows, tile.keys
        walk.derive_atoms(over, band)
        if mask is not None:
            reserve_lists(over, params.mask, scratch)
        splits = _choose_splits(over, machine, sequences, params.d_rounded + params.dv_rounded, params.h // heads)
        if sequences is None:
            head_bytes = 2 * streamed_rows * (params.d + params.dv) * (1 + fused) * params.h // heads
            over.draws = params.counters if walk.spread(over, machine, splits, head_bytes) else 0
            return None
        spec = packed_spec(band, sequences, own_rows, streamed_rows, (heads, heads), (params.d, params.dv))
        plan = plan_params(spec, q.device)
        plan.tile_rows, plan.tile_keys = tile.rows, tile.keys
        plan.num_sm, plan.rates.sm_flops_per_us = machine.num_sm, machine.sm_flops_per_us
        plan.fixed_parts = over.num_splits = splits
        plan.workspace = scratch.take(_C.Workspace(plan).bytes)
        walk.follow_plan(over, plan)
        return plan

    query_plan = None if fused else build(params.over_queries, params.h, params.seqlen_q, params.seqlen_k, band)
    key_plan = build(params.over_keys, params.h_k, params.seqlen_k, params.seqlen_q, band.mirrored())
    params.side_by_side = not fused and sequences is None and _has_few_waves(params, machine, tile)
    return BackwardLaunch(params, scratch.bytes, query_plan, key_plan)


def head_tensor(tensor: Tensor) -> _C.HeadTensor:
    described = _C.HeadTensor()
    described.ptr = tensor.data_ptr()
    described.batch_stride, described.row_stride, described.head_stride, _ = _rows_first(tensor).stride()
    return described


def _rows_first(tensor: Tensor) -> Tensor:
    """[batch, row, head, column], from either layout."""
    return tensor.transpose(1, 2) if tensor.dim() == 4 else tensor[None]


def _fusing_pays(params: _C.BackwardParams, machine: Hardware, band: walk.Band, sequences: int | None) -> bool:
    # The sum is as wide as the padded head. With little padding, it stays near twice the size of q.
    if not _C.can_fuse_backward(machine.arch, params.d, params.dv) or 8 * params.d < 7 * params.d_rounded:
        return False
    queries, keys = params.seqlen_q / (sequences or 1), params.seqlen_k / (sequences or 1)
    middle_position = (keys - queries if band.offset is None else band.offset) + queries / 2
    right = 0 if band.causal else band.right
    first = 0 if band.left < 0 else max(0, middle_position - band.left)
    end = keys if right < 0 else min(keys, middle_position + right)
    most = band.chunk / (2 if band.causal else 1) if band.chunk else keys
    share = 0.5 if params.mask.rows > 1 and params.mask.columns > 1 else 1  # a guess at what a mask leaves
    if machine.arch == 90 and params.d_rounded == 128 and params.h > params.h_k:
        share *= 2 / 3  # a whole group's sums crowd L2
    return bool(share * min(end - first, most) >= _FUSED_MIN_KEYS[machine.arch, params.d_rounded])


def _has_few_waves(params: _C.BackwardParams, machine: Hardware, tile: _C.Tile) -> bool:
    """Whether the passes would leave so many SMs idle that they gain from running side by side."""
    query_waves, key_waves = (
        params.b * heads * math.ceil(rows / tile.rows) / machine.num_sm
        for heads, rows in ((params.h, params.seqlen_q), (params.h_k, params.seqlen_k))
    )
    return bool(query_waves <= 5 or (key_waves <= 3 and params.seqlen_k >= 4 * tile.rows))


def _choose_splits(over: _C.Walk, machine: Hardware, sequences: int | None, columns: int, group: int) -> int:
    """The number of parts that ends a pass soonest. Each streamed tile comes once for each of `group` heads."""
    lengths = [length / (sequences or 1) for length in walk.sample_key_tiles(over)]
    tile_us = 4 * over.tile_rows * over.tile_keys * columns * group / machine.sm_flops_per_us
    part_us: float = 4 * over.num_atoms * over.tile_rows * columns / machine.bytes_per_us

    def pass_us(splits: int) -> float:
        atoms_us = [math.ceil(tiles / splits) * tile_us + _ATOM_US for tiles in lengths]
        return walk.busy_us(over, machine, splits, atoms_us) + (splits > 1) * (_SUM_US + splits * part_us)

    # That bounds the parts' memory too.
    most = min(int(max(lengths)), 4 * machine.num_sm // over.num_atoms)
    return min(range(1, max(1, most) + 1), key=pass_us)
