"""Paged batches that are as hostile as the interface allows: shuffled pages, NaN in unused slots, junk in tables."""

import contextlib
import itertools
import math
import random
from dataclasses import dataclass, field
from unittest import mock

import torch
from accuracy import assert_accurate_paged

import atomattn


@contextlib.contextmanager
def dirty_memory():
    """Inside, `torch.empty` gives NaN or the largest integer, so what is read but was never written shows."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        # Only the filling is wanted, so atomattn must not take the mode as a wish for deterministic gradients.
        with mock.patch("torch.are_deterministic_algorithms_enabled", lambda: before > 0):
            yield
    finally:
        torch.set_deterministic_debug_mode(before)


@dataclass
class Batch:
    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    cu_seqlens_q: torch.Tensor
    kv_lens: torch.Tensor
    block_table: torch.Tensor
    causal: bool = True
    window: tuple[int, int] | None = None
    extras: dict = field(default_factory=dict)  # chunk, spans or tree_mask

    @property
    def tensors(self):
        return self.q, self.k_cache, self.v_cache

    @property
    def metadata(self):
        return self.cu_seqlens_q, self.kv_lens, self.block_table

    def rows(self, request):
        return slice(*self.cu_seqlens_q[request : request + 2].tolist())

    def plan(self, **overrides):
        options = {
            "max_tokens": self.q.shape[0],
            "heads_q": self.q.shape[1],
            "heads_kv": self.k_cache.shape[2],
            "head_dim": self.q.shape[2],
            "head_dim_v": self.v_cache.shape[3],
            "page_size": self.k_cache.shape[1],
            "causal": self.causal,
            "window": self.window,
            **self.extras,
        }
        with dirty_memory():
            return atomattn.plan(*self.metadata, **options | overrides)

    def attend(self, plan=None, **options):
        """Returns (out, lse), under a plan of its own unless one is given."""
        plan = self.plan() if plan is None else plan
        with dirty_memory():
            return atomattn.paged_attention(*self.tensors, plan, return_lse=True, **options)

    def check(self, out, lse=None, **scoring):
        band = {"causal": self.causal, "window": self.window, **self.extras}
        assert_accurate_paged(out, lse, *self.tensors, *self.metadata, **band, **scoring)


def make_batch(
    requests,
    device,
    *,
    dtype=torch.bfloat16,
    heads=(8, 2),
    head_dim=128,
    head_dim_v=None,
    page_size=16,
    causal=True,
    window=None,
    tokens=None,
    columns=None,
    pages=None,
    **extras,
):
    """A random batch of (query length, KV length) requests.

    `tokens`, `columns` and `pages` fix the rows of q, the table's width and the cache's size. Left out, q and the
    table are as small as they can be. Rows of q outside every request hold NaN.
    """
    q_lens, kv_lens = (torch.tensor(lens, dtype=torch.int32) for lens in zip(*requests, strict=True))
    offsets = [0, *itertools.accumulate(q_lens.tolist())]
    columns = columns or max(1, math.ceil(kv_lens.max().item() / page_size))

    keys = torch.arange(columns * page_size, dtype=torch.int32)
    seen = (keys < kv_lens[:, None]) & (q_lens[:, None] > 0)
    seen &= keys >= _first_keys((kv_lens - q_lens).long(), offsets, window, **extras)[:, None]
    seen = seen.view(len(requests), columns, page_size)
    used = seen.any(-1)

    num_used = int(used.sum())
    pages = pages or num_used + 1
    # Page 0 stays all NaN: it is where a kernel that clamps or zeroes a junk id would land.
    page_ids = torch.randperm(pages - 1)[:num_used] + 1
    junk = torch.tensor([-1, 0, pages, 2**31 - 1, -(2**31)])
    block_table = junk[torch.randint(len(junk), used.shape)].masked_scatter(used, page_ids)
    unused_slots = torch.ones(pages, page_size, dtype=torch.bool)
    unused_slots[page_ids] = ~seen[used]
    unused_slots = unused_slots.to(device)[..., None, None]

    def random_cache(size):
        cache = torch.randn(pages, page_size, heads[1], size, dtype=dtype, device=device)
        return cache.masked_fill_(unused_slots, math.nan)

    q = torch.randn(tokens or offsets[-1], heads[0], head_dim, dtype=dtype, device=device)
    q[offsets[-1] :] = math.nan
    metadata = (x.to(device, torch.int32) for x in (torch.tensor(offsets), kv_lens, block_table))
    return Batch(q, random_cache(head_dim), random_cache(head_dim_v or head_dim), *metadata, causal, window, extras)


def _first_keys(cached, offsets, window, chunk=None, spans=None, tree_mask=None):
    """The first key of each request that any of its tokens sees."""
    first = cached - window[0] if window is not None and window[0] >= 0 else torch.zeros_like(cached)
    if chunk:
        first = first.maximum(cached // chunk * chunk)
    for request, rows in enumerate(itertools.pairwise(offsets) if spans is not None else []):
        starts = [start for start, end in spans[slice(*rows)].tolist() if start < end]
        first[request] = min([int(first[request]), *starts])
    return first


def share_pages(table, paths):
    """Makes rows of a table start alike. A path lists (name, pages), and the first row to have a name keeps its ids."""
    owners = {}
    for request, path in enumerate(paths):
        first = 0
        for name, pages in path:
            table[request, first : first + pages] = table[owners.setdefault(name, request), first : first + pages]
            first += pages


def shared_batch(device, *, prefills=(), page_size=16, q_lens=(1, 1, 1, 3), own=0.15, **options):
    """Requests in a tree of three levels, a stranger, and prefills that start like the others.

    `own` is the most keys that a request has to itself, in levels.
    """
    requests, unit = (16, 768) if device.type == "cpu" else (45, 2304)
    rng, pages = random.Random(0), unit // page_size
    paths = [
        [("root", pages), (i % 2, pages + i % 2), (("leaf", i % 4), pages)][: 3 - i % 3 // 2] for i in range(requests)
    ]
    paths += [[], *[paths[0]] * len(prefills)]
    tokens = [*(rng.choice(q_lens) for _ in range(requests + 1)), *prefills]
    lengths = [
        (q, q + page_size * sum(n for _, n in path) + rng.choice([0, 1, rng.randint(0, int(own * unit))]))
        for q, path in zip(tokens, paths, strict=True)
    ]
    order = rng.sample(range(len(paths)), len(paths))
    batch = make_batch([lengths[i] for i in order], device, page_size=page_size, **options)
    share_pages(batch.block_table, [paths[i] for i in order])
    return batch


def make_batch_from_sequence(requests, q, k, v, *, page_size=16, **band):
    """A causal batch in which each request is a prefix of one sequence, whose q, k and v are [T,H,D]."""
    sizes = {"heads": (q.shape[1], k.shape[1]), "head_dim": k.shape[2], "head_dim_v": v.shape[2]}
    batch = make_batch(requests, q.device, dtype=q.dtype, page_size=page_size, **sizes, **band)
    batch.q = torch.cat([q[kv_len - q_len : kv_len] for q_len, kv_len in requests])
    firsts = _first_keys(torch.tensor([kv - tokens for tokens, kv in requests]), [], batch.window, **batch.extras)
    for pages, first, (_, kv_len) in zip(batch.block_table, firsts.tolist(), requests, strict=True):
        keys = torch.arange(max(0, first), kv_len, device=q.device)
        slots = pages[keys // page_size], keys % page_size
        batch.k_cache[slots], batch.v_cache[slots] = k[keys], v[keys]
    return batch


def random_spans(requests, device, seed=0):
    """Most tokens have none, and the others see any range around themselves."""
    rng = random.Random(seed)
    spans = [
        (max(0, position - rng.randint(0, 200)), min(keys, position + 1 + rng.randint(0, 200)))
        if position >= 0 and rng.random() < 0.3
        else (7, 7)
        for tokens, keys in requests
        for position in range(keys - tokens, keys)
    ]
    return torch.tensor(spans, device=device)


def random_trees(requests, nodes, device, seed=0):
    """Forests whose nodes come in any order. A longer request's rows hold junk, as do the columns past a tree."""
    rng, mask = random.Random(seed), torch.rand(sum(tokens for tokens, _ in requests), nodes) < 0.5
    for (tokens, _), first in zip(requests, itertools.accumulate([0, *(q for q, _ in requests)]), strict=False):
        if tokens <= nodes:
            tree, order = torch.eye(tokens, dtype=torch.bool), torch.randperm(tokens)
            for node in range(1, tokens):
                tree[node] |= tree[rng.randint(max(0, node - 3), node)]
            mask[first : first + tokens, :tokens] = tree[order][:, order]
    return mask.to(device)
