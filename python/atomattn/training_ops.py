"""The ops behind dense and packed attention, and what ties them together for autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from atomattn import checks, layouts, tracing
from atomattn.backends import Attend, Differentiate, Gradients, cute, torch_dense
from atomattn.params import Band
from atomattn.training_checks import Options, check_inputs, check_results

_SHARED_SCHEMA = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, bool causal, SymInt left, SymInt right, SymInt? causal_offset, "
    "str? backend, bool deterministic, float? scale"
)


def attend(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, options: Options, with_lse: bool
) -> tuple[Tensor, Tensor]:
    """Takes the cheapest route that torch allows. Without `with_lse`, the second result may be anything."""
    result: tuple[Tensor, Tensor]
    if tracing.is_traced(q):
        result = torch.ops.atomattn.attention(q, k, v, cu_q, cu_k, *options)
    elif torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        result = _Attention.apply(q, k, v, cu_q, cu_k, *options)  # type: ignore[no-untyped-call]
    else:
        result = _forward(q, k, v, cu_q, cu_k, *options, with_lse=with_lse)
    return result


def differentiate(grad_out: Tensor, q: Tensor, *rest: Any) -> Gradients:
    """Takes the arguments of the backward op."""
    backward = torch.ops.atomattn.attention_backward if tracing.is_traced(q) else _backward
    return backward(grad_out, q, *rest)


@layouts.by_layout
def _forward_launches(
    fields: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, *offsets: Tensor | None
) -> tuple[Attend, layouts.Allocator]:
    backend, sequences = check_inputs(Options._make((*fields, None)), q, k, v, *offsets)
    allocate = layouts.Allocator(q, last_size=v.shape[-1])
    prepare = cute.prepare_attention if backend == "cute" else torch_dense.prepare_attention
    return prepare(Band(*fields[:4]), q, k, v, allocate.meta, sequences), allocate


@layouts.by_layout
def _backward_launches(
    fields: tuple[Any, ...],
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_lse: Tensor | None,
    *offsets: Tensor | None,
) -> Differentiate:
    options = Options._make((*fields, None))
    backend, sequences = check_inputs(options, q, k, v, *offsets)
    check_results(q, v, out, grad_out, lse, grad_lse)
    if not (q.numel() and k.numel()):
        return _zero_gradients
    prepare = cute.prepare_backward if backend == "cute" else torch_dense.prepare_backward
    return prepare(Band(*fields[:4]), options.deterministic, sequences, grad_out, q, k, v, out)


def _zero_gradients(tensors: tuple[Tensor, ...], *_: object) -> Gradients:
    dq, dk, dv = (layouts.empty_following(x).zero_() for x in tensors[1:4])
    return dq, dk, dv


@tracing.op(
    f"attention(Tensor q, Tensor k, Tensor v, {_SHARED_SCHEMA}) -> (Tensor, Tensor)",
    lambda q, k, v, *_: (layouts.empty_following(q, v.shape[-1]), layouts.empty_lse(q)),
    differentiable=True,
)
def _forward(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, *options: Any, with_lse: bool = True
) -> tuple[Tensor, Any]:
    launch, allocate = _forward_launches(options[:-1], q, k, v, cu_q, cu_k)
    scale = checks.scale("scale", options[-1], q.shape[-1])
    out, lse = allocate(), layouts.empty_lse(q) if with_lse else None
    launch(q, k, v, None if cu_q is None or cu_k is None else (cu_q, cu_k), out, lse, scale)
    return out, lse


@tracing.op(
    "attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? grad_lse, "
    f"{_SHARED_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    lambda grad_out, q, k, v, *_: tuple(layouts.empty_following(x) for x in (q, k, v)),
)
def _backward(*arguments: Any) -> Gradients:
    tensors, (lse, grad_lse, cu_q, cu_k), (*fields, deterministic, scale) = arguments[:5], arguments[5:9], arguments[9:]
    launch = _backward_launches(
        (*fields, deterministic or torch.are_deterministic_algorithms_enabled()), *arguments[:9]
    )
    offsets = None if cu_q is None else (cu_q, cu_k)
    return launch(tensors, lse, grad_lse, offsets, checks.scale("scale", scale, tensors[1].shape[-1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.options = inputs[5:]
    ctx.set_materialize_grads(False)


@once_differentiable
def _gradients(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, cu_q, cu_k = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    return *differentiate(grad_out, q, k, v, out, lse, grad_lse, cu_q, cu_k, *ctx.options), *[None] * (
        2 + len(ctx.options)
    )


torch.library.register_autograd("atomattn::attention", _gradients, setup_context=_save, lib=tracing.library)


class _Attention(torch.autograd.Function):
    """The op's own gradients, at a lower cost on the host."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, *grads)
