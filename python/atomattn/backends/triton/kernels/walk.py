"""How a program of a dense or packed call finds its tile."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from atomattn.backends.triton.kernels.band import Band, Heads, Sequence, rows_of


class Packing(NamedTuple):
    """All None for dense tensors."""

    query_offsets: Any = None
    key_offsets: Any = None
    spans: Any = None
    tiles_before: Any = None  # for each sequence


@triton.jit
def row_tile(band, heads, sequence, kv_head, tile, BLOCKS: tl.constexpr):
    row = tile * BLOCKS.own + tl.arange(0, BLOCKS.own)
    return rows_of(band, heads, sequence, row // heads.group, kv_head * heads.group + row % heads.group)


@triton.jit
def _extent(offsets, index, total):
    """A sequence's start and length, which stay inside the tensor whatever the offsets hold."""
    begin, end = tl.load(offsets + index), tl.minimum(tl.load(offsets + index + 1), total)
    is_valid = (begin >= 0) & (begin < end)
    return tl.where(is_valid, begin, 0).to(tl.int32), tl.where(is_valid, end - begin, 0).to(tl.int32)


@triton.jit(do_not_specialize=["sequences", "total", "group", "tile_size"])
def atomattn_count_tiles(tiles_before, offsets, sequences, total, group, tile_size):
    before = tl.zeros((), tl.int64)
    for first in range(0, sequences, 1024):
        index = first + tl.arange(0, 1024)
        tiles = tl.cdiv(_extent(offsets, tl.minimum(index, sequences - 1), total)[1] * group, tile_size).to(tl.int64)
        tl.store(tiles_before + index, before + tl.cumsum(tiles, 0) - tiles, index < sequences)
        before += tl.sum(tiles)


@triton.jit(
    do_not_specialize=["sequences", "heads_kv", "group", "tokens", "keys", "offset", "left", "right", "chunk", "tiles"],
)
def atomattn_run_tiles(
    tensors, scoring, packing, sequences, heads_kv, group, tokens, keys, offset, left, right, chunk, tiles,
    RUN: tl.constexpr, OWNS_ROWS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """The grid is (batch * KV heads * tiles, slices of columns, parts). Packed sequences share one batch entry."""
    tile, head = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    if OWNS_ROWS:  # under a causal band, the last rows take longest
        tile = tiles - 1 - tile
    zero = tl.zeros((), tl.int32)
    if packing.tiles_before is None:
        sequence, band = Sequence(head // heads_kv, zero, tokens, zero, keys, offset), Band(left, right, chunk, None)
    else:
        index, after = zero, sequences
        while after - index > 1:
            middle = (index + after) // 2
            is_before = tl.load(packing.tiles_before + middle) <= tile
            index, after = tl.where(is_before, middle, index), tl.where(is_before, after, middle)
        tile -= tl.load(packing.tiles_before + index).to(tl.int32)
        first_token, num_tokens = _extent(packing.query_offsets, index, tokens)
        first_key, num_keys = _extent(packing.key_offsets, index, keys)
        sequence = Sequence(zero, first_token, num_tokens, first_key, num_keys, num_keys - num_tokens)
        band = Band(left, right, chunk, packing.spans)
        if tile * BLOCKS.own >= (num_tokens * group if OWNS_ROWS else num_keys):
            return
    first_column = tl.program_id(1) * BLOCKS.columns
    RUN(tensors, scoring, band, Heads(heads_kv, group, tokens), sequence, head % heads_kv, tile, first_column, BLOCKS)
