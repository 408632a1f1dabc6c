"""What the cost models know about a device."""

import functools
from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    num_sm: int
    bytes_per_us: float
    l2_bytes: int
    # What one H100 SM sustains on wide and on narrow atoms.
    sm_flops_per_us: float = 5.2e6
    sm_bytes_per_us: float = 65e3


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        # The torch backend runs atoms one by one, so a small imaginary GPU keeps them few.
        return Hardware(num_sm=16, bytes_per_us=4e5, l2_bytes=50 << 20)
    gpu = torch.cuda.get_device_properties(device)
    peak_bytes_per_us = 2 * gpu.memory_clock_rate / 1e3 * gpu.memory_bus_width / 8
    return Hardware(gpu.multi_processor_count, 0.9 * peak_bytes_per_us, gpu.L2_cache_size)
