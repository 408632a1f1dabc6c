"""Launches every CuTe kernel of the device's schedules on small inputs, for compute-sanitizer to watch.

Inputs are made and results judged on the CPU, so the tool has few of torch's kernels to slow down.
"""

import argparse
import itertools
import re
from dataclasses import replace
from unittest import mock

import torch
import variants
from batches import make_batch, share_pages
from problems import KERNEL_SIZES, Results, make_problem
from schedules import SCHEDULES, backward_in_parts, backward_schedule

import atomattn
from atomattn.compat import flash_attn
from atomattn.params import forward


def moved(holder, device):
    """A dataclass or dict with all its tensors on the device."""
    if isinstance(holder, torch.Tensor):
        return holder.to(device)
    if isinstance(holder, dict):
        return {name: moved(value, device) for name, value in holder.items()}
    return replace(holder, **moved(vars(holder), device)) if hasattr(holder, "__dataclass_fields__") else holder


def train(problem, device):
    placed = moved(problem, device)
    for schedule in SCHEDULES:
        with backward_schedule(schedule):
            problem.check(Results(*(x.cpu() for x in placed.differentiate())))


def training(device, dtype, sizes):
    shape = {"dtype": dtype, "sizes": sizes, "batch": 1, "heads": (2, 1), "causal": True}
    # Only head size 64 has tall tiles, which take 2048 rows.
    for lengths, options in [((140, 300), {}), *[((130, 200), {"heads": (16, 1)})] * (sizes[0] == 64)]:
        mask = variants.blocks(lengths, "cpu")
        for features in ({}, {"mask": mask}, {"mask": variants.as_bias(mask, dtype, spread=2), "softcap": 30.0}):
            with mock.patch.object(forward, "_MANY_ROWS_PER_SM", 0):
                train(make_problem(lengths, "cpu", **shape | options | features), device)
    with backward_in_parts(2):
        train(make_problem([(1, 70), (140, 300), (0, 9)], "cpu", padding=(1, 2), **shape), device)


def serve(batch, device, **options):
    placed = moved(batch, device)
    results = atomattn.paged_attention(*placed.tensors, placed.plan(**options), return_lse=True)
    batch.check(*(x.cpu() for x in results))


def serving(device, dtype, sizes):
    shape = {"dtype": dtype, "heads": (4, 1), "head_dim": sizes[0], "head_dim_v": sizes[1]}
    for page_size, cache in ((16, dtype), (1, dtype), (5, dtype), (16, torch.float8_e4m3fn)):
        batch = make_batch([(1, 1500), (1, 40), (6, 900), (40, 1100), (0, -1)], "cpu", page_size=page_size, **shape)
        serve(replace(batch, k_cache=batch.k_cache.to(cache), v_cache=batch.v_cache.to(cache)), device)

    # On two SMs, each CTA runs many atoms, and this prefix is worth sharing.
    sms = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16
    batch = make_batch([(1, 2048 + 9 * own) for own in range(1, 13)], "cpu", **shape)
    share_pages(batch.block_table, [[("all", 128)]] * 12)
    serve(batch, device, sm_margin=sms - 2)


def small_operations(device):
    def compare(call, *tensors):
        """The call's results and arguments must end up as on the CPU."""
        found, expected = ([x.clone().to(on) for x in tensors] for on in (device, "cpu"))
        found, expected = ([*(call(*arguments) or ()), *arguments] for arguments in (found, expected))
        torch.testing.assert_close([x.cpu() for x in found], expected, rtol=2e-2, atol=2e-2)

    for size in (64, 6):
        new, caches, angles = (torch.randn(2, *rows, size).bfloat16() for rows in ((3, 2), (2, 16, 2), (3,)))
        slots, cos, sin = torch.tensor([17, -1, 4]), *angles[..., : size // 2]
        compare(atomattn.append_kv, *new, *caches, slots)
        compare(lambda *x: atomattn.append_kv(*x[:5], cos=x[5], sin=x[6]), *new, *caches, slots, cos, sin)
        compare(lambda outs, lses: atomattn.merge_states(list(outs), list(lses)), new, torch.randn(2, 2, 3))

    def append_and_decode(q, k, v, k_cache, v_cache, lengths):
        return [flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths)]

    new, caches = torch.randn(3, 2, 1, 2, 64).bfloat16(), torch.randn(2, 2, 32, 2, 64).bfloat16()
    compare(append_and_decode, *new, *caches, torch.tensor([7, 20]))

    # The planner's records outgrow shared memory, and a float32 mask has its own packing.
    serve(make_batch([(1, 3)] * 1000, "cpu", heads=(1, 1), head_dim=64), device)
    bias = variants.as_bias(variants.blocks((70, 90), "cpu"), torch.float32, spread=2)
    train(make_problem((70, 90), "cpu", mask=bias), device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--only", default="", help="a regular expression for names such as serving-float16-d192_128")
    options = parser.parse_args()
    kernels = itertools.product((training, serving), (torch.bfloat16, torch.float16), [*KERNEL_SIZES, (96, 96)])
    steps = {
        f"{visit.__name__}-{str(dtype).removeprefix('torch.')}-d{sizes[0]}_{sizes[1]}": (visit, dtype, sizes)
        for visit, dtype, sizes in kernels
    }
    for name, (visit, *arguments) in (steps | {"small-operations": (small_operations,)}).items():
        if re.search(options.only, name):
            torch.manual_seed(0)
            visit(options.device, *arguments)
            print(f"{name} passed", flush=True)


if __name__ == "__main__":
    main()
