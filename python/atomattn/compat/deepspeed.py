"""The attention kernel of DeepSpeed's inference engine, version 2."""

import enum
from typing import ClassVar

import torch
from torch import Tensor

from atomattn import checks, flash_attn_by_atoms

__all__ = ["BlockedFlashAttn"]


class BlockedFlashAttn:
    """Causal attention on a blocked KV cache. `dtype` is torch's, or a member of DeepSpeed's `DtypeEnum`."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]

    def __init__(self, head_size: int, dtype: torch.dtype | enum.Enum) -> None:
        checks.head_size("head_size", head_size)
        if (dtype.value if isinstance(dtype, enum.Enum) else dtype) not in self.supported_dtypes:
            raise ValueError(f"dtype must be float16 or bfloat16, not {dtype}")

    def __call__(self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, atoms: Tensor, softmax_scale: float) -> Tensor:
        """Fills and returns `out`. The arguments are those of `flash_attn_by_atoms`."""
        flash_attn_by_atoms(out, q, k, v, atoms, softmax_scale, True)
        return out
