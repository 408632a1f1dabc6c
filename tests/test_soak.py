"""What a server meets over days: many steps, concurrency, a crowded GPU, no memory left, and very large batches."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
from accuracy import assert_same_bits
from batches import make_batch
from entries import ENTRIES
from plans import atoms_of, keys_in
from problems import LONG, make_problem
from server import CYCLE, Server

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def servers():
    return [Server(seed) for seed in range(2)]


def assert_all_steps_were_right(servers):
    torch.cuda.synchronize()
    assert [int(server.wrong_steps) for server in servers] == [0] * len(servers)


@contextlib.contextmanager
def on_a_new_stream(priority=0):
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream(priority=priority)):
        yield
    stream.synchronize()


def training_step():
    problem = make_problem(LONG["packed-long"], "cuda", sizes=(128, 128), causal=True, deterministic=True)
    return problem.differentiate, problem.differentiate()


def test_replayed_steps_do_not_drift(servers, request):
    replay = servers[0].capture()
    for _ in range(request.config.getoption("--soak-steps")):
        replay()
    assert_all_steps_were_right(servers)


def test_eager_steps_leak_no_memory(servers):
    def memory_after(steps):
        for _ in range(steps):
            servers[0].step()
        assert_all_steps_were_right(servers)
        return torch.cuda.memory_allocated(), psutil.Process().memory_info().rss

    (device_before, host_before), (device, host) = memory_after(4 * CYCLE), memory_after(20 * CYCLE)
    assert device <= device_before
    assert host - host_before < 1 << 20


def test_two_streams(servers):
    replays, streams = [server.capture() for server in servers], [torch.cuda.Stream() for _ in servers]
    torch.cuda.synchronize()
    for _ in range(4 * CYCLE):
        for replay, stream in zip(replays, streams, strict=True):
            with torch.cuda.stream(stream):
                replay()
    assert_all_steps_were_right(servers)


def test_two_threads(servers):
    def work(server, train, expected):
        with on_a_new_stream():
            results = []
            for _ in range(CYCLE):
                server.step()
                results.append(train())
            assert_same_bits(results[::10], [expected] * len(results[::10]))

    with ThreadPoolExecutor(len(servers)) as pool:
        list(pool.map(work, servers, *zip(*(training_step() for _ in servers), strict=True)))
    assert_all_steps_were_right(servers)


@pytest.mark.parametrize("tokens", [8, 64], ids=["narrow", "wide"])
def test_the_bits_do_not_depend_on_who_merges(tokens):
    """With SMs held, some parts start only once others have ended. So owners give up, and the last parts merge."""
    from holder import holding_sms

    batch = make_batch([(tokens, 100_000)], "cuda")
    plan = batch.plan()
    with on_a_new_stream():
        expected = batch.attend(plan)
        batch.attend(plan)  # Leaves memory for the next call, since allocating may wait for the whole GPU.
        with holding_sms():
            held = batch.attend(plan)
    assert_same_bits(held, expected)
    assert_same_bits(batch.attend(plan), expected)


def test_calls_finish_while_another_kernel_holds_sms(servers):
    from holder import holding_sms

    train, expected = training_step()
    fused = make_problem((1500, 1500), "cuda", sizes=(128, 128))
    with on_a_new_stream():
        # The first round loads the kernels and allocates, either of which may wait for the whole GPU.
        for hold in (contextlib.nullcontext, holding_sms):
            results = gradients = None
            with hold():
                for _ in range(CYCLE // 2):
                    servers[0].step()
                results, gradients = train(), fused.differentiate()
    assert_same_bits(results, expected)
    fused.check(gradients)
    assert_all_steps_were_right(servers)


@pytest.mark.parametrize("entry", ["dense", "packed", "paged", "fa3-cache"])
def test_the_call_after_running_out_of_memory_works(entry):
    """The limit rises until the call passes, so that its allocations fail one after another."""
    problem = make_problem((600, 900), "cuda", batch=4, heads=(16, 8), sizes=(128, 128))
    attend, total = ENTRIES[entry].attend, torch.cuda.get_device_properties("cuda").total_memory

    def run():
        return problem.differentiate(attend) if ENTRIES[entry].is_differentiable else attend(*problem.inputs)

    results, failures = None, 0
    # No other test leaves free blocks on a stream of this priority.
    with on_a_new_stream(priority=-1):
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        while results is None:
            torch.cuda.set_per_process_memory_fraction((reserved + (failures << 24)) / total)
            try:
                results = run()
            except torch.OutOfMemoryError:
                failures += 1
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0)
    assert failures
    problem.check(problem.expected()._replace(**dict(zip(("out", "lse", "dq", "dk", "dv"), results, strict=False))))


@pytest.mark.parametrize("tokens", [1, 16], ids=["narrow", "wide"])
def test_a_million_keys(tokens):
    usual, large = (make_batch([(tokens, keys)], "cuda", heads=(4, 1)) for keys in (100_000, 1_000_000))
    plan = large.plan()
    large.check(*large.attend(plan))
    assert keys_in(atoms_of(plan)) == 1_000_000
    assert plan.workspace.nbytes <= 10 * usual.plan().workspace.nbytes


def test_ten_thousand_requests():
    requests = [(1 + i % 3, 20 + 7 * i % 100) for i in range(10_000)]
    usual, large = (make_batch(requests[:count], "cuda") for count in (1000, 10_000))
    plan = large.plan()
    out, lse = large.attend(plan)
    assert out.isfinite().all() and lse.isfinite().all()
    assert keys_in(atoms_of(plan)) == 2 * sum(keys for _, keys in requests)
    assert plan.workspace.nbytes <= 10 * usual.plan().workspace.nbytes

    # The oracle takes one request at a time, so it gets a sample.
    sampled = torch.arange(len(requests), device="cuda") % 101 == 0
    rows = sampled.repeat_interleave(large.cu_seqlens_q.diff())
    replace(large, kv_lens=large.kv_lens * sampled).check(out * rows[:, None, None], lse.where(rows, -torch.inf))


def test_backward_over_thousands_of_short_sequences_pads_none_of_them():
    problem = make_problem((3, 3), "cuda", batch=12_500, heads=(4, 4), sizes=(128, 128))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = problem.differentiate(ENTRIES["packed"].attend)
    # Rows padded to a tile would take over 40 times as much for each tensor.
    assert torch.cuda.max_memory_allocated() - before < 30 * problem.q.nbytes
    problem.check(results)
