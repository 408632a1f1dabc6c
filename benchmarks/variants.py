"""Times each mask and score variant on the GPU, off and on, beside FlashAttention and FlexAttention.

    python benchmarks/variants.py --only softcap mask

Times are for one causal layer in bf16, with 4 sequences and 16 heads, forward (fwd) and forward plus backward (both).
atomattn gets a plain mask tensor and packs it in every call, while FlexAttention gets a rule and block lists made
beforehand. Outputs and gradients are checked on the first sequence, except under dropout, whose draws differ between
libraries. The ratio is the best peer's time over atomattn's, so above 1 means that atomattn is faster.
"""

import functools
import sys
from collections.abc import Callable, Sequence

import torch
from command import make_parser, start, table_row
from timing import time_calls
from torch import Tensor
from training_contenders import PASSES, Attend, forward_and_backward, heads_first
from training_workloads import Workload
from variant_contenders import ATOMATTN, PEERS, VARIANTS, Variant, VariantContender, prepare_atomattn

from atomattn import reference

# For each contender that ran, its microseconds, or None if its results were wrong.
Times = dict[VariantContender, float | None]


def measure(attend: Attend, name: str, tensors: Sequence[Tensor]) -> float:
    run, _ = PASSES[name]
    return time_calls(lambda *arguments: run(attend, *arguments)[0], [tensors])[0]


def make_judge(variant: Variant, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """The judge says whether an output, and any gradients, have at most twice the reference's error in bf16."""
    options = variant.options(tensors[0])
    if "dropout_p" in options:
        return lambda results: all(x.isfinite().all() for x in results)
    define = functools.partial(forward_and_backward, heads_first(functools.partial(reference.attention, **options)))
    exact = define(*(x[:1].float() for x in tensors))
    allowed = [2 * torch.dist(x.float(), y) for x, y in zip(define(*(x[:1] for x in tensors)), exact, strict=True)]
    return lambda results: all(
        torch.dist(x[:1].float(), y) <= limit for x, y, limit in zip(results, exact, allowed, strict=False)
    )


def race(variant: Variant, contenders: list[VariantContender], tensors: Sequence[Tensor]) -> dict[str, Times]:
    is_right = make_judge(variant, tensors)
    times: dict[str, Times] = {name: {} for name in PASSES}
    for contender in contenders:
        if attend := contender.prepare(variant, tensors[0]):
            for name in ["fwd"] if variant.name in contender.without_backward else PASSES:
                right = is_right(PASSES[name][0](attend, *tensors))
                times[name][contender] = measure(attend, name, tensors) if right else None
    return times


def result_cells(times: Times, contenders: list[VariantContender]) -> list[str]:
    ours, best = times[ATOMATTN], min(filter(None, map(times.get, PEERS)), default=None)
    cells = [f"{times[who]:.0f}" if times.get(who) else "WRONG" if who in times else "-" for who in contenders]
    return [*cells, f"{best / ours:.2f}" if best and ours else "-"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--length", type=int, default=4096, help="tokens in each sequence")
    parser.add_argument("--head-size", type=int, default=128)
    arguments = parser.parse_args()
    variants = start(parser, arguments.only, VARIANTS)
    contenders = [ATOMATTN, *(peer for peer in PEERS if peer.is_installed())]
    tensors = Workload("", [arguments.length] * 4, head_dim=arguments.head_size).random_tensors("cuda")
    plain = prepare_atomattn(Variant("off", lambda *_: {}), tensors[0])
    print(table_row("variant", ["off us", *(f"{who.name} us" for who in contenders), "vs peer"], width=12))
    all_right = True
    for variant in variants:
        for name, times in race(variant, contenders, tensors).items():
            cells = [f"{measure(plain, name, tensors):.0f}", *result_cells(times, contenders)]
            print(table_row(f"{variant.name} {name}", cells, width=12), flush=True)
            all_right &= times[ATOMATTN] is not None
    if not all_right:
        sys.exit("atomattn gave a wrong result: its error is more than twice that of plain PyTorch.")


if __name__ == "__main__":
    main()
