"""The plain [B, H, N, D] interface."""

import math

import pytest
import torch
from problems import Results, make_problem

from atomattn.compat import bhsd


def assert_true_statistics(problem, sums, tops, scale):
    scores = problem.q.double() @ problem.k.double().mT * scale
    assert sums.dtype == tops.dtype == torch.float32
    torch.testing.assert_close(tops.double(), scores.amax(-1), rtol=1e-5, atol=1e-6)
    # L comes from the difference of two float32 numbers of the size of M.
    limit = 1e-5 + 1e-6 * scores.abs().max().item()
    torch.testing.assert_close(
        sums.double(), (scores - scores.amax(-1, keepdim=True)).exp().sum(-1), rtol=limit, atol=0
    )


@pytest.mark.parametrize(
    ("given", "scale"), [({}, 1 / 8), ({"scale": 0.0}, 1 / 8), ({"scale": -0.3}, 1 / 8), ({"scale": 0.3}, 0.3)]
)
def test_forward_backward_and_autograd(device, dtype, given, scale):
    problem = make_problem((150, 150), device, dtype=dtype, heads=(2, 2), scale=scale)
    out, sums, tops = bhsd.flash_attention_fwd(*problem.inputs, **given)
    assert_true_statistics(problem, sums, tops, scale)
    lse = tops + sums.log()
    problem.check(
        Results(out, lse, *bhsd.flash_attention_bwd(*problem.inputs, out, problem.grad_out, sums, tops, **given))
    )
    problem.check(problem.differentiate(lambda *inputs: (bhsd.flash_attention(*inputs, **given), lse)))


@pytest.mark.parametrize("lengths", [(1, 1), (5, 3000), (140, 700)], ids=str)
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda q, k: (q, k), id="random"),
        pytest.param(lambda q, k: (q, k[:, :, :1].expand_as(k)), id="all-tied"),
        pytest.param(lambda q, k: (q, k[:, :, torch.arange(k.shape[2]) % 7]), id="some-tied"),
        pytest.param(lambda q, k: (0 * q, k), id="zero"),
        pytest.param(lambda q, k: (q / 1024, k / 16), id="tiny"),
        pytest.param(lambda q, k: (q.abs(), -k.abs()), id="negative"),
        pytest.param(lambda q, k: (16 * q.abs(), 16 * k.abs()), id="large"),
    ],
)
def test_statistics(device, lengths, change):
    problem = make_problem(lengths, device, heads=(2, 2), sizes=(128, 128))
    problem.q, problem.k = change(problem.q, problem.k)
    _, sums, tops = bhsd.flash_attention_fwd(*problem.inputs)
    assert_true_statistics(problem, sums, tops, 128**-0.5)


def test_rows_without_keys(device):
    problem = make_problem((5, 0), device)
    out, sums, tops = bhsd.flash_attention_fwd(*problem.inputs)
    assert not sums.any()
    problem.check(Results(out, tops, *bhsd.flash_attention_bwd(*problem.inputs, out, problem.grad_out, sums, tops)))


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize(
    "given",
    [{}, {"is_causal": True}, {"is_causal": True, "causal_offset": 9, "scale": -0.2}],
    ids=["plain", "causal", "offset"],
)
def test_gqa_prefill(device, masked, given):
    mask = torch.rand(2, 40, 70, device=device) < 0.5 if masked else None
    options = {
        "causal": "is_causal" in given,
        "causal_offset": given.get("causal_offset", 0),
        "scale": given.get("scale"),
    }
    problem = make_problem((40, 70), device, sizes=(128, 128), mask=mask[:, None] if masked else None, **options)
    lse = problem.run().lse
    problem.check(problem.differentiate(lambda *inputs: (bhsd.gqa_prefill_attn(*inputs, mask, **given), lse)))


def test_bad_arguments(device):
    problem = make_problem((5, 5), device)
    out, sums, tops = bhsd.flash_attention_fwd(*problem.inputs)
    with pytest.raises(ValueError, match="scale must be finite"):
        bhsd.flash_attention(*problem.inputs, math.nan)
    with pytest.raises(ValueError, match="L and M must"):
        bhsd.flash_attention_bwd(*problem.inputs, out, problem.grad_out, sums[:1], tops)
    with pytest.raises(ValueError, match=r"mask must have the shape \[B, Sq, Sk\]"):
        bhsd.gqa_prefill_attn(*problem.inputs, torch.ones(5, 5, dtype=torch.bool, device=device))
    with pytest.raises(TypeError, match="mask must have the dtype bool"):
        bhsd.gqa_prefill_attn(*problem.inputs, torch.ones(2, 5, 5, device=device))
