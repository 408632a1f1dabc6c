"""Boolean and float masks, forward and backward."""

import itertools
import math

import pytest
import torch
from accuracy import assert_accurate, assert_same_bits
from problems import make_problem
from torch._subclasses import FakeTensorMode
from variants import DENSE, as_bias, blocks, cases, check, gradients_of, score_shape

import atomattn
from atomattn import masks

pytestmark = pytest.mark.usefixtures("small_tiles")

# Each takes the rows' positions, the keys and their number, and a number in [0, 1) for each sequence.
PATTERNS = {
    "all": lambda p, j, n, x: j >= 0,
    "none": lambda p, j, n, x: j < 0,
    "causal": lambda p, j, n, x: j <= p,
    "left-padding": lambda p, j, n, x: j >= x * n,
    "right-padding": lambda p, j, n, x: j <= x * n,
    "documents": lambda p, j, n, x: (j / n * 3 + x).floor() == (p / n * 3 + x).floor(),
    "first-and-recent": lambda p, j, n, x: (j < 4) | ((p - j).abs() < n // 8),
    "one-key": lambda p, j, n, x: j == p * 37 % n,
    "masked-rows": lambda p, j, n, x: (p % 5 > 0) & (j * 7 % 3 > 0),
    "corner": lambda p, j, n, x: (p == n - 1) & (j == n - 1),
}
FORMS = {
    "bool": lambda mask, dtype: mask,
    "zeros": lambda mask, dtype: as_bias(mask, dtype),
    "bias": lambda mask, dtype: as_bias(mask, dtype, spread=2),
    "float32": lambda mask, dtype: as_bias(mask, torch.float32, spread=2),
}


def pattern(name, problem):
    batch, _, rows, keys = score_shape(problem)
    positions, shares = torch.arange(keys - rows, keys)[:, None], torch.linspace(0.3, 0.8, batch).view(-1, 1, 1, 1)
    mask = PATTERNS[name](positions, torch.arange(keys), keys, shares)
    return mask.expand(batch, 1, rows, keys).contiguous().to(problem.q.device)


def block_mask(problem):
    return blocks(score_shape(problem), problem.q.device)


@cases(*DENSE, every_kernel=True)
@pytest.mark.parametrize("form", FORMS)
def test_a_mask_for_each_head(case, form):
    problem = case.problem(with_grad_lse=True)
    check(problem, mask=FORMS[form](block_mask(problem), case.dtype))


@cases(*DENSE, every_kernel=True)
def test_a_mask_for_all_heads(case):
    problem = case.problem()
    check(problem, mask=block_mask(problem)[:, :1], deterministic=True)


@cases("dense", "long", "waves", "few")
@pytest.mark.parametrize("form", ["bool", "zeros"])
@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(case, name, form):
    problem = case.problem()
    check(problem, mask=FORMS[form](pattern(name, problem), case.dtype))


@cases(*DENSE)
@pytest.mark.parametrize(
    "band",
    [{"causal": True}, {"causal": True, "causal_offset": 3}, {"window": (201, 17)}, {"window": (9, 0)}, {"chunk": 27}],
    ids=["causal", "offset", "window", "narrow-window", "chunk"],
)
@pytest.mark.parametrize("form", ["bool", "bias"])
def test_with_a_band(case, band, form):
    problem = case.problem(**band)
    check(problem, mask=FORMS[form](block_mask(problem), case.dtype))


@cases("dense", "few")
@pytest.mark.parametrize("form", ["bool", "bias"])
@pytest.mark.parametrize("dims", ["".join(dims) for dims in itertools.product("B1", "H1", "Q1", "K1")])
def test_broadcasting(case, dims, form):
    problem = case.problem()
    shape = [1 if dim == "1" else size for dim, size in zip(dims, score_shape(problem), strict=True)]
    mask = FORMS[form](torch.rand(shape, device=case.device) < 0.7, case.dtype)
    check(problem, mask=mask)
    expected = problem.run(deterministic=True)
    fewest_dims = mask.reshape(shape[len(dims) - len(dims.lstrip("1")) :])
    for same in (mask.expand(score_shape(problem)), fewest_dims):
        assert_same_bits(problem.run(mask=same, deterministic=True), expected)


@cases("dense", "few")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x.mT.contiguous().mT, id="transposed"),
        pytest.param(lambda x: x.transpose(0, 2).contiguous().transpose(0, 2), id="rows-outermost"),
        pytest.param(lambda x: torch.cat([x[..., :3], x, x], -1)[..., 3 : 3 + x.shape[-1]], id="sliced"),
        pytest.param(lambda x: torch.cat([x, x[..., : -x.shape[-1] % 16]], -1)[..., : x.shape[-1]], id="aligned-rows"),
        pytest.param(lambda x: x.repeat_interleave(2, -1)[..., ::2], id="strided"),
    ],
)
def test_views(case, form, view):
    problem = case.problem()
    check(problem, mask=view(FORMS[form](block_mask(problem), case.dtype)))


