"""Dense and packed attention outside autograd. All that layouts and options settle is done once, before the calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atomattn import layouts, masks
from atomattn.backends import Offsets, Scoring, choice
from atomattn.params import Band
from atomattn.scoring import check_scoring, sink_gradients
from atomattn.training_checks import Extras, Options, check_inputs, check_results

# Either call may be given no tensors in place of the fields of Extras.
# q, k, v, those fields, and whether to return the LSE beside the output.
Forward = Callable[[Tensor, Tensor, Tensor, Sequence[Any], bool], tuple[Tensor, Any]]
# grad_out, the LSE's gradient, q, k, v, out, the LSE and those fields. It returns the gradients of q, k and v, and of
# the mask and the sinks or else None.
Backward = Callable[..., tuple[Tensor, Tensor, Tensor, Any, Any]]


@layouts.by_layout
def prepare_forward(options: Options, q: Tensor, k: Tensor, v: Tensor, *optional: Tensor | None) -> Forward:
    extras = Extras(*optional)
    backend, sequences = check_inputs(options, q, k, v, extras)
    plain = _plain_scoring(options, q, extras)
    out = layouts.following(q, last_size=v.shape[-1])
    new_out, new_lse = (layouts.allocator(x, q.device) for x in (out, layouts.empty_lse(out)))
    prepare = choice.implementation(backend).prepare_attention
    launch = prepare(_band(options, extras), q, k, v, out, sequences, *_variants(q, extras))

    def forward(q: Tensor, k: Tensor, v: Tensor, extras: Sequence[Any], with_lse: bool) -> tuple[Tensor, Any]:
        offsets, scoring = _with_extras(plain, q, extras) if extras else (None, plain)
        out, lse = new_out(), new_lse() if with_lse else None
        launch(q, k, v, offsets, out, lse, scoring)
        return out, lse

    return forward


@layouts.by_layout
def prepare_backward(settings: tuple[Options, bool, Sequence[bool]], *tensors: Any) -> Backward:
    """Beside the options come torch's switch for determinism, and which of the five gradients are asked for."""
    options, is_forced, (_, _, _, for_mask, for_sinks, *_) = settings
    (grad_out, grad_lse, q, k, v, out, lse), extras = tensors[:7], Extras(*tensors[7:])
    backend, sequences = check_inputs(options, q, k, v, extras)
    check_results(q, v, out, grad_out, lse, grad_lse)
    plain, deterministic = _plain_scoring(options, q, extras), options.deterministic or is_forced
    has_views = not all(x is None or x.is_contiguous() for x in (lse, grad_lse))
    launch: Callable[..., tuple[Any, ...]] = _zero_gradients
    if q.numel() and k.numel():
        prepare = choice.implementation(backend).prepare_backward
        launch = prepare(
            _band(options, extras), deterministic, sequences, *_variants(q, extras), grad_out, q, k, v, out
        )

    def backward(
        grad_out: Tensor,
        grad_lse: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        *extras: Any,
    ) -> tuple[Tensor, Tensor, Tensor, Any, Any]:
        offsets, scoring = _with_extras(plain, q, extras) if extras else (None, plain)
        if has_views:
            lse, grad_lse = lse.contiguous(), None if grad_lse is None else grad_lse.contiguous()
        tensors, grad_mask, grad_sinks = (grad_out, q, k, v, out), None, None
        dq, dk, dv, deltas = launch(tensors, lse, grad_lse, offsets, scoring)
        if for_mask:
            mask, find = extras[0], choice.mask_gradient(q, options.backend)
            grad_mask = find(options.band, tensors, lse, deltas, scoring, mask.shape).to(mask.dtype)
        if for_sinks:
            assert scoring.sinks is not None
            grad_sinks = sink_gradients(scoring.sinks, lse, grad_lse, deltas).to(extras[1].dtype)
        return dq, dk, dv, grad_mask, grad_sinks

    return backward


def _band(options: Options, extras: Extras) -> Band:
    return options.band._replace(has_spans=extras.spans is not None)


def _variants(q: Tensor, extras: Extras) -> tuple[Tensor | None, bool]:
    """What of a call's scoring its launch is prepared for: the mask's layout, and whether there is dropout."""
    return None if extras.mask is None else masks.compact(extras.mask, q.dtype), extras.dropout_seed is not None


def _zero_gradients(tensors: tuple[Tensor, ...], lse: Tensor, *_: object) -> tuple[Any, ...]:
    return *(layouts.empty_following(x).zero_() for x in tensors[1:4]), torch.zeros_like(lse)


def _plain_scoring(options: Options, q: Tensor, extras: Extras) -> Scoring:
    if options.dropout_p and extras.dropout_seed is None:
        raise ValueError("dropout_seed must be given with dropout_p: pass the same one to forward and to backward")
    return check_scoring(q, options.scale, options.softcap, None, None)._replace(dropout_p=float(options.dropout_p))


def _with_extras(plain: Scoring, q: Tensor, extras: Sequence[Any]) -> tuple[Offsets, Scoring]:
    mask, sinks, packed_mask, slopes, seed, cu_q, cu_k, spans = extras
    scoring = plain if slopes is sinks is None else check_scoring(q, plain.scale, plain.softcap, slopes, sinks)
    if mask is not None or seed is not None:
        mask = None if mask is None else masks.compact(mask, q.dtype)
        scoring = Scoring(*scoring[:4], plain.dropout_p, seed, mask, packed_mask)
    return None if cu_q is None else (cu_q, cu_k, spans), scoring
