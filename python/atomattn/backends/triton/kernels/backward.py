"""The passes of backward. Each gradient has one owner, so its bits repeat."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from atomattn.backends.triton.kernels.band import in_band, key_places, keys_seen_by, rows_of, tokens_that_see
from atomattn.backends.triton.kernels.scores import drop, score
from atomattn.backends.triton.kernels.tiles import load, multiply, products, store, tile_width
from atomattn.backends.triton.kernels.walk import row_tile


class Tensors(NamedTuple):
    grad_out: Any
    q: Any
    k: Any
    v: Any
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
def score_gradients(products, grad_weights, lse, deltas, scoring, rows, keys, kv_head, KEY_AXIS: tl.constexpr):
    """The weights that dropout keeps, the scores' gradients, and the scores' derivatives by the products."""
    scores, slope = score(products, in_band(rows, keys, KEY_AXIS), scoring, rows, keys, kv_head, KEY_AXIS)
    # A huge score may round otherwise than it did in forward, and must not overflow.
    weights = tl.exp(tl.minimum(scores - tl.expand_dims(lse, KEY_AXIS), 0.0))
    kept = drop(weights, scoring, rows, keys, KEY_AXIS)
    if scoring.dropout_seed is not None:
        grad_weights = tl.where(kept == 0, 0.0, grad_weights * scoring.out_scale)
    return kept, tl.where(weights == 0, 0.0, weights * (grad_weights - tl.expand_dims(deltas, KEY_AXIS))), slope


@triton.jit
def over_queries(tensors, scoring, band, heads, sequence, kv_head, tile, first_column, BLOCKS: tl.constexpr):
    """Makes the deltas and grad_q."""
    rows = row_tile(band, heads, sequence, kv_head, tile, BLOCKS)
    lse, deltas = read_lse(tensors, rows), tl.zeros((BLOCKS.own,), tl.float32)
    for column in range(0, tensors.out.width, 64):
        outs = load(tensors.out, rows.places, column, 64).to(tl.float32)
        deltas += tl.sum(outs * load(tensors.grad_out, rows.places, column, 64), 1)
    if tensors.grad_lse is not None:
        deltas -= tl.load(tensors.grad_lse + rows.index, rows.places.is_live, other=0.0)
    tl.store(tensors.deltas + rows.index, deltas, rows.places.is_live)

    queries, grads = load(tensors.q, rows.places, 0, BLOCKS.depth), load(tensors.grad_out, rows.places, 0, BLOCKS.depth)
    grad_q = tl.zeros((BLOCKS.own, tile_width(tensors.q.width, BLOCKS.columns)), tl.float32)
    begin, end = keys_seen_by(rows)
    for first in range(begin // BLOCKS.other * BLOCKS.other, end, BLOCKS.other):
        keys = first + tl.arange(0, BLOCKS.other)
        places = key_places(sequence, keys, kv_head, (keys >= begin) & (keys < end))
        scores = products(queries, tensors.q, rows.places, tensors.k, places, BLOCKS)
        grad_weights = products(grads, tensors.grad_out, rows.places, tensors.v, places, BLOCKS)
        _, grad_scores, slope = score_gradients(scores, grad_weights, lse, deltas, scoring, rows, keys, kv_head, 1)
        tile_k = load(tensors.k, places, first_column, BLOCKS.columns)
        grad_q = multiply((grad_scores * slope).to(queries.dtype), tile_k, grad_q, BLOCKS)
    store(tensors.grad_q, rows.places, first_column, grad_q)


@triton.jit
def over_keys(tensors, scoring, band, heads, sequence, kv_head, tile, first_column, BLOCKS: tl.constexpr):
    """Makes grad_k and grad_v, or the one that is not None."""
    keys = tile * BLOCKS.own + tl.arange(0, BLOCKS.own)
    places = key_places(sequence, keys, kv_head, keys < sequence.num_keys)
    tile_k, tile_v = load(tensors.k, places, 0, BLOCKS.depth), load(tensors.v, places, 0, BLOCKS.depth)
    grad_k = tl.zeros((BLOCKS.own, tile_width(tensors.k.width, BLOCKS.columns)), tl.float32)
    grad_v = tl.zeros((BLOCKS.own, tile_width(tensors.v.width, BLOCKS.columns)), tl.float32)
    begin, end = tokens_that_see(band, sequence, tile * BLOCKS.own, tile * BLOCKS.own + BLOCKS.own - 1)
    tiles = tl.cdiv(end - begin, BLOCKS.other)
    for step in range(tiles * heads.group):
        token = begin + step % tiles * BLOCKS.other + tl.arange(0, BLOCKS.other)
        rows = rows_of(band, heads, sequence, token, kv_head * heads.group + step // tiles + tl.zeros_like(token))
        lse, deltas = read_lse(tensors, rows), tl.load(tensors.deltas + rows.index, rows.places.is_live, other=0.0)
        scores = products(tile_k, tensors.k, places, tensors.q, rows.places, BLOCKS)
        grad_weights = products(tile_v, tensors.v, places, tensors.grad_out, rows.places, BLOCKS)
        kept, grad_scores, slope = score_gradients(scores, grad_weights, lse, deltas, scoring, rows, keys, kv_head, 0)
        if tensors.grad_v is not None:
            grads = load(tensors.grad_out, rows.places, first_column, BLOCKS.columns)
            grad_v = multiply(kept.to(tile_k.dtype), grads, grad_v, BLOCKS)
        if tensors.grad_k is not None:
            queries = load(tensors.q, rows.places, first_column, BLOCKS.columns)
            grad_k = multiply((grad_scores * slope).to(tile_k.dtype), queries, grad_k, BLOCKS)
    if tensors.grad_k is not None:
        store(tensors.grad_k, places, first_column, grad_k)
    if tensors.grad_v is not None:
        store(tensors.grad_v, places, first_column, grad_v * scoring.out_scale)
