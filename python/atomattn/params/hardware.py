"""Which kernels a device runs, and what the cost models know about it."""

import functools
import os
from typing import NamedTuple

import torch

from atomattn import _C


class Hardware(NamedTuple):
    schedules: int  # 80, 86 or 90
    num_sm: int  # CTAs that run at once; the two rates are for one of them
    bytes_per_us: float
    l2_bytes: int
    sm_flops_per_us: float = 5.2e6
    sm_bytes_per_us: float = 48e3

    @property
    def arch(self) -> int:
        return _arch_of(self.schedules)

    def running(self, tile: _C.Tile) -> "Hardware":
        """The same device, for this tile. Under the sm80 schedules, only CTAs of four warps come in pairs."""
        if self.schedules != 80 or tile.warps == 4:
            return self
        return self._replace(num_sm=self.num_sm // 2, sm_flops_per_us=2 * self.sm_flops_per_us)


def schedules_of(device: torch.device) -> int:
    """Hopper has its own. Other GPUs take sm80's if a CTA may have 163 KB of shared memory, and otherwise sm86's."""
    major, minor = torch.cuda.get_device_capability(device)
    is_roomy = (major, minor) in ((8, 0), (8, 7)) or major in (9, 10, 11)
    forced = os.environ.get("ATOMATTN_SCHEDULES")
    if not forced:
        return 90 if (major, minor) == (9, 0) else 80 if is_roomy else 86
    if forced not in ("sm80", "sm86"):
        raise ValueError(f"ATOMATTN_SCHEDULES must be sm80, sm86 or unset, not {forced!r}")
    if forced == "sm80" and not is_roomy:
        raise ValueError(f"ATOMATTN_SCHEDULES=sm80 needs 163 KB of shared memory, which sm{major}{minor} lacks")
    return int(forced.removeprefix("sm"))


def kernel_arch(device: torch.device) -> int:
    return _arch_of(schedules_of(device))


def _arch_of(schedules: int) -> int:
    """The build for sm80 holds the sm86 schedules too."""
    return 90 if schedules == 90 else 80


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        # The torch backend runs atoms one by one, so a small imaginary GPU keeps them few.
        return Hardware(90, num_sm=16, bytes_per_us=4e5, l2_bytes=50 << 20)
    gpu = torch.cuda.get_device_properties(device)
    peak_bytes_per_us = 2 * gpu.memory_clock_rate / 1e3 * gpu.memory_bus_width / 8
    memory = 0.9 * peak_bytes_per_us, gpu.L2_cache_size
    if (schedules := schedules_of(device)) == 90:
        return Hardware(90, gpu.multi_processor_count, *memory)
    ctas = 2 if schedules == 80 else 1
    return Hardware(schedules, ctas * gpu.multi_processor_count, *memory, 2.2e6 / ctas, 20e3)
