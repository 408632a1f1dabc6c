"""Dense and packed attention, with their gradients."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from atomattn import checks, dropout, masks, sharding, training_ops
from atomattn.backends import Gradients, choice
from atomattn.masks import PackedMask
from atomattn.training_checks import Extras, Options, check_inputs, check_options


class _Keywords(TypedDict, total=False):
    causal: bool
    window: Sequence[int] | None
    chunk: int | None
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout_p: float
    dropout_seed: Tensor | None
    deterministic: bool
    backend: str | None


class _DenseKeywords(_Keywords, total=False):
    causal_offset: int | None
    mask: Tensor | PackedMask | None


class _PackedKeywords(_Keywords, total=False):
    spans: Tensor | None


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
    chunk: int | None = None,
    mask: Tensor | PackedMask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends q [B, H, Sq, D] to k [B, Hk, Sk, D] and v [B, Hk, Sk, Dv]. Differentiable, in the LSE too.

    Returns the output [B, H, Sq, Dv], and with `return_lse` also the LSE [B, H, Sq]. Row i has the position
    p = i + `causal_offset`, which defaults to Sk - Sq. `causal` keeps the keys j <= p, and `window=(l, r)` keeps
    p - l <= j <= p + r, where -1 leaves a side open. `chunk=n` keeps j // n == p // n. `mask` broadcasts to
    [B, H, Sq, Sk], and a boolean one keeps where it is true.

    A score is `scale * q.k`, then `softcap * tanh(score / softcap)`, then minus `alibi_slopes[h] * |p - j|`, then plus
    a float mask. `sinks[h]` is one more score, with no value. Dropout draws its seed from torch's generator, unless it
    is given one as an int64 tensor. `deterministic` makes the gradients' bits repeatable.
    """
    options = check_options(causal, window, causal_offset, chunk, backend, deterministic, scale, softcap, dropout_p)
    if mask is None and sinks is None and alibi_slopes is None and dropout_seed is None:
        return attend(q, k, v, (), options, return_lse)
    mask, packed = mask if isinstance(mask, PackedMask) else (mask, None)
    return attend(q, k, v, Extras(mask, sinks, packed, alibi_slopes, dropout_seed), options, return_lse)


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
    chunk: int | None = None,
    spans: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` on sequences packed end to end: q [T, H, D], k [Tk, Hk, D] and v [Tk, Hk, Dv]. The LSE is [H, T].

    Sequence i has the rows `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, and likewise for its keys. Rows outside
    every sequence get zeros, in the output and in the gradients. `spans` is [T, 2]: a token also sees its sequence's
    keys in [start, end), a range that is empty or holds the token itself.
    """
    if not isinstance(cu_seqlens_q, Tensor):  # Without offsets, the call would pass for a dense one.
        checks.tensor("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    options = check_options(causal, window, None, chunk, backend, deterministic, scale, softcap, dropout_p)
    extras = Extras(None, sinks, None, alibi_slopes, dropout_seed, cu_seqlens_q, cu_seqlens_k, spans)
    return attend(q, k, v, extras, options, return_lse)


def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    *,
    grad_lse: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    window: Sequence[int] | None = None,
    chunk: int | None = None,
    mask: Tensor | PackedMask | None = None,
    spans: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> Gradients:
    """Returns (dq, dk, dv) for either layout, given the forward call's options.

    `out` and `lse` may have been merged over more keys than k and v hold, as in ring attention. dk and dv are then the
    whole gradients of this shard, and dq is its share. Without both, forward runs again. Dropout needs the
    `dropout_seed` that forward was given.
    """
    options = check_options(causal, window, causal_offset, chunk, backend, deterministic, scale, softcap, dropout_p)
    mask, packed = mask if isinstance(mask, PackedMask) else (mask, None)
    extras = Extras(mask, sinks, packed, alibi_slopes, dropout_seed, cu_seqlens_q, cu_seqlens_k, spans)
    if out is None and lse is None:
        # Backward takes the inputs as they are, so forward must too.
        with torch.no_grad(), torch.autocast(q.device.type if isinstance(q, Tensor) else "cpu", enabled=False):
            out, lse = attend(q, k, v, extras, options, True)
    dq, dk, dv = _differentiate((grad_out, q, k, v, out, lse, grad_lse), extras, options)
    return dq, dk, dv


def _differentiate(tensors: Sequence[Any], extras: Extras, options: Options) -> list[Tensor]:
    if sharding.is_sharded(tensors[1]):
        return sharding.differentiate(_differentiate, tensors, extras, options)
    grad_out, *saved, grad_lse = tensors
    wanted = True, True, True, False, False
    return list(training_ops.differentiate((grad_out, grad_lse, *saved, *extras), options, wanted)[:3])


def attend(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras | tuple[()], options: Options, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    """Dense or packed attention, once its options have been checked."""
    if not type(q) is type(k) is type(v) is Tensor:
        if not all(isinstance(x, Tensor) for x in (q, k, v)):
            check_inputs(options, q, k, v, Extras(*extras))
        if sharding.is_sharded(q):
            return sharding.attend(attend, q, k, v, Extras(*extras), options, return_lse)
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v))
    if extras or options.dropout_p:
        extras = _completed(q, k, v, extras or Extras(), options)
    return training_ops.attend(q, k, v, extras, options, return_lse)


def _completed(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> Extras:
    """Adds what forward and backward have to share."""
    if getattr(extras.alibi_slopes, "requires_grad", False) and torch.is_grad_enabled():
        raise ValueError("alibi_slopes get no gradient, so they must not require one: pass a float mask to learn them")
    if options.dropout_p and extras.dropout_seed is None:
        extras = extras._replace(dropout_seed=dropout.draw_seed(q.device))
    if extras.mask is not None and extras.packed_mask is None and _has_backward(q, k, v) and choice.suits_cute(q, v):
        extras = extras._replace(packed_mask=masks.pack(extras.mask, options.backend))
    return extras


def _has_backward(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
