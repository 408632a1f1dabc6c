"""The accuracy rule passes an ideal kernel and catches the small faults that real ones have."""

import math
from dataclasses import replace

import pytest
import torch
from batches import make_batch
from problems import Results, make_problem

from atomattn import reference


@pytest.fixture
def batch(dtype):
    return make_batch([(30, 30), (1, 1000)], "cpu", dtype=dtype, head_dim=64, tokens=32)


def ideal_result(batch, **options):
    inputs = (x.double() for x in batch.tensors)
    out, lse = reference.paged_attention(*inputs, *batch.metadata, return_lse=True, **options)
    return out.to(batch.q.dtype), lse.float()


def test_passes_the_rounded_oracle(batch):
    batch.check(*ideal_result(batch))


def test_catches_a_page_lost_from_one_long_row(batch):
    with pytest.raises(AssertionError, match="far off"):
        batch.check(ideal_result(batch, window=(983, 0))[0])


def test_catches_a_small_bias_in_every_row(batch):
    out, _ = ideal_result(batch)
    with pytest.raises(AssertionError, match="mean error"):
        batch.check(out * (1 + 2 * torch.finfo(out.dtype).eps))


@pytest.mark.parametrize(("value", "complaint"), [(math.nan, "not finite"), (1e-4, "should be zero")])
def test_catches_an_unwritten_padding_row(batch, value, complaint):
    out, _ = ideal_result(batch)
    out[31, 3, 5] = value
    with pytest.raises(AssertionError, match=complaint):
        batch.check(out)


@pytest.mark.parametrize(("token", "shift"), [(30, 0.05), (30, math.nan), (31, math.inf)])
def test_catches_one_wrong_lse(batch, token, shift):
    out, lse = ideal_result(batch)
    lse[2, token] += shift
    with pytest.raises(AssertionError, match="LSE"):
        batch.check(out, lse)


@pytest.fixture
def problem(dtype):
    return make_problem((200, 200), "cpu", dtype=dtype, batch=1, causal=True)


def ideal_results(problem):
    exact = problem.to(torch.float64).expected()
    return Results(*(x.to(problem.q.dtype) for x in exact))._replace(lse=exact.lse.float())


def test_passes_a_rounding_error_in_a_gradient_that_cancels(problem):
    results = ideal_results(problem)
    assert not results.dq[:, :, 0].any()
    results.dq[:, :, 0] = torch.finfo(problem.q.dtype).eps / 4
    problem.check(results)


@pytest.mark.parametrize("row", [1, 100, 199])
@pytest.mark.parametrize("name", ["dq", "dk", "dv"])
def test_catches_one_wrong_row_of_a_gradient(problem, name, row):
    results = ideal_results(problem)
    # A row of two terms can cancel in some heads, and scaling it there adds less error than rounding does.
    heads = getattr(results, name)[0, :, row]
    heads[heads.float().norm(dim=-1).argmax()] *= 1.25
    with pytest.raises(AssertionError, match=f"{name}.*far off"):
        problem.check(results)


def test_catches_a_query_lost_from_the_gradients_of_keys(problem):
    grad_out = problem.grad_out.clone()
    grad_out[0, 2, 128] = 0
    with pytest.raises(AssertionError, match=r"dk.*far off"):
        problem.check(ideal_results(problem)._replace(dk=ideal_results(replace(problem, grad_out=grad_out)).dk))
