"""What the host can check raises ValueError or TypeError, naming the argument and the property at fault."""

import math

import pytest
import torch
from batches import make_batch
from problems import make_problem

import atomattn
from atomattn import _C
from atomattn.backends import devices

REQUESTS = [(1, 40), (5, 20)]
SCORE_FAULTS = [
    ("softcap", lambda _: -1.0, "positive"),
    ("softcap", lambda _: math.inf, "finite"),
    ("alibi_slopes", lambda _: [0.5] * 4, "tensor"),
    ("alibi_slopes", lambda _: torch.ones(2, 4), "shape"),
    ("sinks", lambda _: torch.ones(4, device="meta"), "device"),
]


def refusal(*words):
    return pytest.raises((ValueError, TypeError), match="".join(rf"(?=.*\b{word})" for word in words))


def faults(*cases):
    """Each case is an argument, a function that spoils it, and a word that the message must hold beside its name."""
    ids = [f"{argument}-{word.replace(' ', '-')}" for argument, _, word in cases]
    return pytest.mark.parametrize(("argument", "spoil", "word"), cases, ids=ids)


def elsewhere(tensor):
    return tensor.to("cpu" if tensor.is_cuda else "meta")


@pytest.fixture
def batch(device):
    return make_batch(REQUESTS, device)


def metadata_arguments(batch):
    return dict(zip(["cu_seqlens_q", "kv_lens", "block_table"], batch.metadata, strict=True))


METADATA_FAULTS = [
    ("cu_seqlens_q", torch.Tensor.tolist, "tensor"),
    ("cu_seqlens_q", torch.Tensor.float, "dtype"),
    ("cu_seqlens_q", lambda x: x[None], "shape"),
    ("cu_seqlens_q", lambda x: x[1:], "batch"),
    ("kv_lens", torch.Tensor.short, "dtype"),
    ("kv_lens", lambda x: x[0], "shape"),
    ("kv_lens", elsewhere, "device"),
    ("block_table", torch.Tensor.float, "dtype"),
    ("block_table", torch.Tensor.flatten, "shape"),
    ("block_table", lambda x: x[:1], "batch"),
]


@faults(
    *METADATA_FAULTS,
    ("max_tokens", lambda _: -1, "at least"),
    ("max_tokens", float, "int"),
    ("heads_q", lambda _: 7, "multiple"),
    ("heads_kv", lambda _: 0, "0"),
    ("head_dim", lambda _: 513, "512"),
    ("head_dim", lambda _: 576, "MLA"),
    ("head_dim_v", lambda _: 513, "512"),
    ("page_size", lambda _: 0, "at least 1"),
    ("window", lambda _: 128, "pair"),
    ("window", lambda _: (1, 2, 3), "pair"),
    ("window", lambda _: (-2, 0), "at least"),
    ("window", lambda _: (1.5, 0), "int"),
    ("backend", lambda _: "abacus", "torch"),
)
def test_plan(batch, argument, spoil, word):
    arguments = metadata_arguments(batch)
    arguments |= {"max_tokens": 6, "heads_q": 8, "heads_kv": 2, "head_dim": 128, "page_size": 16}
    arguments[argument] = spoil(arguments.get(argument))
    with refusal(argument, word):
        atomattn.plan(**arguments)


def test_gpu_backend_refuses_cpu_tensors():
    with refusal("backend", "CUDA"):
        make_batch(REQUESTS, "cpu").plan(backend="cute")


@pytest.mark.parametrize(
    ("capability", "advice"),
    [
        ((7, 5), "older than sm80"),
        ((9, 0), "ATOMATTN_ARCHS=90 pip"),
        ((8, 9), "ATOMATTN_ARCHS=80 pip"),
        ((12, 0), "ATOMATTN_ARCHS=80 pip"),
    ],
    ids=["old", "hopper", "ada", "newer"],
)
def test_gpu_without_kernels_is_refused_with_advice(monkeypatch, capability, advice):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(_C, "archs", [])
    monkeypatch.delenv("ATOMATTN_SCHEDULES", raising=False)
    # The verdict on a real GPU may be remembered from an earlier test.
    imagined_gpu = torch.device("cuda", torch.cuda.device_count())
    with pytest.raises(RuntimeError, match=advice):
        devices.backend_of(imagined_gpu)


