"""Launching a Triton kernel at a low cost on the host."""

from collections.abc import Callable, Hashable
from typing import Any

import triton.language as tl
from torch import Tensor

from atomattn.backends.triton.blocks import Blocks
from atomattn.backends.triton.kernels.tiles import View


class Launcher:
    """A kernel for one layout. It remembers what Triton compiled, since Triton's search takes longer than a launch.

    A call brings the kernel's first arguments, as tensors or as tuples, and `fixed` are the rest.
    """

    def __init__(self, kernel: Any, grid: tuple[int, int, int], *fixed: object, blocks: Blocks | None = None) -> None:
        self._kernel, self._grid, self._fixed, self._options = kernel, grid, fixed, {}
        if blocks is not None:
            self._fixed += (Blocks._make(map(tl.constexpr, blocks)),)
            self._options = {"num_warps": blocks.warps, "num_stages": blocks.stages}
        self._compiled: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, *arguments: object) -> None:
        if not self._grid[0]:
            return
        variant = tuple(_variant(x) for group in arguments for x in (group if isinstance(group, tuple) else (group,)))
        if (launch := self._compiled.get(variant)) is not None:
            return launch(*arguments, *self._fixed)
        compiled = self._kernel[self._grid](*arguments, *self._fixed, **self._options)
        if compiled is not None:  # as it is in the interpreter
            self._compiled[variant] = compiled[self._grid]


def _variant(value: Any) -> Hashable:
    """What Triton may compile into a kernel of a value, beyond its layout."""
    if value is None or type(value) is int:
        return value
    if type(value) is float:
        return float
    tensor: Tensor = value.data if type(value) is View else value
    return tensor.data_ptr() % 16
