"""Times dense and packed attention on the GPU, beside plain PyTorch, torch's cuDNN and flash kernels, and FA3.

    python benchmarks/training.py --only dense/4k packed

Times are for one layer in bf16, forward (fwd) and forward plus backward (both). Every contender's output and
gradients are checked on one head. TFLOP/s are atomattn's, with backward counted as 2.5 forward passes. The ratios
are the best peer's time and plain PyTorch's over atomattn's, so above 1 means that atomattn is faster. Memory is
the peak beyond the inputs, results included. Plain PyTorch runs only where its scores fit in memory.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chart
import torch
from command import add_random_option, make_parser, start, summarise, table_row
from timing import time_calls
from torch import Tensor
from tqdm import tqdm
from training_contenders import ATOMATTN, PASSES, PEERS, PLAIN, TrainingContender, forward_and_backward
from training_workloads import WORKLOADS, Workload, draw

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


def make_judge(workload: Workload, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """The judge says whether a sample of the output and gradients has at most twice the plain reference's error."""
    samples = [workload.sample(x) for x in tensors]
    define = functools.partial(
        forward_and_backward, lambda q, k, v: reference.attention(q, k, v, causal=workload.causal)
    )
    exact = define(*(x.float() for x in samples))

    def errors(results: Sequence[Tensor]) -> Tensor:
        return torch.stack([torch.dist(result.float(), right) for result, right in zip(results, exact, strict=False)])

    allowed = 2 * errors(define(*samples))
    return lambda results: bool((errors([workload.sample(x) for x in results]) <= allowed[: len(results)]).all())


def race(
    workload: Workload, contenders: list[TrainingContender], forward_only: Sequence[str], device: str = "cuda"
) -> dict[str, Costs]:
    tensors = workload.random_tensors(device)
    is_right = make_judge(workload, tensors)
    costs: dict[str, Costs] = {name: {} for name in PASSES}
    for contender in contenders:
        if attend := contender.prepare(workload, device):
            for name in ["fwd"] if contender.name in forward_only else PASSES:
                run = functools.partial(PASSES[name][0], attend)
                try:
                    right = is_right(run(*tensors))
                except RuntimeError as error:
                    # Which dtypes and head sizes a peer takes depends on its release and build.
                    if contender is ATOMATTN or isinstance(error, torch.AcceleratorError):
                        raise
                    tqdm.write(f"{contender.name} refused {workload.name} {name}: {error}")
                else:
                    costs[name][contender] = measure(run, tensors) if right else None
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
    parser.add_argument("--forward-only", nargs="+", default=[], metavar="PEER", help="peers built without backward")
    add_random_option(parser)
    chart.add_options(parser)
    args = parser.parse_args()
    workloads = start(parser, args.only, list(map(draw, range(args.random))) if args.random else WORKLOADS)
    contenders = [ATOMATTN, *(peer for peer in PEERS if peer.is_installed()), PLAIN]
    titles = [*(f"{who.name} us" for who in contenders), "TFLOP/s", "vs peer", "vs plain", "atomattn MB", "plain MB"]
    print(table_row("workload", titles, width=12))
    results, rows = [], []
    for workload in tqdm(workloads, unit="workload", leave=False, disable=None):
        results.append(race(workload, contenders, args.forward_only))
        for name, (_, work) in PASSES.items():
            cells = result_cells(work * workload.forward_flops, results[-1][name], contenders)
            tqdm.write(table_row(f"{workload.name} {name}", cells, width=12))
            times = {who.name: cost.microseconds for who, cost in results[-1][name].items() if cost and who != PLAIN}
            moved = workload.forward_bytes * (1 if name == "fwd" else 3)
            rows.append(chart.Row(f"{workload.name} {name}", work * workload.forward_flops, moved, times))
    chart.draw(args, f"Training on an {torch.cuda.get_device_name()}", rows)

    for name in PASSES:
        ratios = {str(x): ratio(costs[name], PEERS) for x, costs in zip(workloads, results, strict=True)}
        summarise(f"Against the best peer, {name}", ratios)
    if any(costs[name][ATOMATTN] is None for costs in results for name in PASSES):
        sys.exit("atomattn gave a wrong result: its error is more than twice that of plain PyTorch.")


if __name__ == "__main__":
    main()
