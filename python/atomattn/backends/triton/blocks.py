"""The Triton kernels' block sizes, and how a caller overrides them: `backend="triton:rows=64,keys=32"`."""

import re
from typing import Any, Literal, NamedTuple

import torch

Pass = Literal["forward", "over_queries", "over_keys"]
Overrides = dict[str, int]


class Blocks(NamedTuple):
    own: int  # the rows that a program keeps, or its keys in the pass over keys
    other: int  # those of the other kind that it takes in each step
    depth: int  # columns in one product of rows and keys; larger heads take several
    columns: int  # result columns that a program makes; larger heads take several programs
    warps: int
    stages: int
    precision: str = "tf32x3"


_ALLOWED = {
    **dict.fromkeys(("rows", "keys", "depth", "columns"), (16, 32, 64, 128, 256, 512)),
    "warps": (1, 2, 4, 8, 16),
    "stages": (1, 2, 3, 4, 5),
}

# By an element's bytes and the largest head size served: the blocks of forward, over_queries and over_keys.
_HOPPER = {
    (2, 64): (Blocks(128, 64, 64, 64, 8, 3), Blocks(128, 64, 64, 64, 8, 3), Blocks(64, 64, 64, 64, 4, 2)),
    (2, 128): (Blocks(128, 64, 128, 128, 8, 3), Blocks(128, 64, 128, 128, 8, 2), Blocks(64, 32, 128, 128, 4, 2)),
    (2, 256): (Blocks(128, 32, 256, 256, 8, 2), Blocks(64, 32, 256, 256, 4, 2), Blocks(64, 32, 256, 128, 4, 2)),
    (2, 512): (Blocks(64, 32, 512, 256, 4, 2), Blocks(64, 64, 128, 256, 4, 2), Blocks(64, 64, 128, 128, 4, 2)),
    (4, 64): (Blocks(128, 32, 64, 64, 8, 2), Blocks(128, 32, 64, 64, 8, 2), Blocks(64, 32, 64, 64, 4, 2)),
    (4, 128): (Blocks(128, 32, 128, 128, 8, 2), Blocks(64, 32, 128, 128, 4, 1), Blocks(64, 32, 128, 64, 4, 1)),
    (4, 512): (Blocks(128, 64, 32, 128, 8, 2), Blocks(128, 32, 32, 128, 8, 2), Blocks(128, 32, 32, 64, 8, 2)),
}
# These fit the 99 KB of shared memory that every other GPU has.
_SMALL = {
    (2, 512): (Blocks(64, 32, 128, 128, 4, 2),) * 3,
    (4, 512): (Blocks(64, 32, 64, 64, 4, 1),) * 3,
}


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


def choose_blocks(which: Pass, q: torch.Tensor, v: torch.Tensor, is_narrow: bool, overrides: Overrides) -> Blocks:
    """`is_narrow` says that a sequence has few rows, as in decoding."""
    is_hopper = q.is_cuda and torch.cuda.get_device_capability(q.device) == (9, 0)
    table, size = _HOPPER if is_hopper else _SMALL, max(q.shape[-1], v.shape[-1])
    passes = next(passes for (bytes_, most), passes in table.items() if bytes_ == q.itemsize and size <= most)
    blocks = passes[("forward", "over_queries", "over_keys").index(which)]
    if is_narrow:
        blocks = blocks._replace(own=16, warps=4)
    fields = {"keys": "own", "rows": "other"} if which == "over_keys" else {"rows": "own", "keys": "other"}
    changes: dict[str, Any] = {fields.get(name, name): value for name, value in overrides.items()}
    return blocks._replace(**changes)
