"""Inputs on which other attention libraries have crashed, hung or been wrong, through every entry point."""

import math

import pytest
import torch
from accuracy import assert_accurate, assert_accurate_lse, assert_close_to_float32, assert_same_bits
from batches import dirty_memory, make_batch, make_batch_from_sequence, random_trees
from entries import ENTRIES
from problems import Results, make_problem

import atomattn
from atomattn.compat import bhsd, flash_attn, flash_attn_3, sdpa

SHAPES = {
    "right-window-beyond-the-keys": {"lengths": (9, 3), "window": (1, 50)},
    "right-window-without-causal": {"lengths": (70, 70), "window": (-1, 6)},
    "rows-before-the-first-key": {"lengths": (200, 21), "causal": True},
    "no-keys": {"lengths": (5, 0)},
    "no-keys-and-causal": {"lengths": (40, 0), "causal": True},
    "no-queries": {"lengths": (0, 30), "causal": True},
    "split-decodes-over-hundreds-of-pages": {"lengths": (1, 4200), "batch": 3, "heads": (8, 2)},
    "one-key-on-the-last-page": {"lengths": (17, 17), "causal": True},
    "groups-of-7": {"lengths": (1, 90), "heads": (14, 2)},
    "groups-of-16": {"lengths": (3, 90), "heads": (32, 2)},
}
DIALECTS = pytest.mark.parametrize("dialect", [flash_attn, flash_attn_3], ids=["fa2", "fa3"])


def taking(*options, differentiable=False):
    return [
        name
        for name, entry in ENTRIES.items()
        if set(options) <= set(entry.options) and (entry.is_differentiable or not differentiable)
    ]


def run(entry, problem):
    """The results that an entry point gives. The reference's stand in for the others."""
    with dirty_memory():
        leaves = [x.detach().requires_grad_(ENTRIES[entry].is_differentiable) for x in problem.inputs]
        out, lse = ENTRIES[entry].attend(*leaves, **problem.options)
        gradients = torch.autograd.grad(out, leaves, problem.grad_out) if ENTRIES[entry].is_differentiable else ()
    found = zip(Results._fields, (out, lse, *gradients), strict=False)
    return problem.expected()._replace(**{name: x.detach() for name, x in found if x is not None})


@pytest.mark.parametrize(
    ("shape", "entry"),
    [(name, entry) for name, shape in SHAPES.items() for entry in taking(*shape.keys() & {"causal", "window"})],
)
def test_shapes(device, shape, entry):
    problem = make_problem(device=device, **SHAPES[shape])
    problem.check(run(entry, problem))


@pytest.mark.cuda
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_batch_beyond_a_grid_dimension(entry):
    problem = make_problem((2, 3), "cuda", batch=66_000, heads=(1, 1))
    problem.check(run(entry, problem))


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("factors", [(48, -48), (2**17, 2**17)], ids=["very-negative", "huge"])
def test_equal_scores_of_any_size_give_the_mean_of_v(device, entry, rows, factors):
    problem = make_problem((rows, 4), device, sizes=(128, 128))
    problem.q.fill_(factors[0])
    problem.k.fill_(factors[1])
    out, _ = ENTRIES[entry].attend(*problem.inputs)
    assert_close_to_float32(out, problem.v.float().mean(2, keepdim=True).repeat_interleave(2, 1).expand_as(out))


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("rows", [1, 50])
def test_nan_reaches_neither_a_neighbour_nor_the_next_call(device, entry, rows):
    problem = make_problem((rows, 150), device, batch=3)
    attend = ENTRIES[entry].attend
    expected, _ = attend(*problem.inputs)
    spoiled, _ = attend(*(x.index_fill(0, torch.tensor([1], device=device), math.nan) for x in problem.inputs))
    assert_same_bits(spoiled[::2], expected[::2])
    attend(*(torch.full_like(x, math.nan) for x in problem.inputs))
    assert_same_bits(attend(*problem.inputs)[0], expected)


