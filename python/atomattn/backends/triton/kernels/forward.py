"""Attention of one tile of rows, and the merging of rows whose keys were cut into parts."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from atomattn.backends.triton.kernels.band import in_band, in_tree, key_places, keys_seen_by
from atomattn.backends.triton.kernels.products import add_weighted, load_own, products, scaled, store_strips, zero_sums
from atomattn.backends.triton.kernels.scores import drop, score
from atomattn.backends.triton.kernels.tiles import Places, load, store, tile_width
from atomattn.backends.triton.kernels.walk import row_tile


class Tensors(NamedTuple):
    q: Any
    k: Any
    v: Any
    out: Any
    lse: Any
    partial_out: Any  # float32; a part's result lies in one slot, which is its token in this view
    partial_lse: Any
    last: None = None


class Parts(NamedTuple):
    """The slots of some of a row's partial results."""

    first: Any
    step: Any
    number: Any


@triton.jit
def attend(tensors, scoring, rows, sequence, kv_head, begin, end, has_sinks, first_column, BLOCKS: tl.constexpr):
    """Some strips of the rows' output over the keys [begin, end), and their LSE."""
    queries, values = load_own(tensors.q, rows.places, 0, BLOCKS), zero_sums(tensors.v, BLOCKS)
    top = tl.full((BLOCKS.own,), float("-inf"), tl.float32)
    total = tl.full((BLOCKS.own,), 1.0, tl.float32)
    if scoring.sinks is not None:
        top = tl.where(has_sinks, tl.load(scoring.sinks + rows.places.head), top)

    # Tiles start at multiples of their size, so that a row's bits do not depend on the rows beside it.
    for first in range(begin // BLOCKS.other * BLOCKS.other, end, BLOCKS.other):
        keys = first + tl.arange(0, BLOCKS.other)
        is_live = (keys >= begin) & (keys < end)
        places, is_visible = key_places(sequence, keys, kv_head, is_live), in_band(rows, keys, 1)
        if sequence.tree_bits is not None:
            is_visible |= in_tree(sequence, rows, keys, is_live)
        scores = products(queries, tensors.q, rows.places, tensors.k, places, BLOCKS)
        scores, _ = score(scores, is_visible, scoring, rows, keys, kv_head, 1)
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, decay = tl.exp(scores - base[:, None]), tl.exp(top - base)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        weights, values = drop(weights, scoring, rows, keys, 1), scaled(values, decay[:, None])
        values = add_weighted(values, weights, tensors.v, places, first_column, tensors.out, BLOCKS)

    total = tl.where(total == 0, 1.0, total)
    factor = scoring.out_scale / total
    if scoring.v_scales is not None:
        factor *= tl.load(scoring.v_scales + kv_head * scoring.v_scales_step)
    return scaled(values, factor[:, None]), top + tl.log(total)


@triton.jit
def write_result(tensors, rows, first_column, out, lse):
    store_strips(tensors.out, rows.places, first_column, out)
    if tensors.lse is not None:
        tl.store(tensors.lse + rows.index, lse, rows.places.is_live)


@triton.jit
def write_partial(tensors, slots, is_live, first_column, out, lse):
    store_strips(tensors.partial_out, _partial_places(slots, is_live), first_column, out)
    tl.store(tensors.partial_lse + slots, lse, is_live)


@triton.jit
def _partial_places(slots, is_live):
    zero = tl.zeros((), tl.int32)
    return Places(zero, slots, zero, is_live)


@triton.jit
def forward(tensors, scoring, band, heads, sequence, kv_head, tile, first_column, BLOCKS: tl.constexpr):
    rows = row_tile(band, heads, sequence, kv_head, tile, BLOCKS)
    begin, end = keys_seen_by(rows)
    part, parts = tl.program_id(2), tl.num_programs(2)
    origin = begin // BLOCKS.other * BLOCKS.other
    length = tl.cdiv(tl.cdiv(end - origin, BLOCKS.other), parts) * BLOCKS.other
    begin, end = tl.maximum(begin, origin + part * length), tl.minimum(end, origin + (part + 1) * length)
    out, lse = attend(tensors, scoring, rows, sequence, kv_head, begin, end, part == 0, first_column, BLOCKS)
    if tensors.partial_out is None:
        write_result(tensors, rows, first_column, out, lse)
    else:
        write_partial(tensors, rows.index * parts + part, rows.places.is_live, first_column, out, lse)


@triton.jit
def merge_parts(tensors, own, shared):
    """One row's output, as a tile, and its LSE. A part without keys is not read."""
    top, total = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    values = tl.zeros((1, tile_width(tensors.out.width, 512)), tl.float32)
    parts = own.number + shared.number
    for first in range(0, parts, 16):
        part = first + tl.arange(0, 16)
        slots = tl.where(
            part < own.number, own.first + part * own.step, shared.first + (part - own.number) * shared.step
        )
        lses = tl.load(tensors.partial_lse + slots, part < parts, other=float("-inf"))
        new_top = tl.maximum(top, tl.max(lses))
        base = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, decay = tl.exp(lses - base), tl.exp(top - base)
        outs = load(tensors.partial_out, _partial_places(slots, lses != float("-inf")), 0, 512)
        values = values * decay + tl.sum(outs * weights[:, None], 0, keep_dims=True)
        top, total = new_top, total * decay + tl.sum(weights)
    total = tl.where(total == 0, 1.0, total)
    return values / total, top + tl.log(total)


@triton.jit
def write_row(tensors, index, heads, tokens, out, lse):
    token = index % tokens + tl.arange(0, 1)
    store(tensors.out, Places(index // tokens // heads, token, index // tokens % heads, token >= 0), 0, out)
    if tensors.lse is not None:
        tl.store(tensors.lse + index, lse)


@triton.jit(do_not_specialize=["heads", "tokens", "parts"])
def atomattn_merge_rows(tensors, heads, tokens, parts):
    index = tl.program_id(0)
    out, lse = merge_parts(tensors, Parts(index * parts, 1, parts), Parts(0, 0, 0))
    write_row(tensors, index, heads, tokens, out, lse)
