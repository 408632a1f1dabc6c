"""Masks given as tensors, and packing one for many calls."""

from typing import NamedTuple

import torch
from torch import Tensor

from atomattn import checks, tracing
from atomattn.backends import cute

_DTYPES = (torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class PackedMask(NamedTuple):
    """What `pack_mask` returns. Pass it to `attention` as its mask."""

    mask: Tensor
    packed: Tensor | None  # its bits and the classes of its tiles, for the cute backend


def pack_mask(mask: Tensor) -> PackedMask:
    """Prepares a mask once for many calls. The result holds a copy, so later changes to `mask` do not reach it."""
    _check_kind(mask)
    copy = (mask if mask.requires_grad else _collapsed(mask)).clone()
    return PackedMask(copy, pack(copy, None))


def pack(mask: Tensor, backend: str | None) -> Tensor | None:
    """The mask in the form that the cute kernels read, to keep beside it, or None if they will not run.

    An expanded mask gets None too: offloading or moving it fills it out, and its packing would then not fit.
    """
    _check_kind(mask)
    if not (mask.is_cuda and mask.numel() and backend in (None, "cute")) or checks.is_expanded(mask):
        return None
    packed: Tensor = torch.ops.atomattn.pack_mask(mask.detach()) if tracing.is_traced(mask) else _pack(mask)
    return packed


def check_mask(mask: Tensor, q: Tensor, k: Tensor) -> None:
    _check_kind(mask)
    if mask.device != q.device:
        raise ValueError(f"mask must be on the device {q.device}, not {mask.device}")
    scores = [*q.shape[:3], k.shape[2]]
    if any(size not in (1, full) for size, full in zip(reversed(mask.shape), reversed(scores), strict=False)):
        raise ValueError(f"mask must have a shape that broadcasts to [B, H, Sq, Sk] = {scores}, not {list(mask.shape)}")


def compact(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask as backends take it: 4-D, of size 1 where it is broadcast, and boolean, float32 or of this dtype."""
    if 0 in mask.stride():
        mask = _collapsed(mask)
    if mask.dim() < 4:
        mask = mask.view(*[1] * (4 - mask.dim()), *mask.shape)
    if mask.dtype in (torch.bool, torch.float32, dtype):
        return mask
    if mask.dtype == torch.float64:
        largest = torch.finfo(torch.float32).max
        mask = mask.where(mask.isinf(), mask.clamp(-largest, largest))  # A finite bias must not come to hide its key.
    return mask.float()


def _collapsed(mask: Tensor) -> Tensor:
    return mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())]


def _check_kind(mask: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, not {type(mask).__name__}")
    if mask.dtype not in _DTYPES:
        raise TypeError(f"mask must have the dtype bool or a float dtype of 16 bits or more, not {mask.dtype}")
    if mask.dim() > 4:
        raise ValueError(f"mask must have a shape that broadcasts to [B, H, Sq, Sk], not {list(mask.shape)}")


def _packable(mask: Tensor) -> Tensor:
    return compact(mask, torch.float32 if mask.dtype == torch.float64 else mask.dtype)


@tracing.op("pack_mask(Tensor mask) -> Tensor", lambda mask: cute.empty_packed_mask(_packable(mask)))
def _pack(mask: Tensor) -> Tensor:
    return cute.pack_mask(_packable(mask))
