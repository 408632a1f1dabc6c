"""A kernel that keeps SMs to itself until it is told to stop, as a collective that waits for its peers does."""

import contextlib

import torch
import triton
import triton.language as tl

MOST_LOOKS = 5_000_000  # some seconds


@triton.jit
def _hold(flags, most_looks):
    looks = 0
    while (tl.atomic_add(flags, 0) == 0) & (looks < most_looks):
        looks += 1
    tl.atomic_add(flags + 1, (looks == most_looks).to(tl.int32))


@contextlib.contextmanager
def holding_sms():
    """Holds a third of the SMs until the work that is put on the current stream inside has finished."""
    flags = torch.zeros(2, dtype=torch.int32, device="cuda")
    release, gave_up = flags
    release.fill_(0)  # Loads the kernel that releases.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # With this many warps, no CTA of attention fits beside it on Hopper.
        _hold[(torch.cuda.get_device_properties("cuda").multi_processor_count // 3,)](flags, MOST_LOOKS, num_warps=32)
    try:
        yield
    finally:
        release.fill_(1)
        torch.cuda.synchronize()
    assert not gave_up, "the work waited for the held SMs"
