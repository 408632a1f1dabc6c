"""Builders of what the Triton kernels take."""

import math
from collections.abc import Callable

import triton.language as tl
from torch import Tensor

from atomattn import checks, dropout
from atomattn.backends import Scoring
from atomattn.backends.triton.kernels import scores
from atomattn.backends.triton.kernels.tiles import View
from atomattn.params import Band

_OPEN = 2 * checks.MAX_LENGTH


def view(data: Tensor, batch_stride: int, token_stride: int, head_stride: int) -> View:
    alignment = math.gcd(batch_stride, token_stride, head_stride, 16 // data.itemsize)
    constants = tl.constexpr(data.shape[-1]), tl.constexpr(alignment)
    return View(data, batch_stride, token_stride, head_stride, data.stride(-1), *constants)


def viewer(model: Tensor) -> Callable[[Tensor], View]:
    """Views any tensor that is laid out like this one, which is [B, H, S, D] or [T, H, D]."""
    strides = model.stride()
    layout = view(model, *((0, *strides[:2]) if model.dim() == 3 else (strides[0], strides[2], strides[1])))[1:]
    return lambda data: View(data, *layout)


def band(of: Band) -> tuple[int, int, int | None]:
    """Its left and right sides, and its chunk."""
    return _OPEN if of.left < 0 else of.left, 0 if of.causal else _OPEN if of.right < 0 else of.right, of.chunk or None


def kernel_scoring(scoring: Scoring, keys: int = 0) -> scores.Scoring:
    k_factor, k_scales, k_step = _factor_or_tensor(scoring.k_scale)
    v_factor, v_scales, v_step = _factor_or_tensor(scoring.v_scale)
    has_dropout = scoring.dropout_seed is not None
    return scores.Scoring(
        scale=scoring.scale * k_factor,
        out_scale=v_factor / (1 - scoring.dropout_p),
        k_scales=k_scales,
        k_scales_step=k_step,
        v_scales=v_scales,
        v_scales_step=v_step,
        softcap=scoring.softcap or None,
        alibi_slopes=scoring.alibi_slopes,
        sinks=scoring.sinks,
        mask=None if scoring.mask is None else _mask_view(scoring.mask, keys),
        dropout_seed=scoring.dropout_seed,
        dropout_threshold=float(dropout.threshold(scoring.dropout_p)) if has_dropout else None,
    )


def _factor_or_tensor(scale: float | Tensor) -> tuple[float, Tensor | None, int | None]:
    return (1.0, scale, int(len(scale) > 1)) if isinstance(scale, Tensor) else (scale, None, None)


def _mask_view(mask: Tensor, keys: int) -> View:
    batch, head, row, key = (stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True))
    return view(mask, batch, row, head)._replace(column_stride=key, width=keys)
