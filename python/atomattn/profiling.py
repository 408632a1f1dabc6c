"""`profile`: what each attention call did, as torch's profiler saw it."""

import bisect
import contextlib
import dataclasses
import itertools
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from atomattn.backends import choice
from atomattn.backends.recording import Launch, Recorder

_Event = dict[str, Any]
_REGISTERS_PER_SM = 1 << 16


class Call(NamedTuple):
    """One call's figures. The last three describe its longest kernel, and are None on the CPU."""

    kind: str  # forward, backward or paged
    backend: str
    shape: tuple[int, ...]  # of q
    milliseconds: float  # of its kernels, or of the whole call on the CPU
    tflops: float  # for each second
    gigabytes_per_second: float
    memory: int  # the peak bytes of its results and scratch
    kernel: str | None = None
    shared_memory: int | None = None
    occupancy: float | None = None  # the fraction of an SM's warps that it can hold


@dataclasses.dataclass
class Stats:
    """Filled in when the `with` block ends."""

    calls: list[Call] = dataclasses.field(default_factory=list)

    @property
    def forward_milliseconds(self) -> float:
        return sum(call.milliseconds for call in self.calls if call.kind != "backward")

    @property
    def backward_milliseconds(self) -> float:
        return sum(call.milliseconds for call in self.calls if call.kind == "backward")

    def __str__(self) -> str:
        lines = [
            f"{'call':9}{'backend':8}{'ms':>9}{'TFLOP/s':>9}{'GB/s':>8}{'MB':>9}{'shared KB':>11}{'occupancy':>11}  q"
        ]
        for call in self.calls:
            kernel = f"{(call.shared_memory or 0) / 1024:11.0f}{call.occupancy:11.0%}" if call.kernel else " " * 22
            rates = f"{call.milliseconds:9.3f}{call.tflops:9.1f}{call.gigabytes_per_second:8.0f}"
            lines.append(f"{call.kind:9}{call.backend:8}{rates}{call.memory / 1e6:9.1f}{kernel}  {list(call.shape)}")
        return "\n".join(lines)


@contextlib.contextmanager
def profile() -> Iterator[Stats]:
    """Records the calls of this thread and of autograd, but for those in CUDA graphs. It waits for the GPU."""
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError("profile() runs torch's profiler, which is already running")
    stats, recorder = Stats(), Recorder()
    with choice.wrapped_by(recorder.wrap), torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        yield stats
        for device in {launch.device for launch in recorder.launches if launch.device.type == "cuda"}:
            torch.cuda.synchronize(device)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = sorted(json.loads(path.read_text())["traceEvents"], key=lambda event: event.get("ts", 0))
    on_device = {event["args"]["correlation"]: event for event in _of(events, "kernel", "gpu_memset", "gpu_memcpy")}
    ranges = {event["name"]: event for event in _of(events, "user_annotation")}
    times = [event.get("ts", 0) for event in events]
    for launch in recorder.launches:
        span = ranges[launch.label]
        inside = events[bisect.bisect_left(times, span["ts"]) : bisect.bisect_right(times, span["ts"] + span["dur"])]
        started = (event["args"].get("correlation") for event in _of(inside, "cuda_runtime", "cuda_driver"))
        stats.calls.append(_describe(launch, span, inside, [on_device[key] for key in started if key in on_device]))


def _of(events: list[_Event], *categories: str) -> list[_Event]:
    return [event for event in events if event.get("cat") in categories]


def _describe(launch: Launch, span: _Event, on_host: list[_Event], on_device: list[_Event]) -> Call:
    is_cuda = launch.device.type == "cuda"
    microseconds = sum(event["dur"] for event in (on_device if is_cuda else [span]))
    changes = (x["args"]["Bytes"] for x in on_host if x["name"] == "[memory]" and x["args"]["Device Type"] == is_cuda)
    memory = launch.given_results + max(itertools.accumulate(changes, initial=0))
    rates = (count / microseconds if microseconds else 0.0 for count in (launch.flops / 1e6, launch.traffic / 1e3))
    call = Call(launch.kind, launch.backend, launch.shape, microseconds / 1e3, next(rates), next(rates), memory)
    if not (kernels := _of(on_device, "kernel")):
        return call
    # A small kernel that launches early spends its time waiting, so it may seem the longest.
    longest = max(kernels, key=lambda event: ("atomattn::sm" in event["name"], event["dur"]))
    shared, registers = longest["args"]["shared memory"], longest["args"]["registers per thread"]
    occupancy = _occupancy(launch.device, math.prod(longest["args"]["block"]), registers, shared)
    return call._replace(kernel=longest["name"], shared_memory=shared, occupancy=occupancy)


def _occupancy(device: torch.device, threads: int, registers: int, shared: int) -> float:
    """The profiler's own figure is 0 for kernels with over 48 KB of shared memory."""
    gpu = torch.cuda.get_device_properties(device)
    ctas = min(
        gpu.max_threads_per_multi_processor // threads,
        _REGISTERS_PER_SM // (threads * 8 * math.ceil(registers / 8)),
        gpu.shared_memory_per_multiprocessor // (shared + 1024),  # the driver keeps 1 KB for each CTA
    )
    return float(ctas * threads / gpu.max_threads_per_multi_processor)
