"""FlashAttention 3's functions, with the keywords that SGLang's build adds. Dense tensors are [B, S, H, D].

`pack_gqa`, `scheduler_metadata` and the longest lengths tune the original's schedule, and change no result. So do
`num_splits` and `sm_margin`, outside the cache call.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from atomattn import checks, fp8, merge_states
from atomattn.compat import flash_cache, flash_shared
from atomattn.compat.cache_arguments import Requests, Scores, new_tokens, plan_options
from atomattn.compat.stand_in import stand_in

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "install",
]

_PACKAGE = ModuleType("flash_attn_3")
vars(_PACKAGE).update(
    __spec__=ModuleSpec("flash_attn_3", None, is_package=True), __path__=[], flash_attn_interface=sys.modules[__name__]
)


def install() -> None:
    """Makes `import flash_attn_interface` give this module, also from within `flash_attn_3`."""
    this = sys.modules[__name__]
    modules = {"flash_attn_interface": this, "flash_attn_3": _PACKAGE, "flash_attn_3.flash_attn_interface": this}
    stand_in("flash_attn_3", "3.0.0", modules)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    """Returns the output, or with `return_attn_probs` also the LSE."""
    _check_queries(q, qv)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, deterministic, sinks)
    result = flash_shared.dense(q, k, v, return_attn_probs, **options)
    return result if return_attn_probs else result[0]


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [B, S, 3, H, D], or [B, S, H + 2 Hk, D] with `num_heads_q`."""
    if num_heads_q is None or qkv.dim() == 5:
        q, k, v = flash_shared.unstack("qkv", qkv, 3, "batch", "length")
    else:
        others = checks.tensor("qkv", qkv, "batch", "length", "heads", "head_size").shape[2] - num_heads_q
        if others <= 0 or others % 2:
            raise ValueError(
                f"qkv must have num_heads_q + 2 Hk heads, not {qkv.shape[2]} for num_heads_q={num_heads_q}"
            )
        q, k, v = qkv.split_with_sizes((num_heads_q, others // 2, others // 2), 2)
    options: Any = {"window_size": window_size, "attention_chunk": attention_chunk, "softcap": softcap}
    options |= {"deterministic": deterministic, "return_attn_probs": return_attn_probs}
    return flash_attn_func(q, k, v, softmax_scale, causal, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    sinks: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    only_qv: bool = False,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Attention on packed sequences, or on their first `seqused` rows. With `page_table`, k and v are paged caches."""
    _check_queries(q, qv, only_qv)
    with_lse = return_attn_probs or return_softmax_lse
    if page_table is None:
        offsets = flash_shared.used_parts(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
        options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, deterministic, sinks)
        result, lse = flash_shared.packed(q, k, v, *offsets, with_lse, **options)
        result = result if out is None else out.copy_(result)
    else:
        if seqused_q is not None:
            raise ValueError("seqused_q must be None with a page_table")
        offsets, planning = (
            (cu_seqlens_q, cu_seqlens_k),
            plan_options(causal, window_size, attention_chunk, 0, sm_margin),
        )
        scores = _scores(k, softmax_scale, softcap, sinks, k_descale, v_descale)
        result, lse = flash_cache.attend_packed(
            (q, k, v), offsets, seqused_k, page_table, planning, scores, with_lse, out=out
        )
    return (result, lse) if with_lse else result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    *,
    only_qv: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Stores k and v after each request's `cache_seqlens` keys, and attends to the cache. Outside autograd.

    With `return_softmax_lse` it returns the output, the LSE, and two empty tensors for the original's partial results.
    """
    _check_queries(q, qv, only_qv)
    result, lse = flash_cache.attend(
        q,
        k_cache,
        v_cache,
        Requests(cache_seqlens, page_table, cu_seqlens_q, cache_batch_idx, cache_leftpad),
        new_tokens(k, v, rotary_cos, rotary_sin, cu_seqlens_k_new, rotary_seqlens, rotary_interleaved),
        plan_options(causal, window_size, attention_chunk, num_splits, sm_margin),
        _scores(k_cache, softmax_scale, softcap, sinks, k_descale, v_descale),
        out,
        return_softmax_lse,
    )
    return (result, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges outputs [parts, B, S, H, D] by their LSEs [parts, B, S, H]."""
    checks.tensor("out_partial", out_partial, "parts", "batch", "length", "heads", "head_size")
    merged, lse = merge_states(out_partial.unbind(), lse_partial.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty schedule. A plan needs the page table, which this call is not given, so the cache call makes it."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _check_queries(q: Tensor, qv: None, only_qv: bool = False) -> None:
    if qv is not None or only_qv:
        raise ValueError("qv must be None: MLA decode is not supported")
    if isinstance(q, Tensor) and q.dtype in fp8.DTYPES:
        raise TypeError(f"q has the dtype {q.dtype}, but FP8 queries are not supported: only the cache may be FP8")


def _options(
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    chunk: int | None,
    softcap: float,
    deterministic: bool,
    sinks: Tensor | None,
) -> dict[str, Any]:
    return {
        "scale": scale,
        "causal": causal,
        "window": window,
        "chunk": chunk or None,
        "softcap": softcap or None,
        "deterministic": deterministic,
        "sinks": sinks,
    }


def _scores(
    k_cache: Tensor,
    scale: float | None,
    softcap: float,
    sinks: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> Scores:
    """As in the original, a descale factor belongs to an FP8 tensor. Servers pass them beside 16-bit ones too."""
    if (k_descale is None and v_descale is None) or k_cache.element_size() > 1:
        return Scores(scale, softcap or None, None, sinks)
    factors = flash_shared.by_head("k_descale", k_descale), flash_shared.by_head("v_descale", v_descale)
    return Scores(scale, softcap or None, None, sinks, *factors)
