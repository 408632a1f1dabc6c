"""Plain interfaces on [B, H, N, D] tensors.

The `flash_attention` calls are not causal, and there a scale that is not positive means D ** -0.5.
"""

# ruff: noqa: E741

import torch
from torch import Tensor

from atomattn import attention, attention_backward, checks

__all__ = ["flash_attention", "flash_attention_bwd", "flash_attention_fwd", "gqa_prefill_attn"]

# With its scores this many times larger, a row's LSE exceeds the largest of them by at most log(N), even if all tie.
_SHARPENING = 2.0**30


def flash_attention(Q: Tensor, K: Tensor, V: Tensor, scale: float = -1.0) -> Tensor:
    """The output [B, H, N, D]. Differentiable."""
    return attention(Q, K, V, scale=_given(scale))


@torch.no_grad()
def flash_attention_fwd(Q: Tensor, K: Tensor, V: Tensor, scale: float = -1.0) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (O, L, M), outside autograd. M is each row's largest scaled score, and L its sum of exp(score - M).

    Both are float32 [B, H, N]. The kernels keep no row maximum, so M costs a second pass over the keys.
    """
    out, lse = attention(Q, K, V, scale=_given(scale), return_lse=True)
    sharp_scale = (_given(scale) or Q.shape[-1] ** -0.5) * _SHARPENING
    _, sharp_lse = attention(Q, K, V[..., :8], scale=sharp_scale, return_lse=True)
    top = sharp_lse / _SHARPENING
    return out, (lse - top).exp().masked_fill(lse.isneginf(), 0), top


def flash_attention_bwd(
    Q: Tensor, K: Tensor, V: Tensor, O: Tensor, dO: Tensor, L: Tensor, M: Tensor, scale: float = -1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (dQ, dK, dV), given the results of `flash_attention_fwd`."""
    if L.shape != M.shape:
        raise ValueError(f"L and M must both have the shape [B, H, N], not {list(L.shape)} and {list(M.shape)}")
    return attention_backward(dO, Q, K, V, O, M + L.log(), scale=_given(scale))


def gqa_prefill_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    causal_offset: int = 0,
    scale: float | None = None,
) -> Tensor:
    """Attends q [B, H, Sq, D] to k and v [B, Hk, Sk, D]. Differentiable.

    The boolean mask is [B, Sq, Sk], and keeps where it is true. With `is_causal`, row i sees the keys up to
    i + `causal_offset`.
    """
    if mask is not None:
        if checks.tensor("mask", mask, "B", "Sq", "Sk").dtype != torch.bool:
            raise TypeError(f"mask must have the dtype bool, not {mask.dtype}")
        mask = mask[:, None]
    return attention(q, k, v, mask=mask, causal=is_causal, causal_offset=causal_offset, scale=scale)


def _given(scale: float) -> float | None:
    return None if scale <= 0 else scale
