"""Launches the Triton kernels of a dense or packed forward."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from atomattn import _C
from atomattn.backends import Attend, Offsets, Scoring
from atomattn.backends.torch_tiles import keyless_lse
from atomattn.backends.triton import arguments
from atomattn.backends.triton.blocks import Blocks, Overrides, choose_blocks
from atomattn.backends.triton.kernels.forward import Tensors, atomattn_merge_rows, forward
from atomattn.backends.triton.launcher import Launcher
from atomattn.backends.triton.passes import Pass, Shape, count_parts
from atomattn.backends.triton.splitting import Splitter, pieces_bytes
from atomattn.params import Band

# float32 is split beforehand if each row and key is read often enough, and the call outlasts the extra launch.
_LEAST_SPLIT_LINES = 256
_LEAST_SPLIT_PRODUCTS = 2**29


class _Schedule(NamedTuple):
    blocks: Blocks
    parts: int  # of the keys
    in_pieces: bool


def _schedule(overrides: Overrides, shape: Shape, q: Tensor, v: Tensor) -> _Schedule:
    passes, count = choose_blocks(q, v, overrides), shape.sequences or 1
    rows, keys = shape.tokens * shape.group, shape.keys // count
    blocks = passes.narrow if rows <= _C.NARROW_ROWS * count else passes.wide
    is_large = min(rows // count, keys) >= _LEAST_SPLIT_LINES and q.numel() * keys >= _LEAST_SPLIT_PRODUCTS
    if passes.in_pieces and is_large:
        blocks = passes.in_pieces
    return _Schedule(blocks, count_parts(q, shape, blocks, rows, shape.keys, v.shape[-1]), blocks is passes.in_pieces)


def scratch_bytes(overrides: Overrides, q: Tensor, k: Tensor, v: Tensor) -> int:
    _, parts, in_pieces = _schedule(overrides, Shape.of(q, k, None), q, v)
    partial = 4 * parts * math.prod(q.shape[:-1]) * (v.shape[-1] + 1)
    return (parts > 1) * partial + in_pieces * sum(map(pieces_bytes, (q, k, v)))


def prepare_attention(
    overrides: Overrides, band: Band, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sequences: int | None, *_: object
) -> Attend:
    shape = Shape.of(q, k, sequences)
    blocks, parts, in_pieces = _schedule(overrides, shape, q, v)
    split = Splitter(shape, (q,), (k, v)) if in_pieces else None
    rows, width, device = math.prod(q.shape[:-1]), v.shape[-1], q.get_device()
    run = Pass(forward, blocks, band, shape, width, parts)
    merge = Launcher(atomattn_merge_rows, (rows, 1, 1), q.shape[1], shape.tokens, parts)
    view_q, view_k, view_v, view_out = map(arguments.viewer, (q, k, v, out))

    def attend(
        q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, out: Tensor, lse: Tensor | None, scoring: Scoring
    ) -> None:
        partial: tuple[object, object] = None, None
        if parts > 1:
            scratch = q.new_empty(rows * parts, width, dtype=torch.float32)
            partial_lse = scratch.new_empty(rows * parts)
            partial = arguments.view(scratch, 0, width, 0), partial_lse
            if offsets is not None:
                _clear_rows(q, scratch, partial_lse.fill_(-torch.inf).view(q.shape[1], len(q), -1)[..., 0], scoring)
        elif offsets is not None:
            _clear_rows(q, out, lse, scoring)
        with torch.cuda.device(device):
            inputs = view_q(q), view_k(k), view_v(v)
            tensors = Tensors._make((*(split(*inputs) if split else inputs), view_out(out), lse, *partial, None))
            run(tensors, arguments.kernel_scoring(scoring, shape.keys), offsets)
            if parts > 1:
                merge(tensors)

    return attend


@torch.no_grad()
def _clear_rows(q: Tensor, out: Tensor, lse: Tensor | None, scoring: Scoring) -> None:
    """Gives the rows outside every sequence their results, which no program writes."""
    out.zero_()
    if lse is not None:
        lse.copy_(keyless_lse(scoring, q))
