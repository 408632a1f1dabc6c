"""float32 as pairs of float16, which tensor cores multiply twice as fast as tf32, and with as many bits.

A line (one row or key) is `(high + low) * unit / 2**14`. Its unit is the power of two at or below its largest
magnitude, so float16's range does not matter. A view of pieces has each line's high pieces, and then its low ones.
"""

import triton
import triton.language as tl

from atomattn.backends.triton.kernels.tiles import Places, load, store


@triton.jit
def split(tile):
    """The high pieces, low pieces and units of a tile's lines."""
    exponents = tl.max(tl.abs(tile), 1).to(tl.int32, bitcast=True) >> 23
    exponents = tl.minimum(tl.maximum(exponents, 14), 254)  # so that both powers are normal numbers
    scaled = tile * _power_of_two(254 - exponents + 14)[:, None]
    high = scaled.to(tl.float16)
    return high, (scaled - high).to(tl.float16), _power_of_two(exponents)


@triton.jit
def without_headroom(units):
    """One side's units, made to undo both sides' 2**14 in a product."""
    return units * 2.0**-28


@triton.jit
def _power_of_two(biased_exponent):
    return (biased_exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _unit_addresses(view, places):
    head_start = places.batch.to(tl.int64) * view.batch_stride + places.head.to(tl.int64) * view.head_stride
    first_line = head_start.to(tl.uint64) // (2 * view.width)
    return (view.data + view.units).to(tl.pointer_type(tl.float32)) + first_line.to(tl.int64) + places.token


@triton.jit
def load_units(view, places):
    return tl.load(_unit_addresses(view, places), places.is_live, other=0.0)


@triton.jit(do_not_specialize=["heads_kv", "group", "tokens", "keys", "tiles"])
def atomattn_split(
    sources, targets, heads_kv, group, tokens, keys, tiles, LINES: tl.constexpr, HAVE_ROWS: tl.constexpr
):
    """HAVE_ROWS says whether each tensor has rows or keys. The grid has `tiles` for each KV head."""
    line = tl.program_id(0) % tiles * LINES + tl.arange(0, LINES)
    batch, kv_head = tl.program_id(0) // tiles // heads_kv, tl.program_id(0) // tiles % heads_kv
    rows = Places(batch, line // group, kv_head * group + line % group, line < tokens * group)
    for i in tl.static_range(len(HAVE_ROWS)):
        places = rows if HAVE_ROWS[i] else Places(batch, line, kv_head, line < keys)
        if tl.max(places.is_live):
            high, low, units = split(load(sources[i], places, 0, 512))
            store(targets[i], places, 0, high)
            store(targets[i], places, 0, low, True)
            tl.store(_unit_addresses(targets[i], places), units, places.is_live)
