"""The ops behind dense and packed attention, and what ties them together for autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from atomattn import layouts, masks, tracing
from atomattn.backends import Attend, Differentiate, Offsets, Scoring, choice
from atomattn.params import Band
from atomattn.scoring import check_scoring, sink_gradients
from atomattn.training_checks import Extras, Options, check_inputs, check_options, check_results

# Both ops end with the fields of Extras and of Options.
_EXTRAS = len(Extras._fields)
_SHARED_SCHEMA = "".join(f"Tensor? {name}, " for name in Extras._fields) + (
    "bool causal, SymInt left, SymInt right, SymInt? causal_offset, SymInt chunk, str? backend, bool deterministic, "
    "float? scale, float? softcap, float dropout_p"
)


def attend(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, with_lse: bool) -> tuple[Tensor, Tensor]:
    """Takes the cheapest route that torch allows. Without `with_lse`, the second result may be anything."""
    result: tuple[Tensor, Tensor]
    tracing.refuse_tangents(q, k, v, extras.mask, extras.sinks)
    if tracing.is_traced(q):
        result = torch.ops.atomattn.attention(q, k, v, *extras, *options)
    elif torch.is_grad_enabled() and torch._C._any_requires_grad(q, k, v, extras.mask, extras.sinks):
        result = _Attention.apply(q, k, v, extras.mask, extras.sinks, extras, options)  # type: ignore[no-untyped-call]
    else:
        result = _forward(q, k, v, extras, options, with_lse)
    return result


def is_repeatable(q: Tensor, k: Tensor, v: Tensor, causal_offset: object, scale: object) -> bool:
    """Whether the layouts and the options' values settle all that a call does, so that `bare_call` may serve it."""
    return not (
        tracing.is_traced(q)
        or tracing.has_dual_level()
        or torch._C._is_any_autocast_enabled()
        or (torch.is_grad_enabled() and torch._C._any_requires_grad(q, k, v))
        or isinstance(causal_offset, Tensor)
        or isinstance(scale, Tensor)
    )


