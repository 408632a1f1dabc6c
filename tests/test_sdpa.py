"""Our `scaled_dot_product_attention`, and torch's own calls once they are routed here."""

import contextlib

import pytest
import torch
from accuracy import assert_accurate, assert_same_bits
from batches import make_batch
from launches import counted_launches
from problems import Results, make_problem
from torch.nn import functional
from torch.nn.attention import SDPBackend, bias, sdpa_kernel, varlen

import atomattn
from atomattn.compat.sdpa import scaled_dot_product_attention
from atomattn.integrations.torch import register

aten = torch.ops.aten


@pytest.fixture(params=["compat", "routed"])
def sdpa(request, device):
    def call(*arguments, **options):
        routed = request.param == "routed"
        with register(device.type) if routed else contextlib.nullcontext(), counted_launches() as counts:
            out = (functional.scaled_dot_product_attention if routed else scaled_dot_product_attention)(
                *arguments, **options
            )
        assert counts == {"forward": 1}
        return out

    return call


@pytest.fixture
def routed(device):
    with register(device.type), counted_launches() as counts:
        yield counts


def plain_sdpa(q, k, v, mask=None, *, is_causal=False, enable_gqa=False, scale=None):
    """torch's meaning, computed in the inputs' dtype."""
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(q.dtype)
    return scores.softmax(-1) @ v


