"""The paged benchmark's workloads. Lengths are generated from a fixed seed, with the long tail of real traffic."""

import itertools
import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

DTYPE = torch.bfloat16
# Timed calls rotate over this much KV cache, so that none finds its keys in the L2 cache.
ROTATED_BYTES = 200e6
MAX_CACHES = 48


@dataclass(frozen=True)
class Workload:
    """One causal serving step."""

    name: str
    requests: list[tuple[int, int]]  # (new tokens, KV length including them)
    heads_q: int = 32
    heads_kv: int = 8
    head_dim: int = 128
    page_size: int = 16
    # Levels of a prefix tree, as (keys, requests): each run of so many requests has the same pages for so many keys.
    prefixes: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        batch = f"{len(self.requests)} requests with {sum(self.q_lens)} new tokens and {sum(self.kv_lens)} keys"
        return (
            f"{self.name}: {batch}, heads {self.heads_q}/{self.heads_kv} of {self.head_dim}, pages of {self.page_size}"
        )

    @property
    def q_lens(self) -> list[int]:
        return [q_len for q_len, _ in self.requests]

    @property
    def kv_lens(self) -> list[int]:
        return [kv_len for _, kv_len in self.requests]

    @property
    def bytes(self) -> int:
        """K, V and q read once, and the output written once."""
        count = len(self.requests)
        repeated = sum(keys * (count - count // requests) for keys, requests in self.prefixes)
        vectors = (sum(self.kv_lens) - repeated) * self.heads_kv + sum(self.q_lens) * self.heads_q
        return 2 * vectors * self.head_dim * DTYPE.itemsize

    @property
    def flops(self) -> int:
        visible_pairs = sum(q_len * kv_len - q_len * (q_len - 1) // 2 for q_len, kv_len in self.requests)
        return 4 * visible_pairs * self.heads_q * self.head_dim


class Inputs:
    """A workload's tensors, with shuffled pages and several caches to rotate over."""

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload = workload
        self.q = torch.randn(sum(workload.q_lens), workload.heads_q, workload.head_dim, dtype=DTYPE, device=device)
        self.cu_seqlens_q = torch.tensor([0, *itertools.accumulate(workload.q_lens)], dtype=torch.int32, device=device)
        self.kv_lens = torch.tensor(workload.kv_lens, dtype=torch.int32, device=device)

        self.page_counts = [math.ceil(kv_len / workload.page_size) for kv_len in workload.kv_lens]
        self.page_ids = torch.randperm(sum(self.page_counts), dtype=torch.int32, device=device)
        rows = list(torch.split(self.page_ids, self.page_counts))
        first = 0
        for keys, requests in workload.prefixes:
            pages = slice(first, first := first + keys // workload.page_size)
            for index, row in enumerate(rows):
                row[pages] = rows[index - index % requests][pages]
        # Pages that no request has kept leave the cache.
        kept, ids = self.page_ids.unique(return_inverse=True)
        self.page_ids.copy_(ids)
        self.block_table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

        shape = (len(kept), workload.page_size, workload.heads_kv, workload.head_dim)
        self.caches: list[tuple[Tensor, Tensor]] = [
            (torch.randn(shape, dtype=DTYPE, device=device), torch.randn(shape, dtype=DTYPE, device=device))
            for _ in range(min(MAX_CACHES, max(2, math.ceil(ROTATED_BYTES / workload.bytes))))
        ]


def decodes(count: int, median_length: int, new_tokens: int = 1) -> list[tuple[int, int]]:
    rng = random.Random(0)
    return [(new_tokens, new_tokens + int(median_length * rng.lognormvariate(0, 0.7))) for _ in range(count)]


def sharing(name: str, count: int, *prefixes: tuple[int, int]) -> Workload:
    shared = sum(keys for keys, _ in prefixes)
    return Workload(name, [(1, shared + kv_len) for _, kv_len in decodes(count, 300)], prefixes=prefixes)


def prompts(count: int, median_length: int) -> list[tuple[int, int]]:
    return [(kv_len, kv_len) for _, kv_len in decodes(count, median_length)]


def draw(seed: int) -> Workload:
    """A random step of decodes, speculation, prefill or a mix, with at most about a gigabyte of cache."""
    rng = random.Random(seed)
    heads_kv, group = rng.choice([1, 2, 4, 8, 8, 16]), rng.choice([1, 2, 4, 4, 5, 7, 8])
    head_dim, page_size = rng.choice([64, 96, 128, 128, 128, 192, 256]), rng.choice([1, 16, 16, 32, 64, 256])
    length = int(2 ** rng.uniform(7, 14))
    count = max(1, min(int(2 ** rng.uniform(0, 8)), 2**28 // (length * heads_kv * head_dim)))
    chunk = int(2 ** rng.uniform(6, 11))
    kinds = {
        "decode": decodes(count, length),
        "speculative": decodes(count, length, new_tokens=rng.randint(2, 8)),
        "mixed": [*decodes(count, length), (chunk, chunk + length)],
        "prefill": prompts(min(count, 8), min(length, 2000)),
    }
    kind = rng.choice(list(kinds))
    return Workload(f"random/{seed}-{kind}", kinds[kind], group * heads_kv, heads_kv, head_dim, page_size)


WORKLOADS = [
    Workload("decode/chat", decodes(64, 1000)),
    Workload("decode/chat-large", decodes(256, 1000)),
    Workload("decode/page-1", decodes(64, 1000), page_size=1),
    Workload("decode/page-256", decodes(64, 1000), page_size=256),
    Workload("decode/long", decodes(32, 10_000)),
    Workload("decode/one-128k", [(1, 131_072)]),
    Workload("decode/no-gqa", decodes(16, 2000), heads_kv=32),
    Workload("decode/group-7", decodes(64, 2000), heads_q=28, heads_kv=4),
    Workload("decode/head-96", decodes(64, 1000), head_dim=96),
    Workload("decode/head-256", decodes(32, 1000), heads_q=16, head_dim=256),
    Workload("decode/speculative", decodes(64, 1000, new_tokens=4)),
    Workload("small/one-request", [(1, 1024)]),
    Workload("small/chat-8", decodes(8, 1000)),
    Workload("small/one-kv-head", decodes(32, 1000), heads_q=8, heads_kv=1),
    Workload("mixed/chat-512", [*decodes(128, 1000), (512, 1024)]),
    Workload("mixed/chat-2048", [*decodes(256, 1000), (1200, 1200), (848, 848)]),
    Workload("mixed/long-512", [*decodes(32, 10_000), (512, 8192)]),
    sharing("shared/system-2k", 128, (2048, 128)),
    sharing("shared/document-16k", 32, (16_384, 32)),
    sharing("shared/samples", 128, (512, 128), (2048, 8)),
    Workload("prefill/chat", prompts(8, 1000)),
    Workload("prefill/one-8k", [(8192, 8192)]),
    Workload("prefill/page-1", prompts(8, 1000), page_size=1),
    Workload("prefill/page-256", prompts(8, 2000), page_size=256),
    Workload("prefill/64-after-8k", [(64, 8192)]),
    Workload("prefill/chunk-after-32k", [(2048, 34_816)]),
]
