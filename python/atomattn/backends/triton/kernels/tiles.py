"""Reading and writing tiles of strided tensors."""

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
    units: Any = tl.constexpr(0)  # how far they lie from `data`, for a view of pieces (see pieces.py)
    in_pieces: Any = tl.constexpr(False)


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
def _addresses(view, places, first_column, MOST: tl.constexpr, LOW: tl.constexpr):
    columns = first_column + tl.arange(0, tile_width(view.width, MOST))
    addresses = starts(view, places)[:, None] + columns.to(tl.int64)[None, :] * view.column_stride
    if LOW:
        addresses += view.width
    return addresses, places.is_live[:, None] & (columns < view.width)[None, :]


@triton.jit
def load(view, places, first_column, MOST: tl.constexpr, LOW: tl.constexpr = False):
    """At most MOST columns. LOW asks a view of pieces for the low ones."""
    addresses, exists = _addresses(view, places, first_column, MOST, LOW)
    tile = tl.load(addresses, exists, other=0.0)
    if tile.dtype == tl.uint8:
        # These are e4m3 values, which Triton cannot widen before sm89.
        bits = tile.to(tl.uint16)
        tile = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
        tile = tl.where(bits & 0x7F == 0x7F, float("nan"), tile)
    return tile


@triton.jit
def store(view, places, first_column, tile, LOW: tl.constexpr = False):
    addresses, exists = _addresses(view, places, first_column, tile.shape[1], LOW)
    tl.store(addresses, tile, exists)
