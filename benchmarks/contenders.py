"""How each library is called. Whatever a server would do once a step, such as planning, is left out of the call."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from command import Contender
from torch import Tensor
from workloads import Inputs

import atomattn

# One layer's attention, given its K and V caches.
Call = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class PagedContender(Contender):
    prepare: Callable[[Inputs], Call]
    page_multiple: int = 1


def prepare_atomattn(inputs: Inputs) -> Call:
    workload = inputs.workload
    plan = atomattn.plan(
        inputs.cu_seqlens_q,
        inputs.kv_lens,
        inputs.block_table,
        max_tokens=len(inputs.q),
        heads_q=workload.heads_q,
        heads_kv=workload.heads_kv,
        head_dim=workload.head_dim,
        page_size=workload.page_size,
    )
    return lambda k_cache, v_cache: atomattn.paged_attention(inputs.q, k_cache, v_cache, plan)


def prepare_fa3(inputs: Inputs) -> Call:
    import flash_attn_interface as fa3

    workload = inputs.workload
    max_q_len = max(workload.q_lens)
    schedule = fa3.get_scheduler_metadata(
        len(workload.requests),
        max_q_len,
        inputs.block_table.shape[1] * workload.page_size,
        workload.heads_q,
        workload.heads_kv,
        workload.head_dim,
        inputs.kv_lens,
        qkv_dtype=inputs.q.dtype,
        page_size=workload.page_size,
        cu_seqlens_q=inputs.cu_seqlens_q,
        causal=True,
    )
    return lambda k_cache, v_cache: fa3.flash_attn_with_kvcache(
        inputs.q,
        k_cache,
        v_cache,
        cache_seqlens=inputs.kv_lens,
        page_table=inputs.block_table,
        cu_seqlens_q=inputs.cu_seqlens_q,
        max_seqlen_q=max_q_len,
        scheduler_metadata=schedule,
        causal=True,
    )


def prepare_fa2(inputs: Inputs) -> Call:
    import flash_attn as fa2

    workload = inputs.workload
    cu_seqlens_k = torch.nn.functional.pad(inputs.kv_lens.cumsum(0), (1, 0)).int()
    lengths = inputs.cu_seqlens_q, cu_seqlens_k, max(workload.q_lens), max(workload.kv_lens)
    return lambda k_cache, v_cache: fa2.flash_attn_varlen_func(
        inputs.q, k_cache, v_cache, *lengths, causal=True, block_table=inputs.block_table
    )


def prepare_flashinfer(inputs: Inputs) -> Call:
    import flashinfer

    workload = inputs.workload
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device=inputs.q.device)
    # Its FA2 kernel is the faster one for decodes, and for prefill "auto" picks the best that the GPU has.
    backend = "fa2" if max(workload.q_lens) <= 16 else "auto"
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
    wrapper.plan(
        inputs.cu_seqlens_q.cpu(),
        torch.tensor([0, *itertools.accumulate(inputs.page_counts)], dtype=torch.int32),
        inputs.page_ids,
        (inputs.kv_lens.cpu() - 1) % workload.page_size + 1,
        workload.heads_q,
        workload.heads_kv,
        workload.head_dim,
        workload.page_size,
        causal=True,
        q_data_type=inputs.q.dtype,
    )
    return lambda k_cache, v_cache: wrapper.run(inputs.q, (k_cache, v_cache))


ATOMATTN = PagedContender("atomattn", "atomattn", prepare_atomattn)
PEERS = [
    PagedContender("FA3", "flash_attn_interface", prepare_fa3),
    PagedContender("FA2", "flash_attn_2_cuda", prepare_fa2, page_multiple=256),
    PagedContender("FlashInfer", "flashinfer", prepare_flashinfer),
]