@faults(*METADATA_FAULTS, ("block_table", elsewhere, "device"), ("block_table", lambda x: x.repeat(1, 2), "columns"))
def test_update(batch, argument, spoil, word):
    plan, arguments = batch.plan(), metadata_arguments(batch)
    arguments[argument] = spoil(arguments[argument])
    with refusal(argument, word):
        plan.update(**arguments)


def test_refused_update_leaves_the_plan_as_it_was(batch, device):
    plan = batch.plan()
    with refusal("requests"):
        plan.update(*make_batch([(1, 1)] * 3, device).metadata)
    batch.check(*batch.attend(plan))


@pytest.mark.parametrize("after_good_call", [False, True], ids=["first", "later"])
@faults(
    ("q", lambda _: None, "tensor"),
    ("q", lambda x: x.flatten(1), "shape"),
    ("q", torch.Tensor.int, "dtype"),
    ("q", lambda x: x.to(torch.float8_e4m3fn), "FP8"),
    ("q", lambda x: x[:, :4], "heads"),
    ("q", lambda x: x[..., :64], "head size"),
    ("q", lambda x: x.repeat(2, 1, 1), "max_tokens"),
    ("q", elsewhere, "device"),
    ("k_cache", torch.Tensor.half, "dtype"),
    ("k_cache", lambda x: x.flatten(0, 1), "shape"),
    ("k_cache", lambda x: x[:, :8], "page size"),
    ("k_cache", lambda x: x[:, :, :1], "heads"),
    ("k_cache", lambda x: x[..., :64], "head size"),
    ("k_cache", elsewhere, "device"),
    ("v_cache", torch.Tensor.half, "dtype"),
    ("v_cache", lambda x: x[1:], "pages"),
    ("v_cache", lambda x: x[:, :8], "page size"),
    ("v_cache", lambda x: x[..., :64], "head size"),
    ("v_cache", elsewhere, "device"),
    ("plan", lambda _: None, "NoneType"),
    ("out", torch.Tensor.half, "dtype"),
    ("out", lambda x: x[1:], "tokens"),
    ("out", lambda x: x[..., :64], "head size"),
    ("out", lambda x: x[:1].expand_as(x), "expanded"),
    ("out", elsewhere, "device"),
    ("scale", lambda _: math.nan, "finite"),
    ("scale", lambda _: math.inf, "finite"),
    ("scale", lambda _: "0.1", "float"),
    *SCORE_FAULTS,
)
def test_paged_attention(batch, argument, spoil, word, after_good_call):
    """A call may remember the layouts that it has checked, and must not mistake a bad one for them."""
    arguments = dict(zip(["q", "k_cache", "v_cache"], batch.tensors, strict=True))
    arguments |= {"plan": batch.plan(), "out": torch.empty_like(batch.q), "scale": 0.1}
    if after_good_call:
        atomattn.paged_attention(**arguments)
    arguments[argument] = spoil(arguments.get(argument))
    with refusal(argument, word):
        atomattn.paged_attention(**arguments)


@pytest.mark.cuda
def test_kernels_refuse_float32():
    batch = make_batch(REQUESTS, "cuda", dtype=torch.float32)
    with refusal("q", "dtype"):
        batch.attend(batch.plan(backend="cute"))


@faults(
    ("out", torch.Tensor.half, "dtype"),
    ("out", lambda x: x[1:], "6"),
    ("q", torch.Tensor.flatten, "shape"),
    ("q", lambda x: x[:, :1000], "head"),
    ("k", torch.Tensor.half, "dtype"),
    ("k", lambda x: x[0], "shape"),
    ("v", lambda x: x[:, :8], "page size"),
    ("v", elsewhere, "device"),
    ("atoms", torch.Tensor.long, "dtype"),
    ("atoms", lambda x: x[:, :7], "8"),
    ("atoms", elsewhere, "device"),
    ("softmax_scale", lambda _: math.nan, "finite"),
)
def test_flash_attn_by_atoms(batch, argument, spoil, word):
    q = batch.q.flatten(1)
    atoms = atomattn.build_atoms(*zip(*REQUESTS, strict=True), batch.block_table, page_size=16)
    arguments = {"out": torch.empty_like(q), "q": q, "k": batch.k_cache, "v": batch.v_cache, "atoms": atoms}
    arguments |= {"softmax_scale": 0.1, "is_causal": True}
    arguments[argument] = spoil(arguments[argument])
    with refusal(argument, word):
        atomattn.flash_attn_by_atoms(**arguments)


