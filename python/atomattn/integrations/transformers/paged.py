"""One layer's attention in `generate_batch`, on transformers' paged cache."""

import weakref
from typing import Any

import torch
from torch import Tensor

from atomattn import Plan, append_kv, paged_attention, plan, varlen_attention
from atomattn.integrations.transformers.dense import refuse_unsupported

# For each cache, the current step's plan for each of its groups of layers.
_plans: weakref.WeakKeyDictionary[Any, dict[int, Plan]] = weakref.WeakKeyDictionary()


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    cache: Any,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Tensor | dict[str, Tensor],
    max_seqlen_k: int | dict[str, int],
    read_index: list[Tensor],
    write_index: list[Tensor],
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, H, T, D] tensors and returns [T, H, Dv]. The indices list the slots of all keys and of the new ones."""
    refuse_unsupported(others)
    group, place = cache.layer_index_to_group_indices[module.layer_idx]
    window = cache.sliding_windows[module.layer_idx]  # 1 stands for none
    if isinstance(cu_seq_lens_k, dict):
        cu_seq_lens_k = cu_seq_lens_k["full_attention" if window == 1 else "sliding_attention"]
    q, size_v = query[0].transpose(0, 1), value.shape[3]
    if size_v < cache.head_dim:  # The cache has one head size.
        value = torch.nn.functional.pad(value, (0, cache.head_dim - size_v))
    options: Any = {"scale": scaling, "softcap": softcap, "sinks": s_aux}

    # A window's slots form a ring, which no block table describes, and a compiler cannot make a plan. The cache then
    # gathers the keys. When all of them are new, it returns them as they are.
    if window > 1 or torch.compiler.is_compiling() or not read_index[group].numel():
        k, v = cache.update(key, value, module.layer_idx, read_index, write_index)
        band = None if window == 1 else (window - 1, 0)
        out = varlen_attention(q, k, v[..., :size_v], cu_seq_lens_q, cu_seq_lens_k, causal=True, window=band, **options)
        return out.contiguous(), None

    k_cache, v_cache = (x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
    plans = _plans.setdefault(cache, {})
    if place == 0:
        longest = max_seqlen_k["full_attention"] if isinstance(max_seqlen_k, dict) else max_seqlen_k
        plans[group] = plan(
            cu_seq_lens_q,
            cu_seq_lens_k.diff(),
            _block_table(read_index[group], cu_seq_lens_k, longest, cache.block_size),
            max_tokens=q.shape[0],
            heads_q=q.shape[1],
            heads_kv=k_cache.shape[2],
            head_dim=q.shape[2],
            head_dim_v=size_v,
            page_size=cache.block_size,
        )
    append_kv(key[0].transpose(0, 1), value[0].transpose(0, 1), k_cache, v_cache, write_index[group])
    return paged_attention(q, k_cache, v_cache[..., :size_v], plans[group], **options), None


def _block_table(slots: Tensor, offsets: Tensor, longest: int, page_size: int) -> Tensor:
    """Reads each page off the slot of its first key. Entries past a request's length are junk, which plans allow."""
    first_keys = offsets[:-1, None] + torch.arange(0, longest, page_size, device=slots.device)
    return slots[first_keys.clamp_(max=len(slots) - 1)] // page_size
