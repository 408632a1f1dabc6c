"""GPU time by CUDA graph replay, which leaves out the host's cost as a server's graphs do."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

SAMPLES = 9
SAMPLE_MS = 4
COOL_DOWN_SECONDS = 0.1


def time_calls(call: Callable[..., Tensor], argument_sets: Sequence[Sequence[Tensor]]) -> tuple[float, Tensor]:
    """The median microseconds of a call, rotating over its arguments, and a replay's result for the first set."""
    call(*argument_sets[0])  # Compilation and lazy loading must not happen inside the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(*argument_sets[0])
        for arguments in argument_sets[1:]:
            call(*arguments)

    replays = max(1, int(SAMPLE_MS / _replay_ms(graph, 1)))
    time.sleep(COOL_DOWN_SECONDS)  # Every contender starts at the same clock speed.
    result.fill_(math.nan)
    milliseconds = statistics.median(_replay_ms(graph, replays) for _ in range(SAMPLES))
    return milliseconds * 1e3 / len(argument_sets), result


def _replay_ms(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / replays
