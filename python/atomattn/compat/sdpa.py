"""torch's `scaled_dot_product_attention`, with its signature and meaning."""

from typing import Any

import torch
from torch import Tensor

from atomattn import layouts, tracing, training
from atomattn.checks import MAX_HEAD_DIM, MAX_HEADS
from atomattn.training_checks import Extras, Options, check_options

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attends query [..., Sq, D] to key [..., Sk, D] and value [..., Sk, Dv], whose leading dimensions broadcast.

    `is_causal` aligns the first query with the first key. With `enable_gqa`, groups of query heads share a KV head.
    As in torch, float64 and heads over 512 run on plain tensor operations.
    """
    causal_offset = 0 if is_causal else None
    if attn_mask is not None and _is_causal_bias(attn_mask):
        if is_causal:
            raise ValueError("is_causal must be False when attn_mask is a CausalBias")
        causal_offset, attn_mask, is_causal = _offset_of(attn_mask), None, True

    may_change = tracing.is_traced(query, key, value) or isinstance(scale, Tensor) or isinstance(dropout_p, Tensor)
    given = is_causal, causal_offset, scale, dropout_p, enable_gqa
    options, is_plain = (_translate if may_change else _translate_once)(given, query, key, value)
    batch, columns = None, None
    if not is_plain:
        if value.shape[-1] == 0:  # No backend has heads of size 0, so these get columns that the result drops again.
            value, columns = torch.nn.functional.pad(value, (0, 8)), 0
        query, key, value, attn_mask, batch = _with_four_dimensions(query, key, value, attn_mask, enable_gqa)
    out: Any = training.attend(query, key, value, () if attn_mask is None else Extras(attn_mask), options, False)
    out = out * 0 if dropout_p == 1 else out
    out = out if columns is None else out[..., :columns]
    return out if batch is None else out.reshape(*batch, *out.shape[2:])  # type: ignore[no-any-return]


def _translate(given: tuple[Any, ...], query: Tensor, key: Tensor, value: Tensor) -> tuple[Options, bool]:
    """Our options, and whether the tensors have our shapes already."""
    (is_causal, causal_offset, scale, dropout_p, enable_gqa), q, k, v = given, query.shape, key.shape, value.shape
    if min(ranks := [len(q), len(k), len(v)]) < 2:
        raise ValueError(f"query, key and value must have at least 2 dimensions, not {ranks}")
    has_no_kernel = query.dtype == torch.float64 or q[-1] > MAX_HEAD_DIM or v[-1] > MAX_HEAD_DIM
    backend, dropout_p = "torch" if has_no_kernel else None, 0.0 if dropout_p == 1 else dropout_p
    options = check_options(is_causal, None, causal_offset, None, backend, False, scale, None, dropout_p)
    is_plain = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and v[3] > 0
    return options, is_plain and 0 < q[1] <= MAX_HEADS and (enable_gqa or q[1] == k[1])


_translate_once = layouts.by_layout(_translate)


def _is_causal_bias(mask: Tensor) -> bool:
    # By name, because importing torch.nn.attention.bias loads torch's whole compiler.
    return type(mask).__name__ == "CausalBias"


def _offset_of(bias: Any) -> int:
    return int(bias.seq_len_kv - bias.seq_len_q) if bias.variant.name == "LOWER_RIGHT" else 0


def _with_four_dimensions(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """Broadcasts the tensors and merges the dimensions before the heads. Also returns the output's leading sizes."""
    ranks = [x.dim() for x in (query, key, value)]
    if ranks[0] > 2 and not 0 < query.shape[-3] <= MAX_HEADS:  # A batch is less limited than heads are.
        mask = mask if mask is None or mask.dim() < 3 else mask.unsqueeze(-3)
        query, key, value = (x.unsqueeze(-3) for x in (query, key, value))
        query, key, value, mask, leading = _with_four_dimensions(query, key, value, mask, False)
        return query, key, value, mask, leading[:-1]
    query, key, value = (x[(None,) * (max(*ranks, 4) - x.dim())] for x in (query, key, value))
    counts = [x.shape[-3] for x in (query, key, value)]
    heads = counts[0] if enable_gqa else max(counts)
    if any(count != heads and (heads % count if enable_gqa else count != 1) for count in counts):
        rule = "divide those of query" if enable_gqa else "be equal or 1 without enable_gqa"
        raise ValueError(f"the heads of query, key and value are {counts}, but must {rule}")
    heads_kv = counts[1] if counts[1] == counts[2] else heads
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))  # type: ignore[no-untyped-call]

    def merged(x: Tensor, count: int) -> Tensor:
        if 1 < x.shape[-3] < count:
            x = x.repeat_interleave(count // x.shape[-3], -3)
        return x.expand(*batch, count, -1, -1).flatten(0, -4)

    if mask is not None and mask.dim() > 3 and len(batch) > 1:
        mask = merged(mask, mask.shape[-3])
    leading = (*batch, heads)[len(batch) + 3 - max(ranks) :]
    return merged(query, heads), merged(key, heads_kv), merged(value, heads_kv), mask, leading
