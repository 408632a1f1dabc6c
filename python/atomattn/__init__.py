"""Exact attention for NVIDIA GPUs, scheduled by atoms."""

from atomattn import params, reference
from atomattn.cache import append_kv
from atomattn.deepspeed import build_atoms, flash_attn_by_atoms
from atomattn.merge import merge_states
from atomattn.paged import Plan, paged_attention, plan
from atomattn.training import attention, attention_backward, varlen_attention

__all__ = [
    "Plan",
    "append_kv",
    "attention",
    "attention_backward",
    "build_atoms",
    "flash_attn_by_atoms",
    "merge_states",
    "paged_attention",
    "params",
    "plan",
    "reference",
    "varlen_attention",
]