@pytest.mark.parametrize("entry", taking(differentiable=True))
def test_the_gradient_of_a_sum_has_no_strides(device, entry):
    problem = make_problem((33, 33), device, dtype=torch.float16, heads=(4, 1), sizes=(128, 128))
    problem.grad_out = problem.grad_out.new_ones(()).expand_as(problem.grad_out)
    problem.check(run(entry, problem))


@pytest.mark.parametrize("entry", ["fa2", "fa3", "fa2-packed", "fa3-packed"])
def test_a_loss_may_use_the_lse(device, entry):
    problem = make_problem((20, 45), device, with_grad_lse=True)
    problem.check(problem.differentiate(ENTRIES[entry].attend))


@pytest.mark.parametrize("entry", taking("mask"))
def test_rows_and_keys_that_a_mask_hides_whole(device, entry):
    mask = torch.zeros(2, 1, 12, 12, dtype=torch.bool, device=device)
    mask[..., :5, :7] = True
    problem = make_problem((12, 12), device, mask=mask)
    results = run(entry, problem)
    problem.check(results)
    problem.k[:, :, 7:] = math.nan
    assert_same_bits(ENTRIES[entry].attend(*problem.inputs, mask=mask)[0], results.out)


@pytest.mark.parametrize("shape", [(11, 15), (22, 11)], ids=["short", "transposed"])
def test_a_mask_of_the_wrong_shape_is_refused(device, shape):
    inputs, mask = make_problem((11, 22), device, heads=(2, 2)).inputs, torch.ones(2, *shape, device=device).bool()
    for call in (
        lambda: atomattn.attention(*inputs, mask=mask),
        lambda: atomattn.attention(*inputs, mask=atomattn.pack_mask(mask)),
        lambda: atomattn.attention_backward(inputs[0], *inputs, mask=mask),
        lambda: sdpa.scaled_dot_product_attention(*inputs, mask),
        lambda: bhsd.gqa_prefill_attn(*inputs, mask),
    ):
        with pytest.raises(ValueError, match="mask"):
            call()


@DIALECTS
@pytest.mark.parametrize(
    "lengths",
    [[(0, 0), (1, 4), (0, 0), (1, 6)], [(0, 50), (140, 140), (0, 9)], [(0, 0), (0, 1), (130, 1100)]],
    ids=["between-decodes", "keys-alone", "before-long-keys"],
)
def test_empty_sequences_in_flash_attentions_packed_call(device, dialect, lengths):
    problem = make_problem(lengths, device, heads=(6, 2), padding=(0, 3))
    arguments = *problem.offsets.values(), *map(max, zip(*lengths, strict=True))
    with dirty_memory():
        results = problem.differentiate(
            lambda *x: dialect.flash_attn_varlen_func(*x, *arguments, return_attn_probs=True)[:2]
        )
    problem.check(results)


@pytest.mark.parametrize("lse", [-math.inf, math.inf])
def test_combining_parts_without_keys(device, lse):
    outs = torch.full((2, 1, 3, 2, 64), math.nan, device=device)
    out, merged = flash_attn_3.flash_attn_combine(outs, torch.full_like(outs[..., 0], lse))
    assert not out.any() and merged.isneginf().all()


def test_a_tree_holds_for_one_batch(device):
    requests = [(6, 40), (9, 70)]
    batch = make_batch(requests, device, tree_mask=random_trees(requests, 9, device))
    plan = batch.plan()
    plan.update_if_changed(*batch.metadata)
    batch.extras.clear()
    batch.check(*batch.attend(plan))


@DIALECTS
def test_appending_to_a_full_row_spares_its_neighbour(device, dialect):
    q, k, v = torch.randn(3, 2, 3, 2, 64, device=device).bfloat16()
    caches = torch.zeros(2, 3, 8, 2, 64, dtype=q.dtype, device=device)
    expected, lengths = caches.clone(), torch.tensor([7, 8], device=device)
    dialect.flash_attn_with_kvcache(q, *caches[:, :2], k, v, cache_seqlens=lengths)
    expected[:, 0, 7] = torch.stack([k[0, 0], v[0, 0]])
    assert_same_bits(caches, expected)


