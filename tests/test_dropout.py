"""Dropout. The oracle is given the same seed, so one wrong draw makes a row far off."""

import itertools

import pytest
import torch
from accuracy import assert_same_bits
from problems import Results
from torch.utils.checkpoint import checkpoint
from variants import DENSE, PACKED, cases, check, seed

from atomattn import dropout

pytestmark = pytest.mark.usefixtures("small_tiles")


def draw_with_python_ints(seed, row, key):
    a, b = row ^ seed % 2**32, (key // 16 * 4 + key % 8 // 2) ^ (seed % 2**64 >> 32)
    for step in range(1, 8):
        high, low = divmod(a * 0xD256D193, 2**32)
        a, b = high ^ b ^ step * 0x9E3779B9 % 2**32, low
    return divmod(b if key & 8 else a, 2**16)[1 - key % 2]


@pytest.mark.parametrize("number", [0, -1, 2**63 - 1, -0x123456789ABCDEF])
def test_draws_survive_torchs_signed_arithmetic(device, number):
    rows, keys = [0, 1, 77, 2**30 - 1], [*range(40), 2**30 - 1]
    expected = [[draw_with_python_ints(number, row, key) >= 2**15 for key in keys] for row in rows]
    seed, rows, keys = (torch.tensor(x, device=device) for x in ([number], rows, keys))
    assert dropout.kept(seed, 0.5, rows[:, None], keys).tolist() == expected


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_draws_have_the_right_rate_and_are_independent(p):
    grid = torch.arange(512)
    first, second = (dropout.kept(seed("cpu"), p, grid[:, None], grid).double() for _ in range(2))
    first, second = ((x - (1 - p)) / (p * (1 - p)) ** 0.5 for x in (first, second))
    neighbours = [first.roll(step, dim) for step, dim in itertools.product([1, 2, 8, 9, 16], [0, 1])]
    for product in (first, *(first * other for other in (second, *neighbours))):
        assert product.mean().abs() < 4.5 / len(grid)


@cases(*DENSE, *PACKED, every_kernel=True)
def test_accuracy(case):
    problem = case.problem(causal=case.kind in ("tall", "waves", "packed"), with_grad_lse=True)
    check(problem, dropout_p=0.3, dropout_seed=seed(case.device))


@cases("dense", "long", "few", "packed")
@pytest.mark.parametrize(
    "band", [{"window": (203, 5)}, {"window": (6, 3)}, {"chunk": 21}], ids=["wide", "thin", "chunk"]
)
@pytest.mark.parametrize("deterministic", [False, True], ids=["fast", "deterministic"])
def test_keys_that_start_anywhere(case, band, deterministic):
    check(case.problem(**band), dropout_p=0.3, dropout_seed=seed(case.device), deterministic=deterministic)


@cases("dense")
@pytest.mark.parametrize("p", [0.0, 1e-3, 0.75])
def test_rates(case, p):
    check(case.problem(), dropout_p=p, dropout_seed=seed(case.device))


@cases("dense", "packed")
def test_follows_torchs_generator(case):
    problem = case.problem(dropout_p=0.3, deterministic=True)
    torch.manual_seed(1)
    first, second = problem.run(), problem.run()
    torch.manual_seed(1)
    assert_same_bits(problem.run(), first)
    assert not torch.equal(first.out, second.out)
    assert_same_bits(first.lse, second.lse)


@cases("dense", "packed")
def test_backward_alone_takes_the_seed(case):
    problem = case.problem(dropout_p=0.3, dropout_seed=seed(case.device), deterministic=True)
    expected = problem.run()
    assert_same_bits(problem.backward(*expected[:2]), expected[2:])


@cases("dense")
@pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
def test_checkpointing(case, reentrant):
    problem = case.problem(dropout_p=0.3, deterministic=True)
    leaves = [x.clone().requires_grad_() for x in problem.inputs]
    torch.manual_seed(1)
    out, lse = checkpoint(problem.attend, *leaves, use_reentrant=reentrant)
    out.backward(problem.grad_out)
    torch.manual_seed(1)
    assert_same_bits(Results(out, lse, *(x.grad for x in leaves)), problem.run())


@cases("dense")
def test_a_compiled_call_draws_anew_and_backward_draws_the_same(case):
    problem = case.problem(dropout_p=0.3)
    attend = torch.compile(problem.attend, fullgraph=True, backend="aot_eager")
    first, second = (problem.differentiate(attend) for _ in range(2))
    assert not torch.equal(first.out, second.out)
    # The output is linear in v, so these agree only if both passes dropped the same weights.
    by_rows, by_keys = (
        (second.out.double() * problem.grad_out).sum((2, 3)),
        (second.dv.double() * problem.v).sum((2, 3)),
    )
    torch.testing.assert_close(by_rows.view(2, 2, 2).sum(-1), by_keys, rtol=0, atol=0.02 * by_rows.abs().max().item())
