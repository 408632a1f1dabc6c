"""Which kernels a device runs, and what the cost models know about it."""

import functools
import os
from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    arch: int  # of the kernels, 80 or 90
    num_sm: int  # CTAs that run at once; the two rates are for one of them
    bytes_per_us: float
    l2_bytes: int
    sm_flops_per_us: float = 5.2e6
    sm_bytes_per_us: float = 65e3


def kernel_arch(device: torch.device) -> int:
    forced = os.environ.get("ATOMATTN_SCHEDULES") or None
    if forced not in (None, "sm80"):
        raise ValueError(f"ATOMATTN_SCHEDULES must be sm80 or unset, not {forced!r}")
    return 90 if torch.cuda.get_device_capability(device) == (9, 0) and not forced else 80


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        # The torch backend runs atoms one by one, so a small imaginary GPU keeps them few.
        return Hardware(90, num_sm=16, bytes_per_us=4e5, l2_bytes=50 << 20)
    gpu = torch.cuda.get_device_properties(device)
    peak_bytes_per_us = 2 * gpu.memory_clock_rate / 1e3 * gpu.memory_bus_width / 8
    memory = 0.9 * peak_bytes_per_us, gpu.L2_cache_size
    if kernel_arch(device) == 90:
        return Hardware(90, gpu.multi_processor_count, *memory)
    ctas = 2 if gpu.shared_memory_per_multiprocessor > 160 << 10 else 1
    return Hardware(80, ctas * gpu.multi_processor_count, *memory, 2.2e6 / ctas, 20e3)
