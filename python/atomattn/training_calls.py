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

# q, k, v, the fields of Extras, and whether to return the LSE beside the output.
Forward = Callable[[Tensor, Tensor, Tensor, Sequence[Any], bool], tuple[Tensor, Any]]
# (grad_out, q, k, v, out, the LSE, its gradient), and the fields of Extras.
Backward = Callable[[tuple[Any, ...], Sequence[Any]], list[Tensor]]


@layouts.by_layout
def prepare_forward(options: Options, q: Tensor, k: Tensor, v: Tensor, *optional: Tensor | None) -> Forward:
    extras = Extras(*optional)
    backend, sequences = check_inputs(options, q, k, v, extras)
    read = _reader(options, q, extras)
    out = layouts.following(q, last_size=v.shape[-1])
    new_out, new_lse = (layouts.allocator(x, q.device) for x in (out, layouts.empty_lse(out)))
    prepare = choice.implementation(backend).prepare_attention
    launch = prepare(_band(options, extras), q, k, v, out, sequences, *_variants(q, extras))

    def forward(q: Tensor, k: Tensor, v: Tensor, extras: Sequence[Any], with_lse: bool) -> tuple[Tensor, Any]:
        offsets, scoring = read(q, extras)
        out, lse = new_out(), new_lse() if with_lse else None
        launch(q, k, v, offsets, out, lse, scoring)
        return out, lse

    return forward


@layouts.by_layout
def prepare_backward(settings: tuple[Options, bool, bool, bool], *tensors: Any) -> Backward:
    """The call returns dq, dk and dv, and then the gradients of the mask and of the sinks if they are asked for."""
    options, deterministic, for_mask, for_sinks = settings
    (grad_out, q, k, v, out, lse, grad_lse), extras = tensors[:7], Extras(*tensors[7:])
    backend, sequences = check_inputs(options, q, k, v, extras)
    check_results(q, v, out, grad_out, lse, grad_lse)
    read = _reader(options, q, extras)
    launch: Callable[..., tuple[Any, ...]] = _zero_gradients
    if q.numel() and k.numel():
        prepare = choice.implementation(backend).prepare_backward
        launch = prepare(_band(options, extras), deterministic, sequences, *_variants(q, extras), *tensors[:5])

    def backward(tensors: tuple[Any, ...], extras: Sequence[Any]) -> list[Tensor]:
        offsets, scoring = read(tensors[1], extras)
        tensors, lse, grad_lse = tensors[:5], tensors[5], tensors[6]
        *gradients, deltas = launch(tensors, lse, grad_lse, offsets, scoring)
        if for_mask:
            mask, find = extras[0], choice.mask_gradient(tensors[1], options.backend)
            gradients.append(find(options.band, tensors, lse, deltas, scoring, mask.shape).to(mask.dtype))
        if for_sinks:
            assert scoring.sinks is not None
            gradients.append(sink_gradients(scoring.sinks, lse, grad_lse, deltas).to(extras[1].dtype))
        return gradients

    return backward


def _band(options: Options, extras: Extras) -> Band:
    return options.band._replace(has_spans=extras.spans is not None)


def _variants(q: Tensor, extras: Extras) -> tuple[Tensor | None, bool]:
    """What of a call's scoring its launch is prepared for: the mask's layout, and whether there is dropout."""
    return None if extras.mask is None else masks.compact(extras.mask, q.dtype), extras.dropout_seed is not None


def _zero_gradients(tensors: tuple[Tensor, ...], lse: Tensor, *_: object) -> tuple[Any, ...]:
    return *(layouts.empty_following(x).zero_() for x in tensors[1:4]), torch.zeros_like(lse)


def _reader(options: Options, q: Tensor, extras: Extras) -> Callable[[Tensor, Sequence[Any]], tuple[Offsets, Scoring]]:
    """What turns a call's optional tensors into the backends' arguments."""
    if options.dropout_p and extras.dropout_seed is None:
        raise ValueError("dropout_seed must be given with dropout_p: pass the same one to forward and to backward")
    plain = check_scoring(q, options.scale, options.softcap, None, None)

    def read(q: Tensor, extras: Sequence[Any]) -> tuple[Offsets, Scoring]:
        mask, sinks, packed_mask, slopes, seed, cu_q, cu_k, spans = extras
        scoring = plain if slopes is sinks is None else check_scoring(q, plain.scale, plain.softcap, slopes, sinks)
        if mask is not None or seed is not None:
            mask = None if mask is None else masks.compact(mask, q.dtype)
            scoring = Scoring(*scoring[:4], float(options.dropout_p), seed, mask, packed_mask)
        return None if cu_q is None else (cu_q, cu_k, spans), scoring

    return read
