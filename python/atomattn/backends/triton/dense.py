"""Launches the Triton kernels for dense and packed calls. Packed sequences count as one batch entry."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from atomattn import _C, layouts
from atomattn.backends import Attend, Differentiate, Offsets, Scoring
from atomattn.backends.torch_tiles import keyless_lse
from atomattn.backends.triton import arguments
from atomattn.backends.triton.blocks import Blocks, Overrides, choose_blocks
from atomattn.backends.triton.kernels import backward, forward, scores, walk
from atomattn.backends.triton.launcher import Launcher
from atomattn.params import Band
from atomattn.params.hardware import hardware

_LEAST_PART_KEYS = 256
_DENSE = walk.Packing()


class _Shape(NamedTuple):
    batch: int
    sequences: int | None
    heads_kv: int
    group: int
    tokens: int
    keys: int

    @staticmethod
    def of(q: Tensor, k: Tensor, sequences: int | None) -> "_Shape":
        batch, *lengths = (len(q), q.shape[2], k.shape[2]) if sequences is None else (1, len(q), len(k))
        return _Shape(batch, sequences, k.shape[1], q.shape[1] // k.shape[1], *lengths)


class _Pass:
    """A launch over all tiles of rows or of keys, whose results have `width` columns."""

    def __init__(self, run: object, blocks: Blocks, band: Band, shape: _Shape, width: int, parts: int = 1) -> None:
        self._owns_rows, sequences = run is not backward.over_keys, shape.sequences
        length, group = (shape.tokens, shape.group) if self._owns_rows else (shape.keys, 1)
        tiles = cdiv(length * group, blocks.own)
        if sequences is not None:
            # Twice the tiles: one bad offset can make sequences overlap, and must not crowd out the others.
            tiles = sequences and 2 * tiles + sequences
        offset = shape.keys - shape.tokens if band.offset is None else band.offset
        fixed = *shape[1:], offset, *arguments.band(band), tiles, run, self._owns_rows
        grid = shape.batch * shape.heads_kv * tiles, cdiv(width, blocks.columns), parts
        self._run = Launcher(walk.atomattn_run_tiles, grid, *fixed, blocks=blocks)
        self._count_tiles = Launcher(walk.atomattn_count_tiles, (1, 1, 1), sequences, length, group, blocks.own)

    def __call__(self, tensors: object, scoring: scores.Scoring, offsets: Offsets) -> None:
        if offsets is None:
            return self._run(tensors, scoring, _DENSE)
        cu_q, cu_k, spans = (x if x is None else x.contiguous() for x in offsets)
        tiles_before = offsets[0].new_empty(len(offsets[0]), dtype=torch.int64)
        self._count_tiles(tiles_before, cu_q if self._owns_rows else cu_k)
        self._run(tensors, scoring, walk.Packing(cu_q, cu_k, spans, tiles_before))


def cut_forward(overrides: Overrides, q: Tensor, k: Tensor, v: Tensor, sequences: int | None) -> tuple[Blocks, int]:
    """Forward's blocks, and into how many parts it cuts the keys so that few tiles still fill the SMs."""
    shape, passes, count = _Shape.of(q, k, sequences), choose_blocks(q, v, overrides), sequences or 1
    rows = shape.tokens * shape.group
    blocks = passes.narrow if rows <= _C.NARROW_ROWS * count else passes.wide
    programs = shape.batch * shape.heads_kv * max(count, cdiv(rows, blocks.own)) * cdiv(v.shape[-1], blocks.columns)
    parts = min(hardware(q.device).num_sm // max(1, programs), shape.keys // count // _LEAST_PART_KEYS)
    return blocks, parts if parts and q.numel() else 1


def prepare_attention(
    overrides: Overrides, band: Band, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sequences: int | None, *_: object
) -> Attend:
    shape, (blocks, parts) = _Shape.of(q, k, sequences), cut_forward(overrides, q, k, v, sequences)
    rows, width, device = math.prod(q.shape[:-1]), v.shape[-1], q.get_device()
    run = _Pass(forward.forward, blocks, band, shape, width, parts)
    merge = Launcher(forward.atomattn_merge_rows, (rows, 1, 1), q.shape[1], shape.tokens, parts)
    view_q, view_k, view_v, view_out = map(arguments.viewer, (q, k, v, out))

    def attend(
        q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, out: Tensor, lse: Tensor | None, scoring: Scoring
    ) -> None:
        partial_out = partial_lse = None
        if parts > 1:
            scratch = q.new_empty(rows * parts, width, dtype=torch.float32)
            partial_out, partial_lse = arguments.view(scratch, 0, width, 0), scratch.new_empty(rows * parts)
            if offsets is not None:
                _clear_rows(q, scratch, partial_lse.fill_(-torch.inf).view(q.shape[1], len(q), -1)[..., 0], scoring)
        elif offsets is not None:
            _clear_rows(q, out, lse, scoring)
        tensors = forward.Tensors(view_q(q), view_k(k), view_v(v), view_out(out), lse, partial_out, partial_lse)
        with torch.cuda.device(device):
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


def prepare_backward(
    overrides: Overrides, band: Band, deterministic: bool, sequences: int | None, *rest: Any
) -> Differentiate:
    """The last arguments are grad_out, q, k, v and out, and none is empty."""
    _, q, k, v, _ = tensors = rest[-5:]
    shape, blocks, device = _Shape.of(q, k, sequences), choose_blocks(q, v, overrides), q.get_device()
    # Each pass, with the gradient that it leaves to another.
    passes: list[tuple[_Pass, dict[str, Any]]] = [
        (_Pass(backward.over_queries, blocks.grad_q, band, shape, q.shape[-1]), {})
    ]
    if blocks.grad_v is None:
        passes += [(_Pass(backward.over_keys, blocks.grad_k, band, shape, max(k.shape[-1], v.shape[-1])), {})]
    else:
        passes += [(_Pass(backward.over_keys, blocks.grad_k, band, shape, k.shape[-1]), {"grad_v": None})]
        passes += [(_Pass(backward.over_keys, blocks.grad_v, band, shape, v.shape[-1]), {"grad_k": None})]
    results = [layouts.following(x) for x in (q, k, v)]
    allocators = [layouts.allocator(x, q.device) for x in results]
    viewers = [arguments.viewer(x) for x in (*tensors, *results)]

    def differentiate(
        tensors: tuple[Tensor, ...], lse: Tensor, grad_lse: Tensor | None, offsets: Offsets, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        dq, dk, dv = (allocate() if offsets is None else allocate().zero_() for allocate in allocators)
        deltas = lse.new_empty(lse.shape)
        views = (viewer(x) for viewer, x in zip(viewers, (*tensors, dq, dk, dv), strict=True))
        by_row = lse.contiguous(), None if grad_lse is None else grad_lse.contiguous(), deltas
        everything = backward.Tensors._make((*views, *by_row, None))
        kernel_scoring = arguments.kernel_scoring(scoring, shape.keys)
        with torch.cuda.device(device):
            for run, left_out in passes:
                run(everything._replace(**left_out), kernel_scoring, offsets)
        return dq, dk, dv, deltas

    return differentiate