@layouts.by_layout
def bare_call(given: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Dense inference with few options, which are checked once. A small call's time is mostly the host's."""
    causal, causal_offset, backend, deterministic, scale = given
    options = check_options(causal, None, causal_offset, None, backend, deterministic, scale, None, 0.0)
    launch, allocate = _prepare_forward(options[:-3], q, k, v)
    scoring = check_scoring(q, scale, None, None, None)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = allocate()
        launch(q, k, v, None, out, None, scoring)
        return out

    return call


def differentiate(grad_out: Tensor, q: Tensor, *rest: Any) -> list[Tensor]:
    """Takes the arguments of the backward op."""
    backward = torch.ops.atomattn.attention_backward if tracing.is_traced(q) else _backward
    return backward(grad_out, q, *rest)


def _prepare_forward(
    fields: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, *optional: Tensor | None
) -> tuple[Attend, layouts.Allocator]:
    options, extras = Options(*fields), Extras(*optional)
    backend, sequences = check_inputs(options, q, k, v, extras)
    allocate = layouts.Allocator(q, last_size=v.shape[-1])
    prepare = choice.implementation(backend).prepare_attention
    return prepare(_band(options, extras), q, k, v, allocate.meta, sequences, *_variants(q, extras)), allocate


_forward_launches = layouts.by_layout(_prepare_forward)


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
    *optional: Tensor | None,
) -> Differentiate:
    options, extras = Options(*fields), Extras(*optional)
    backend, sequences = check_inputs(options, q, k, v, extras)
    check_results(q, v, out, grad_out, lse, grad_lse)
    if not (q.numel() and k.numel()):
        return _zero_gradients
    prepare = choice.implementation(backend).prepare_backward
    return prepare(
        _band(options, extras), options.deterministic, sequences, *_variants(q, extras), grad_out, q, k, v, out
    )


def _band(options: Options, extras: Extras) -> Band:
    return options.band._replace(has_spans=extras.spans is not None)


def _variants(q: Tensor, extras: Extras) -> tuple[Tensor | None, bool]:
    """What of a call's scoring its launch is prepared for: the mask's layout, and whether there is dropout."""
    return None if extras.mask is None else masks.compact(extras.mask, q.dtype), extras.dropout_seed is not None


def _zero_gradients(tensors: tuple[Tensor, ...], lse: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv = (layouts.empty_following(x).zero_() for x in tensors[1:4])
    return dq, dk, dv, torch.zeros_like(lse)


def _per_call(q: Tensor, extras: Sequence[Any], options: Sequence[Any]) -> tuple[Offsets, Scoring]:
    mask, sinks, packed_mask, alibi_slopes, seed, cu_q, cu_k, spans = extras
    scale, softcap, dropout_p = options[-3:]
    scoring = check_scoring(q, scale, softcap, alibi_slopes, sinks)
    if dropout_p and seed is None:
        raise ValueError("dropout_seed must be given with dropout_p: pass the same one to forward and to backward")
    if mask is not None or seed is not None:
        mask = None if mask is None else masks.compact(mask, q.dtype)
        scoring = Scoring(*scoring[:4], float(dropout_p), seed, mask, packed_mask)
    return None if cu_q is None else (cu_q, cu_k, spans), scoring


def _forward(
    q: Tensor, k: Tensor, v: Tensor, extras: Sequence[Any], options: Sequence[Any], with_lse: bool = True
) -> tuple[Tensor, Any]:
    launch, allocate = _forward_launches(options[:-3], q, k, v, *extras)
    offsets, scoring = _per_call(q, extras, options)
    out, lse = allocate(), layouts.empty_lse(q) if with_lse else None
    launch(q, k, v, offsets, out, lse, scoring)
    return out, lse


@tracing.op(
    f"attention(Tensor q, Tensor k, Tensor v, {_SHARED_SCHEMA}) -> (Tensor, Tensor)",
    lambda q, k, v, *_: (layouts.empty_following(q, v.shape[-1]), layouts.empty_lse(q)),
    differentiable=True,
)
def _forward_op(q: Tensor, k: Tensor, v: Tensor, *shared: Any) -> tuple[Tensor, Tensor]:
    return _forward(q, k, v, shared[:_EXTRAS], shared[_EXTRAS:])


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    wanted = [x for x, is_wanted in zip(arguments[9:11], arguments[7:9], strict=True) if is_wanted]
    return [*map(layouts.empty_following, arguments[1:4]), *(x.new_empty(x.shape) for x in wanted)]


@tracing.op(
    "attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? grad_lse, "
    f"bool for_mask, bool for_sinks, {_SHARED_SCHEMA}) -> Tensor[]",
    _empty_gradients,
)
def _backward(*arguments: Any) -> list[Tensor]:
    """Returns dq, dk and dv, and then the gradients of the mask and of the sinks if they are asked for."""
    tensors, (lse, grad_lse, for_mask, for_sinks) = arguments[:5], arguments[5:9]
    extras, options = arguments[9 : 9 + _EXTRAS], arguments[9 + _EXTRAS :]
    deterministic = options[-4] or torch.are_deterministic_algorithms_enabled()
    launch = _backward_launches((*options[:-4], deterministic), *arguments[:7], *extras)
    offsets, scoring = _per_call(tensors[1], extras, options)
    dq, dk, dv, deltas = launch(tensors, lse, grad_lse, offsets, scoring)
    gradients, (mask, sinks) = [dq, dk, dv], extras[:2]
    if for_mask:
        assert deltas is not None
        named = Options(*options)
        find = choice.mask_gradient(tensors[1], named.backend)
        gradients.append(find(named.band, tensors, lse, deltas, scoring, mask.shape).to(mask.dtype))
    if for_sinks:
        assert deltas is not None and scoring.sinks is not None
        gradients.append(sink_gradients(scoring.sinks, lse, grad_lse, deltas).to(sinks.dtype))
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[: 3 + _EXTRAS])
    ctx.options = inputs[3 + _EXTRAS :]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, q, k, v, *extras = ctx.saved_tensors
    for_mask, for_sinks, *constants = ctx.needs_input_grad[3:]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    found = differentiate(grad_out, q, k, v, out, lse, grad_lse, for_mask, for_sinks, *extras, *ctx.options)
    return *found[:3], found[3] if for_mask else None, found[-1] if for_sinks else None, *[None] * len(constants)


_gradients_once = once_differentiable(_gradients)
torch.library.register_autograd("atomattn::attention", _gradients_once, setup_context=_save, lib=tracing.library)


class _Attention(torch.autograd.Function):
    """The op's own gradients, at a lower cost on the host. It is shown only the tensors that may need one."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        q, k, v, _, _, extras, options = inputs
        output = _forward(q, k, v, extras, options)
        _save(ctx, (q, k, v, *extras, *options), output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # The guard takes time, and matters only under `create_graph`.
        guarded: Any = _gradients_once if torch.is_grad_enabled() else _gradients
        return guarded(ctx, *grads)  # type: ignore[no-any-return]
