"""FlashAttention 2's functions. Dense tensors are [B, S, H, D], and packed ones [T, H, D]."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from atomattn.compat import flash_cache, flash_shared
from atomattn.compat.cache_arguments import Requests, Scores, new_tokens, plan_options


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Returns the output, or with `return_attn_probs` also the LSE and an empty tensor."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    if isinstance(alibi_slopes, Tensor) and alibi_slopes.dim() == 2 and alibi_slopes.shape[0] > 1:
        return _result(*_with_slopes_by_request(q, k, v, alibi_slopes, options), return_attn_probs)
    slopes = flash_shared.by_head("alibi_slopes", alibi_slopes)
    return _result(*flash_shared.dense(q, k, v, return_attn_probs, alibi_slopes=slopes, **options), return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [B, Sk, 2, Hk, D]."""
    k, v = flash_shared.unstack("kv", kv, 2, "batch", "length")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [B, S, 3, H, D]."""
    q, k, v = flash_shared.unstack("qkv", qkv, 3, "batch", "length")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """With `block_table`, k and v are paged caches [NB, P, Hk, D]. The longest lengths are not needed."""
    slopes = flash_shared.by_head("alibi_slopes", alibi_slopes)
    if block_table is None:
        options = _options(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
        out, lse = flash_shared.packed(
            q, k, v, cu_seqlens_q, cu_seqlens_k, return_attn_probs, alibi_slopes=slopes, **options
        )
        return _result(out, lse, return_attn_probs)

    offsets, scores = (cu_seqlens_q, cu_seqlens_k), Scores(softmax_scale, softcap or None, slopes)
    planning = plan_options(causal, window_size)
    out, lse = flash_cache.attend_packed(
        (q, k, v), offsets, None, block_table, planning, scores, return_attn_probs, dropout_p=dropout_p
    )
    return _result(out, lse, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [Tk, 2, Hk, D]."""
    k, v = flash_shared.unstack("kv", kv, 2, "tokens")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [T, 3, H, D]."""
    q, k, v = flash_shared.unstack("qkv", qkv, 3, "tokens")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Stores k and v after each request's `cache_seqlens` keys, and attends to the cache. Outside autograd."""
    out, lse = flash_cache.attend(
        q,
        k_cache,
        v_cache,
        Requests(cache_seqlens, block_table, None, cache_batch_idx, cache_leftpad),
        new_tokens(k, v, rotary_cos, rotary_sin, None, None, rotary_interleaved),
        plan_options(causal, window_size, None, num_splits),
        Scores(softmax_scale, softcap or None, flash_shared.by_head("alibi_slopes", alibi_slopes)),
        with_lse=return_softmax_lse,
    )
    return (out, lse) if return_softmax_lse else out


def _options(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    softcap: float,
    deterministic: bool,
    return_attn_probs: bool,
) -> dict[str, Any]:
    if dropout_p and return_attn_probs:
        raise ValueError("return_attn_probs must be False with dropout: the dropped weights are never stored")
    return {
        "dropout_p": dropout_p,
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap or None,
        "deterministic": deterministic,
    }


def _result(out: Tensor, lse: Tensor, return_attn_probs: bool) -> Any:
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def _with_slopes_by_request(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Slopes go by head, so the batch becomes more heads."""
    batch, length, heads, _ = q.shape
    if slopes.shape != (batch, heads):
        raise ValueError(f"alibi_slopes must have the shape [{heads}] or [{batch}, {heads}], not {list(slopes.shape)}")
    q, k, v = (x.transpose(0, 1).flatten(1, 2)[None] for x in (q, k, v))
    out, lse = flash_shared.dense(q, k, v, True, alibi_slopes=slopes.flatten(), **options)
    return out.view(length, batch, heads, v.shape[3]).transpose(0, 1).contiguous(), lse.view(batch, heads, length)
