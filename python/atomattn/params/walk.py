"""Builders of a walk: how a launch's work is cut into atoms, and where its CTAs find them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from atomattn import _C
from atomattn.params.hardware import Hardware

# Params are built for a workspace at this address, and each launch moves them to the real one.
STAND_IN_ADDRESS = 256

_CTAS_SIDE_BY_SIDE = 16


class Band(NamedTuple):
    """Which keys a query sees. The offset is the first query's position, and None aligns the last with the last key."""

    causal: bool = False
    left: int = -1
    right: int = -1
    offset: int | None = None
    chunk: int = 0
    key_alignment: int = 1  # of each atom's first key tile
    is_mirrored: bool = False
    has_spans: bool = False

    def mirrored(self) -> "Band":
        """Which queries a key is seen by."""
        offset = None if self.offset is None else -self.offset
        left = 0 if self.causal else self.right
        return Band(False, left, self.left, offset, self.chunk, is_mirrored=True, has_spans=self.has_spans)

    def fill(self, params: _C.BandParams) -> None:
        params.is_causal, params.window_size_left, params.window_size_right = self.causal, self.left, self.right
        params.attention_chunk, params.key_alignment = self.chunk, self.key_alignment
        params.is_mirrored = self.is_mirrored


class Scratch:
    """Hands out aligned addresses in a workspace."""

    def __init__(self) -> None:
        self.bytes = 0

    def take(self, size: int) -> int:
        address = STAND_IN_ADDRESS + self.bytes
        self.bytes += -(-size // 256) * 256
        return address


def follow_plan(walk: _C.Walk, plan: _C.PlanParams) -> _C.Workspace:
    workspace = _C.Workspace(plan)
    walk.copy_band(plan)
    walk.is_paged, walk.num_sm = plan.is_paged, plan.num_sm
    walk.atoms, walk.num_atoms = workspace.atoms, workspace.max_atoms
    walk.schedule, walk.covered = workspace.schedule, workspace.covered
    if plan.is_paged:
        walk.sharers = workspace.sharers
    if plan.has_spans or plan.tree_words:
        walk.token_keys = workspace.token_keys
    if plan.tree_words:
        walk.tree_bits, walk.tree_words = workspace.tree_bits, plan.tree_words
    return workspace


def derive_atoms(walk: _C.Walk, band: Band) -> None:
    """Makes a dense walk, with one atom for each row tile and head, out of one that has its extents and its tile."""
    band.fill(walk)
    walk.causal_offset = walk.page_size - walk.total_q if band.offset is None else band.offset
    walk.num_atoms = walk.b * walk.h_k * row_tiles(walk)
    walk.num_splits = walk.last_heads = 1


def row_tiles(walk: _C.Walk) -> int:
    return int(-(-walk.total_q * walk.h_h_k_ratio // walk.tile_rows))


def sample_key_tiles(walk: _C.Walk) -> list[int]:
    """The lengths of a dense walk's first, middle and last row tiles, before any split."""
    count = row_tiles(walk)
    atoms = [_C.dense_atom(walk, index) for index in (0, count // 2, count - 1)]
    return [max(1, -(-(atom.key_end - atom.key_begin) // walk.tile_keys)) for atom in atoms]


def busy_us(walk: _C.Walk, machine: Hardware, splits: int, atoms_us: Sequence[float]) -> float:
    """How long the SMs take over an unsplit walk's atoms, if each part of its sampled row tiles takes this long."""
    waves, typical, longest = walk.num_atoms * splits / machine.num_sm, atoms_us[1], max(atoms_us)
    if min(atoms_us) == longest and not walk.listed_tiles:
        return float(math.ceil(waves) * typical)
    return float(max(waves * typical + (waves > 1) * typical / 4, longest))


def spread(walk: _C.Walk, machine: Hardware, splits: int, head_bytes: int) -> bool:
    """Splits a dense walk's atoms and shares them among the SMs. Returns whether CTAs must draw them from a counter."""
    lengths = sample_key_tiles(walk)
    walk.num_splits, walk.num_atoms = splits, walk.num_atoms * splits
    walk.num_sm = min(machine.num_sm, walk.num_atoms)
    is_even = min(lengths) == max(lengths) and not walk.listed_tiles
    # Over many waves even equal atoms gain, since SMs differ in their share of the bandwidth. Only Hopper has a
    # warp to spare for the draw.
    if is_even or walk.num_atoms <= machine.num_sm:
        return machine.arch == 90 and bool(walk.num_atoms > 8 * machine.num_sm)
    # Two waves of shrinking atoms even out the SMs, but their heads have to share L2. Many CTAs that stream one head
    # side by side need less of it.
    heads, fitting = -(-2 * machine.num_sm // (row_tiles(walk) * splits)), machine.l2_bytes // 2 // head_bytes
    affordable = max(fitting, machine.num_sm // _CTAS_SIDE_BY_SIDE) if fitting else 1
    walk.last_heads = min(walk.b * walk.h_k, heads, affordable)
    return True
