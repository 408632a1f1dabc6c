"""Builders of the planner's structs."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from atomattn import _C
from atomattn.params.hardware import Hardware, hardware
from atomattn.params.walk import Band

MAX_CUTE_HEAD_DIM = 256
_MAX_BOX_ROWS = 64
_MAX_HEAD_LANES = 4


class PlanSpec(NamedTuple):
    """What stays the same for a plan's lifetime. Packed keys are one page, of `page_size` tokens."""

    source: Literal["table", "deepspeed", "packed"]
    max_requests: int
    max_tokens: int
    max_columns: int
    heads_q: int
    heads_kv: int
    head_dim: int
    head_dim_v: int
    page_size: int
    causal: bool = True
    window_left: int = -1
    window_right: int = -1
    chunk: int = 0
    key_alignment: int = 1
    is_mirrored: bool = False
    has_spans: bool = False
    tree_size: int = 0
    shares_prefixes: bool = True
    batch_invariant: bool = False
    sm_margin: int = 0
    kv_element_bytes: int = 2

    @property
    def band(self) -> Band:
        sides = self.window_left, self.window_right
        return Band(self.causal, *sides, None, self.chunk, self.key_alignment, self.is_mirrored, self.has_spans)


def packed_spec(
    band: Band, sequences: int, tokens: int, keys: int, heads: tuple[int, int], head_dims: tuple[int, int]
) -> PlanSpec:
    """The heads are those of q and k, and their sizes those of k and v."""
    causal, left, right, _, *rest = band
    return PlanSpec("packed", sequences, tokens, 0, *heads, *head_dims, keys, causal, left, right, *rest)  # type: ignore[arg-type]


def plan_params(spec: PlanSpec, device: torch.device) -> _C.PlanParams:
    """The planner's params for a device. `_C.Workspace(params).bytes` is the size that `params.workspace` needs."""
    params = _C.PlanParams()
    # Only a packed call's capacity says how long its requests are.
    mean_rows = spec.max_tokens * spec.heads_q // spec.heads_kv // max(1, spec.max_requests) * (spec.source == "packed")
    machine = hardware(device)
    tile = choose_tile(machine, spec.head_dim, spec.head_dim_v, mean_rows)
    params.max_requests, params.max_tokens, params.max_columns = spec.max_requests, spec.max_tokens, spec.max_columns
    params.h_k, params.h_h_k_ratio = spec.heads_kv, spec.heads_q // spec.heads_kv
    params.d_rounded, params.dv_rounded = max(tile.head_dim, spec.head_dim), max(tile.head_dim_v, spec.head_dim_v)
    params.tile_rows, params.tile_keys = tile.rows, tile.keys
    params.is_paged, params.page_size = spec.source != "packed", spec.page_size
    params.box_rows = paged_box_rows(spec.page_size, tile) if params.is_paged else 1
    spec.band.fill(params)
    params.key_alignment = math.lcm(spec.key_alignment, params.box_rows)
    if spec.batch_invariant:
        # Every token then meets the same tiles in the same kind of atom, and no merge.
        params.fixed_parts, params.key_alignment = 1, tile.keys
    params.has_spans, params.tree_words = spec.has_spans, -(-spec.tree_size // 32)
    params.shares_prefixes = spec.shares_prefixes
    params.kv_element_bytes = spec.kv_element_bytes
    params.num_sm = _ctas_within(spec.sm_margin, machine, device)
    params.head_lanes = math.gcd(spec.heads_kv, _MAX_HEAD_LANES) if params.num_sm >= _MAX_HEAD_LANES else 1
    params.rates.bytes_per_us = machine.bytes_per_us
    params.rates.sm_flops_per_us, params.rates.sm_bytes_per_us = machine.sm_flops_per_us, machine.sm_bytes_per_us
    return params


def _ctas_within(sm_margin: int, machine: Hardware, device: torch.device) -> int:
    sms = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else machine.num_sm
    return max(1, machine.num_sm // sms * (sms - sm_margin))


def choose_tile(machine: Hardware, head_dim: int, head_dim_v: int, rows: int) -> _C.Tile:
    """The forward tile for requests of about this many rows. A taller one wastes more on short requests."""
    sizes = min(head_dim, MAX_CUTE_HEAD_DIM), min(head_dim_v, MAX_CUTE_HEAD_DIM)
    return _C.forward_tile(machine.arch, *sizes, 192 if rows >= 2048 else 128)


def paged_box_rows(page_size: int, tile: _C.Tile) -> int:
    """A TMA box lies inside one page and one tile. Boxes of under 8 keys are slower than cp.async."""
    rows = math.gcd(page_size, tile.keys, _MAX_BOX_ROWS)
    return rows if rows >= 8 and tile.arch == 90 else 1


def paged_batch(
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    spans: Tensor | None = None,
    tree_mask: Tensor | None = None,
) -> _C.Batch:
    batch = _C.Batch()
    batch.num_requests, batch.num_columns = kv_lens.shape[0], block_table.shape[1]
    batch.cu_seqlens_q, batch.kv_lens = int_vector(cu_seqlens_q), int_vector(kv_lens)
    batch.block_table, batch.block_table_row_stride = int_vector(block_table), block_table.stride(0)
    batch.spans, batch.tree_mask = _token_table(spans), _token_table(tree_mask)
    return batch


def packed_batch(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, spans: Tensor | None = None) -> _C.Batch:
    batch = _C.Batch()
    batch.num_requests = cu_seqlens_q.shape[0] - 1
    batch.cu_seqlens_q, batch.cu_seqlens_k = int_vector(cu_seqlens_q), int_vector(cu_seqlens_k)
    if spans is not None:
        batch.spans = _token_table(spans)
    return batch


def deepspeed_batch(atoms: Tensor) -> _C.Batch:
    """`atoms` is a contiguous int32 [n, 8], aligned to 8 bytes."""
    batch = _C.Batch()
    batch.num_requests, batch.deepspeed_atoms = atoms.shape[0], atoms.data_ptr()
    return batch


def _token_table(values: Tensor | None) -> _C.TokenTable:
    table = _C.TokenTable()
    if values is not None:
        table.first_row, table.row_stride = int_vector(values), values.stride(0)
        table.rows, table.columns = values.shape
    return table


def int_vector(values: Tensor) -> _C.IntVector:
    """Describes an int32 or int64 tensor along its last dimension."""
    vector = _C.IntVector()
    vector.ptr, vector.stride, vector.is_int64 = values.data_ptr(), values.stride(-1), values.dtype == torch.int64
    return vector
