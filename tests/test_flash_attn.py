"""FlashAttention's dense and packed functions, in both dialects, and standing in for its packages."""

import enum
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from unittest import mock

import pytest
import torch
from batches import make_batch
from problems import Results, make_problem

import atomattn
from atomattn.compat import flash_attn, flash_attn_3
from atomattn.compat.deepspeed import BlockedFlashAttn
from atomattn.compat.flash_attn import bert_padding

PACKED = [(1, 20), (30, 30), (0, 0), (9, 41)]
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
FA2 = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
FA3 = (
    "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits pack_gqa "
    "deterministic sm_margin return_attn_probs sinks"
)
# The originals' arguments in order, from flash-attn 2.8.4 and 3.0.0.
SIGNATURES = {
    flash_attn.flash_attn_func: f"q k v {FA2}",
    flash_attn.flash_attn_kvpacked_func: f"q kv {FA2}",
    flash_attn.flash_attn_qkvpacked_func: f"qkv {FA2}",
    flash_attn.flash_attn_varlen_func: f"q k v {LENGTHS} {FA2} block_table",
    flash_attn.flash_attn_varlen_kvpacked_func: f"q kv {LENGTHS} {FA2}",
    flash_attn.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {FA2}",
    flash_attn.flash_attn_with_kvcache: "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
    "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
    "return_softmax_lse",
    flash_attn_3.flash_attn_func: f"q k v {FA3}",
    flash_attn_3.flash_attn_varlen_func: f"q k v {LENGTHS} seqused_q seqused_k {FA3}",
    flash_attn_3.flash_attn_qkvpacked_func: "qkv softmax_scale causal q_descale k_descale v_descale window_size "
    "attention_chunk softcap deterministic num_heads_q sm_margin return_attn_probs",
    flash_attn_3.flash_attn_with_kvcache: "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens "
    "cache_batch_idx cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale "
    "k_descale v_descale softmax_scale causal window_size attention_chunk softcap rotary_interleaved "
    "scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse sinks",
    flash_attn_3.flash_attn_combine: "out_partial lse_partial out out_dtype",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: f"{function.__module__}.{function.__name__}")
def test_arguments_come_in_the_originals_order(function):
    parameters = inspect.signature(function).parameters.values()
    assert [x.name for x in parameters if x.kind is not x.KEYWORD_ONLY] == SIGNATURES[function].split()


def options_of(dialect, device):
    """Every option of a dialect, as it spells them and as we do."""
    by_head = torch.rand(4, device=device)
    theirs = {"softmax_scale": 0.2, "causal": True, "window_size": [12, 0], "softcap": 3.0, "return_attn_probs": True}
    ours = {"scale": 0.2, "causal": True, "window": (12, 0), "softcap": 3.0}
    if dialect is flash_attn:
        return theirs | {"alibi_slopes": by_head, "deterministic": True}, ours | {"alibi_slopes": by_head}
    return theirs | {"attention_chunk": 16, "sinks": by_head}, ours | {"chunk": 16, "sinks": by_head}


def check_dense(problem, call):
    def attend(*inputs):
        out, lse, *_ = call(*(x.transpose(1, 2) for x in inputs))
        assert out.is_contiguous()
        return out.transpose(1, 2), lse

    problem.check(problem.differentiate(attend))


@pytest.fixture(params=[flash_attn, flash_attn_3], ids=["fa2", "fa3"])
def dialect(request):
    return request.param


@pytest.mark.parametrize("with_options", [False, True])
def test_dense_and_packed(device, dialect, with_options):
    theirs, ours = options_of(dialect, device) if with_options else ({"return_attn_probs": True}, {})
    check_dense(make_problem((21, 40), device, **ours), lambda *x: dialect.flash_attn_func(*x, **theirs))
    problem = make_problem(PACKED, device, **ours)
    offsets = problem.offsets.values()
    problem.check(problem.differentiate(lambda *x: dialect.flash_attn_varlen_func(*x, *offsets, 30, 41, **theirs)[:2]))


