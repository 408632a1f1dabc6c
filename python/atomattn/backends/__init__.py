"""The choice of a backend: `cute` for CUDA tensors and `torch` for the rest, unless the caller names one."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from atomattn import _C
from atomattn.params.hardware import kernel_arch

# The offsets of packed queries and keys.
Offsets = tuple[Tensor, Tensor] | None
Gradients = tuple[Tensor, Tensor, Tensor]

# What a backend prepares for each layout. The last argument is the scale.
# q, k, v, out, the LSE and the plan's workspace.
RunPlan = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None, float], None]
# q, k, v, the offsets, out and the LSE.
Attend = Callable[[Tensor, Tensor, Tensor, Offsets, Tensor, Tensor | None, float], None]
# (grad_out, q, k, v, out), the LSE, its gradient and the offsets.
Differentiate = Callable[[tuple[Tensor, ...], Tensor, Tensor | None, Offsets, float], Gradients]

_DTYPES = {
    "cute": (torch.float16, torch.bfloat16),
    "torch": (torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def choose(device: torch.device, name: str | None = None) -> str:
    if name not in (None, *_DTYPES):
        raise ValueError(f"backend must be one of {', '.join(_DTYPES)} or None, not {name!r}")
    if name == "torch" or (name is None and device.type == "cpu"):
        return "torch"
    if device.type != "cuda":
        raise ValueError(f"the cute backend needs tensors on a CUDA device, not {device}; backend='torch' takes any")
    _require_kernels(device)
    return "cute"


def check_dtype(backend: str, name: str, dtype: torch.dtype) -> None:
    if dtype.is_floating_point and dtype.itemsize == 1:
        raise TypeError(f"{name} has the dtype {dtype}, but FP8 is not supported: use float16 or bfloat16")
    if dtype not in _DTYPES[backend]:
        allowed = " or ".join(map(str, _DTYPES[backend]))
        raise TypeError(f"{name} must have the dtype {allowed} on the {backend} backend, not {dtype}")


@functools.cache
def _require_kernels(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise RuntimeError(f"this GPU is sm{major}{minor}, which is older than sm80: atomattn does not support it")
    if (arch := kernel_arch(device)) not in _C.archs:
        raise RuntimeError(
            f"this build of atomattn has no kernels for sm{arch}. Rebuild it in its source folder with: "
            f"ATOMATTN_ARCHS={arch} pip install --force-reinstall --no-deps --no-cache-dir ."
        )
