"""The gradient of a float mask, which is that of the scores, summed where the mask is broadcast."""

import triton
import triton.language as tl

from atomattn.backends.triton.kernels.backward import read_deltas, read_lse, recompute_weights, score_gradients
from atomattn.backends.triton.kernels.band import Band, Heads, Sequence, key_places, rows_of
from atomattn.backends.triton.kernels.products import load_own, products


@triton.jit
def _coordinate(program, step, size, SUMS: tl.constexpr):
    """Takes the next digit from the step along a dimension that is summed, and from the program along another."""
    return (step % size, program, step // size) if SUMS else (program % size, program // size, step)


@triton.jit(
    do_not_specialize=["batches", "heads_kv", "group", "tokens", "keys", "offset", "left", "right", "chunk", "steps"]
)
def atomattn_mask_gradient(
    tensors, scoring, result, batches, heads_kv, group, tokens, keys, offset, left, right, chunk, steps,
    SUMS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of the contiguous result, so its bits repeat. SUMS says which dimensions have size 1."""
    band, heads, zero = Band(left, right, chunk, None), Heads(heads_kv, group, tokens), tl.zeros((), tl.int32)
    total = tl.zeros((BLOCKS.own, BLOCKS.other), tl.float32)
    key_tile, row_tile, matrix = zero, zero, zero
    for step in range(steps):
        key_tile, matrix, rest = _coordinate(tl.program_id(0), step, tl.cdiv(keys, BLOCKS.other), SUMS[3])
        row_tile, matrix, rest = _coordinate(matrix, rest, tl.cdiv(tokens, BLOCKS.own), SUMS[2])
        head, batch, rest = _coordinate(matrix, rest, heads_kv * group, SUMS[1])
        sequence = Sequence(_coordinate(batch, rest, batches, SUMS[0])[0], zero, tokens, zero, keys, offset)
        token = row_tile * BLOCKS.own + tl.arange(0, BLOCKS.own)
        key = key_tile * BLOCKS.other + tl.arange(0, BLOCKS.other)
        rows = rows_of(band, heads, sequence, token, head + tl.zeros_like(token))
        places = key_places(sequence, key, head // group, key < keys)
        queries, grads = load_own(tensors.q, rows.places, 0, BLOCKS), load_own(tensors.grad_out, rows.places, 0, BLOCKS)
        scores = products(queries, tensors.q, rows.places, tensors.k, places, BLOCKS)
        weights, kept, _ = recompute_weights(scores, read_lse(tensors, rows), scoring, rows, key, head // group, 1)
        grad_weights = products(grads, tensors.grad_out, rows.places, tensors.v, places, BLOCKS)
        total += score_gradients(weights, kept, grad_weights, read_deltas(tensors, rows), scoring, 1)

    if SUMS[2]:
        total, row_tile, tokens = tl.sum(total, 0, keep_dims=True), zero, 1
    if SUMS[3]:
        total, key_tile, keys = tl.sum(total, 1, keep_dims=True), zero, 1
    row = (row_tile * BLOCKS.own + tl.arange(0, total.shape[0]))[:, None]
    column = (key_tile * BLOCKS.other + tl.arange(0, total.shape[1]))[None, :]
    tl.store(result + (matrix.to(tl.int64) * tokens + row) * keys + column, total, (row < tokens) & (column < keys))
