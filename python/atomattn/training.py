"""Dense and packed attention, with their gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from atomattn import backends, checks, layouts, tracing
from atomattn.backends import Attend, Differentiate, Gradients, cute, torch_dense
from atomattn.params import Band


class _Options(NamedTuple):
    causal: bool
    left: int
    right: int
    causal_offset: int | None
    backend: str | None
    deterministic: bool
    scale: float | None


_OPTIONS_SCHEMA = "bool causal, SymInt left, SymInt right, SymInt? causal_offset, str? backend, bool deterministic, float? scale"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    causal_offset: int | None = None,
    window: Sequence[int] | None = None,
    scale: float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attends q [B, H, Sq, D] to k [B, Hk, Sk, D] and v [B, Hk, Sk, Dv]. Differentiable, in the LSE too.

    Returns the output [B, H, Sq, Dv], and with `return_lse` also the LSE [B, H, Sq]. Row i has the position
    p = i + `causal_offset`, which defaults to Sk - Sq. `causal` keeps the keys j <= p, and `window=(l, r)` keeps
    p - l <= j <= p + r, where -1 leaves a side open. `deterministic` makes the gradients' bits repeatable.
    """
    options = _options(causal, window, causal_offset, backend, deterministic, scale)
    return _attend(q, k, v, None, None, options, return_lse)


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
) -> Any:
    """`attention` on sequences packed end to end: q [T, H, D], k [Tk, Hk, D] and v [Tk, Hk, Dv]. The LSE is [H, T].

    Sequence i has the rows `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, and likewise for its keys. Rows outside
    every sequence get zeros, in the output and in the gradients.
    """
    checks.tensor("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    options = _options(causal, window, None, backend, deterministic, scale)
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
    options = _options(causal, window, causal_offset, backend, deterministic, scale)
    return _differentiate(grad_out, q, k, v, out, lse, grad_lse, cu_seqlens_q, cu_seqlens_k, *options)


def _options(causal: bool, window: Sequence[int] | None, offset: int | None, backend: str | None, deterministic: bool, scale: float | None) -> _Options:
    offset = None if offset is None else checks.whole("causal_offset", offset, -checks.MAX_LENGTH)
    return _Options(checks.flag("causal", causal), *checks.window(window), offset, backend, checks.flag("deterministic", deterministic), scale)


def _attend(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, options: _Options, return_lse: bool) -> Any:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        _check(options[:5], q, k, v, cu_q, cu_k)
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v))

    if tracing.is_traced(q):
        result = torch.ops.atomattn.attention(q, k, v, cu_q, cu_k, *options)
    elif torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        result = _Attention.apply(q, k, v, cu_q, cu_k, *options)  # type: ignore[no-untyped-call]
    else:
        result = _forward(q, k, v, cu_q, cu_k, *options, with_lse=return_lse)
    return result if return_lse else result[0]


def _differentiate(*arguments: Any) -> Gradients:
    backward = torch.ops.atomattn.attention_backward if tracing.is_traced(arguments[1]) else _backward
    return backward(*arguments)  # type: ignore[no-any-return]