@faults(
    ("q_lens", lambda _: [-1, 5], "1"),
    ("kv_lens", lambda x: x[:1], "2"),
    ("kv_lens", lambda _: [49, 20], "49"),
    ("block_table", torch.Tensor.long, "dtype"),
    ("block_table", lambda x: x.repeat(1, 2)[:, ::2], "contiguous"),
    ("page_size", lambda _: 0, "at least 1"),
    ("tokens_per_atom", lambda _: 0, "at least 1"),
)
def test_build_atoms(batch, argument, spoil, word):
    arguments = {"q_lens": [1, 5], "kv_lens": [40, 20], "block_table": batch.block_table, "page_size": 16}
    arguments[argument] = spoil(arguments.get(argument))
    with refusal(argument, word):
        atomattn.build_atoms(**arguments)


TRAINING_FAULTS = [
    ("q", lambda _: None, "tensor"),
    ("q", lambda x: x[0], "shape"),
    ("q", torch.Tensor.int, "dtype"),
    ("q", lambda x: x.to(torch.float8_e4m3fn), "FP8"),
    ("q", lambda x: x[:, :3], "multiple"),
    ("q", lambda x: torch.cat([x] * 9, -1), "MLA"),
    ("k", torch.Tensor.tolist, "tensor"),
    ("k", torch.Tensor.half, "dtype"),
    ("k", lambda x: x[..., :32], "head size"),
    ("k", elsewhere, "device"),
    ("v", torch.Tensor.half, "dtype"),
    ("v", lambda x: x[:, :1], "heads"),
    ("v", lambda x: torch.cat([x] * 10, -1), "512"),
    ("v", elsewhere, "device"),
    ("causal", lambda _: "yes", "True or False"),
    ("window", lambda _: 128, "pair"),
    ("window", lambda _: (-2, 0), "at least"),
    ("scale", lambda _: math.inf, "finite"),
    ("scale", lambda _: "0.1", "float"),
    ("deterministic", lambda _: None, "True or False"),
    ("backend", lambda _: "abacus", "torch"),
    ("chunk", lambda _: 0, "at least"),
    ("dropout_p", lambda _: 1.0, "below 1"),
    ("dropout_p", lambda _: None, "float"),
    ("dropout_seed", lambda _: 7, "tensor"),
    *SCORE_FAULTS,
]
DENSE_FAULTS = [
    ("mask", lambda _: [[True]], "tensor"),
    ("mask", lambda _: torch.ones(5, 7, dtype=torch.int32), "dtype"),
    ("mask", lambda _: torch.ones(1, 1, 1, 5, 7), "broadcasts"),
    ("mask", lambda _: torch.ones(5, 7, device="meta"), "device"),
    ("k", lambda x: x[:1], "batch"),
    ("v", lambda x: x[:, :, 1:], "length"),
    ("causal_offset", lambda _: 1.5, "int"),
    ("causal_offset", lambda _: 2**31, "at most"),
]
PACKED_FAULTS = [
    ("v", lambda x: x[1:], "tokens"),
    ("cu_seqlens_q", lambda _: None, "tensor"),
    ("cu_seqlens_q", torch.Tensor.float, "dtype"),
    ("cu_seqlens_q", elsewhere, "device"),
    ("cu_seqlens_k", lambda _: None, "tensor"),
    ("cu_seqlens_k", lambda x: x[None], "shape"),
    ("cu_seqlens_k", lambda x: x[1:], "batch"),
]
BACKWARD_FAULTS = [
    ("grad_out", lambda _: None, "tensor"),
    ("grad_out", torch.Tensor.float, "dtype"),
    ("grad_out", lambda x: x[..., :32], "head size"),
    ("out", lambda x: x[:, :2], "heads"),
    ("out", elsewhere, "device"),
    ("lse", torch.Tensor.bfloat16, "dtype"),
    ("lse", lambda x: x[..., None], "shape"),
    ("grad_lse", torch.Tensor.half, "dtype"),
]


