"""Reading, writing and multiplying tiles of strided tensors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class View(NamedTuple):
    """A [batch, token, head, column] tensor. A paged cache's batch is its pages.

    A tuple that holds views ends with `last=None`: Triton 3.6 loses a nested constant unless another follows.
    """

    data: Any
    batch_stride: Any
    token_stride: Any
    head_stride: Any
    column_stride: Any
    width: Any  # a constant
    alignment: Any  # a constant that divides the first three strides


class Places(NamedTuple):
    """Where a tile's rows or keys lie in a view. Those that are not live read as zeros and are never written."""

    batch: Any
    token: Any
    head: Any
    is_live: Any


@triton.jit
def starts(view, places):
    offsets = (
        places.batch.to(tl.int64) * view.batch_stride
        + places.token.to(tl.int64) * view.token_stride
        + places.head.to(tl.int64) * view.head_stride
    )
    return view.data + tl.multiple_of(offsets, view.alignment)


@triton.constexpr_function
def tile_width(width, most):
    return min(max(16, 1 << (width - 1).bit_length()), most)


@triton.jit
def _addresses(view, places, first_column, MOST: tl.constexpr):
    columns = first_column + tl.arange(0, tile_width(view.width, MOST))
    addresses = starts(view, places)[:, None] + columns.to(tl.int64)[None, :] * view.column_stride
    return addresses, places.is_live[:, None] & (columns < view.width)[None, :]


@triton.jit
def load(view, places, first_column, MOST: tl.constexpr):
    """At most MOST columns."""
    addresses, exists = _addresses(view, places, first_column, MOST)
    tile = tl.load(addresses, exists, other=0.0)
    if tile.dtype == tl.uint8:
        # These are e4m3 values, which Triton cannot widen before sm89.
        bits = tile.to(tl.uint16)
        tile = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
        tile = tl.where(bits & 0x7F == 0x7F, float("nan"), tile)
    return tile


@triton.jit
def store(view, places, first_column, tile):
    addresses, exists = _addresses(view, places, first_column, tile.shape[1])
    tl.store(addresses, tile, exists)


@triton.jit
def multiply(left, right, total, BLOCKS: tl.constexpr):
    return tl.dot(left, right.to(left.dtype), total, input_precision=BLOCKS.precision)


@triton.jit
def products(own_tile, own, own_places, other, other_places, BLOCKS: tl.constexpr):
    """The dot products of each own line with each other one. `own_tile` serves if it holds whole lines."""
    total = tl.zeros((own_places.is_live.shape[0], other_places.is_live.shape[0]), tl.float32)
    if own.width <= BLOCKS.depth:
        total = multiply(own_tile, tl.trans(load(other, other_places, 0, BLOCKS.depth)), total, BLOCKS)
    else:
        for first in range(0, own.width, BLOCKS.depth):
            own_part = load(own, own_places, first, BLOCKS.depth)
            total = multiply(own_part, tl.trans(load(other, other_places, first, BLOCKS.depth)), total, BLOCKS)
    return total
