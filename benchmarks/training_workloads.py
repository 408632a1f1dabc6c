"""The training benchmark's workloads. Each has about 16,000 tokens, in the layout that a projection gives them."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor
from workloads import DTYPE, prompts


@dataclass(frozen=True)
class Workload:
    """One layer's self-attention. It is dense if its sequences are all of one length, and packed otherwise."""

    name: str
    lengths: list[int]
    causal: bool = True
    heads_q: int = 16
    heads_kv: int = 16
    head_dim: int = 128
    dtype: torch.dtype = DTYPE

    def __str__(self) -> str:
        batch = f"{len(self.lengths)} {'causal' if self.causal else 'full'} sequences with {sum(self.lengths)} tokens"
        return f"{self.name}: {batch}, heads {self.heads_q}/{self.heads_kv} of {self.head_dim}, {self.dtype}"

    @property
    def is_dense(self) -> bool:
        return len(set(self.lengths)) == 1

    @property
    def scores(self) -> int:
        return self.heads_q * sum(length**2 for length in self.lengths)

    @property
    def forward_flops(self) -> int:
        return (2 if self.causal else 4) * self.scores * self.head_dim

    @property
    def forward_bytes(self) -> int:
        return 2 * self.dtype.itemsize * sum(self.lengths) * (self.heads_q + self.heads_kv) * self.head_dim

    def random_tensors(self, device: str) -> list[Tensor]:
        """q, k, v and the output's gradient, as [B, S, H, D] or [T, H, D]."""
        rows = (len(self.lengths), self.lengths[0]) if self.is_dense else (sum(self.lengths),)
        all_heads = self.heads_q, self.heads_kv, self.heads_kv, self.heads_q
        return [torch.randn(*rows, heads, self.head_dim, dtype=self.dtype, device=device) for heads in all_heads]

    def sample(self, tensor: Tensor) -> Tensor:
        """The last sequence's last KV head or its query heads, as [1, H, S, D]."""
        heads = tensor.shape[-2] // self.heads_kv
        return tensor.flatten(0, -3)[-self.lengths[-1] :, -heads:].transpose(0, 1)[None]


def documents(count: int, median_length: int) -> list[int]:
    return [length for length, _ in prompts(count, median_length)]


def draw(seed: int) -> Workload:
    """A random layer, from one short sequence to 32,000 tokens."""
    rng = random.Random(seed)
    heads_kv, group = rng.choice([(1, 8), (2, 7), (4, 1), (4, 4), (8, 2), (8, 4), (12, 1), (16, 1), (32, 1)])
    head_dim, dtype = rng.choice([32, 64, 64, 80, 96, 128, 128, 128, 192, 256]), rng.choice([DTYPE, torch.float16])
    length = rng.choice([2 ** rng.randint(6, 13), int(2 ** rng.uniform(5, 13))])
    count, kind = int(2 ** rng.uniform(0, 15 - length.bit_length())), rng.choice(["dense", "dense", "packed"])
    lengths = [length] * count if kind == "dense" else documents(count + 1, min(length, 2000))
    return Workload(f"random/{seed}-{kind}", lengths, rng.random() < 0.6, group * heads_kv, heads_kv, head_dim, dtype)


WORKLOADS = [
    Workload("dense/512", [512] * 32),
    Workload("dense/4k", [4096] * 4),
    Workload("dense/4k-full", [4096] * 4, causal=False),
    Workload("dense/4k-head-64", [4096] * 4, head_dim=64),
    Workload("dense/4k-head-96", [4096] * 4, head_dim=96),
    Workload("dense/4k-head-256", [4096] * 4, heads_q=8, heads_kv=8, head_dim=256),
    Workload("dense/16k-gqa", [16384], heads_kv=4),
    Workload("packed/short", documents(64, 200)),
    Workload("packed/long", documents(8, 1600)),
]
