"""Exact attention for NVIDIA GPUs, scheduled by atoms."""

from atomattn import params, reference, validate
from atomattn.backends.choice import select_backend
from atomattn.cache import append_kv
from atomattn.config import Attention, Config
from atomattn.deepspeed import build_atoms, flash_attn_by_atoms
from atomattn.masks import PackedMask, pack_mask
from atomattn.memory import estimate_memory
from atomattn.merge import merge_states
from atomattn.paged import Plan, plan, plan_bytes
from atomattn.profiling import profile
from atomattn.serving import paged_attention
from atomattn.training import attention, attention_backward, varlen_attention

__all__ = [
    "Attention",
    "Config",
    "PackedMask",
    "Plan",
    "append_kv",
    "attention",
    "attention_backward",
    "build_atoms",
    "estimate_memory",
    "flash_attn_by_atoms",
    "merge_states",
    "pack_mask",
    "paged_attention",
    "params",
    "plan",
    "plan_bytes",
    "profile",
    "reference",
    "select_backend",
    "validate",
    "varlen_attention",
]