CASES = {
    "plain": ((2, 4), (2, 4), (2, 4), None, {}),
    "causal": ((2, 4), (2, 4), (2, 4), None, {"is_causal": True, "scale": 0.2}),
    "gqa": ((2, 4), (2, 2), (2, 2), None, {"enable_gqa": True}),
    "gqa-unequal": ((2, 6), (2, 2), (2, 3), None, {"enable_gqa": True}),
    "two-dimensions": ((), (), (), (), {}),
    "three-dimensions": ((3,), (3,), (3,), (3,), {}),
    "five-dimensions": ((2, 3, 2), (2, 1, 2), (3, 2), (3, 1), {}),
    "broadcast": ((2, 1), (1, 4), (2, 1), (2, 1), {}),
    "one-kv-head": ((2, 4), (2, 1), (2, 1), (4,), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_shapes_mean_what_they_do_in_torch(device, sdpa, case):
    *leading, mask_shape, options = CASES[case]
    q, k, v = (torch.randn(*x, n, 32, device=device).bfloat16() for x, n in zip(leading, (21, 40, 40), strict=True))
    mask = None if mask_shape is None else torch.rand(*mask_shape, 21, 40, device=device) < 0.7
    with sdpa_kernel(SDPBackend.MATH):
        exact = functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, **options)
    assert_accurate(sdpa(q, k, v, mask, **options), plain_sdpa(q, k, v, mask, **options), exact)


@pytest.mark.parametrize("kind", ["causal", "float-mask", "upper-left", "lower-right"])
def test_gradients(device, kind):
    mask = torch.randn(2, 1, 30, 50, device=device).bfloat16()
    given, meant = {
        "causal": ({"is_causal": True}, {"causal": True, "causal_offset": 0}),
        "float-mask": ({"attn_mask": mask}, {"mask": mask}),
        "upper-left": ({"attn_mask": bias.causal_upper_left(30, 50)}, {"causal": True, "causal_offset": 0}),
        "lower-right": ({"attn_mask": bias.causal_lower_right(30, 50)}, {"causal": True}),
    }[kind]
    problem = make_problem((30, 50), device, heads=(2, 2), **meant)
    lse = problem.attend(*problem.inputs)[1]
    problem.check(problem.differentiate(lambda *inputs: (scaled_dot_product_attention(*inputs, **given), lse)))
    with register(device.type), counted_launches() as counts:
        results = problem.differentiate(
            lambda *inputs: (functional.scaled_dot_product_attention(*inputs, **given), lse)
        )
    problem.check(results)
    assert counts == {"forward": 1, "backward": 1}


def test_a_repeated_call_follows_its_options(device):
    q, scale = torch.randn(1, 2, 9, 32, device=device).bfloat16(), torch.tensor(0.0)
    for value, is_causal in [(0.5, True), (0.25, True), (0.25, False), (0.5, True)]:
        expected = atomattn.attention(q, q, q, causal=is_causal, scale=value, return_lse=True)[0]
        for given in (value, scale.fill_(value)):
            assert torch.equal(scaled_dot_product_attention(q, q, q, is_causal=is_causal, scale=given), expected)


@pytest.mark.parametrize(
    ("dtype", "size", "dropout_p"), [(torch.float64, 32, 0.0), (torch.float32, 576, 0.0), (torch.float32, 32, 1.0)]
)
def test_what_has_no_kernel_works_as_in_torch(device, sdpa, dtype, size, dropout_p):
    inputs = [torch.randn(2, 2, 9, size, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]
    with sdpa_kernel(SDPBackend.MATH):
        expected = functional.scaled_dot_product_attention(*inputs, None, dropout_p, True)
    results = [
        (out, torch.autograd.grad(out.sum(), inputs)) for out in (sdpa(*inputs, None, dropout_p, True), expected)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("leading", [(5,), (1, 5)], ids=str)
def test_any_number_of_heads(device, sdpa, monkeypatch, leading):
    monkeypatch.setattr("atomattn.compat.sdpa.MAX_HEADS", 4)
    monkeypatch.setattr("atomattn.checks.MAX_HEADS", 4)
    q, mask = (torch.randn(*leading, *shape, device=device).bfloat16() for shape in [(9, 32), (1, 9)])
    expected = scaled_dot_product_attention(*[q.view(5, 1, 9, 32)] * 3, mask.view(5, 1, 1, 9))
    assert torch.equal(sdpa(q, q, q, mask), expected.view(q.shape))


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize(
    ("leading", "rows", "keys", "size_v"),
    [((2, 0), 4, 5, 8), ((0, 3), 4, 5, 8), ((0,), 4, 5, 8), ((2, 3), 0, 5, 8), ((2, 3), 4, 0, 8), ((2, 3), 4, 5, 0)],
    ids=str,
)
def test_empty_inputs_give_zeros_as_in_torch(device, is_routed, leading, rows, keys, size_v):
    shapes = (rows, 16), (keys, 16), (keys, size_v), (rows, keys)
    inputs = [torch.randn(*leading, *shape, device=device).bfloat16().requires_grad_() for shape in shapes]
    with register(device.type) if is_routed else contextlib.nullcontext():
        out = (functional.scaled_dot_product_attention if is_routed else scaled_dot_product_attention)(*inputs)
    expected = [inputs[0].new_zeros(*leading, rows, size_v), *map(torch.zeros_like, inputs)]
    assert_same_bits([out, *torch.autograd.grad(out.sum(), inputs)], expected)


@pytest.mark.parametrize(
    ("shapes", "fault"),
    [
        ([(2, 3, 4, 8), (2, 3, 5, 8), (2, 3, 0, 8)], "v must have length"),
        ([(2, 3, 0, 8), (2, 3, 5, 16), (2, 3, 5, 8)], "k must have head size"),
        ([(2, 3, 4, 8), (2, 3, 5, 8), (2, 3, 6, 0)], "v must have length"),
        ([(2, 0, 4, 8), (2, 0, 5, 16), (2, 0, 5, 8)], "k must have head size"),
    ],
    ids=str,
)
def test_empty_inputs_are_checked_too(device, shapes, fault):
    with pytest.raises(ValueError, match=fault):
        scaled_dot_product_attention(*(torch.randn(shape, device=device).bfloat16() for shape in shapes))


def test_heads_that_do_not_fit_are_refused(device, sdpa):
    q, k = (torch.randn(1, heads, 8, 32, device=device).bfloat16() for heads in (4, 2))
    with pytest.raises(ValueError, match="without enable_gqa"):
        sdpa(q, k, k)


def test_removing_the_registration_restores_torch(device):
    q = torch.randn(1, 2, 8, 32, device=device).bfloat16()
    registration = register(device.type)
    assert register(device.type) is registration
    with counted_launches() as counts:
        functional.scaled_dot_product_attention(q, q, q)
        with torch.inference_mode():
            functional.scaled_dot_product_attention(q, q, q)
        registration.remove()
        functional.scaled_dot_product_attention(q, q, q)
    assert counts == {"forward": 2}


def test_torch_modules_are_routed(device):
    layer = torch.nn.MultiheadAttention(64, 2, batch_first=True, device=device)
    x = torch.randn(2, 9, 64, device=device)
    options = {"key_padding_mask": torch.arange(9, device=device) >= torch.tensor([[9], [5]], device=device)}
    expected = layer(x, x, x, need_weights=True, **options)[0]
    with register(device.type), counted_launches() as counts:
        torch.testing.assert_close(layer(x, x, x, need_weights=False, **options)[0], expected)
    assert counts == {"forward": 1}


def test_compiled_code_is_routed(device, routed):
    problem = make_problem((30, 30), device, causal=True)
    lse = problem.reference(*problem.inputs)[1]
    compiled = torch.compile(functional.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    problem.check(problem.differentiate(lambda *inputs: (compiled(*inputs, is_causal=True, enable_gqa=True), lse)))
    assert routed == {"forward": 1, "backward": 1}


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (5, 2)], ids=str)
def test_varlen_attn(device, routed, window):
    problem = make_problem([(1, 20), (30, 30), (0, 0), (9, 41)], device, heads=(2, 2), window=window)
    options = {"window_size": window, "return_aux": varlen.AuxRequest(lse=True)}
    problem.check(
        problem.differentiate(lambda *x: varlen.varlen_attn(*x, *problem.offsets.values(), 30, 41, **options))
    )
    assert routed == {"forward": 1, "backward": 1}


def test_compiled_varlen_attn(device, routed):
    problem = make_problem([(1, 20), (9, 41)], device, heads=(2, 2))
    lse = problem.reference(*problem.inputs)[1]
    compiled = torch.compile(varlen.varlen_attn, backend="aot_eager", fullgraph=True)
    problem.check(problem.differentiate(lambda *x: (compiled(*x, *problem.offsets.values(), 9, 41), lse)))
    assert routed == {"forward": 1, "backward": 1}


def test_packed_flash_ops(device, routed):
    problem = make_problem([(1, 20), (9, 41)], device, heads=(2, 2), causal=True)
    rest = *problem.offsets.values(), 9, 41, 0.0, True
    out, lse, seed, offset, _ = aten._flash_attention_forward(*problem.inputs, *rest, False)
    gradients = aten._flash_attention_backward(problem.grad_out, *problem.inputs, out, lse, *rest, seed, offset)
    problem.check(Results(out, lse, *gradients))


@pytest.mark.skipif(not hasattr(varlen, "varlen_attn_out"), reason="needs torch 2.13")
def test_varlen_attn_on_a_paged_cache(device, routed):
    batch = make_batch([(1, 50), (20, 33)], device)
    arguments, out = (*batch.tensors, batch.cu_seqlens_q, None, 20, 50), torch.empty_like(batch.q)
    options = {"seqused_k": batch.kv_lens, "block_table": batch.block_table, "window_size": (-1, 0), "enable_gqa": True}
    batch.check(varlen.varlen_attn(*arguments, **options))
    varlen.varlen_attn_out(out, *arguments, **options)
    batch.check(out)
    assert routed == {"paged": 2}


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs torch 2.16")
def test_varlen_attn_out_runs_here_when_torch_picks_cudnn(device, routed):
    problem = make_problem([(1, 20), (9, 41)], device, heads=(2, 2))
    out, rest = torch.empty_like(problem.inputs[0]), (*problem.offsets.values(), 9, 41)
    torch.ops.torch_attn._varlen_attn_out(out, *problem.inputs, *rest, backend=SDPBackend.CUDNN_ATTENTION.value)
    assert_same_bits(out, varlen.varlen_attn(*problem.inputs, *rest))
    assert routed == {"forward": 2}


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs torch 2.16")
def test_flash_backward_takes_the_gradient_of_the_lse(device, routed):
    problem = make_problem([(1, 20), (9, 41)], device, heads=(2, 2))
    rest = *problem.offsets.values(), 9, 41, 0.0, False
    out, lse, seed, offset, _ = aten._flash_attention_forward(*problem.inputs, *rest, False)
    tensors, grad_lse = (problem.grad_out, *problem.inputs, out, lse), torch.randn_like(lse)
    gradients = aten._flash_attention_backward(*tensors, *rest, seed, offset, grad_logsumexp=grad_lse)
    expected = atomattn.attention_backward(*tensors, grad_lse=grad_lse, **problem.offsets)
    torch.testing.assert_close(gradients, tuple(expected))


@pytest.mark.parametrize("transposed", [False, True])
def test_flash_ops_give_the_strides_that_torch_promises(device, routed, transposed):
    problem = make_problem((20, 33), device, heads=(2, 2), causal=True)
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) if transposed else x for x in problem.inputs]
    out, lse, *_, seed, offset, _ = aten._scaled_dot_product_flash_attention(*inputs, 0.0, True)
    gradients = aten._scaled_dot_product_flash_attention_backward(
        problem.grad_out, *inputs, out, lse, None, None, 20, 33, 0.0, True, seed, offset
    )
    problem.check(Results(out, lse, *gradients))
    assert [x.stride() for x in (out, *gradients)] == [x.stride() for x in (inputs[0], *inputs)]

    swapped = [x.transpose(1, 2) for x in inputs]
    out, lse, seed, offset, _ = aten._flash_attention_forward(*swapped, None, None, 20, 33, 0.0, True, False)
    gradients = aten._flash_attention_backward(
        problem.grad_out.transpose(1, 2), *swapped, out, lse, None, None, 20, 33, 0.0, True, seed, offset
    )
    problem.check(Results(out.transpose(1, 2), lse, *(x.transpose(1, 2) for x in gradients)))
    assert [x.stride() for x in (out, *gradients)] == [x.stride() for x in (swapped[0], *swapped)]


def test_flash_ops_drop_the_same_weights_in_both_directions(device, routed):
    problem = make_problem((20, 33), device, heads=(2, 2))
    states = []

    def attend(*inputs):
        out, lse, *_, state, _, _ = aten._scaled_dot_product_flash_attention(*inputs, 0.3)
        states.append(state)
        return out, lse

    results = problem.differentiate(attend)
    problem.options |= {"dropout_p": 0.3, "dropout_seed": states[0].view(torch.int64)[:1]}
    problem.check(results)
