"""The training benchmark's workloads. Each has about 16,000 tokens, in the layout that a projection gives them."""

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
        return 2 * DTYPE.itemsize * sum(self.lengths) * (self.heads_q + self.heads_kv) * self.head_dim

    def random_tensors(self, device: str) -> list[Tensor]:
        """q, k, v and the output's gradient, as [B, S, H, D] or [T, H, D]."""
        rows = (len(self.lengths), self.lengths[0]) if self.is_dense else (sum(self.lengths),)
        all_heads = self.heads_q, self.heads_kv, self.heads_kv, self.heads_q
        return [torch.randn(*rows, heads, self.head_dim, dtype=DTYPE, device=device) for heads in all_heads]

    def sample(self, tensor: Tensor) -> Tensor:
        """The last sequence's last KV head or its query heads, as [1, H, S, D]."""
        heads = tensor.shape[-2] // self.heads_kv
        return tensor.flatten(0, -3)[-self.lengths[-1] :, -heads:].transpose(0, 1)[None]


def documents(count: int, median_length: int) -> list[int]:
    return [length for length, _ in prompts(count, median_length)]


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
