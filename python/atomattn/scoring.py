"""Turns the options that shape a call's scores into what the backends take."""

import functools

import torch
from torch import Tensor

from atomattn import checks, fp8, layouts
from atomattn.backends import Scoring

# Finding a tuple is faster than making one.
_scaled_only = functools.lru_cache(maxsize=256)(Scoring)


def check_scoring(
    q: Tensor, scale: float | None, softcap: float | None, alibi_slopes: Tensor | None, sinks: Tensor | None
) -> Scoring:
    scale = checks.scale("scale", scale, q.shape[-1])
    if softcap is None and alibi_slopes is None and sinks is None:
        return _scaled_only(scale)
    softcap = checks.softcap(softcap)
    return Scoring(scale, softcap, _by_head("alibi_slopes", alibi_slopes, q), _by_head("sinks", sinks, q))


def with_scales(scoring: Scoring, cache: Tensor, k_scale: fp8.Scale, v_scale: fp8.Scale) -> Scoring:
    return scoring._replace(
        k_scale=fp8.check_scale("k_scale", k_scale, cache), v_scale=fp8.check_scale("v_scale", v_scale, cache)
    )


def sink_gradients(sinks: Tensor, lse: Tensor, grad_lse: Tensor | None, deltas: Tensor) -> Tensor:
    """A sink is a key whose value is 0, so its score's gradient is its weight times -delta."""
    sinks = sinks[:, None]
    # A row outside every sequence has no delta, but its LSE is its sink.
    by_row = torch.where(lse == sinks, 0 if grad_lse is None else grad_lse, -(sinks - lse).exp() * deltas)
    return by_row.masked_fill_(lse.isneginf(), 0).sum_to_size(sinks.shape)[:, 0]


def _by_head(name: str, values: Tensor | None, q: Tensor) -> Tensor | None:
    if values is None:
        return None
    if not checks.tensor(name, values, "heads", device=q.device).is_floating_point():
        raise TypeError(f"{name} must have a float dtype, not {values.dtype}")
    if values.shape[0] != q.shape[1]:
        raise ValueError(f"{name} must have an entry for each of q's {q.shape[1]} heads, not {values.shape[0]}")
    dtype = layouts.lse_dtype(q)
    return (values if values.dtype == dtype else values.to(dtype)).contiguous()
