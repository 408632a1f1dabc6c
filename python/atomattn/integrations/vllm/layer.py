"""One layer's cache write and attention."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from atomattn import append_kv, paged_attention, varlen_attention
from atomattn.integrations.vllm.builder import Step

# vLLM allocates these caches as bytes.
FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class AtomattnImpl(AttentionImpl[Step]):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.logits_soft_cap = float(scale), logits_soft_cap
        self.alibi_slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self.sinks = sinks  # The weights are loaded into it later, so a converted copy would miss them.
        self.window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self.kv_cache_dtype, self.fp8_dtype = kv_cache_dtype, FP8_DTYPES.get(kv_cache_dtype)
        self.is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        if self.is_encoder and envs.VLLM_BATCH_INVARIANT:
            raise ValueError("VLLM_BATCH_INVARIANT is not supported for encoder layers")

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self.is_encoder:
            append_kv(key, value, *self._caches(kv_cache), slot_mapping, **self._cache_scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("output_scale and output_block_scale must be None: quantised outputs are not supported")
        if attn_metadata is None:  # a run that only measures memory
            return output.zero_()
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        options: Any = {
            "scale": self.scale,
            "softcap": self.logits_soft_cap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
        }
        if self.is_encoder:
            offsets = attn_metadata.query_start_loc
            return output.copy_(varlen_attention(query, key, value, offsets, offsets, window=self.window, **options))
        (k_cache, v_cache), plan = self._caches(kv_cache), attn_metadata.plans[self.window]
        paged_attention(query, k_cache, v_cache, plan, out=output, **options, **self._cache_scales(layer))
        return output

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """The views [NB, P, Hk, D] of a cache [NB, Hk, P, 2 D]."""
        typed = kv_cache if self.fp8_dtype is None else kv_cache.view(self.fp8_dtype)
        k_cache, v_cache = typed.transpose(1, 2).chunk(2, 3)
        return k_cache, v_cache

    def _cache_scales(self, layer: Any) -> dict[str, Any]:
        return {} if self.fp8_dtype is None else {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
