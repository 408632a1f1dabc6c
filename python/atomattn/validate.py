"""Checks of the metadata that the other calls leave on the device, where they clamp it and raise nothing.

Each waits for the GPU, and raises a ValueError that names the first bad value.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from atomattn import checks
from atomattn.paged_checks import check_batch

__all__ = ["packed", "paged", "slots"]

_CACHE_DIMS = "pages", "page_size", "heads", "head_size"


def paged(
    q: Tensor,
    k_cache: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    window: Sequence[int] | None = None,
    chunk: int | None = None,
    spans: Tensor | None = None,
    tree_mask: Tensor | None = None,
) -> None:
    """Checks a batch for `plan` and `paged_attention`. Table entries that no token sees may hold anything."""
    pages, page_size, _, _ = checks.tensor("k_cache", k_cache, *_CACHE_DIMS).shape
    _, columns = check_batch(cu_seqlens_q, kv_lens, block_table, k_cache.device)
    offsets, lengths = _offsets("cu_seqlens_q", cu_seqlens_q, "q", q), kv_lens.cpu().long()
    tokens, capacity = offsets.diff(), columns * page_size
    _require("kv_lens", lengths, lengths >= -1, "a length must be at least -1, which is padding")
    _require("kv_lens", lengths, lengths <= capacity, f"a row of block_table holds only {capacity} keys")
    _require("kv_lens", lengths, (lengths <= 0) | (lengths >= tokens), "a length must include its request's new tokens")

    first_keys = _first_keys(lengths - tokens, checks.window(window)[0], checks.chunk(chunk))
    if spans is not None:
        first_keys = first_keys.minimum(_check_spans(spans, offsets, lengths))
    if tree_mask is not None:
        _check_trees(tree_mask, offsets)
    table, starts = block_table.cpu().long(), torch.arange(columns, device="cpu") * page_size
    is_used = (tokens > 0)[:, None] & (first_keys[:, None] < starts + page_size) & (starts < lengths[:, None])
    _require("block_table", table, ~is_used | ((table >= 0) & (table < pages)), f"the cache has {pages} pages")


def packed(q: Tensor, k: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, *, spans: Tensor | None = None) -> None:
    """Checks the offsets and the spans of `varlen_attention`."""
    rows, keys = _offsets("cu_seqlens_q", cu_seqlens_q, "q", q), _offsets("cu_seqlens_k", cu_seqlens_k, "k", k)
    if len(rows) != len(keys):
        raise ValueError(f"cu_seqlens_k must have {len(rows)} entries, as cu_seqlens_q has, not {len(keys)}")
    if spans is not None:
        _check_spans(spans, rows, keys.diff())


def slots(k_cache: Tensor, slots: Tensor) -> None:
    """Checks the slots of `append_kv`."""
    pages, page_size, _, _ = checks.tensor("k_cache", k_cache, *_CACHE_DIMS).shape
    values, count = checks.integers("slots", slots, "tokens").cpu().long(), pages * page_size
    _require("slots", values, (values >= -1) & (values < count), f"the cache has {count} slots, and padding is -1")
    ordered, order = values.sort(stable=True)
    is_first = torch.ones_like(values, dtype=torch.bool)
    is_first[order[1:]] = ordered.diff() != 0
    _require("slots", values, is_first | (values == -1), "an earlier token has that slot too")


def _require(name: str, values: Tensor, is_good: Tensor, rule: str) -> None:
    if not is_good.all():
        index = (~is_good).nonzero()[0].tolist()
        raise ValueError(f"{name}{index} is {values[tuple(index)].tolist()}, but {rule}")


def _offsets(name: str, offsets: Tensor, tensor_name: str, tensor: Tensor) -> Tensor:
    rows = len(checks.tensor(tensor_name, tensor, "tokens", "heads", "head_size"))
    values = checks.integers(name, offsets, "batch + 1").cpu().long()
    checks.whole(f"the number of entries in {name}", len(values), 1)
    _require(name, values, (values >= 0) & (values <= rows), f"{tensor_name} has {rows} rows")
    _require(name, values, values == values.cummax(0).values, "an earlier offset is larger")
    return values


def _first_keys(first_positions: Tensor, left: int, chunk: int) -> Tensor:
    in_window = first_positions - left if left >= 0 else torch.zeros_like(first_positions)
    return in_window.maximum(first_positions // chunk * chunk) if chunk else in_window


def _check_spans(spans: Tensor, offsets: Tensor, lengths: Tensor) -> Tensor:
    """Returns the first key in any span of each sequence, or else its length."""
    values = checks.integers("spans", spans, "tokens", "2").cpu().long()
    if values.shape[1] != 2 or len(values) < offsets[-1]:
        raise ValueError(f"spans must have a start and an end for {offsets[-1]} tokens, not {list(values.shape)}")
    tokens, owners = torch.arange(*offsets[[0, -1]].tolist(), device="cpu"), torch.repeat_interleave(offsets.diff())
    (starts, ends), keys = values[tokens].T, lengths[owners]
    positions, is_empty = keys - (offsets[owners + 1] - tokens), starts >= ends
    is_good = torch.ones_like(values[:, 0], dtype=torch.bool)
    is_good[tokens] = is_empty | ((starts >= 0) & (starts <= positions) & (positions < ends) & (ends <= keys))
    _require("spans", values, is_good, "a span must be empty, or lie within its sequence's keys and hold its own token")
    return lengths.scatter_reduce(0, owners, keys.where(is_empty, starts), "amin")


def _check_trees(tree_mask: Tensor, offsets: Tensor) -> None:
    mask = checks.tensor("tree_mask", tree_mask, "tokens", "nodes").cpu().float()
    checks.whole("the number of rows in tree_mask", len(mask), int(offsets[-1]))
    is_good = torch.ones(len(mask), dtype=torch.bool, device="cpu")
    for begin, end in itertools.pairwise(offsets.tolist()):
        if 0 < end - begin <= mask.shape[1]:
            tree = mask[begin:end, : end - begin]
            # The nodes of a path see nothing outside it, and each has a depth of its own.
            by_depth = torch.nn.functional.one_hot(tree.sum(1).long()).float()
            is_path = (tree @ tree <= tree * len(tree)).all(1) & (tree @ by_depth <= 1).all(1)
            is_good[begin:end] = is_path & tree.diagonal().bool()
    _require("tree_mask", mask.int(), is_good, "a row must hold its own node and that node's ancestors")
