"""CUDA graphs and streams. Capture fails on any synchronisation, so the graph tests also show that there is none."""

import math
from dataclasses import replace

import pytest
import torch
from accuracy import assert_same_bits
from batches import make_batch
from problems import KINDS, make_problem
from variants import blocks

import atomattn

pytestmark = pytest.mark.cuda

# From step to step, every length changes, and so do the kinds of atoms and whether keys are split.
STEPS = [
    [(1, 1), (1, 1), (1, 1), (1, 1)],
    [(1, 6000), (200, 900), (4, 130), (40, 40)],
    [(40, 6400), (0, 0), (1, -1), (2, 5000)],
    [(0, 0), (0, 0), (0, 0), (0, 0)],
    [(255, 255), (1, 17), (0, 0), (0, 0)],
    [(1, 3000), (1, 2999), (8, 6400), (1, 77)],
]


def make_step(requests, columns=400):
    """All steps have tensors of the same shapes, so that one can be copied over another."""
    return make_batch(requests, "cuda", tokens=256, pages=1000, columns=columns)


def overwrite(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def capture(run):
    """Returns a function that replays `run` on NaN-filled outputs, and returns them."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()

    def replay():
        for output in outputs:
            output.fill_(math.nan)
        graph.replay()
        return outputs

    return replay


def count_allocations(run):
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    run()
    return torch.cuda.memory_stats()["allocation.all.allocated"] - before


def stall_current_stream():
    """Keeps the stream busy for some milliseconds, so that work wrongly put on another stream overtakes it."""
    torch.cuda._sleep(50_000_000)


def test_replay_sees_an_update_outside_the_graph():
    static = make_step(STEPS[0])
    plan = static.plan()
    replay = capture(lambda: atomattn.paged_attention(*static.tensors, plan, return_lse=True))
    for requests in [*STEPS[1:], [(3, 50)]]:
        step = make_step(requests, columns=None)
        overwrite(static.tensors, step.tensors)
        plan.update(*step.metadata)
        step.check(*replay())


def test_replay_with_the_update_inside_the_graph():
    static = make_step(STEPS[0])
    plan = static.plan()

    def two_layers():
        plan.update(*static.metadata)
        first = atomattn.paged_attention(*static.tensors, plan, return_lse=True)
        return *first, atomattn.paged_attention(*static.tensors, plan, scale=0.2)

    replay = capture(two_layers)
    for requests in STEPS[1:]:
        step = make_step(requests)
        overwrite(static.tensors + static.metadata, step.tensors + step.metadata)
        out, lse, second_out = replay()
        step.check(out, lse)
        step.check(second_out, scale=0.2)


def test_graphs_of_several_token_counts_share_a_plan():
    static = make_step(STEPS[0])
    plan = static.plan()
    small = replace(static, q=static.q[:16])
    replay_small = capture(lambda: atomattn.paged_attention(*small.tensors, plan, return_lse=True))
    replay_large = capture(lambda: atomattn.paged_attention(*static.tensors, plan, return_lse=True))
    for requests, tokens, replay in [(STEPS[1], 256, replay_large), (STEPS[5], 16, replay_small)]:
        step = make_step(requests)
        overwrite(static.tensors, step.tensors)
        plan.update(*step.metadata)
        replace(step, q=step.q[:tokens]).check(*replay())


def test_replays_give_the_bits_of_an_eager_call():
    batch = make_step(STEPS[2])
    plan = batch.plan()
    eager = batch.attend(plan)
    replay = capture(lambda: atomattn.paged_attention(*batch.tensors, plan, return_lse=True))
    for _ in range(10):
        assert_same_bits(replay(), eager)


def test_replay_of_deepspeed_atoms():
    static, out = make_step(STEPS[0]), torch.empty(256, 8, 128, dtype=torch.bfloat16, device="cuda")
    atoms = torch.zeros(8, 8, dtype=torch.int32, device="cuda")

    def run():
        atomattn.flash_attn_by_atoms(out, *static.tensors, atoms, 128**-0.5, True)
        return (out,)

    replay = capture(run)
    for requests in (STEPS[1], STEPS[5], STEPS[4]):
        step = make_step(requests)
        live = atomattn.build_atoms(*zip(*requests, strict=True), step.block_table, page_size=16)
        atoms.zero_()[: len(live)] = live
        overwrite(static.tensors, step.tensors)
        step.check(*replay())


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_a_step_neither_allocates_nor_waits(index_dtype):
    plan, step = make_step(STEPS[0]).plan(), make_step(STEPS[1])
    metadata, out = [x.to(index_dtype) for x in step.metadata], torch.empty_like(step.q)

    def run():
        plan.update(*metadata)
        atomattn.paged_attention(*step.tensors, plan, out=out)

    # The first launch of a kernel loads it, which may synchronise.
    run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert count_allocations(run) == 0
    finally:
        torch.cuda.set_sync_debug_mode("default")
    step.check(out)


def test_calls_run_on_the_current_stream():
    static, step = make_step(STEPS[0]), make_step(STEPS[1])
    plan = static.plan()
    static.attend(plan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall_current_stream()
        overwrite(static.tensors + static.metadata, step.tensors + step.metadata)
        plan.update(*static.metadata)
        result = static.attend(plan)
    torch.cuda.synchronize()
    step.check(*result)


def test_two_plans_run_at_once_on_two_streams():
    batches = [make_step(STEPS[2]), make_step(STEPS[5])]
    plans, streams = [batch.plan() for batch in batches], [torch.cuda.Stream() for _ in batches]
    expected = [batch.attend(plan) for batch, plan in zip(batches, plans, strict=True)]
    stall_current_stream()
    results = []
    for batch, plan, stream in zip(batches, plans, streams, strict=True):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            results.append([batch.attend(plan) for _ in range(10)])
    torch.cuda.synchronize()
    assert_same_bits(results, [[result] * 10 for result in expected])


@pytest.mark.parametrize("lengths", [*KINDS.values(), (2, 5000)], ids=[*KINDS, "dense-split"])
def test_replay_of_forward_and_backward(lengths):
    static = make_problem(lengths, "cuda", causal=True)
    replay = capture(static.differentiate)
    for _ in range(2):
        lengths = lengths[::-1] if isinstance(lengths, list) else lengths
        step = make_problem(lengths, "cuda", causal=True)
        overwrite(*([*x.inputs, x.grad_out, *x.offsets.values()] for x in (static, step)))
        step.check(replay())


def test_replay_reads_the_mask_and_the_score_variants_anew():
    def make_problem_with_variants():
        problem = make_problem((300, 700), "cuda", sizes=(128, 128))
        tensors = {"alibi_slopes": torch.rand(4, device="cuda") / 64, "sinks": torch.randn(4, device="cuda") + 5}
        problem.options = tensors | {"mask": blocks((2, 1, 300, 700), "cuda")}
        return problem

    static, step = make_problem_with_variants(), make_problem_with_variants()
    replay = capture(static.differentiate)
    overwrite(*([*x.inputs, x.grad_out, *x.options.values()] for x in (static, step)))
    step.check(replay())


def test_each_replay_of_dropout_follows_the_generator():
    problem = make_problem((300, 700), "cuda", sizes=(128, 128), dropout_p=0.2, deterministic=True)
    replay = capture(problem.differentiate)
    torch.manual_seed(1)
    replays = [[x.clone() for x in replay()] for _ in range(2)]
    torch.manual_seed(1)
    assert_same_bits(replays, [list(problem.differentiate()) for _ in range(2)])
    assert not torch.equal(replays[0][0], replays[1][0])


@pytest.mark.parametrize("kind", ["dense-long", "packed"])
def test_forward_and_backward_run_on_the_current_stream(kind):
    static, step = (make_problem(KINDS[kind], "cuda") for _ in range(2))
    static.run()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall_current_stream()
        overwrite(*([*x.inputs, x.grad_out] for x in (static, step)))
        results = static.run()
    torch.cuda.synchronize()
    step.check(results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current():
    batch = make_batch(STEPS[1], "cuda:1")
    with torch.cuda.device(0):
        result = batch.attend()
        assert torch.cuda.current_device() == 0
    batch.check(*result)
