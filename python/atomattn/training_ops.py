"""The ops behind dense and packed attention, and what ties them together for autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from atomattn import layouts, tracing
from atomattn.training_calls import prepare_backward, prepare_forward
from atomattn.training_checks import Extras, Options

# Both ops end with the fields of Extras and of Options.
_EXTRAS = len(Extras._fields)
_SHARED_SCHEMA = "".join(f"Tensor? {name}, " for name in Extras._fields) + (
    "bool causal, SymInt left, SymInt right, SymInt? causal_offset, SymInt chunk, str? backend, bool deterministic, "
    "float? scale, float? softcap, float dropout_p"
)


def attend(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, with_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    """Takes the cheapest route that torch allows."""
    mask, sinks = extras.mask, extras.sinks
    tracing.refuse_tangents(q, k, v, mask, sinks)
    if tracing.is_traced(q):
        out, lse = torch.ops.atomattn.attention(q, k, v, *extras, *options)
    elif torch.is_grad_enabled() and torch._C._any_requires_grad(q, k, v, mask, sinks):
        return _apply(q, k, v, mask, sinks, (extras, options, with_lse))  # type: ignore[no-any-return]
    else:
        out, lse = prepare_forward(options, q, k, v, *extras)(q, k, v, extras, with_lse)
    return (out, lse) if with_lse else out


def differentiate(
    tensors: tuple[Any, ...], extras: Sequence[Any], options: Options, for_mask: bool = False, for_sinks: bool = False
) -> list[Tensor]:
    """The tensors are grad_out, q, k, v, out, the LSE and its gradient."""
    if tracing.is_traced(tensors[1]):
        return torch.ops.atomattn.attention_backward(*tensors, for_mask, for_sinks, *extras, *options)  # type: ignore[no-any-return]
    return _backward(tensors, extras, options, for_mask, for_sinks)


def _backward(tensors: tuple[Any, ...], extras: Sequence[Any], options: Options, *wanted: bool) -> list[Tensor]:
    deterministic = options.deterministic or torch.are_deterministic_algorithms_enabled()
    return prepare_backward((options, deterministic, *wanted), *tensors, *extras)(tensors, extras)


@tracing.op(
    f"attention(Tensor q, Tensor k, Tensor v, {_SHARED_SCHEMA}) -> (Tensor, Tensor)",
    lambda q, k, v, *_: (layouts.empty_following(q, v.shape[-1]), layouts.empty_lse(q)),
    differentiable=True,
)
def _forward_op(q: Tensor, k: Tensor, v: Tensor, *shared: Any) -> tuple[Tensor, Tensor]:
    extras = shared[:_EXTRAS]
    return prepare_forward(Options(*shared[_EXTRAS:]), q, k, v, *extras)(q, k, v, extras, True)


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    wanted = [x for x, is_wanted in zip(arguments[9:11], arguments[7:9], strict=True) if is_wanted]
    return [*map(layouts.empty_following, arguments[1:4]), *(x.new_empty(x.shape) for x in wanted)]


@tracing.op(
    "attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? grad_lse, "
    f"bool for_mask, bool for_sinks, {_SHARED_SCHEMA}) -> Tensor[]",
    _empty_gradients,
)
def _backward_op(*arguments: Any) -> list[Tensor]:
    shared = arguments[9:]
    return _backward(arguments[:7], shared[:_EXTRAS], Options(*shared[_EXTRAS:]), *arguments[7:9])


def _save(ctx: Any, tensors: Sequence[Tensor | None], options: Options) -> None:
    """The tensors are q, k, v, out, the LSE and the fields of Extras."""
    ctx.save_for_backward(*tensors)
    ctx.options = options
    ctx.set_materialize_grads(False)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _save(ctx, (*inputs[:3], *output, *inputs[3 : 3 + _EXTRAS]), Options(*inputs[3 + _EXTRAS :]))


def _gradients(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, *extras = ctx.saved_tensors
    for_mask, for_sinks, *constants = ctx.needs_input_grad[3:]
    tensors = torch.zeros_like(out) if grad_out is None else grad_out, q, k, v, out, lse, grad_lse
    found = differentiate(tensors, extras, ctx.options, for_mask, for_sinks)
    return *found[:3], found[3] if for_mask else None, found[-1] if for_sinks else None, *[None] * len(constants)


_gradients_once = once_differentiable(_gradients)
torch.library.register_autograd("atomattn::attention", _gradients_once, setup_context=_save_for_op, lib=tracing.library)


class _Attention(torch.autograd.Function):
    """The op's own gradients, at a lower cost on the host. It is shown only the tensors that may need one."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, _mask: object, _sinks: object, call: Any) -> Any:
        extras, options, with_lse = call
        out, lse = prepare_forward(options, q, k, v, *extras)(q, k, v, extras, True)
        _save(ctx, (q, k, v, out, lse, *extras), options)
        return (out, lse) if with_lse else out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # The guard takes time, and matters only under `create_graph`.
        guarded: Any = _gradients_once if torch.is_grad_enabled() else _gradients
        return guarded(ctx, *grads)  # type: ignore[no-any-return]


# What `_Attention.apply` calls after its slow preparations for `torch.func`, whose calls take the op.
_apply: Any = super(torch.autograd.Function, _Attention).apply
