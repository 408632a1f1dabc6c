"""Which keys a row sees, as in core/band.h. A row is one token with one query head."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from atomattn.backends.triton.kernels.tiles import Places


class Band(NamedTuple):
    left: Any  # an open side is further than any key
    right: Any
    chunk: Any
    spans: Any  # contiguous [tokens, 2]


class Heads(NamedTuple):
    """The extents of q."""

    kv: Any
    group: Any
    tokens: Any


class Sequence(NamedTuple):
    batch: Any
    first_token: Any
    num_tokens: Any
    first_key: Any
    num_keys: Any
    first_position: Any
    # Only for a paged cache:
    pages: Any = None
    page_size: Any = None
    num_pages: Any = None
    tree_bits: Any = None  # for each token, which of its request's new keys it sees
    tree_words: Any = None


class Rows(NamedTuple):
    places: Any
    index: Any  # into the LSE
    position: Any
    begin: Any  # of the keys that each sees
    end: Any


@triton.jit
def _window(first, last, left, right, limit):
    """What [first - left, last + right] has in common with [0, limit), without overflow."""
    return tl.maximum(first, left) - left, tl.minimum(last, limit - 1 - right) + right + 1


@triton.jit
def _span(band, token, is_live, num_keys):
    begin = tl.maximum(tl.load(band.spans + 2 * token, is_live, other=0), 0)
    end = tl.minimum(tl.load(band.spans + 2 * token + 1, is_live, other=0), num_keys)
    return begin.to(tl.int32), end.to(tl.int32), begin < end


@triton.jit
def rows_at(band, heads, places, position, num_keys):
    begin, end = _window(position, position, band.left, band.right, num_keys)
    if band.chunk is not None:
        start = position - position % band.chunk
        begin, end = tl.maximum(begin, start), tl.where(position < 0, 0, start + tl.minimum(end - start, band.chunk))
    if band.spans is not None:
        span_begin, span_end, has_span = _span(band, places.token, places.is_live, num_keys)
        begin = tl.where(has_span, tl.minimum(begin, span_begin), begin)
        end = tl.where(has_span, tl.maximum(end, span_end), end)
    index = (places.batch * heads.kv * heads.group + places.head) * heads.tokens + places.token
    return Rows(places, index, position, begin, tl.where(places.is_live, end, 0))


@triton.jit
def rows_of(band, heads, sequence, token, head):
    """`token` counts from the sequence's first."""
    places = Places(sequence.batch, sequence.first_token + token, head, token < sequence.num_tokens)
    return rows_at(band, heads, places, sequence.first_position + token, sequence.num_keys)


@triton.jit
def key_places(sequence, keys, kv_head, is_live):
    if sequence.pages is None:
        places = Places(sequence.batch, sequence.first_key + keys, kv_head, is_live)
    else:
        page = tl.load(sequence.pages + keys // sequence.page_size, is_live, other=-1)
        places = Places(page, keys % sequence.page_size, kv_head, (page >= 0) & (page < sequence.num_pages))
    return places


@triton.jit
def in_band(rows, keys, KEY_AXIS: tl.constexpr):
    key = tl.expand_dims(keys, 1 - KEY_AXIS)
    return (key >= tl.expand_dims(rows.begin, KEY_AXIS)) & (key < tl.expand_dims(rows.end, KEY_AXIS))


@triton.jit
def in_tree(sequence, rows, keys, is_live):
    node = (keys - sequence.first_position)[None, :]
    exists = rows.places.is_live[:, None] & is_live[None, :] & (node >= 0) & (node < 32 * sequence.tree_words)
    words = sequence.tree_bits + rows.places.token.to(tl.int64)[:, None] * sequence.tree_words + (node >> 5)
    return tl.load(words, exists, other=0) >> (node & 31) & 1 != 0


@triton.jit
def keys_seen_by(rows):
    sees_any = rows.begin < rows.end
    end = tl.max(tl.where(sees_any, rows.end, 0))
    return tl.min(tl.where(sees_any, rows.begin, end)), end


@triton.jit
def tokens_that_see(band, sequence, first_key, last_key):
    """A range that holds every token that sees one of these keys."""
    origin = sequence.first_position
    begin, end = _window(first_key - origin, last_key - origin, band.right, band.left, sequence.num_tokens)
    if band.chunk is not None:
        begin = tl.maximum(begin, first_key // band.chunk * band.chunk - origin)
        end = tl.minimum(end, (last_key // band.chunk + 1).to(tl.int64) * band.chunk - origin).to(tl.int32)
    if band.spans is not None:
        for first in range(0, sequence.num_tokens, 1024):
            token = first + tl.arange(0, 1024)
            span = _span(band, sequence.first_token + token, token < sequence.num_tokens, sequence.num_keys)
            sees = span[2] & (span[0] <= last_key) & (first_key < span[1])
            begin = tl.min(tl.where(sees, tl.minimum(token, begin), begin))
            end = tl.max(tl.where(sees, tl.maximum(token + 1, end), end))
    return begin, tl.maximum(begin, end)