def test_stacked_forms(device):
    theirs, ours = options_of(flash_attn, device)
    problem = make_problem((30, 30), device, heads=(4, 4), **ours)
    check_dense(problem, lambda *x: flash_attn.flash_attn_qkvpacked_func(torch.stack(x, 2), **theirs))
    check_dense(problem, lambda q, *x: flash_attn.flash_attn_kvpacked_func(q, torch.stack(x, 2), **theirs))

    problem = make_problem([(5, 5), (30, 30)], device, heads=(4, 4), **ours)
    offsets = problem.offsets["cu_seqlens_q"]
    for call in (
        lambda *x: flash_attn.flash_attn_varlen_qkvpacked_func(torch.stack(x, 1), offsets, 30, **theirs)[:2],
        lambda q, *x: flash_attn.flash_attn_varlen_kvpacked_func(
            q, torch.stack(x, 1), offsets, offsets, 30, 30, **theirs
        )[:2],
    ):
        problem.check(problem.differentiate(call))

    options = {"causal": True, "return_attn_probs": True}
    problem = make_problem((30, 30), device, heads=(2, 2), causal=True)
    check_dense(problem, lambda *x: flash_attn_3.flash_attn_qkvpacked_func(torch.stack(x, 2), **options))
    problem = make_problem((30, 30), device, heads=(4, 2), causal=True)
    check_dense(problem, lambda *x: flash_attn_3.flash_attn_qkvpacked_func(torch.cat(x, 2), num_heads_q=4, **options))


def test_dropout_follows_torchs_generator(device):
    q = torch.randn(2, 20, 2, 64, device=device).bfloat16()
    torch.manual_seed(1)
    out = flash_attn.flash_attn_func(q, q, q, 0.4)
    torch.manual_seed(1)
    assert torch.equal(out, atomattn.attention(*[q.transpose(1, 2)] * 3, dropout_p=0.4).transpose(1, 2))
    assert not torch.equal(out, flash_attn.flash_attn_func(q, q, q))


def test_slopes_for_each_request(device):
    problem, slopes = make_problem((21, 40), device), torch.rand(2, 4, device=device)
    distance = (torch.arange(19, 40, device=device)[:, None] - torch.arange(40, device=device)).abs()
    problem.options["mask"] = -slopes[..., None, None] * distance
    check_dense(problem, lambda *x: flash_attn.flash_attn_func(*x, alibi_slopes=slopes, return_attn_probs=True))


def test_seqused_leaves_the_rest_of_each_sequence_out(device):
    spare, used = make_problem([(5, 9), (20, 30)], device), make_problem([(3, 9), (20, 11)], device, causal=True)
    rows, keys = [0, 1, 2, *range(5, 25)], list(range(20))
    counts = {"seqused_q": torch.tensor([3, 20], device=device), "seqused_k": torch.tensor([9, 11], device=device)}

    def attend(q, k, v):
        inputs = [torch.full_like(x, torch.nan) for x in spare.inputs]
        inputs[0][rows], inputs[1][keys], inputs[2][keys] = q, k, v
        out, lse = flash_attn_3.flash_attn_varlen_func(
            *inputs, *spare.offsets.values(), **counts, causal=True, return_softmax_lse=True
        )
        assert not out[3:5].any()
        return out[rows], lse[:, rows]

    used.check(used.differentiate(attend))


def test_packed_queries_on_a_paged_cache(device):
    batch = make_batch([(1, 50), (20, 33)], device, window=(25, 0))
    offsets = batch.cu_seqlens_q, torch.tensor([0, 50, 83], device=device), 20, 50
    options = {"causal": True, "window_size": (25, 0), "return_attn_probs": True}
    batch.check(
        *flash_attn.flash_attn_varlen_func(*batch.tensors, *offsets, block_table=batch.block_table, **options)[:2]
    )
    batch.check(*flash_attn_3.flash_attn_varlen_func(*batch.tensors, *offsets, page_table=batch.block_table, **options))


