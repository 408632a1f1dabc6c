"""A launch over all the tiles of a dense or packed call."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from atomattn.backends import Offsets
from atomattn.backends.triton import arguments
from atomattn.backends.triton.blocks import Blocks
from atomattn.backends.triton.kernels import backward, scores, walk
from atomattn.backends.triton.launcher import Launcher
from atomattn.params import Band
from atomattn.params.hardware import hardware

_LEAST_PART_LINES = 256
_DENSE = walk.Packing()


class Shape(NamedTuple):
    """Packed sequences count as one batch entry."""

    batch: int
    sequences: int | None
    heads_kv: int
    group: int
    tokens: int
    keys: int

    @staticmethod
    def of(q: Tensor, k: Tensor, sequences: int | None) -> "Shape":
        batch, *lengths = (len(q), q.shape[2], k.shape[2]) if sequences is None else (1, len(q), len(k))
        return Shape(batch, sequences, k.shape[1], q.shape[1] // k.shape[1], *lengths)

    def with_band(self, band: Band) -> tuple[int | None, ...]:
        """The kernels' arguments from `heads_kv` to `chunk`."""
        offset = self.keys - self.tokens if band.offset is None else band.offset
        return self.heads_kv, self.group, self.tokens, self.keys, offset, *arguments.band(band)


class Pass:
    """A launch over all tiles of rows or of keys, whose results have `width` columns."""

    def __init__(self, run: object, blocks: Blocks, band: Band, shape: Shape, width: int, parts: int = 1) -> None:
        self._owns_rows, sequences = run is not backward.over_keys, shape.sequences
        length, group = (shape.tokens, shape.group) if self._owns_rows else (shape.keys, 1)
        tiles = cdiv(length * group, blocks.own)
        if sequences is not None:
            # Twice the tiles: one bad offset can make sequences overlap, and must not crowd out the others.
            tiles = sequences and 2 * tiles + sequences
        fixed = sequences, *shape.with_band(band), tiles, run, self._owns_rows
        grid = shape.batch * shape.heads_kv * tiles, blocks.slices(width), parts
        self._run = Launcher(walk.atomattn_run_tiles, grid, *fixed, blocks=blocks)
        self._count_tiles = Launcher(walk.atomattn_count_tiles, (1, 1, 1), sequences, length, group, blocks.own)

    def __call__(self, tensors: object, scoring: scores.Scoring, offsets: Offsets) -> None:
        if offsets is None:
            return self._run(tensors, scoring, _DENSE)
        cu_q, cu_k, spans = (x if x is None else x.contiguous() for x in offsets)
        tiles_before = offsets[0].new_empty(len(offsets[0]), dtype=torch.int64)
        self._count_tiles(tiles_before, cu_q if self._owns_rows else cu_k)
        self._run(tensors, scoring, walk.Packing(cu_q, cu_k, spans, tiles_before))


def count_parts(q: Tensor, shape: Shape, blocks: Blocks, own: int, other: int, width: int) -> int:
    """Into how many parts a pass cuts the `other` lines that it walks over, so that few tiles still fill the SMs."""
    count = shape.sequences or 1
    programs = shape.batch * shape.heads_kv * max(count, cdiv(own, blocks.own)) * blocks.slices(width)
    parts = min(hardware(q.device).num_sm // max(1, programs), other // count // _LEAST_PART_LINES)
    return parts if parts and q.numel() else 1
