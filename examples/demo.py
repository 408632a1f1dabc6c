"""Runs one serving step, a mix of decodes and prefills on a paged cache, and checks it against the reference."""

import itertools
import math
import sys
import time
from collections.abc import Callable

import torch

import atomattn
from atomattn import reference

# (new tokens, KV length including them): decodes, a speculative decode, a new prompt and a later chunk of another.
REQUESTS = [(1, 37), (1, 512), (1, 1300), (1, 6000), (4, 900), (200, 200), (128, 1152)]
HEADS_Q, HEADS_KV, HEAD_DIM, PAGE_SIZE = 8, 2, 128, 16


def seconds_per_call(call: Callable[[], object], device: torch.device) -> float:
    repeats = 1000 if device.type == "cuda" else 3
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def main() -> None:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    q_lens, lengths = zip(*REQUESTS, strict=True)
    tokens, columns = sum(q_lens), math.ceil(max(lengths) / PAGE_SIZE)
    pages = len(REQUESTS) * columns

    q = torch.randn(tokens, HEADS_Q, HEAD_DIM, dtype=torch.bfloat16, device=device)
    k_cache, v_cache = torch.randn(2, pages, PAGE_SIZE, HEADS_KV, HEAD_DIM, dtype=torch.bfloat16, device=device)
    cu_seqlens_q = torch.tensor([0, *itertools.accumulate(q_lens)], dtype=torch.int32, device=device)
    kv_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
    block_table = torch.randperm(pages, dtype=torch.int32, device=device).view(len(REQUESTS), columns)

    plan = atomattn.plan(
        cu_seqlens_q,
        kv_lens,
        block_table,
        max_tokens=tokens,
        heads_q=HEADS_Q,
        heads_kv=HEADS_KV,
        head_dim=HEAD_DIM,
        page_size=PAGE_SIZE,
    )
    out = atomattn.paged_attention(q, k_cache, v_cache, plan)

    metadata = cu_seqlens_q, kv_lens, block_table
    exact = reference.paged_attention(q.double(), k_cache.double(), v_cache.double(), *metadata)
    plain = reference.paged_attention(q, k_cache, v_cache, *metadata)
    error, plain_error = (((x - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item() for x in (out, plain))
    seconds = seconds_per_call(lambda: atomattn.paged_attention(q, k_cache, v_cache, plan), device)

    print(f"batch    {len(REQUESTS)} requests, {tokens} new tokens, {sum(lengths)} keys, bf16, pages of {PAGE_SIZE}")
    print(f"backend  {plan.backend} on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}")
    print(f"plan     {plan.summary()}")
    print(f"time     {seconds * 1e6:,.1f} us a call")
    print(f"error    {error:.1e} in the worst row, against float64; plain PyTorch has {plain_error:.1e}")
    if not error <= 2 * plain_error:
        sys.exit("The result is wrong: its error is more than twice that of plain PyTorch.")


if __name__ == "__main__":
    main()
