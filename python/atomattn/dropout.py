"""Which weights dropout keeps. Every backend computes this same function, so all agree bit for bit."""

import math

import torch
from torch import Tensor

_WORD = 2**32 - 1


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (1,), device=device)


def threshold(dropout_p: float) -> int:
    """A weight is kept if its 16-bit draw is at least this."""
    return math.floor(dropout_p * 2**16 + 0.5)


def kept(seed: Tensor, dropout_p: float, rows: Tensor, keys: Tensor) -> Tensor:
    """`rows` are flat indices into the LSE, and `keys` count from their sequence's first. The two broadcast.

    One run of Philox-2x32, with seven rounds, serves the four of sixteen keys that a thread holds in a tensor core's
    result.
    """
    a, b = rows ^ (seed & _WORD), (keys // 16 * 4 + keys % 8 // 2) ^ (seed >> 32 & _WORD)
    for step in range(1, 8):
        product = a * 0xD256D193  # It may wrap, but keeps its 64 bits.
        a, b = (product >> 32 ^ b ^ step * 0x9E3779B9) & _WORD, product & _WORD
    word = torch.where(keys & 8 > 0, b, a)
    return torch.where(keys & 1 > 0, word >> 16, word & 0xFFFF) >= threshold(dropout_p)
