"""The Triton kernels' block sizes, and how a caller overrides them: `backend="triton:rows=64,keys=32"`."""

import re
from typing import Any, NamedTuple

import torch

Overrides = dict[str, int]


class Blocks(NamedTuple):
    own: int  # the rows that a program keeps, or its keys in a pass over keys
    other: int  # those of the other kind that it takes in each step
    depth: int  # columns in one product of rows and keys; larger heads take several
    columns: int  # result columns in a program's registers; 0 sums float32 gradients in memory instead
    warps: int
    stages: int
    strip: int = 512  # wider tiles are cut into strips of this many columns
    precision: str = "tf32x3"  # how tensor cores multiply float32 that is not in pieces

    def slices(self, width: int) -> int:
        """How many programs share a result's columns."""
        return -(-width // self.columns) if self.columns else 1


class Passes(NamedTuple):
    narrow: Blocks  # forward for sequences of few rows
    wide: Blocks
    grad_q: Blocks
    grad_k: Blocks  # which makes grad_v too, unless that has a pass of its own
    grad_v: Blocks | None = None
    in_pieces: Blocks | None = None  # forward for float32 that was split beforehand, as it always is in backward


_ALLOWED = {
    **dict.fromkeys(("rows", "keys", "depth", "columns"), (16, 32, 64, 128, 256, 512)),
    "warps": (1, 2, 4, 8, 16),
    "stages": (1, 2, 3, 4, 5),
}

# The fields of Passes, by an element's bytes and the largest head size served.
_Table = dict[tuple[int, int], list[Any]]

# Without pieces, six bfloat16 products beat three of tf32 here, since wgmma transposes them for free.
# fmt: off
_HOPPER: _Table = {
    (2, 128): [(16, 64, 128, 128, 4, 3), (128, 64, 128, 128, 8, 2), (128, 64, 128, 128, 8, 2),
               (64, 32, 128, 128, 4, 2)],
    (2, 256): [(16, 64, 256, 256, 8, 3), (128, 32, 256, 256, 8, 2), (64, 32, 256, 256, 4, 2), (64, 32, 256, 256, 4, 2),
               (128, 32, 256, 256, 8, 2)],
    (2, 512): [(16, 64, 512, 512, 8, 2), (128, 32, 512, 256, 8, 1), (64, 64, 128, 512, 8, 2), (64, 64, 128, 512, 8, 2),
               (128, 32, 512, 256, 8, 1)],
    (4, 64): [(16, 64, 64, 64, 4, 3), (64, 64, 64, 64, 4, 2, 512, "bf16x6"), (64, 64, 64, 64, 4, 2),
              (64, 64, 64, 64, 4, 2), None, (64, 64, 64, 64, 4, 2)],
    (4, 128): [(16, 64, 128, 128, 8, 3), (64, 64, 128, 128, 4, 1, 512, "bf16x6"), (128, 64, 128, 128, 8, 1, 128),
               (128, 32, 128, 128, 8, 2, 64), None, (64, 64, 128, 128, 4, 1, 128)],
    (4, 512): [(16, 64, 128, 256, 8, 2), (64, 64, 32, 256, 4, 3, 64, "bf16x6"), (128, 128, 64, 0, 8, 3, 64),
               (64, 128, 64, 0, 4, 2, 64), None, (64, 64, 64, 256, 4, 3, 64)],
}
# These fit the 99 KB of shared memory that every GPU from sm80 on has.
_OTHERS: _Table = {
    (2, 512): [(16, 64, 128, 256, 4, 2), *[(64, 32, 128, 128, 4, 2)] * 3],
    (4, 128): [(16, 32, 128, 128, 4, 2), *[(64, 32, 64, 64, 4, 1)] * 3, None, (64, 32, 128, 128, 4, 1, 64)],
    (4, 512): [(16, 32, 128, 128, 4, 2), (64, 32, 64, 64, 4, 1), *[(64, 64, 64, 0, 4, 2, 64)] * 2, None,
               (64, 32, 64, 128, 4, 2, 64)],
}
# fmt: on


def parse_overrides(backend: str) -> Overrides:
    overrides = {}
    for setting in filter(None, backend.partition(":")[2].split(",")):
        match = re.fullmatch(r"\s*(\w+)=(\d+)\s*", setting)
        if not match or match[1] not in _ALLOWED:
            raise ValueError(f"backend's settings must be name=number, with names from {tuple(_ALLOWED)}: {setting!r}")
        if int(match[2]) not in _ALLOWED[match[1]]:
            raise ValueError(f"backend's {match[1]} must be one of {_ALLOWED[match[1]]}, not {match[2]}")
        overrides[match[1]] = int(match[2])
    return overrides


def choose_blocks(q: torch.Tensor, v: torch.Tensor, overrides: Overrides) -> Passes:
    is_hopper = q.is_cuda and torch.cuda.get_device_capability(q.device) == (9, 0)
    table, size = _HOPPER if is_hopper else _OTHERS, max(q.shape[-1], v.shape[-1])
    entry = next(entry for (itemsize, most), entry in table.items() if itemsize == q.itemsize and size <= most)

    def overridden(name: str, sizes: Any) -> Any:
        fields = {"keys": "own", "rows": "other"} if name in ("grad_k", "grad_v") else {"rows": "own", "keys": "other"}
        changes: dict[str, Any] = {fields.get(setting, setting): value for setting, value in overrides.items()}
        return sizes and Blocks(*sizes)._replace(**changes)

    return Passes(*map(overridden, Passes._fields, entry))
