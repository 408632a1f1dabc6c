"""`profile` and `estimate_memory`."""

import pytest
import torch
from batches import make_batch
from problems import make_problem

import atomattn
from atomattn import Config

# On a GPU, the dtype chooses the backend.
BACKENDS = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])


def flops(call):
    return call.tflops * call.milliseconds * 1e9


@BACKENDS
def test_profile_reports_each_call_inside_it(device, dtype):
    dense = make_problem((300, 300), device, dtype=dtype, sizes=(128, 128), causal=True)
    packed = make_problem([(3, 10), (5, 7)], device, dtype=dtype, sizes=(128, 128))
    paged = make_batch([(1, 90), (1, 30)], device, dtype=dtype)
    dense.differentiate()
    with atomattn.profile() as stats:
        results = dense.differentiate()
        packed.attend(*packed.inputs)
        paged.attend()
    dense.differentiate()

    forward, backward, _, decode = calls = stats.calls
    assert [call.kind for call in calls] == ["forward", "backward", "forward", "paged"]
    assert {call.backend for call in calls} == {atomattn.select_backend(*dense.inputs).backend}
    causal_pairs = 2 * 4 * 300 * 301 // 2
    expected = [512 * causal_pairs, 1280 * causal_pairs, 512 * 4 * 65, 512 * 8 * 120]
    assert list(map(flops, calls)) == pytest.approx(expected)
    traffic = 512 * dtype.itemsize * 120 + 2 * paged.q.nbytes + 64
    assert decode.gigabytes_per_second * decode.milliseconds * 1e6 == pytest.approx(traffic)
    assert forward.memory >= results.out.nbytes and backward.memory >= sum(x.nbytes for x in results[2:])
    assert stats.backward_milliseconds == backward.milliseconds and len(str(stats).splitlines()) == 5
    if device.type == "cuda":
        assert all("atomattn" in call.kernel and call.shared_memory > 0 and 0 < call.occupancy <= 1 for call in calls)


def test_profile_does_not_nest():
    with atomattn.profile(), pytest.raises(RuntimeError, match="already running"), atomattn.profile():
        pass


def test_our_memory_is_linear_and_plain_attentions_is_not(device):
    short, long = (atomattn.estimate_memory(1, 8, length, 64, device=device) for length in (2**15, 2**17))
    assert long.ours <= 4 * short.ours and long.plain > 15 * short.plain


def peak_memory(attend, problem, config):
    inputs = [x.detach().requires_grad_(config.differentiable) for x in problem.inputs]
    kept = []  # or autograd's thread would free the first run's gradients during the second
    for _ in range(2):  # the first run leaves cuBLAS its workspaces
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        if config.differentiable:
            kept.append(torch.autograd.grad(attend(*inputs), inputs, problem.grad_out))
        else:
            attend(*inputs)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.cuda
@pytest.mark.parametrize("lengths", [(4096, 4096), (16, 8192)], ids=["square", "split"])
@BACKENDS
@pytest.mark.parametrize("config", [Config(), Config(differentiable=False)], ids=["training", "inference"])
def test_estimates_agree_with_measurements(config, dtype, lengths):
    problem = make_problem(lengths, "cuda", dtype=dtype, heads=(4, 4), sizes=(128, 128))
    estimate = atomattn.estimate_memory(2, 4, lengths[0], 128, kv_length=lengths[1], dtype=dtype, config=config)
    assert estimate.ours == pytest.approx(peak_memory(atomattn.Attention(config), problem, config), rel=0.02)
    plain = peak_memory(lambda q, k, v: (q @ k.mT * 0.125).softmax(-1) @ v, problem, config)
    assert estimate.plain == pytest.approx(plain, rel=0.1)
