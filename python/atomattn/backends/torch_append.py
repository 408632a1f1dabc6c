"""Writing new keys and values into a paged cache with torch operations."""

import torch
from torch import Tensor

from atomattn import fp8
from atomattn.backends.torch_tiles import widen
from atomattn.params.ops import Rotary


@torch.no_grad()
def append(
    interleaved: bool,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    rotary: Rotary,
    k_scale: fp8.Scale,
    v_scale: fp8.Scale,
) -> None:
    scales = fp8.check_scale("k_scale", k_scale, k_cache), fp8.check_scale("v_scale", v_scale, v_cache)
    pages, page_size = k_cache.shape[:2]
    slots, (q, cos, sin, positions) = slots.long(), rotary
    if cos is not None and sin is not None:
        rows = slice(len(slots)) if positions is None else positions[: len(slots)].clamp(0, len(cos) - 1)
        k = _rotated(k[: len(slots)], cos[rows], sin[rows], interleaved)
        if q is not None:
            q[: len(slots)] = _rotated(q[: len(slots)], cos[rows], sin[rows], interleaved)
    (tokens,) = torch.where((slots >= 0) & (slots < pages * page_size))
    place = slots[tokens] // page_size, slots[tokens] % page_size
    k_cache[place], v_cache[place] = (
        fp8.quantise(widen(x[tokens]), scale, k_cache.dtype) for x, scale in zip((k, v), scales, strict=True)
    )


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    result, angles = widen(heads).clone(), cos.shape[1]
    x, y = (
        result[..., i : 2 * angles : 2] if interleaved else result[..., i * angles : (i + 1) * angles] for i in (0, 1)
    )
    cos, sin = cos[:, None], sin[:, None]
    x[:], y[:] = x * cos - y * sin, x * sin + y * cos
    return result
