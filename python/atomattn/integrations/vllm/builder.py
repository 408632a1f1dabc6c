"""Plans a step for one group of layers. vLLM does this outside its CUDA graphs, which then find the plans updated."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

from atomattn import Plan, plan


@dataclass
class Step:
    # A plan for each window among the group's layers. Encoders have none.
    plans: dict[tuple[int, int] | None, Plan]
    # The rest are named as vLLM's own backends name them, since its runners and drafters read them.
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int


class AtomattnBuilder(AttentionMetadataBuilder[Step]):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        compilation, scheduler = vllm_config.compilation_config, vllm_config.scheduler_config
        modules = [compilation.static_forward_context[name] for name in layer_names]
        # A model sets this after vLLM has checked the backend's features.
        if any(getattr(module, "doc_range_segments", False) for module in modules):
            raise ValueError("ranges of tokens that see each other are not supported: choose another attention backend")
        layers = [module.impl for module in modules]
        self._layer = layers[0]
        self._windows = {layer.window for layer in layers if not layer.is_encoder}
        # A graph's padding can add tokens, and a request for each of them.
        graph_size = compilation.max_cudagraph_capture_size or 0
        self._max_tokens = max(scheduler.max_num_batched_tokens, graph_size)
        self._max_requests = max(scheduler.max_num_seqs, graph_size)
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor) or batch.rswa_prefix_lens is not None:
            raise ValueError("masks that differ by request are not supported: choose another attention backend")
        return Step(
            {window: self._plan(batch, window) for window in self._windows},
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            batch.num_actual_tokens,
            batch.max_query_len,
            batch.max_seq_len,
        )

    def _plan(self, batch: CommonAttentionMetadata, window: tuple[int, int] | None) -> Plan:
        requests, columns = batch.num_reqs, batch.block_table_tensor.shape[1]
        key = batch.causal, window
        if key not in self._plans:
            self._plans[key] = self._empty_plan(self._max_requests, columns, *key)
        current = self._plans[key]
        # Chunked layers cut requests into more of them. vLLM runs those outside its graphs, so any plan will do.
        if requests > current.spec.max_requests or columns > current.spec.max_columns:
            current = self._empty_plan(requests, columns, *key)
        metadata = batch.query_start_loc[: requests + 1], batch.seq_lens[:requests], batch.block_table_tensor[:requests]
        current.update(*metadata)
        return current

    def _empty_plan(self, requests: int, columns: int, causal: bool, window: tuple[int, int] | None) -> Plan:
        zeros = torch.zeros(requests + 1, dtype=torch.int32, device=self.device)
        return plan(
            zeros,
            zeros[1:],
            zeros[1:, None].expand(requests, columns),
            max_tokens=self._max_tokens,
            heads_q=self._layer.num_heads,
            heads_kv=self._layer.num_kv_heads,
            head_dim=self._layer.head_size,
            page_size=self.kv_cache_spec.block_size,
            kv_dtype=self._layer.fp8_dtype or self.kv_cache_spec.dtype,
            causal=causal,
            window=window,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
