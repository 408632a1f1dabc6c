"""From products to scores, and dropout. Forward and backward share this code.

A tile's keys run along KEY_AXIS, and its rows along the other axis.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from atomattn.backends import LOWEST_SCORE
from atomattn.backends.triton.kernels.tiles import starts


class Scoring(NamedTuple):
    scale: Any
    out_scale: Any  # makes up for dropout, or for V's quantisation
    k_scales: Any
    k_scales_step: Any  # from one KV head to the next
    v_scales: Any
    v_scales_step: Any
    softcap: Any
    alibi_slopes: Any
    sinks: Any
    mask: Any  # a view whose columns are the keys
    dropout_seed: Any
    dropout_threshold: Any
    lowest_score: Any = LOWEST_SCORE
    last: None = None


@triton.jit
def _tanh(x):
    """Accurate near 0 too, where it takes a Pade approximant."""
    square, decay, is_small = x * x, tl.exp(-2 * tl.abs(x)), tl.abs(x) < 0.75
    above = tl.where(is_small, x * (945 + square * (105 + square)), tl.where(x < 0, decay - 1, 1 - decay))
    return above / tl.where(is_small, 945 + square * (420 + 15 * square), 1 + decay)


@triton.jit
def score(products, is_visible, scoring, rows, keys, kv_head, KEY_AXIS: tl.constexpr):
    """The scores, which are -inf where hidden, and their derivatives by the products."""
    key = tl.expand_dims(keys, 1 - KEY_AXIS)
    slope = scoring.scale
    if scoring.k_scales is not None:
        slope *= tl.load(scoring.k_scales + kv_head * scoring.k_scales_step)
    scores = products * slope
    if scoring.softcap is not None:
        squashed = _tanh(scores * (1 / scoring.softcap))
        scores, slope = scoring.softcap * squashed, tl.where(is_visible, slope * (1 - squashed * squashed), 0.0)
    if scoring.alibi_slopes is not None:
        distance = tl.abs((tl.expand_dims(rows.position, KEY_AXIS) - key).to(tl.float32))
        scores -= tl.expand_dims(tl.load(scoring.alibi_slopes + rows.places.head), KEY_AXIS) * distance
    if scoring.mask is not None:
        exists = tl.expand_dims(rows.places.is_live, KEY_AXIS) & (key < scoring.mask.width)
        row_starts = tl.expand_dims(starts(scoring.mask, rows.places), KEY_AXIS)
        mask = tl.load(row_starts + key.to(tl.int64) * scoring.mask.column_stride, exists, other=0)
        if mask.dtype.is_floating():
            scores = tl.maximum(scores + mask.to(tl.float32), scoring.lowest_score, tl.PropagateNan.ALL)
            is_visible &= mask != float("-inf")
        else:
            is_visible &= mask != 0
    return tl.where(is_visible, scores, float("-inf")), slope


@triton.jit
def drop(tile, scoring, rows, keys, KEY_AXIS: tl.constexpr):
    """Zeroes the pairs that dropout removes. Every backend draws the same ones, with Philox-2x32."""
    if scoring.dropout_seed is not None:
        seed, key = tl.load(scoring.dropout_seed), tl.expand_dims(keys, 1 - KEY_AXIS)
        a = tl.expand_dims(rows.index, KEY_AXIS).to(tl.uint32) ^ seed.to(tl.uint32)
        b = (key // 16 * 4 + key % 8 // 2).to(tl.uint32) ^ (seed >> 32).to(tl.uint32)
        for turn in tl.static_range(1, 8):
            product = a.to(tl.uint64) * 0xD256D193
            a, b = (product >> 32).to(tl.uint32) ^ b ^ (turn * 0x9E3779B9 % 2**32), product.to(tl.uint32)
        word = tl.where(key & 8 != 0, b, a)
        draw = tl.where(key & 1 != 0, word >> 16, word & 0xFFFF).to(tl.float32)
        tile = tl.where(draw >= scoring.dropout_threshold, tile, 0.0)
    return tile