def test_an_expanded_mask_stays_small_when_it_is_converted(device):
    expanded = torch.zeros(2, 1, 1, 9, dtype=torch.float64, device=device).expand(2, 4, 7, 9)
    assert masks.compact(expanded, torch.bfloat16).shape == (2, 1, 1, 9)
    assert atomattn.pack_mask(expanded).mask.shape == (2, 1, 1, 9)


@cases("dense", "long", "decode")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=["half", "brain", "single"])
@pytest.mark.parametrize("name", ["left-padding", "one-key"])
def test_the_least_finite_value_as_a_bias(case, dtype, name):
    problem = case.problem()
    check(problem, mask=as_bias(pattern(name, problem), dtype, torch.finfo(dtype).min))


@cases("dense", "long", "decode")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=["brain", "single", "double"])
def test_a_finite_bias_hides_no_row(case, dtype):
    """It drowns the scores, so all keys weigh the same, in backward too."""
    problem = case.problem()
    mask = torch.full(score_shape(problem)[2:], torch.finfo(dtype).min, dtype=dtype, device=case.device)
    found = problem.run(mask=mask)
    plain, exact = (x.differentiate(x.reference, scale=0.0) for x in (problem, problem.to(torch.float64)))
    assert_accurate(found.out, plain.out, exact.out)
    # The LSE holds the number of keys to within its own rounding.
    assert (found.dv - exact.dv).norm() < 2**-6 * exact.dv.norm()
    assert found.lse.isfinite().all() and (found.lse < torch.finfo(torch.float16).min).all()


