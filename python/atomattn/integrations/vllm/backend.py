"""What vLLM asks of a backend before it runs: its classes, its cache's layout and its features."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from atomattn.checks import MAX_HEAD_DIM
from atomattn.integrations.vllm.builder import AtomattnBuilder
from atomattn.integrations.vllm.layer import FP8_DTYPES, AtomattnImpl


class AtomattnBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_DTYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # Layers look this name up in vLLM's enum.

    @staticmethod
    def get_impl_cls() -> type[AtomattnImpl]:
        return AtomattnImpl

    @staticmethod
    def get_builder_cls() -> type[AtomattnBuilder]:
        return AtomattnBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        # Any size works, but vLLM may pick the smallest, and pages under 16 are slower.
        return [MultipleOf(16)]

    # Newer releases ask for neither the shape nor the order. They give each layer this shape, with any strides.
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        # KV connectors rely on the layout that vLLM names, with the layers inside the pages.
        orders = {"NHD": ((0, 2, 1, 3), (1, 0, 3, 2, 4)), "HND": ((0, 1, 2, 3), (1, 2, 0, 3, 4))}
        return orders[get_kv_cache_layout()][include_num_layers_dimension]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in list(AttentionType)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
