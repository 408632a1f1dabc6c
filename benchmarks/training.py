"""Times dense and packed attention on the GPU, beside plain PyTorch, torch's cuDNN and flash kernels, and FA3.

    python benchmarks/training.py --only dense/4k packed

Times are for one layer in bf16, forward (fwd) and forward plus backward (both). Every contender's output and
gradients are checked on one head. TFLOP/s are atomattn's, with backward counted as 2.5 forward passes. The ratios
are the best peer's time and plain PyTorch's over atomattn's, so above 1 means that atomattn is faster. Memory is
the peak beyond the inputs, results included. Plain PyTorch runs only where its scores fit in memory.
"""

import functools
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from command import make_parser, start, table_row
from timing import time_calls
from torch import Tensor
from tqdm import tqdm
from training_contenders import ATOMATTN, PASSES, PEERS, PLAIN, Attend, TrainingContender, forward_and_backward
from training_workloads import WORKLOADS, Workload

from atomattn import reference


class Cost(NamedTuple):
    microseconds: float
    megabytes: float


# For each contender that ran, its cost, or None if its results were wrong.
Costs = dict[TrainingContender, Cost | None]


def measure(run: Callable[..., list[Tensor]], tensors: Sequence[Tensor]) -> Cost:
    microseconds, _ = time_calls(lambda *arguments: run(*arguments)[0], [tensors])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(*tensors)
    return Cost(microseconds, (torch.cuda.max_memory_allocated() - before) / 1e6)


def make_judge(workload: Workload, tensors: Sequence[Tensor]) -> Callable[[Attend], bool]:
    """The judge says whether a sample of the output and gradients has at most twice the reference's error in bf16."""
    samples = [workload.sample(x) for x in tensors]
    define = functools.partial(
        forward_and_backward, lambda q, k, v: reference.attention(q, k, v, causal=workload.causal)
    )
    exact = define(*(x.float() for x in samples))

    def errors(results: Sequence[Tensor]) -> Tensor:
        return torch.stack([torch.dist(result.float(), right) for result, right in zip(results, exact, strict=True)])

    allowed = 2 * errors(define(*samples))
    return lambda attend: bool(
        (errors([workload.sample(x) for x in forward_and_backward(attend, *tensors)]) <= allowed).all()
    )


def race(workload: Workload, contenders: list[TrainingContender], device: str = "cuda") -> dict[str, Costs]:
    tensors = workload.random_tensors(device)
    is_right = make_judge(workload, tensors)
    costs: dict[str, Costs] = {name: {} for name in PASSES}
    for contender in contenders:
        if attend := contender.prepare(workload, device):
            right = is_right(attend)
            for name, (run, _) in PASSES.items():
                costs[name][contender] = measure(functools.partial(run, attend), tensors) if right else None
    return costs


def ratio(costs: Costs, rivals: Sequence[TrainingContender]) -> float | None:
    ours, best = costs[ATOMATTN], min(filter(None, map(costs.get, rivals)), default=None)
    return best.microseconds / ours.microseconds if best and ours else None


def result_cells(flops: float, costs: Costs, contenders: list[TrainingContender]) -> list[str]:
    def time_cell(who: TrainingContender) -> str:
        cost = costs.get(who)
        return f"{cost.microseconds:.0f}" if cost else "WRONG" if who in costs else "-"

    ours = costs[ATOMATTN]
    return [
        *map(time_cell, contenders),
        f"{flops / ours.microseconds / 1e6:.0f}" if ours else "-",
        *(f"{value:.2f}" if value else "-" for value in (ratio(costs, PEERS), ratio(costs, [PLAIN]))),
        *(f"{cost.megabytes:.0f}" if cost else "-" for cost in (ours, costs.get(PLAIN))),
    ]


def main() -> None:
    parser = make_parser(__doc__)
    workloads = start(parser, parser.parse_args().only, WORKLOADS)
    contenders = [ATOMATTN, *(peer for peer in PEERS if peer.is_installed()), PLAIN]
    titles = [*(f"{who.name} us" for who in contenders), "TFLOP/s", "vs peer", "vs plain", "atomattn MB", "plain MB"]
    print(table_row("workload", titles, width=12))
    results = []
    for workload in tqdm(workloads, unit="workload", leave=False, disable=None):
        results.append(race(workload, contenders))
        for name, (_, work) in PASSES.items():
            cells = result_cells(work * workload.forward_flops, results[-1][name], contenders)
            tqdm.write(table_row(f"{workload.name} {name}", cells, width=12))

    for name in PASSES:
        if ratios := list(filter(None, (ratio(costs[name], PEERS) for costs in results))):
            print(f"Geometric mean against the best peer, {name}: {statistics.geometric_mean(ratios):.2f}")
    if any(costs["fwd"][ATOMATTN] is None for costs in results):
        sys.exit("atomattn gave a wrong result: its error is more than twice that of plain PyTorch.")


if __name__ == "__main__":
    main()