def test_combine(device):
    problem = make_problem((7, 40), device)
    q, k, v = (x.transpose(1, 2) for x in problem.inputs)
    parts = [
        flash_attn_3.flash_attn_func(q, *x, return_attn_probs=True)
        for x in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    ]
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    out, lse = flash_attn_3.flash_attn_combine(outs.float(), lses.mT, out_dtype=q.dtype)
    problem.check(Results(out.transpose(1, 2), lse.mT, *problem.backward(out.transpose(1, 2), lse.mT)))


def test_padding_helpers():
    states, mask = torch.randn(2, 4, 3), torch.tensor([[0, 1, 1, 1], [1, 1, 0, 0]])
    tokens, indices, offsets, longest, lengths = bert_padding.unpad_input(states, mask)
    assert (offsets.tolist(), offsets.dtype, longest, lengths.tolist()) == ([0, 3, 5], torch.int32, 3, [3, 2])
    assert torch.equal(tokens, states[mask.bool()])
    assert torch.equal(bert_padding.pad_input(tokens, indices, 2, 4), states * mask[..., None])


def test_what_is_not_supported_is_refused_by_name():
    q, offsets = torch.randn(2, 4, 2, 64).bfloat16(), torch.tensor([0, 4, 8])
    rows, table = q.flatten(0, 1), torch.tensor([[0], [1]])
    packed = rows, rows, rows, offsets, offsets, 4, 4
    for error, message, call in [
        (ValueError, "qv", lambda: flash_attn_3.flash_attn_func(q, q, q, qv=q)),
        (TypeError, "FP8 queries", lambda: flash_attn_3.flash_attn_with_kvcache(q.to(torch.float8_e4m3fn), q, q)),
        (ValueError, "return_attn_probs", lambda: flash_attn.flash_attn_func(q, q, q, 0.1, return_attn_probs=True)),
        (ValueError, "alibi_slopes", lambda: flash_attn.flash_attn_varlen_func(*packed, alibi_slopes=torch.ones(2, 2))),
        (ValueError, "stack 3", lambda: flash_attn.flash_attn_qkvpacked_func(torch.stack([q, q], 2))),
        (
            ValueError,
            "no gradients",
            lambda: flash_attn.flash_attn_varlen_func(
                rows.clone().requires_grad_(), q, q, *packed[3:], block_table=table
            ),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_imports_resolve_to_ours_after_install(own_imports):
    with mock.patch.dict(sys.modules, flash_attn=enum), pytest.raises(RuntimeError, match="imported already"):
        flash_attn.install()
    flash_attn.install()
    flash_attn_3.install()
    flash_attn.install()
    from flash_attn.bert_padding import pad_input
    from flash_attn.flash_attn_interface import flash_attn_func
    from flash_attn_3 import flash_attn_interface

    assert (pad_input, flash_attn_func) == (bert_padding.pad_input, flash_attn.flash_attn_func)
    assert flash_attn_interface is importlib.import_module("flash_attn_interface") is flash_attn_3
    assert all(importlib.util.find_spec(name) for name in ("flash_attn", "flash_attn_3"))
    assert [importlib.metadata.version(name) for name in ("flash-attn", "flash_attn_3")] == ["2.8.4", "3.0.0"]
    assert "flash_attn_3" in importlib.metadata.packages_distributions()["flash_attn_interface"]


def test_deepspeeds_kernel_class(device):
    dtypes = enum.Enum("DtypeEnum", {"bf16": torch.bfloat16, "int8": torch.int8})
    batch = make_batch([(1, 70), (40, 90)], device, page_size=64)
    atoms = atomattn.build_atoms([1, 40], [70, 90], batch.block_table, page_size=64)
    q, out = batch.q.flatten(1), torch.empty_like(batch.q).flatten(1)
    assert BlockedFlashAttn(128, dtypes.bf16)(out, q, batch.k_cache, batch.v_cache, atoms, 0.1) is out
    batch.check(out.view_as(batch.q), scale=0.1)
    with pytest.raises(ValueError, match="dtype"):
        BlockedFlashAttn(128, dtypes.int8)