def assert_refused_after_a_good_call(call, arguments, argument, spoil, word):
    call(**arguments)
    with refusal(argument, word):
        call(**arguments | {argument: spoil(arguments.get(argument))})


def forward_arguments(problem):
    return dict(zip("qkv", problem.inputs, strict=True)) | problem.offsets


def backward_arguments(problem):
    out, lse = problem.attend(*problem.inputs)
    return forward_arguments(problem) | {"grad_out": problem.grad_out, "out": out, "lse": lse, "grad_lse": lse}


@faults(*TRAINING_FAULTS, *DENSE_FAULTS)
def test_attention(device, argument, spoil, word):
    arguments = forward_arguments(make_problem((5, 7), device))
    assert_refused_after_a_good_call(atomattn.attention, arguments, argument, spoil, word)


@pytest.mark.parametrize(
    ("lengths", "argument", "shape", "dtype", "word"),
    [
        ((5, 7), "mask", (7, 5), torch.bool, "broadcasts"),
        ((5, 7), "mask", (5, 6), torch.float32, "broadcasts"),
        ((5, 7), "mask", (2, 2, 5, 7), torch.bool, "broadcasts"),
        ((5, 7), "spans", (5, 2), torch.int32, "dense"),
        ((5, 7), "sinks", (2,), torch.float32, "heads"),
        ((5, 7), "alibi_slopes", (4,), torch.int64, "dtype"),
        ((5, 7), "dropout_seed", (1,), torch.int32, "dtype"),
        ((5, 7), "dropout_seed", (2,), torch.int64, "length"),
        (REQUESTS, "mask", (1,), torch.bool, "packed"),
        (REQUESTS, "spans", (5, 2), torch.int32, "shape"),
        (REQUESTS, "spans", (6, 2), torch.float32, "dtype"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_optional_tensors(device, lengths, argument, shape, dtype, word):
    arguments = backward_arguments(make_problem(lengths, device))
    with refusal(argument, word):
        atomattn.attention_backward(**arguments, **{argument: torch.ones((), dtype=dtype, device=device).expand(shape)})


def test_slopes_that_require_a_gradient(device):
    with refusal("alibi_slopes", "gradient"):
        atomattn.attention(
            *make_problem((5, 7), device).inputs, alibi_slopes=torch.ones(4, device=device, requires_grad=True)
        )


def test_backward_with_dropout_needs_the_seed(device):
    with refusal("dropout_seed", "given"):
        atomattn.attention_backward(**backward_arguments(make_problem((5, 7), device)), dropout_p=0.1)


@faults(*TRAINING_FAULTS, *PACKED_FAULTS)
def test_varlen_attention(device, argument, spoil, word):
    arguments = forward_arguments(make_problem(REQUESTS, device))
    assert_refused_after_a_good_call(atomattn.varlen_attention, arguments, argument, spoil, word)


@faults(*TRAINING_FAULTS, *DENSE_FAULTS, *BACKWARD_FAULTS, ("lse", lambda x: x[..., 1:], "length"))
def test_dense_backward(device, argument, spoil, word):
    arguments = backward_arguments(make_problem((5, 7), device))
    assert_refused_after_a_good_call(atomattn.attention_backward, arguments, argument, spoil, word)


@faults(*PACKED_FAULTS, *BACKWARD_FAULTS, ("lse", lambda x: x.T, "heads"), ("causal_offset", lambda _: 0, "packed"))
def test_packed_backward(device, argument, spoil, word):
    arguments = backward_arguments(make_problem(REQUESTS, device))
    assert_refused_after_a_good_call(atomattn.attention_backward, arguments, argument, spoil, word)
