"""Runs a plan's atoms. Split and shared ones leave partial results in the plan's workspace, for a last launch."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from atomattn.backends.triton.kernels.band import Band, Heads, Rows, Sequence, keys_seen_by, rows_at
from atomattn.backends.triton.kernels.forward import Parts, attend, merge_parts, write_partial, write_result, write_row
from atomattn.backends.triton.kernels.tiles import Places, tile_width


class Workspace(NamedTuple):
    """A plan's memory as int32 words, and where its arrays start. Those that the plan does not have are None."""

    words: Any
    atoms: Any
    covered: Any
    sharers: Any
    block_table: Any
    token_keys: Any
    tree_bits: Any
    tree_words: Any


class Atom(NamedTuple):
    """As in atom.h. An index that is absent is negative."""

    first_page: Any
    first_token: Any
    first_position: Any
    num_keys: Any
    num_tokens: Any
    first_row: Any
    num_rows: Any
    narrow: Any
    kv_head: Any
    key_begin: Any
    key_end: Any
    part: Any
    num_parts: Any
    first_partial: Any
    first_sharer: Any
    next: Any


@triton.jit
def _read_atom(workspace, index):
    words = workspace.words + workspace.atoms + 16 * index.to(tl.int64)
    rows_and_head, parts = tl.load(words + 9), tl.load(words + 12)
    return Atom(
        first_page=tl.load(words.to(tl.pointer_type(tl.int64))),
        first_token=tl.load(words + 3),
        first_position=tl.load(words + 4),
        num_keys=tl.load(words + 6),
        num_tokens=tl.load(words + 7),
        first_row=tl.load(words + 8),
        num_rows=rows_and_head & 0xFF,
        narrow=rows_and_head & 0x100 != 0,
        kv_head=rows_and_head >> 16,
        key_begin=tl.load(words + 10),
        key_end=tl.load(words + 11),
        part=parts & 0xFFFF,
        num_parts=parts >> 16,
        first_partial=tl.load(words + 13),
        first_sharer=tl.load(words + 14),
        next=tl.load(words + 15),
    )


