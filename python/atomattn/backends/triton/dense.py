"""Launches the Triton kernels for dense and packed calls. Packed sequences count as one batch entry."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from atomattn import layouts
from atomattn.backends import Attend, Differentiate, Offsets, Scoring
from atomattn.backends.torch_tiles import keyless_lse
from atomattn.backends.triton import arguments
from atomattn.backends.triton.blocks import Overrides, Pass, choose_blocks
from atomattn.backends.triton.kernels import backward, forward, walk
from atomattn.params import Band
from atomattn.params.hardware import hardware

_PASSES = {"forward": forward.forward, "over_queries": backward.over_queries, "over_keys": backward.over_keys}
_NARROW_ROWS = 32
_LEAST_PART_KEYS = 256


class _Launch:
    """One pass over the tiles of one layout."""

    def __init__(
        self, which: Pass, overrides: Overrides, band: Band, q: Tensor, k: Tensor, v: Tensor, sequences: int | None
    ) -> None:
        batch, tokens, keys = (len(q), q.shape[2], k.shape[2]) if sequences is None else (1, len(q), len(k))
        heads_kv, group, owns_rows = k.shape[1], q.shape[1] // k.shape[1], which != "over_keys"
        is_narrow = which == "forward" and tokens * group <= _NARROW_ROWS * (sequences or 1)
        blocks = choose_blocks(which, q, v, is_narrow, overrides)
        owned = tokens * group if owns_rows else keys
        # Twice the rows: one bad offset can make sequences overlap, and must not crowd out the others.
        tiles = cdiv(owned, blocks.own) if sequences is None else 2 * owned // blocks.own + sequences
        width = {"forward": v.shape[-1], "over_queries": q.shape[-1]}.get(which, max(q.shape[-1], v.shape[-1]))
        slices = cdiv(width, blocks.columns)

        self.parts = 1
        if which == "forward":
            busy = batch * heads_kv * slices * max(sequences or 0, cdiv(owned, blocks.own))
            most_parts = keys // (sequences or 1) // _LEAST_PART_KEYS
            self.parts = max(1, min(hardware(q.device).num_sm // max(1, busy), most_parts))
        self._grid = batch * heads_kv * tiles if sequences != 0 else 0, slices, self.parts
        self._keys, self._owns_rows, self._blocks = keys, owns_rows, blocks
        self._counting = sequences, *((tokens, group) if owns_rows else (keys, 1)), blocks.own
        offset = keys - tokens if band.offset is None else band.offset
        shape = sequences, heads_kv, group, tokens, keys, offset, *arguments.window(*band[:3]), band.chunk or None
        self._constants = *shape, tiles, _PASSES[which], owns_rows, arguments.constants(blocks)

    def __call__(self, tensors: Any, offsets: Offsets, scoring: Scoring) -> None:
        if not self._grid[0]:
            return
        walk.atomattn_run_tiles[self._grid](
            tensors,
            arguments.kernel_scoring(scoring, self._keys),
            offsets and self._packing(*offsets),
            *self._constants,
            num_warps=self._blocks.warps,
            num_stages=self._blocks.stages,
        )

    def _packing(self, cu_q: Tensor, cu_k: Tensor, spans: Tensor | None) -> walk.Packing:
        queries, keys = cu_q.contiguous(), cu_k.contiguous()
        tiles_before = cu_q.new_empty(len(cu_q), dtype=torch.int64)
        walk.atomattn_count_tiles[(1,)](tiles_before, queries if self._owns_rows else keys, *self._counting)
        return walk.Packing(queries, keys, None if spans is None else spans.contiguous(), tiles_before)


def count_parts(overrides: Overrides, band: Band, q: Tensor, k: Tensor, v: Tensor) -> int:
    """Into how many parts a dense call cuts its keys. Several parts each have a float32 copy of the results."""
    return _Launch("forward", overrides, band, q, k, v, None).parts


def prepare_attention(
    overrides: Overrides, band: Band, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sequences: int | None, *_: object
) -> Attend:
    launch, device = _Launch("forward", overrides, band, q, k, v, sequences), q.get_device()
    viewers, rows, parts = [arguments.viewer(x) for x in (q, k, v, out)], math.prod(q.shape[:-1]), launch.parts

    def attend(
        q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, out: Tensor, lse: Tensor | None, scoring: Scoring
    ) -> None:
        partial_out = partial_lse = None
        if parts > 1 and rows:
            scratch = q.new_empty(rows * parts, out.shape[-1], dtype=torch.float32)
            partial_out, partial_lse = arguments.view(scratch, 0, out.shape[-1], 0), scratch.new_empty(rows * parts)
            if offsets is not None:
                _clear_rows(q, scratch, partial_lse.fill_(-torch.inf).view(q.shape[1], len(q), -1)[..., 0], scoring)
        elif offsets is not None:
            _clear_rows(q, out, lse, scoring)
        views = (viewer(x) for viewer, x in zip(viewers, (q, k, v, out), strict=True))
        tensors = forward.Tensors._make((*views, lse, partial_out, partial_lse, None))
        with torch.cuda.device(device):
            launch(tensors, offsets, scoring)
            if partial_out is not None:
                forward.atomattn_merge_rows[(rows,)](tensors, q.shape[1], len(q) if offsets else q.shape[2], parts)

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
    passes: tuple[Pass, ...] = "over_queries", "over_keys"
    launches, device = [_Launch(which, overrides, band, q, k, v, sequences) for which in passes], q.get_device()
    allocators = [layouts.Allocator(x) for x in (q, k, v)]
    viewers = [arguments.viewer(x) for x in (*tensors, *(allocator.meta for allocator in allocators))]

    def differentiate(
        tensors: tuple[Tensor, ...], lse: Tensor, grad_lse: Tensor | None, offsets: Offsets, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        dq, dk, dv = (allocate() if offsets is None else allocate().zero_() for allocate in allocators)
        deltas = lse.new_empty(lse.shape)
        views = (viewer(x) for viewer, x in zip(viewers, (*tensors, dq, dk, dv), strict=True))
        by_row = lse.contiguous(), None if grad_lse is None else grad_lse.contiguous(), deltas
        kernel_tensors = backward.Tensors._make((*views, *by_row, None))
        with torch.cuda.device(device):
            for launch in launches:
                launch(kernel_tensors, offsets, scoring)
        return dq, dk, dv, deltas

    return differentiate
