"""Splits float32 tensors into pieces once, rather than in every tile that reads them."""

import math
from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from atomattn import layouts
from atomattn.backends.triton import arguments
from atomattn.backends.triton.kernels.pieces import atomattn_split
from atomattn.backends.triton.kernels.tiles import View
from atomattn.backends.triton.launcher import Launcher
from atomattn.backends.triton.passes import Shape

_TILE_LINES = 16


class Splitter:
    """Turns views of tensors that are laid out like these into views of their pieces."""

    def __init__(self, shape: Shape, of_rows: tuple[Tensor, ...], of_keys: tuple[Tensor, ...]) -> None:
        self._allocators = [_allocator(x, shape.tokens) for x in of_rows] + [_allocator(x, shape.keys) for x in of_keys]
        tiles = cdiv(max(shape.tokens * shape.group, shape.keys), _TILE_LINES)
        grid, have_rows = (shape.batch * shape.heads_kv * tiles, 1, 1), (True,) * len(of_rows) + (False,) * len(of_keys)
        self._split = Launcher(atomattn_split, grid, *shape[2:], tiles, _TILE_LINES, have_rows)

    def __call__(self, *sources: View) -> list[View]:
        targets = [allocate() for allocate in self._allocators]
        self._split((*sources, None), (*targets, None))
        return targets


def pieces_bytes(x: Tensor) -> int:
    return 4 * math.prod(x.shape[:-1]) * (_padded_width(x) + 1)


def _padded_width(x: Tensor) -> int:
    return 16 * math.ceil(x.shape[-1] / 16)


def _allocator(x: Tensor, length: int) -> Callable[[], View]:
    """The pieces are [batch, head, token, 2, width], and the units follow them."""
    memory, width = torch.empty(pieces_bytes(x) // 2, dtype=torch.float16, device="meta"), _padded_width(x)
    allocate, line = layouts.allocator(memory, x.device), 2 * width
    view = arguments.view(memory[:width], x.shape[1] * length * line, line, length * line)
    layout = view._replace(units=math.prod(x.shape[:-1]) * line, in_pieces=tl.constexpr(True))[1:]
    return lambda: View(allocate(), *layout)