@cases("dense", "long", "few")
@pytest.mark.parametrize("step", [-200.0, 25.0, 300.0])
def test_a_bias_that_jumps_between_tiles(case, step):
    problem = case.problem()
    keys = problem.k.shape[2]
    check(problem, mask=(torch.arange(keys, device=case.device) * 3 // keys * step))


@cases("dense", "long", "few")
@pytest.mark.parametrize("form", FORMS)
def test_a_hidden_key_may_hold_nan(case, form):
    problem = case.problem()
    mask = block_mask(problem)
    mask[..., 1::11] = False
    problem.options["mask"] = FORMS[form](mask, case.dtype)
    expected = problem.run()
    problem.k[:, :, 1::11] = math.nan
    out, lse = problem.attend(*problem.inputs)
    problem.k.nan_to_num_()
    problem.check(problem.run()._replace(out=out, lse=lse))
    assert torch.equal(lse.isneginf(), expected.lse.isneginf())


@cases("dense", "few")
@pytest.mark.parametrize("form", FORMS)
def test_a_packed_mask_is_a_copy_that_gives_the_same_bits(case, form):
    problem = case.problem(causal=True)
    mask = FORMS[form](block_mask(problem)[:, :1], case.dtype).expand(score_shape(problem))
    expected, packed = problem.run(mask=mask, deterministic=True), atomattn.pack_mask(mask)
    mask[:, 0].zero_()
    assert_same_bits(problem.run(mask=packed, deterministic=True), expected)
    assert_same_bits(problem.backward(*expected[:2], mask=packed, deterministic=True), expected[2:])


@cases("dense")
@pytest.mark.parametrize("prepare", [lambda x: x, atomattn.pack_mask], ids=["plain", "packed"])
def test_an_expanded_mask_may_be_offloaded(case, prepare):
    """It comes back from the CPU filled out."""
    problem = case.problem()
    mask = problem.options["mask"] = pattern("right-padding", problem)[:, :, :1].expand(score_shape(problem))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().cpu().clone(), lambda x: x.to(case.device)):
        results = problem.run(mask=prepare(mask))
    problem.check(results)


def test_no_packing_is_kept_beside_an_expanded_mask():
    with FakeTensorMode():
        padding = torch.empty(2, 1, 1, 9, dtype=torch.bool, device="cuda")
        assert masks.pack(padding, None) is not None
        assert masks.pack(torch.empty_strided((2, 4, 7, 9), (9, 0, 0, 1), device="cuda"), None) is None


@cases("dense")
def test_nothing_is_remembered_between_calls(case):
    problem = case.problem()
    mask = block_mask(problem)
    check(problem, mask=mask)
    mask.logical_not_()
    with torch.no_grad():
        out, lse = problem.attend(*problem.inputs)
    problem.check(problem.run()._replace(out=out, lse=lse))


@cases("dense", "few")
@pytest.mark.parametrize("dims", ["BHQK", "1HQK", "B11K", "11QK"])
def test_gradient_of_a_float_mask(case, dims):
    problem = case.problem(causal=True, softcap=2.0, with_grad_lse=True)
    shape = [1 if dim == "1" else size for dim, size in zip(dims, score_shape(problem), strict=True)]
    mask = problem.options["mask"] = as_bias(blocks(shape, case.device), case.dtype, spread=1)
    found, plain, exact = gradients_of("mask", problem)
    assert not found[0, mask.isneginf()].any()
    assert_accurate(*(x.flatten(-2) for x in (found, plain, exact)))


@pytest.mark.parametrize("shape", [(), (29,), (27, 1), (4, 27, 29)], ids=str)
@pytest.mark.parametrize("prepare", [lambda x: x, atomattn.pack_mask], ids=["plain", "packed"])
def test_gradient_of_an_expanded_mask_and_of_its_source(shape, prepare):
    dropout = {"dropout_p": 0.2, "dropout_seed": torch.tensor([3])}
    problem = make_problem((27, 29), "cpu", dtype=torch.float64, sizes=(8, 8), with_grad_lse=True, **dropout)

    def gradients(attend, prepare, expand):
        source = torch.linspace(-1, 1, math.prod(shape), dtype=torch.float64).view(shape).requires_grad_()
        mask = source.expand(score_shape(problem)) if expand else source
        results = attend(*problem.inputs, mask=prepare(mask))
        return torch.autograd.grad(results, (source, mask), (problem.grad_out, problem.grad_lse))

    for expand in (False, True):
        expected = gradients(problem.reference, lambda x: x, expand)
        torch.testing.assert_close(gradients(problem.attend, prepare, expand), expected)


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)], ids=str)
def test_no_rows_or_no_keys(device, lengths):
    problem = make_problem(lengths, device, sizes=(128, 128))
    mask = torch.zeros(lengths, device=device, requires_grad=True)
    check(problem, mask=mask.detach())
    assert torch.autograd.grad(problem.attend(*problem.inputs, mask=mask)[0].sum(), mask)[0].shape == lengths


@pytest.mark.cuda
def test_a_mask_of_over_2_to_the_32_entries():
    length = 66_000
    problem = make_problem((length, length), "cuda", batch=1, heads=(1, 1), sizes=(128, 128))
    last = make_problem((200, length), "cuda", batch=1, heads=(1, 1), sizes=(128, 128))
    last.q, last.k, last.v, last.grad_out = problem.q[:, :, -200:], problem.k, problem.v, problem.grad_out[:, :, -200:]
    mask = torch.zeros(length, length, dtype=torch.bool, device="cuda")
    last.options["mask"] = mask[-200:] = blocks((200, length), "cuda")
    out, lse, dq, dk, dv = problem.run(mask=mask)
    last.check((out[:, :, -200:], lse[:, :, -200:], dq[:, :, -200:], dk, dv))
    assert not out[:, :, :-200].any()
