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
    q: Tensor, k: Tensor, v: Tensor, extras: Sequence[Any], options: Options, with_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    """Takes the cheapest route that torch allows. `extras` may be empty, which costs less than its fields."""
    mask, sinks = extras[:2] if extras else (None, None)
    tracing.refuse_tangents(q, k, v, mask, sinks)
    if tracing.is_traced(q, k, v, *extras):
        out, lse = torch.ops.atomattn.attention(q, k, v, *Extras(*extras), *options)
    elif torch.is_grad_enabled() and (q.requires_grad or torch._C._any_requires_grad(k, v, mask, sinks)):
        return _apply(q, k, v, mask, sinks, (extras, options, with_lse))  # type: ignore[no-any-return]
    else:
        out, lse = prepare_forward(options, q, k, v, *extras)(q, k, v, extras, with_lse)
    return (out, lse) if with_lse else out


def differentiate(tensors: Sequence[Any], options: Options, wanted: tuple[bool, ...]) -> tuple[Any, ...]:
    """Takes and returns what a prepared `Backward` does. `wanted` says which of its results are asked for."""
    if not tracing.is_traced(*tensors):
        return prepare_backward((options, torch._C._get_deterministic_algorithms(), wanted), *tensors)(*tensors)
    for_mask, for_sinks = wanted[3:5]
    found = torch.ops.atomattn.attention_backward(*tensors[:7], *Extras(*tensors[7:]), *options, for_mask, for_sinks)
    return *found[:3], found[3] if for_mask else None, found[-1] if for_sinks else None


@tracing.op(
    f"attention(Tensor q, Tensor k, Tensor v, {_SHARED_SCHEMA}) -> (Tensor, Tensor)",
    lambda q, k, v, *_: (layouts.empty_following(q, v.shape[-1]), layouts.empty_lse(q)),
    differentiable=True,
)
def _forward_op(q: Tensor, k: Tensor, v: Tensor, *shared: Any) -> tuple[Tensor, Tensor]:
    extras = shared[:_EXTRAS]
    return prepare_forward(Options(*shared[_EXTRAS:]), q, k, v, *extras)(q, k, v, extras, True)


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    wanted = [x for x, is_wanted in zip(arguments[7:9], arguments[-2:], strict=True) if is_wanted]
    return [*map(layouts.empty_following, arguments[2:5]), *(x.new_empty(x.shape) for x in wanted)]


@tracing.op(
    "attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    f"{_SHARED_SCHEMA}, bool for_mask, bool for_sinks) -> Tensor[]",
    _empty_gradients,
)
def _backward_op(*arguments: Any) -> list[Tensor]:
    tensors, options = arguments[: 7 + _EXTRAS], Options(*arguments[7 + _EXTRAS : -2])
    settings = options, torch.are_deterministic_algorithms_enabled(), (True, True, True, *arguments[-2:])
    return [x for x in prepare_backward(settings, *tensors)(*tensors) if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3 : 3 + _EXTRAS])
    ctx.options = Options(*inputs[3 + _EXTRAS :])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # Only `create_graph` needs the guard, which calls back without gradients.
        return once_differentiable(_gradients)(ctx, grad_out, grad_lse)
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
    grad_out = torch.zeros_like(saved[3]) if grad_out is None else grad_out
    return differentiate((grad_out, grad_lse, *saved), ctx.options, wanted) + (None,) * (len(wanted) - 5)


torch.library.register_autograd("atomattn::attention", _gradients, setup_context=_save, lib=tracing.library)


class _Attention(torch.autograd.Function):
    """The op's own gradients, at a lower cost on the host. It is shown only the tensors that may need one."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, _mask: object, _sinks: object, call: Any) -> Any:
        extras, options, with_lse = call
        out, lse = prepare_forward(options, q, k, v, *extras)(q, k, v, extras, True)
        ctx.save_for_backward(q, k, v, out, lse, *extras)
        ctx.options = options
        if with_lse:
            ctx.set_materialize_grads(False)
        return (out, lse) if with_lse else out

    backward = staticmethod(_gradients)


# torch's Python wrappers around both directions are slow, and serve `torch.func`, whose calls take the op.
_apply: Any = super(torch.autograd.Function, _Attention).apply
_Attention._backward_cls.apply = _gradients  # type: ignore[attr-defined]
