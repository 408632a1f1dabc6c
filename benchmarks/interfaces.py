"""Times each drop-in interface against the call that it replaces, by the clock, so the host's cost is included.

A time is microseconds for one call, or for one step of a model. The graph columns replay the same calls from a CUDA
graph, as servers do. Workloads whose original is not installed are left out.
"""

import contextlib
import statistics
import time
from collections.abc import Callable

import command
import torch
from interface_workloads import WORKLOADS, Side

ROUNDS = 21
ROUND_SECONDS = 0.01


def seconds_of(call: Callable[[], object], repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def race(sides: list[Side]) -> list[float]:
    """Each side's median seconds. The sides take turns, so that a drifting clock speed favours neither."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(ROUNDS):
        for side, samples in zip(sides, times, strict=True):
            with side.context():
                if not samples or samples[0] < ROUND_SECONDS:
                    side.call()  # The first call after the other side's is slow, which shows in short ones.
                if not samples:
                    samples.append(seconds_of(side.call, 1))  # Only to choose the repeats.
                samples.append(seconds_of(side.call, max(1, int(ROUND_SECONDS / samples[0]))))
    return [statistics.median(samples[1:]) for samples in times]


def captured(side: Side) -> Side:
    with side.context(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        side.call()
    return Side(graph.replay, contextlib.nullcontext)


def cells_of(sides: list[Side], calls: int) -> list[str]:
    ours, theirs = (seconds * 1e6 / calls for seconds in race(sides))
    return [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"]


def main() -> None:
    parser = command.make_parser(__doc__)
    workloads = command.start(parser, parser.parse_args().only, WORKLOADS)
    print(command.table_row("", ["atomattn", "original", "ratio", "graph: ours", "original", "ratio"], 12))
    for workload in workloads:
        if workload.original.is_installed():
            sides = workload.make()
            cells = cells_of(sides, workload.calls)
            if workload.in_graphs:
                cells += cells_of([captured(side) for side in sides], workload.calls)
            print(command.table_row(workload.name, cells, 12), flush=True)


if __name__ == "__main__":
    main()
