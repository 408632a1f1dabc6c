"""Which devices this build serves."""

import functools

import torch

from atomattn import _C
from atomattn.params.hardware import kernel_arch


def backend_of(device: torch.device) -> str:
    """What runs the planner, `append_kv` and `merge_states`. For attention, see choice.py."""
    if device.type == "cpu":
        return "torch"
    if device.type != "cuda":
        raise ValueError(f"the tensors must be on the CPU or a CUDA device, not {device}")
    _require_kernels(device)
    return "cute"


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
