"""One layer's attention in `generate_batch`, on transformers' paged cache."""

import weakref
from typing import Any

import torch
from torch import Tensor

from atomattn import Plan, append_kv, paged_attention, plan, varlen_attention
from atomattn.integrations.transformers.models import refuse_unsupported

# For each cache, the current step's plan for each of its groups of layers.
_plans: weakref.WeakKeyDictionary[Any, dict[int, Plan]] = weakref.WeakKeyDictionary()


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **step: Any,
) -> tuple[Tensor, None]:
    """Takes [1, H, T, D] tensors and returns [1, T, H, Dv].

    The step's `read_index` and `write_index` list the slots of all keys and of the new ones, for each group of layers.
    """
    refuse_unsupported(step)
    if attention_mask is not None or step.get("position_bias") is not None:
        raise ValueError("generate_batch is not supported for a model with masks or biases of its own: use generate")
    q, size_v, window = query[0].transpose(0, 1), value.shape[3], _window_of(module)
    options: Any = {"scale": scaling, "softcap": softcap, "sinks": s_aux}

    # A window's slots form a ring, which no block table describes, and a compiler cannot make a plan. When all keys are
    # new, gathering returns them as they are. Only the cache of 5.17 has `key_cache`.
    can_plan = hasattr(step.get("cache"), "key_cache") and window is None and not torch.compiler.is_compiling()
    if can_plan and step["read_index"][0].numel():
        k_cache, v_cache, step_plan = _append_and_plan(module.layer_idx, q, key, value, step)
        return paged_attention(q, k_cache, v_cache[..., :size_v], step_plan, **options)[None], None

    k, v, offsets_k = _gather(module.layer_idx, key, value, window, step)
    band = None if window is None else (window - 1, 0)
    out = varlen_attention(q, k, v[..., :size_v], step["cu_seq_lens_q"], offsets_k, causal=True, window=band, **options)
    return out.contiguous()[None], None


def _window_of(module: Any) -> int | None:
    """By the rule that sizes the layer's cache. Not every model passes its window to attention."""
    kinds = getattr(module.config, "layer_types", None)
    may_slide = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if may_slide else None


def _of_layer(by_kind: Any, window: int | None) -> Any:
    kind = "full_attention" if window is None else "sliding_attention"
    return by_kind[kind] if isinstance(by_kind, dict) else by_kind


def _widened(value: Tensor, key: Tensor) -> Tensor:
    """The cache has one head size."""
    missing = key.shape[3] - value.shape[3]
    return torch.nn.functional.pad(value, (0, missing)) if missing > 0 else value


def _gather(
    layer: int, key: Tensor, value: Tensor, window: int | None, step: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Stores the new keys and values. Returns those of all requests as [T, H, D], and their offsets."""
    if "max_seqlen_k" in step:  # up to 5.18
        k, v = step["cache"].update(key, _widened(value, key), layer, step["read_index"], step["write_index"])
        return k, v, _of_layer(step["cu_seq_lens_k"], window)
    if isinstance(step["cu_seq_lens_k"], dict):  # Up to 5.23. Later, the model has made this call, which picks offsets.
        key, value = step["cache"].update(key, _widened(value, key), layer, step)
    return key[0].transpose(0, 1), value[0].transpose(0, 1), step["cu_seq_lens_k"]


def _append_and_plan(
    layer: int, q: Tensor, key: Tensor, value: Tensor, step: dict[str, Any]
) -> tuple[Tensor, Tensor, Plan]:
    """Stores the new keys and values. Returns the layer's pages, and the plan that its group's first layer makes."""
    cache = step["cache"]
    group, place = cache.layer_index_to_group_indices[layer]
    k_cache, v_cache = (x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
    plans = _plans.setdefault(cache, {})
    if place == 0:
        offsets_k, longest = _of_layer(step["cu_seq_lens_k"], None), _of_layer(step["max_seqlen_k"], None)
        plans[group] = plan(
            step["cu_seq_lens_q"],
            offsets_k.diff(),
            _block_table(step["read_index"][group], offsets_k, longest, cache.block_size),
            max_tokens=q.shape[0],
            heads_q=q.shape[1],
            heads_kv=k_cache.shape[2],
            head_dim=q.shape[2],
            head_dim_v=value.shape[3],
            page_size=cache.block_size,
        )
    k, v = key[0].transpose(0, 1), _widened(value, key)[0].transpose(0, 1)
    append_kv(k, v, k_cache, v_cache, step["write_index"][group])
    return k_cache, v_cache, plans[group]


def _block_table(slots: Tensor, offsets: Tensor, longest: int, page_size: int) -> Tensor:
    """Reads each page off the slot of its first key. Entries past a request's length are junk, which plans allow."""
    first_keys = offsets[:-1, None] + torch.arange(0, longest, page_size, device=slots.device)
    return slots[first_keys.clamp_(max=len(slots) - 1)] // page_size