@pytest.mark.parametrize("table", [None, [[0], [1]]], ids=["rows", "pages"])
@pytest.mark.parametrize("row", [-1, 2, 2**31 - 1])
def test_a_cache_row_that_does_not_exist_reads_as_zeros_and_stores_nothing(device, table, row):
    q, k, v = torch.randn(3, 2, 1, 2, 64, device=device).bfloat16()
    caches = torch.ones(2, 2, 8, 2, 64, dtype=q.dtype, device=device)
    expected, rows = caches.clone(), torch.tensor([row, 0], device=device)
    table = table and torch.tensor(table, device=device)
    out = flash_attn_3.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=3, cache_batch_idx=rows, page_table=table
    )
    expected[:, 0, 3] = torch.stack([k[1, 0], v[1, 0]])
    assert_same_bits(caches, expected)
    assert not out[0].any() and out[1].any()


def test_one_split_keeps_a_decodes_bits_when_its_neighbour_grows(device):
    length = 20_000 if device.type == "cuda" else 600
    sequence = [torch.randn(length, heads, 64, device=device).bfloat16() for heads in (14, 2, 2)]

    def decode_beside(tokens):
        batch = make_batch_from_sequence([(1, length), (tokens, 500)], *sequence)
        requests = dict(zip(("cu_seqlens_q", "cache_seqlens", "page_table"), batch.metadata, strict=True))
        return flash_attn_3.flash_attn_with_kvcache(*batch.tensors, **requests, causal=True, num_splits=1)[0]

    for tokens in (4, 5, 19, 200):
        assert_same_bits(decode_beside(tokens), decode_beside(1))


@pytest.mark.cuda
@DIALECTS
def test_flash_attentions_deterministic_flag_is_honoured(dialect):
    problem = make_problem([(1500, 1500), (0, 9), (700, 3000)], "cuda", heads=(8, 2))
    arguments, options = (*problem.offsets.values(), 1500, 3000), {"deterministic": True, "return_attn_probs": True}
    first, *others = (
        problem.differentiate(lambda *x: dialect.flash_attn_varlen_func(*x, *arguments, **options)[:2])
        for _ in range(8)
    )
    assert_same_bits(others, [first] * len(others))


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [1, 40], ids=["decode", "prefill"])
def test_an_fp8_cache_of_131072_keys_loses_nothing_in_its_sums(tokens):
    batch = make_batch([(tokens, 2**17)], "cuda", heads=(4, 1))
    batch.v_cache += 2  # The sums then keep growing.
    batch.k_cache, batch.v_cache = (x.to(torch.float8_e4m3fn) for x in batch.tensors[1:])
    out, lse = batch.attend(batch.plan(batch_invariant=tokens > 1))
    wide = atomattn.reference.paged_attention(*(x.double() for x in batch.tensors), *batch.metadata, return_lse=True)
    assert_accurate(out, wide[0].to(out.dtype), wide[0])
    assert_accurate_lse(lse, wide[1].float(), wide[1])


@pytest.mark.cuda
def test_both_passes_drop_the_same_of_over_2_to_the_32_weights():
    problem = make_problem((66_000, 66_000), "cuda", batch=1, heads=(1, 1), dropout_p=0.5)
    problem.grad_out[:, :, :-500] = 0  # Only the last rows lie beyond 32 bits.
    results = problem.differentiate()
    # The output is linear in v, so the two sums agree in each column.
    by_rows, by_keys = (results.out.double() * problem.grad_out).sum(2), (results.dv.double() * problem.v).sum(2)
    assert (by_rows - by_keys).norm() < 0.02 * by_rows.norm()