@triton.jit
def _read_sharer(workspace, atom, heads, row):
    """The token, position, first_partial and num_parts of an atom's rows, if it has sharers."""
    exists = row < tl.where(atom.first_sharer < 0, 0, atom.num_rows)
    words = workspace.words + workspace.sharers + 4 * (atom.first_sharer + (atom.first_row + row) // heads.group)
    token, position = tl.load(words, exists, other=0), tl.load(words + 1, exists, other=0)
    return token, position, tl.load(words + 2, exists, other=0), tl.load(words + 3, exists, other=0)


@triton.jit
def _run_rows(
    tensors, scoring, workspace, owners, band, heads, page_size, num_pages, atom, index, row, first_column,
    BLOCKS: tl.constexpr,
):  # fmt: skip
    has_sharers = atom.first_sharer >= 0
    is_shared = has_sharers & ~atom.narrow
    shared_token, shared_position, shared_slot, shared_parts = _read_sharer(workspace, atom, heads, row)
    local = (atom.first_row + row) // heads.group
    token = tl.where(is_shared, shared_token, atom.first_token + local)
    head = atom.kv_head * heads.group + (atom.first_row + row) % heads.group
    zero = tl.zeros((), tl.int32)
    places = Places(zero, token, head, (row < atom.num_rows) & (token < heads.tokens))
    rows = rows_at(
        band, heads, places, tl.where(is_shared, shared_position, atom.first_position + local), atom.num_keys
    )

    begin, end = rows.begin, rows.end
    if workspace.token_keys is not None:
        intervals = workspace.words + workspace.token_keys + 2 * token
        begin, end = tl.load(intervals, places.is_live, other=0), tl.load(intervals + 1, places.is_live, other=0)
    begin = tl.where(is_shared, atom.key_begin, tl.maximum(begin, atom.key_begin))
    end = tl.where(is_shared, atom.key_end, tl.minimum(end, atom.key_end))
    rows = Rows(places, rows.index, rows.position, begin, tl.where(places.is_live, end, 0))

    if workspace.block_table is None:  # DeepSpeed's page lists count from address 0
        pages = (4 * atom.first_page).to(tl.pointer_type(tl.int32))
    else:
        pages = workspace.words + workspace.block_table + atom.first_page
    if workspace.tree_bits is None:
        first_key, end_key = keys_seen_by(rows)
        tree_bits, tree_words = None, None
    else:
        first_key, end_key = atom.key_begin, atom.key_end
        tree_bits, tree_words = workspace.words + workspace.tree_bits, tl.where(is_shared, 0, workspace.tree_words)
    sequence = Sequence(
        zero, atom.first_token, atom.num_tokens, zero, atom.num_keys, atom.first_position,
        pages, page_size, num_pages, tree_bits, tree_words,
    )  # fmt: skip
    is_first = (atom.part == 0) & ~is_shared
    out, lse = attend(
        tensors, scoring, rows, sequence, atom.kv_head, first_key, end_key, is_first, first_column, BLOCKS
    )

    is_split = (atom.num_parts > 1) & ~is_shared
    if is_first:
        tl.store(owners + rows.index, index.to(tl.int64) << 8 | row, places.is_live)
    if has_sharers | is_split:
        shared_slot += tl.where(is_shared, atom.part, shared_parts - 1) * heads.kv * heads.group + head
        slots = tl.where(is_split, atom.first_partial + atom.part * atom.num_rows + row, shared_slot)
        write_partial(tensors, slots, places.is_live, first_column, out, lse)
    else:
        write_result(tensors, rows, first_column, out, lse)


@triton.jit(do_not_specialize=["heads_kv", "group", "tokens", "left", "right", "chunk", "pages", "rows"])
def atomattn_run_atoms(
    tensors, scoring, workspace, owners, heads_kv, group, tokens, left, right, chunk, pages, rows,
    PAGE_SIZE: tl.constexpr, NARROW: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Runs the chains of one kind, whose atoms have up to `rows` rows. `owners` gets each row's first atom."""
    # The schedule comes first. Wide atoms lie between the narrow ones that start a launch and those in the queue.
    wide_begin, wide_end = tl.load(workspace.words + 1), tl.load(workspace.words + 2)
    chains = wide_begin + tl.load(workspace.words + 3) - wide_end if NARROW else wide_end - wide_begin
    band, heads = Band(left, right, chunk, None), Heads(heads_kv, group, tokens)
    for item in range(tl.program_id(0), chains * tl.cdiv(rows, BLOCKS.own), tl.num_programs(0)):
        chain, first_row = item % chains, item // chains * BLOCKS.own
        index = tl.where(chain < wide_begin, chain, chain - wide_begin + wide_end) if NARROW else wide_begin + chain
        while index >= 0:
            atom = _read_atom(workspace, index)
            if first_row < atom.num_rows:
                _run_rows(
                    tensors, scoring, workspace, owners, band, heads, PAGE_SIZE, pages, atom, index,
                    first_row + tl.arange(0, BLOCKS.own), tl.program_id(1) * BLOCKS.columns, BLOCKS,
                )  # fmt: skip
            index = atom.next


@triton.jit(do_not_specialize=["heads_kv", "group", "tokens"])
def atomattn_finish_rows(tensors, sinks, workspace, owners, heads_kv, group, tokens):
    """A program merges one row's parts, or gives a row outside every request its empty result."""
    index, heads = tl.program_id(0), Heads(heads_kv, group, tokens)
    head, token = index // tokens, index % tokens
    if tl.load((workspace.words + workspace.covered).to(tl.pointer_type(tl.uint8)) + token) == 0:
        empty_lse = float("-inf") if sinks is None else tl.load(sinks + head)
        zeros = tl.zeros((1, tile_width(tensors.out.width, 512)), tl.float32)
        write_row(tensors, index, heads_kv * group, tokens, zeros, empty_lse)
    else:
        owner = tl.load(owners + index)
        atom, row = _read_atom(workspace, owner >> 8), (owner & 0xFF).to(tl.int32)
        if (atom.first_sharer >= 0) | (atom.num_parts > 1):
            _, _, shared_slot, shared_parts = _read_sharer(workspace, atom, heads, row)
            # A split atom's parts stand in for the last of a sharer's.
            is_split = (atom.num_parts > 1).to(tl.int32)
            own = Parts(atom.first_partial + row, atom.num_rows, is_split * atom.num_parts)
            shared = Parts(shared_slot + head, heads_kv * group, tl.maximum(shared_parts - is_split, 0))
            out, lse = merge_parts(tensors, own, shared)
            write_row(tensors, index, heads_kv * group, tokens, out, lse)