def _check(options: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None) -> tuple[Band, str, int | None]:
    """Returns the band, the backend, and the number of sequences if they are packed."""
    band, is_packed = Band(*options[:4]), cu_q is not None or cu_k is not None
    dims = ("tokens", "heads", "head_size") if is_packed else ("batch", "heads", "length", "head_size")
    backend = backends.choose(checks.tensor("q", q, *dims).device, options[4])
    backends.check_dtype(backend, "q", q.dtype)
    sizes: dict[str, int | None] = dict.fromkeys(dims) | {"head_size": checks.head_size("q's head size", q.shape[-1])}
    checks.like("k", k, q, **sizes | ({} if is_packed else {"batch": q.shape[0]}))
    checks.like("v", v, q, **dict(zip(dims, (*k.shape[:-1], None), strict=True)))
    checks.head_size("v's head size", v.shape[-1])
    checks.head_ratio(checks.whole("q's heads", q.shape[1], 0, checks.MAX_HEADS), k.shape[1], ("q's heads", "k's heads"))
    for name, x in (("q", q), ("k", k)):
        checks.whole(f"the number of rows in {name}, over all heads,", x.numel() // x.shape[-1], 0)
    if not is_packed:
        return band, backend, None

    if band.offset is not None:
        raise ValueError("causal_offset must be None for packed sequences, whose offsets follow from their lengths")
    counts = [len(checks.integers(name, x, "batch + 1", device=q.device)) for name, x in (("cu_seqlens_q", cu_q), ("cu_seqlens_k", cu_k))]
    if counts[0] != counts[1] or not counts[0]:
        raise ValueError(f"cu_seqlens_q and cu_seqlens_k must both have batch + 1 entries, not {counts[0]} and {counts[1]}")
    return band, backend, counts[0] - 1


@layouts.ByLayout
def _forward_launches(options: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, *offsets: Tensor | None) -> tuple[Attend, layouts.Allocator]:
    band, backend, sequences = _check(options, q, k, v, *offsets)
    allocate = layouts.Allocator(q, last_size=v.shape[-1])
    prepare = cute.prepare_attention if backend == "cute" else torch_dense.prepare_attention
    return prepare(band, q, k, v, allocate.meta, sequences), allocate


@layouts.ByLayout
def _backward_launches(
    options: tuple[Any, ...], grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad_lse: Tensor | None, *offsets: Tensor | None
) -> Differentiate:
    band, backend, sequences = _check(options, q, k, v, *offsets)
    dims = ("batch", "heads", "length") if sequences is None else ("tokens", "heads")
    sizes = dict(zip(dims, q.shape, strict=False))
    checks.like("out", out, q, **sizes, head_size=v.shape[-1])
    checks.like("grad_out", grad_out, q, **sizes, head_size=v.shape[-1])
    lse_model = q.new_empty(0, dtype=layouts.lse_dtype(q))
    lse_sizes = sizes if sequences is None else dict(reversed(sizes.items()))
    checks.like("lse", lse, lse_model, **lse_sizes)
    if grad_lse is not None:
        checks.like("grad_lse", grad_lse, lse_model, **lse_sizes)
    if not (q.numel() and k.numel()):
        return lambda tensors, *_: tuple(layouts.empty_following(x).zero_() for x in tensors[1:4])  # type: ignore[return-value]
    prepare = cute.prepare_backward if backend == "cute" else torch_dense.prepare_backward
    return prepare(band, options[5], sequences, grad_out, q, k, v, out)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    return layouts.empty_following(q, v.shape[-1]), layouts.empty_lse(q)


@tracing.op(f"attention(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, {_OPTIONS_SCHEMA}) -> (Tensor, Tensor)", _fake_forward)
def _forward(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, *options: Any, with_lse: bool = True) -> tuple[Tensor, Tensor | None]:
    attend, allocate = _forward_launches(options[:5], q, k, v, cu_q, cu_k)
    scale = checks.scale("scale", options[-1], q.shape[-1])
    out, lse = allocate(), layouts.empty_lse(q) if with_lse else None
    attend(q, k, v, None if cu_q is None or cu_k is None else (cu_q, cu_k), out, lse, scale)
    return out, lse


@tracing.op(
    "attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? grad_lse, "
    f"Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, {_OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    lambda grad_out, q, k, v, *_: tuple(layouts.empty_following(x) for x in (q, k, v)),
)
def _backward(*arguments: Any) -> Gradients:
    tensors, (lse, grad_lse, cu_q, cu_k), options = arguments[:5], arguments[5:9], _Options(*arguments[9:])
    deterministic = options.deterministic or torch.are_deterministic_algorithms_enabled()
    differentiate = _backward_launches((*options[:5], deterministic), *arguments[:9])
    scale = checks.scale("scale", options.scale, tensors[1].shape[-1])
    return differentiate(tensors, lse, grad_lse, None if cu_q is None else (cu_q, cu_k), scale)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.options = inputs[5:]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, cu_q, cu_k = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    return *_differentiate(grad_out, q, k, v, out, lse, grad_lse, cu_q, cu_k, *ctx.options), *[None] * (2 + len(ctx.options))


torch.library.register_autograd("atomattn::attention", _gradients, setup_context=_save, lib=tracing.library)


class _Attention(torch.autograd.Function):
    """The op's own gradients, at a third of its cost on the host."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(once_differentiable(_gradients))
