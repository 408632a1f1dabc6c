"""The passes of backward. Each gradient has one owner, so its bits repeat."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from atomattn.backends.triton.kernels.band import in_band, key_places, keys_seen_by, rows_of, tokens_that_see
from atomattn.backends.triton.kernels.products import (
    add_in_place,
    add_weighted,
    clear,
    load_own,
    products,
    scaled,
    store_strips,
    zero_sums,
)
from atomattn.backends.triton.kernels.scores import drop, score
from atomattn.backends.triton.kernels.tiles import Places, load
from atomattn.backends.triton.kernels.walk import row_tile


class Tensors(NamedTuple):
    grad_out: Any  # this and the next three may be in pieces
    q: Any
    k: Any
    v: Any
    whole_grad_out: Any
    out: Any
    grad_q: Any
    grad_k: Any
    grad_v: Any
    lse: Any
    grad_lse: Any
    deltas: Any  # rowsum(grad_out * out) - grad_lse
    last: None = None


@triton.jit
def read_lse(tensors, rows):
    """That of a row without keys becomes +inf, which makes its weights 0."""
    lse = tl.load(tensors.lse + rows.index, rows.places.is_live, other=float("-inf"))
    return tl.where(lse == float("-inf"), float("inf"), lse)


@triton.jit
def recompute_weights(products, lse, scoring, rows, keys, kv_head, KEY_AXIS: tl.constexpr):
    """The weights, those that dropout keeps, and the scores' derivatives by the products."""
    scores, slope = score(products, in_band(rows, keys, KEY_AXIS), scoring, rows, keys, kv_head, KEY_AXIS)
    # A huge score may round otherwise than it did in forward, and must not overflow.
    weights = tl.exp(tl.minimum(scores - tl.expand_dims(lse, KEY_AXIS), 0.0))
    return weights, drop(weights, scoring, rows, keys, KEY_AXIS), slope


@triton.jit
def score_gradients(weights, kept, grad_weights, deltas, scoring, KEY_AXIS: tl.constexpr):
    if scoring.dropout_seed is not None:
        grad_weights = tl.where(kept == 0, 0.0, grad_weights * scoring.out_scale)
    return tl.where(weights == 0, 0.0, weights * (grad_weights - tl.expand_dims(deltas, KEY_AXIS)))


@triton.jit
def read_deltas(tensors, rows):
    return tl.load(tensors.deltas + rows.index, rows.places.is_live, other=0.0)


@triton.jit
def over_queries(tensors, scoring, band, heads, sequence, kv_head, tile, first_column, BLOCKS: tl.constexpr):
    """Makes the deltas and grad_q."""
    rows = row_tile(band, heads, sequence, kv_head, tile, BLOCKS)
    lse, deltas = read_lse(tensors, rows), tl.zeros((BLOCKS.own,), tl.float32)
    for column in range(0, tensors.out.width, 64):
        outs = load(tensors.out, rows.places, column, 64).to(tl.float32)
        deltas += tl.sum(outs * load(tensors.whole_grad_out, rows.places, column, 64), 1)
    if tensors.grad_lse is not None:
        deltas -= tl.load(tensors.grad_lse + rows.index, rows.places.is_live, other=0.0)
    tl.store(tensors.deltas + rows.index, deltas, rows.places.is_live)

    queries, grads = load_own(tensors.q, rows.places, 0, BLOCKS), load_own(tensors.grad_out, rows.places, 0, BLOCKS)
    grad_q = zero_sums(tensors.q, BLOCKS)
    if not BLOCKS.columns:
        clear(tensors.grad_q, rows.places, BLOCKS)
    begin, end = keys_seen_by(rows)
    for first in range(begin // BLOCKS.other * BLOCKS.other, end, BLOCKS.other):
        keys = first + tl.arange(0, BLOCKS.other)
        places = key_places(sequence, keys, kv_head, (keys >= begin) & (keys < end))
        scores = products(queries, tensors.q, rows.places, tensors.k, places, BLOCKS)
        weights, kept, slope = recompute_weights(scores, lse, scoring, rows, keys, kv_head, 1)
        grad_weights = products(grads, tensors.grad_out, rows.places, tensors.v, places, BLOCKS)
        grad_products = score_gradients(weights, kept, grad_weights, deltas, scoring, 1) * slope
        if BLOCKS.columns:
            grad_q = add_weighted(grad_q, grad_products, tensors.k, places, first_column, tensors.out, BLOCKS)
        else:
            add_in_place(tensors.grad_q, rows.places, grad_products, tensors.k, places, BLOCKS)
    store_strips(tensors.grad_q, rows.places, first_column, grad_q)


@triton.jit
def over_keys(tensors, scoring, band, heads, sequence, kv_head, tile, first_column, BLOCKS: tl.constexpr):
    """Makes grad_k and grad_v, or the one that is not None. Each part of the rows has its own batch entry in them."""
    keys = tile * BLOCKS.own + tl.arange(0, BLOCKS.own)
    places = key_places(sequence, keys, kv_head, keys < sequence.num_keys)
    tile_k, tile_v = load_own(tensors.k, places, 0, BLOCKS), load_own(tensors.v, places, 0, BLOCKS)
    grad_k, grad_v = zero_sums(tensors.k, BLOCKS), zero_sums(tensors.v, BLOCKS)
    part, parts = tl.program_id(2), tl.num_programs(2)
    results = Places(places.batch * parts + part, places.token, places.head, places.is_live)
    if not BLOCKS.columns:
        clear(tensors.grad_k, results, BLOCKS)
        clear(tensors.grad_v, results, BLOCKS)
    begin, end = tokens_that_see(band, sequence, tile * BLOCKS.own, tile * BLOCKS.own + BLOCKS.own - 1)
    tiles = tl.cdiv(end - begin, BLOCKS.other)
    steps = tl.cdiv(tiles * heads.group, parts)
    for step in range(part * steps, tl.minimum(part * steps + steps, tiles * heads.group)):
        token = begin + step % tiles * BLOCKS.other + tl.arange(0, BLOCKS.other)
        rows = rows_of(band, heads, sequence, token, kv_head * heads.group + step // tiles + tl.zeros_like(token))
        # Each thread holds many rows' values here, so those are read as late as can be.
        scores = products(tile_k, tensors.k, places, tensors.q, rows.places, BLOCKS)
        weights, kept, slope = recompute_weights(scores, read_lse(tensors, rows), scoring, rows, keys, kv_head, 0)
        if not BLOCKS.columns:
            add_in_place(tensors.grad_v, results, kept * scoring.out_scale, tensors.grad_out, rows.places, BLOCKS)
        grad_weights = products(tile_v, tensors.v, places, tensors.grad_out, rows.places, BLOCKS)
        grad_products = score_gradients(weights, kept, grad_weights, read_deltas(tensors, rows), scoring, 0) * slope
        if not BLOCKS.columns:
            add_in_place(tensors.grad_k, results, grad_products, tensors.q, rows.places, BLOCKS)
        else:
            if tensors.grad_v is not None:
                grad_v = add_weighted(grad_v, kept, tensors.grad_out, rows.places, first_column, tensors.out, BLOCKS)
            if tensors.grad_k is not None:
                grad_k = add_weighted(grad_k, grad_products, tensors.q, rows.places, first_column, tensors.out, BLOCKS)
    if tensors.grad_k is not None:
        store_strips(tensors.grad_k, results, first_column, grad_k)
    if tensors.grad_v is not None:
        store_strips(tensors.grad_v, results, first_column, scaled(grad_v, scoring.out_scale))
