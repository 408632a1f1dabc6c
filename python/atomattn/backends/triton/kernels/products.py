"""The two kinds of matrix product: of lines with lines, and of weights with lines. A line is a row or a key.

Wide tiles are tuples of strips of columns. Tensor cores round their sums towards zero, so float32 products start from
zero and are added to their totals outside. That takes spare registers, but only for one strip at a time.
"""

import triton
import triton.language as tl

from atomattn.backends.triton.kernels.pieces import load_units, split, without_headroom
from atomattn.backends.triton.kernels.tiles import load, store, tile_width


@triton.jit
def _load_strips(view, places, first_column, WIDTH: tl.constexpr, STRIP: tl.constexpr, LOW: tl.constexpr):
    strips = ()  # type: tuple[object, ...]
    for first in tl.static_range(0, WIDTH, STRIP):
        strips += (load(view, places, first_column + first, tile_width(WIDTH - first, STRIP), LOW),)
    return strips


@triton.jit
def _load_factors(view, places, first_column, WIDTH: tl.constexpr, STRIP: tl.constexpr, IS_LEFT: tl.constexpr):
    """One side of a sum of products. Of pieces, the small products come first, and low times low is too small."""
    factors = _load_strips(view, places, first_column, WIDTH, STRIP, False)
    if view.in_pieces:
        low = _load_strips(view, places, first_column, WIDTH, STRIP, True)
        factors = (factors + low if IS_LEFT else low + factors) + factors
    return factors


@triton.jit
def _multiply(lefts, rights, total, BLOCKS: tl.constexpr):
    for i in tl.static_range(len(lefts)):
        total = tl.dot(lefts[i], rights[i].to(lefts[i].dtype), total, input_precision=BLOCKS.precision)
    return total


@triton.jit
def load_own(view, places, first_column, BLOCKS: tl.constexpr):
    return _load_factors(view, places, first_column, min(view.width, BLOCKS.depth), BLOCKS.strip, True)


@triton.jit
def _multiply_lines(own_tile, other, places, first_column, total, BLOCKS: tl.constexpr):
    factors = _load_factors(other, places, first_column, min(other.width, BLOCKS.depth), BLOCKS.strip, False)
    return _multiply(own_tile, [tl.trans(factor) for factor in factors], total, BLOCKS)


@triton.jit
def products(own_tile, own, own_places, other, other_places, BLOCKS: tl.constexpr):
    """The dot products of each own line with each other one. `own_tile` serves if it holds whole lines."""
    total = tl.zeros((own_places.is_live.shape[0], other_places.is_live.shape[0]), tl.float32)
    if own.width <= BLOCKS.depth:
        total = _multiply_lines(own_tile, other, other_places, 0, total, BLOCKS)
    else:
        for first in range(0, own.width, BLOCKS.depth):
            own_part = load_own(own, own_places, first, BLOCKS)
            if own.in_pieces:
                total += _multiply_lines(own_part, other, other_places, first, tl.zeros_like(total), BLOCKS)
            else:
                total = _multiply_lines(own_part, other, other_places, first, total, BLOCKS)
    if own.in_pieces:
        total *= without_headroom(load_units(own, own_places))[:, None]
        total *= load_units(other, other_places)[None, :]
    return total


@triton.jit
def zero_sums(view, BLOCKS: tl.constexpr):
    WIDTH: tl.constexpr = min(view.width, BLOCKS.columns)
    sums = ()  # type: tuple[object, ...]
    for first in tl.static_range(0, WIDTH, BLOCKS.strip):
        sums += (tl.zeros((BLOCKS.own, tile_width(WIDTH - first, BLOCKS.strip)), tl.float32),)
    return sums


@triton.jit
def add_weighted(sums, weights, view, places, first_column, out, BLOCKS: tl.constexpr):
    """Adds `weights @ lines` to the sums. Weights are rounded to the dtype of the view `out`."""
    if view.width <= BLOCKS.columns:
        first_column = 0  # lets the compiler see that `products` has loaded these lines
    if view.in_pieces:
        high, low, units = split(weights * load_units(view, places)[None, :])
    results = ()  # type: tuple[object, ...]
    for i in tl.static_range(len(sums)):
        rights = _load_factors(view, places, first_column + i * BLOCKS.strip, sums[i].shape[1], BLOCKS.strip, False)
        if view.in_pieces:
            product = _multiply((high, low, high), rights, tl.zeros_like(sums[i]), BLOCKS)
            results += (sums[i] + product * without_headroom(units)[:, None],)
        else:
            results += (_multiply((weights.to(out.data.dtype.element_ty),), rights, sums[i], BLOCKS),)
    return results


@triton.jit
def scaled(strips, factor):
    return [strip * factor for strip in strips]


@triton.jit
def store_strips(view, places, first_column, strips):
    for i in tl.static_range(len(strips)):
        store(view, places, first_column + i * strips[0].shape[1], strips[i])


@triton.jit
def clear(result, places, BLOCKS: tl.constexpr):
    for first in range(0, result.width, BLOCKS.strip):
        store(result, places, first, tl.zeros((BLOCKS.own, tile_width(result.width, BLOCKS.strip)), tl.float32))


@triton.jit
def add_in_place(result, own_places, weights, view, places, BLOCKS: tl.constexpr):
    """`add_weighted` for pieces whose sums no registers hold. Slices of columns would each repeat the weights."""
    high, low, units = split(weights * load_units(view, places)[None, :])
    tl.debug_barrier()  # other threads may have written the sums
    for first in tl.range(0, view.width, BLOCKS.strip, num_stages=BLOCKS.stages):  # which prefetches the sums too
        sums = load(result, own_places, first, BLOCKS.strip)
        rights = _load_factors(view, places, first, sums.shape[1], BLOCKS.strip, False)
        product = _multiply((high, low, high), rights, tl.zeros_like(sums), BLOCKS)
        store(result, own_places, first, sums + product * without_headroom(units)[:, None])
