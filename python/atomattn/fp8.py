"""FP8 caches and their scales. A stored value stands for itself times its KV head's scale."""

import torch
from torch import Tensor

from atomattn import checks

DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)

Scale = float | Tensor | None

# An op's argument has one type, so each scale takes two.
SCALES_SCHEMA = "float? k_scale, Tensor? k_scales, float? v_scale, Tensor? v_scales"


def to_op_arguments(*scales: Scale) -> list[Scale]:
    return [x for scale in scales for x in ((None, scale) if isinstance(scale, Tensor) else (scale, None))]


def from_op_arguments(k_scale: Scale, k_scales: Scale, v_scale: Scale, v_scales: Scale) -> tuple[Scale, Scale]:
    return k_scale if k_scales is None else k_scales, v_scale if v_scales is None else v_scales


def cache_model(q: Tensor, cache: object) -> Tensor:
    """What a cache must be like: q, but an FP8 cache keeps its own dtype."""
    return q.new_empty(0, q.shape[-1], dtype=cache.dtype) if isinstance(cache, Tensor) and cache.dtype in DTYPES else q


def check_scale(name: str, scale: Scale, cache: Tensor) -> float | Tensor:
    """Returns a float, or a contiguous float32 tensor of one value or of one for each KV head."""
    if scale is None:
        return 1.0
    if not isinstance(scale, Tensor) and (scale := checks.real(name, scale)) <= 0:
        raise ValueError(f"{name} must be positive, not {scale}")
    if cache.dtype not in DTYPES and (isinstance(scale, Tensor) or scale != 1):
        raise ValueError(f"{name} is only for FP8 caches, so it must be None with the dtype {cache.dtype}")
    if not isinstance(scale, Tensor):
        return scale
    if scale.device != cache.device:
        raise ValueError(f"{name} must be a float, or a tensor on the device {cache.device}, not {scale.device}")
    if scale.shape not in ((1,), (), cache.shape[2:3]):
        raise ValueError(f"{name} must have the shape [], [1] or [heads] = [{cache.shape[2]}], not {list(scale.shape)}")
    if not scale.is_floating_point():
        raise TypeError(f"{name} must have a float dtype, not {scale.dtype}")
    return (scale if scale.dim() else scale[None]).float().contiguous()


def quantise(values: Tensor, scale: float | Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds [tokens, heads, columns], in float32 or wider, to a cache's dtype. Rounding to FP8 saturates."""
    if dtype not in DTYPES:
        return values.to(dtype)
    largest = torch.finfo(dtype).max
    return (values / (scale[:, None] if isinstance(scale, Tensor) else scale)).clamp(-largest, largest).to(dtype)


def scale_of_head(scale: float | Tensor, head: int) -> float | Tensor:
    return scale[head % len(scale)] if isinstance(scale, Tensor) else scale
