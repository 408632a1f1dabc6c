"""Dense and packed attention, with their gradients."""

from collections.abc import Sequence
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from atomattn import checks, training_ops
from atomattn.backends import Gradients
from atomattn.training_checks import Options, check_inputs, check_options


class _PackedKeywords(TypedDict, total=False):
    causal: bool
    window: Sequence[int] | None
    scale: float | None
    deterministic: bool
    backend: str | None


class _DenseKeywords(_PackedKeywords, total=False):
    causal_offset: int | None
    mask: None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **options: Unpack[_DenseKeywords]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_DenseKeywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_DenseKeywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    causal_offset: int | None = None,
    window: Sequence[int] | None = None,
    mask: None = None,
    scale: float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends q [B, H, Sq, D] to k [B, Hk, Sk, D] and v [B, Hk, Sk, Dv]. Differentiable, in the LSE too.

    Returns the output [B, H, Sq, Dv], and with `return_lse` also the LSE [B, H, Sq]. Row i has the position
    p = i + `causal_offset`, which defaults to Sk - Sq. `causal` keeps the keys j <= p, and `window=(l, r)` keeps
    p - l <= j <= p + r, where -1 leaves a side open. `deterministic` makes the gradients' bits repeatable.
    """
    if mask is not None:
        raise ValueError("mask must be None: masks other than causal and window are not supported")
    options = check_options(causal, window, causal_offset, backend, deterministic, scale)
    return _attend(q, k, v, None, None, options, return_lse)


@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[_PackedKeywords],
) -> Tensor: ...
@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[_PackedKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: bool,
    **options: Unpack[_PackedKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    window: Sequence[int] | None = None,
    scale: float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` on sequences packed end to end: q [T, H, D], k [Tk, Hk, D] and v [Tk, Hk, Dv]. The LSE is [H, T].

    Sequence i has the rows `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, and likewise for its keys. Rows outside
    every sequence get zeros, in the output and in the gradients.
    """
    checks.tensor("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    options = check_options(causal, window, None, backend, deterministic, scale)
    return _attend(q, k, v, cu_seqlens_q, cu_seqlens_k, options, return_lse)


def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    grad_lse: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    window: Sequence[int] | None = None,
    scale: float | None = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> Gradients:
    """Returns (dq, dk, dv) for either layout, given the forward call's options.

    `out` and `lse` may have been merged over more keys than k and v hold, as in ring attention. dk and dv are then the
    whole gradients of this shard, and dq is its share.
    """
    options = check_options(causal, window, causal_offset, backend, deterministic, scale)
    return training_ops.differentiate(grad_out, q, k, v, out, lse, grad_lse, cu_seqlens_q, cu_seqlens_k, *options)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, options: Options, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        check_inputs(options, q, k, v, cu_q, cu_k)
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v))
    result = training_ops.attend(q, k, v, cu_q, cu_k, options, return_lse)
    return result if return_lse else result[0]
