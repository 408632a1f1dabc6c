"""Times paged attention on the GPU, beside whichever of FlashAttention 3, 2 and FlashInfer are installed.

    python benchmarks/paged.py --only decode mixed/chat

Times are for one layer in bf16, without planning, and every result is checked. TB/s and TFLOP/s are atomattn's.
The ratio is the best peer's time over atomattn's, so above 1 means that atomattn is faster. FlashAttention 2 runs
only where the page size is a multiple of 256.
"""

import dataclasses
import sys

import chart
import torch
from command import add_random_option, make_parser, start, summarise, table_row
from contenders import ATOMATTN, PEERS, PagedContender
from timing import time_calls
from tqdm import tqdm
from workloads import WORKLOADS, Inputs, Workload, draw

from atomattn import reference

# For each contender that ran, its microseconds, or None if its result was wrong.
Times = dict[PagedContender, float | None]


def race(workload: Workload, contenders: list[PagedContender]) -> Times:
    inputs = Inputs(workload, "cuda")
    tensors, metadata = (inputs.q, *inputs.caches[0]), (inputs.cu_seqlens_q, inputs.kv_lens, inputs.block_table)
    q, k_cache, v_cache = (x.float() for x in tensors)
    exact = reference.paged_attention(q, k_cache, v_cache, *metadata)

    def worst_row_error(out: torch.Tensor) -> float:
        return float(((out - exact).norm(dim=-1) / exact.norm(dim=-1)).max())

    allowed_error = 2 * worst_row_error(reference.paged_attention(*tensors, *metadata))
    times: Times = {}
    for contender in contenders:
        if workload.page_size % contender.page_multiple == 0:
            microseconds, out = time_calls(contender.prepare(inputs), inputs.caches)
            times[contender] = microseconds if worst_row_error(out) <= allowed_error else None
    return times


def ratio(times: Times) -> float | None:
    ours = times[ATOMATTN]
    best_peer = min(filter(None, map(times.get, PEERS)), default=None)
    return best_peer / ours if best_peer and ours else None


def result_cells(workload: Workload, times: Times, contenders: list[PagedContender]) -> list[str]:
    cells = ["-" if who not in times else "WRONG" if times[who] is None else f"{times[who]:.1f}" for who in contenders]
    ours, speedup = times[ATOMATTN], ratio(times)
    rates = [f"{workload.bytes / ours / 1e6:.2f}", f"{workload.flops / ours / 1e6:.0f}"] if ours else ["-", "-"]
    return [*cells, *rates, f"{speedup:.2f}" if speedup else "-"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--page-size", type=int, help="replaces every workload's page size")
    add_random_option(parser)
    chart.add_options(parser)
    args = parser.parse_args()
    workloads = [
        dataclasses.replace(workload, page_size=args.page_size or workload.page_size)
        for workload in start(parser, args.only, list(map(draw, range(args.random))) if args.random else WORKLOADS)
    ]
    contenders = [ATOMATTN, *(peer for peer in PEERS if peer.is_installed())]
    print(table_row("workload", [*(f"{who.name} us" for who in contenders), "TB/s", "TFLOP/s", "ratio"]))
    results = []
    for workload in tqdm(workloads, unit="workload", leave=False, disable=None):
        results.append(race(workload, contenders))
        tqdm.write(table_row(workload.name, result_cells(workload, results[-1], contenders)))

    rows = [
        chart.Row(workload.name, workload.flops, workload.bytes, {who.name: us for who, us in times.items() if us})
        for workload, times in zip(workloads, results, strict=True)
    ]
    chart.draw(args, f"Serving on an {torch.cuda.get_device_name()}", rows)
    summarise("Against the best peer", {str(x): ratio(times) for x, times in zip(workloads, results, strict=True)})
    if any(times[ATOMATTN] is None for times in results):
        sys.exit("atomattn gave a wrong result: its error is more than twice that of plain PyTorch.")


if __name__ == "__main__":
    main()
