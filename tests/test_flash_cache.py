"""`flash_attn_with_kvcache` in both dialects, and as SGLang and transformers call it."""

import appends
import pytest
import torch
from accuracy import assert_accurate, assert_accurate_lse, assert_same_bits
from batches import make_batch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from atomattn import reference
from atomattn.cache import prepare_append
from atomattn.compat import flash_attn, flash_attn_3, flash_cache

CAPACITY, CACHED = 48, [30, 7, 16]


def random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def rotated(x, positions, cos, sin, interleaved):
    return appends.rotated(x, cos, sin, positions, interleaved).to(x)


def check_request(out, lse, q, k, v, **options):
    """The tensors are one request's, as [S, H, D]."""
    inputs = [x.transpose(0, 1)[None] for x in (q, k, v)]
    plain = reference.attention(*inputs, return_lse=True, **options)
    exact = reference.attention(*(x.double() for x in inputs), return_lse=True, **options)
    assert_accurate(out.transpose(0, 1)[None], plain[0], exact[0])
    assert_accurate_lse(lse[None], plain[1], exact[1])


@pytest.mark.parametrize("dialect", [flash_attn, flash_attn_3], ids=["fa2", "fa3"])
@pytest.mark.parametrize("cache", ["rows", "chosen-rows", "pages", "left-padded", "left-padded-pages"])
@pytest.mark.parametrize(
    ("queries", "added", "causal", "interleaved"),
    [
        (1, 0, False, None),
        (1, 1, False, True),
        (5, 5, True, False),
        (5, 5, False, True),
        (4, 9, True, True),
        (9, 9, True, None),
    ],
)
def test_append_and_attend(device, dialect, cache, queries, added, causal, interleaved):
    q, k, v = random(device, 3, queries, 4, 64), random(device, 3, added, 2, 64), random(device, 3, added, 2, 64)
    page_size = 8 if "pages" in cache else CAPACITY
    k_cache, v_cache = random(device, 2, 4 * CAPACITY // page_size, page_size, 2, 64)
    table = torch.randperm(len(k_cache), device=device).view(4, -1)[:3].int()
    options, starts = {"cache_seqlens": torch.tensor(CACHED, device=device).int(), "causal": causal}, [0, 0, 0]
    if "pages" in cache:
        options["block_table" if dialect is flash_attn else "page_table"] = table
    elif cache == "chosen-rows":
        options["cache_batch_idx"] = table[:, 0]
    else:
        table = torch.arange(3, device=device)[:, None]
    if "left-padded" in cache:
        starts = [11, 0, 15]
        options["cache_leftpad"] = torch.tensor(starts, device=device).int()
    # Quarter turns are exact, so that the rotation adds no rounding of its own.
    turns = torch.randint(4, (CAPACITY, 16), device=device) * torch.pi / 2
    rotary = turns.cos().round(), turns.sin().round(), interleaved
    if interleaved is not None:
        options |= {
            "rotary_cos": rotary[0].bfloat16(),
            "rotary_sin": rotary[1].bfloat16(),
            "rotary_interleaved": interleaved,
        }

    given_q, expected_k, expected_v = q.clone(), k_cache.clone(), v_cache.clone()
    new = (k, v) if added else ()
    out, lse, *_ = dialect.flash_attn_with_kvcache(given_q, k_cache, v_cache, *new, return_softmax_lse=True, **options)

    for i, (start, cached) in enumerate(zip(starts, CACHED, strict=True)):
        keys = torch.arange(start, cached + added, device=device)
        slots, rows, new_keys = (table[i, keys // page_size], keys % page_size), q[i], k[i]
        if interleaved is not None:
            rows = rotated(rows, cached + torch.arange(queries, device=device) * causal, *rotary)
            new_keys = rotated(new_keys, keys[cached - start :], *rotary)
        new_slots = tuple(x[cached - start :] for x in slots)
        expected_k[new_slots], expected_v[new_slots] = new_keys, v[i]
        check_request(out[i], lse[i], rows, expected_k[slots], expected_v[slots], causal=causal)
    assert_same_bits((given_q, k_cache, v_cache), (q, expected_k, expected_v))


@pytest.mark.parametrize("view", ["heads-first", "misaligned", "fused"])
def test_later_calls_with_the_same_views(device, view):
    def make(heads):
        if view == "heads-first":
            return random(device, 2, heads, 3, 64).transpose(1, 2)
        return (
            random(device, 2, 3, heads, 72)[..., 1:65]
            if view == "misaligned"
            else random(device, 2, 3, 8, 64)[:, :, :heads]
        )

    caches = random(device, 2, 2, CAPACITY, 2, 64)
    for cached in (5, 8):
        q, k, v, lengths = make(4), make(2), make(2), torch.full((2,), cached, device=device)
        out, lse = flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, return_softmax_lse=True)
        assert_same_bits(caches[:, :, cached : cached + 3], torch.stack([k, v]))
        for i in range(2):
            check_request(out[i], lse[i], q[i], *caches[:, i, : cached + 3])


@pytest.mark.parametrize("length", [None, 20])
def test_one_length_for_all_and_score_options(device, length):
    q, k, v, slopes = random(device, 2, 3, 4, 64), *random(device, 2, 2, 30, 2, 64), torch.rand(4, device=device)
    options = {"softcap": 2.0, "alibi_slopes": slopes}
    out, lse = flash_attn.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=length, softmax_scale=0.3, window_size=(9, 1), return_softmax_lse=True, **options
    )
    for i in range(2):
        check_request(out[i], lse[i], q[i], k[i, :length], v[i, :length], scale=0.3, window=(9, 1), **options)


def test_packed_new_tokens_with_their_own_rotary_positions(device):
    offsets, starts = torch.tensor([0, 3, 3, 8], device=device), torch.tensor([2, 0, 9], device=device)
    q, k, v, caches = random(device, 10, 4, 64), *random(device, 2, 10, 2, 64), random(device, 2, 3, CAPACITY, 2, 64)
    turns = torch.randint(4, (20, 32), device=device) * torch.pi / 2
    cos, sin, expected = turns.cos().round(), turns.sin().round(), caches.clone()
    out, lse, *_ = flash_attn_3.flash_attn_with_kvcache(
        *(q, *caches, k, v, None, cos, sin, torch.tensor(CACHED, device=device)),
        cu_seqlens_q=offsets,
        cu_seqlens_k_new=offsets,
        rotary_seqlens=starts,
        causal=True,
        return_softmax_lse=True,
    )
    for i, rows in ((0, slice(0, 3)), (2, slice(3, 8))):
        end, positions = CACHED[i] + len(q[rows]), starts[i] + torch.arange(len(q[rows]), device=device)
        expected[:, i, CACHED[i] : end] = torch.stack([rotated(k[rows], positions, cos, sin, True), v[rows]])
        check_request(
            out[rows], lse[:, rows], rotated(q[rows], positions, cos, sin, True), *expected[:, i, :end], causal=True
        )
    assert_same_bits(caches, expected)


@pytest.mark.parametrize("shared_first", [False, True])
def test_rotary_with_offsets_that_are_one_tensor_or_two(device, monkeypatch, shared_first):
    """Only with one does the append rotate q too, and layouts do not tell the two cases apart."""

    def prepare_checked(*layout):
        append, rotates_q = prepare_append(*layout), layout[6] is not None

        def append_checked(*arguments):
            assert (arguments[5].q is not None) == rotates_q
            append(*arguments)

        return append_checked

    monkeypatch.setattr("atomattn.cache.prepare_append", prepare_checked)
    flash_cache._kept.cache_clear()
    offsets, lengths = torch.tensor([0, 3, 3, 8], device=device), torch.tensor(CACHED, device=device)
    q, k, v, caches = random(device, 8, 4, 64), *random(device, 2, 8, 2, 64), random(device, 2, 3, CAPACITY, 2, 64)
    turns = torch.randint(4, (CAPACITY, 32), device=device) * torch.pi / 2
    arguments = q, *caches, k, v, None, turns.cos().round(), turns.sin().round(), lengths
    outs = [
        flash_attn_3.flash_attn_with_kvcache(
            *arguments, cu_seqlens_q=offsets, cu_seqlens_k_new=offsets if is_shared else offsets.clone(), causal=True
        )
        for is_shared in (shared_first, not shared_first)
    ]
    assert_same_bits(*outs)


def sglang_call(batch, **more):
    """The keys are in the cache already, and `cu_seqlens_k_new` comes all the same."""
    return flash_attn_3.flash_attn_with_kvcache(
        q=batch.q,
        k_cache=batch.k_cache,
        v_cache=batch.v_cache,
        page_table=batch.block_table,
        cache_seqlens=batch.kv_lens,
        cu_seqlens_q=batch.cu_seqlens_q,
        cu_seqlens_k_new=batch.cu_seqlens_q,
        max_seqlen_q=40,
        causal=batch.causal,
        window_size=batch.window or (-1, -1),
        attention_chunk=None,
        only_qv=False,
        return_softmax_lse=True,
        **more,
    )[:2]


@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize("num_splits", [0, 1])
def test_sglangs_call(device, page_size, num_splits):
    batch = make_batch([(1, 150), (40, 90), (1, 1), (4, 70)], device, page_size=page_size, window=(60, 0))
    sinks, out = torch.randn(8, device=device).bfloat16(), torch.empty_like(batch.q)
    schedule = flash_attn_3.get_scheduler_metadata(4, 40, 150, 8, 2, 128, batch.kv_lens)
    result, lse = sglang_call(
        batch, sinks=sinks, softcap=5.0, num_splits=num_splits, scheduler_metadata=schedule, out=out
    )
    assert result is out
    batch.check(out, lse, sinks=sinks, softcap=5.0)


def test_descale_factors_belong_to_an_fp8_cache(device):
    batch, factors = make_batch([(1, 50), (3, 20)], device), torch.tensor([[0.5, 2.0], [4.0, 0.25]], device=device)
    descales = {"k_descale": factors[0].expand(2, 2), "v_descale": factors[1].expand(2, 2)}
    batch.check(*sglang_call(batch, **descales))
    batch.k_cache, batch.v_cache = (x.to(torch.float8_e4m3fn) for x in (batch.k_cache, batch.v_cache))
    out, lse = sglang_call(batch, **descales)
    batch.k_cache, batch.v_cache = (
        x.bfloat16() * s[:, None].bfloat16() for x, s in zip(batch.tensors[1:], factors, strict=True)
    )
    batch.check(out, lse)


def test_every_call_sees_the_lengths_as_they_are_now(device):
    """Servers change their metadata in place, by kernels that torch does not know of."""
    batch = make_batch([(1, 50), (1, 20), (1, 90)], device)
    for lengths in ([50, 20, 90], [50, 20, 90], [50, 19, 90], [3, 20, 70]):
        batch.kv_lens.data.copy_(torch.tensor(lengths))
        batch.check(*sglang_call(batch))


def test_padding_and_full_requests_write_nothing(device):
    """transformers pads a batch with lengths and pages of -1."""
    q, k, v = random(device, 3, 3, 1, 2, 64)
    caches = random(device, 2, 4, 8, 2, 64)
    expected, table = caches.clone(), torch.tensor([[2, -1], [-1, -1], [0, 1]], device=device)
    lengths = torch.tensor([3, -1, 16], device=device)
    out = flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, block_table=table)
    expected[:, 2, 3] = torch.stack([k[0, 0], v[0, 0]])
    assert_same_bits(caches, expected)
    assert not out[1].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": None}, "cache_seqlens must be given"),
        ({"cache_seqlens": torch.tensor([1, 2, 3])}, "cache_seqlens must have an entry"),
        ({"block_table": torch.zeros(3, 1).int()}, "a row for each"),
        ({"v": None}, "v must be a tensor"),
        ({"k": torch.zeros(1, 2, 2, 64).bfloat16()}, "k must hold new tokens"),
        ({"q": torch.zeros(2, 1, 3, 64).bfloat16()}, "heads"),
        ({"q": torch.zeros(2, 1, 2, 64).half()}, "dtype"),
        ({"rotary_cos": torch.zeros(8, 8).bfloat16()}, "together"),
        ({"softcap": -1.0}, "softcap"),
        ({"window_size": 4}, "window"),
    ],
)
def test_bad_arguments_leave_the_cache_alone(change, message):
    (q, k, v), caches = random("cpu", 3, 2, 1, 2, 64), torch.zeros(2, 2, 8, 2, 64).bfloat16()
    arguments = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "k": k, "v": v, "cache_seqlens": 2}
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn.flash_attn_with_kvcache(**arguments | change)
    assert not caches.any()


def decode(q, k_cache, v_cache, k, v, lengths):
    return flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, causal=True)


def test_compiles_as_one_graph(device):
    compiled = torch.compile(decode, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in (3, 5):
        (q, k, v), lengths = random(device, 3, batch, 1, 2, 64), torch.randint(30, (batch,), device=device)
        caches = [random(device, batch, 32, 2, 64) for _ in range(2)]
        expected = [x.clone() for x in caches]
        assert_same_bits(compiled(q, *caches, k, v, lengths), decode(q, *expected, k, v, lengths))
        assert_same_bits(caches, expected)


def test_compiled_calls_keep_no_memory(device):
    """Under `mode="reduce-overhead"` it would lie in the graphs' pool, which torch refuses."""
    (q, k, v), caches = random(device, 3, 2, 1, 2, 64), [random(device, 2, 32, 2, 64) for _ in range(2)]
    flash_cache._kept.cache_clear()
    torch.compile(decode, backend="eager", fullgraph=True)(q, *caches, k, v, torch.tensor([3, 9], device=device))
    assert not flash_cache._kept.cache_info().currsize


@pytest.mark.cuda
def test_graphs_that_share_memory_replay_with_new_lengths():
    """Each graph holds two layers, so one call makes its plan and one updates it."""
    (q, k, v), layers = random("cuda", 3, 4, 1, 2, 64), random("cuda", 2, 2, 4, 3000, 2, 64)
    lengths, pool, graphs = torch.ones(4, dtype=torch.int32, device="cuda"), torch.cuda.graph_pool_handle(), []
    decode(q, *layers[0], k, v, lengths)
    for _ in range(2):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
            graphs.append((graph, [decode(q, *caches, k, v, lengths) for caches in layers]))
    for step in ([2900, 5, 100, 0], [2900, 5, 100, 0], [17, 2000, -1, 1500]):
        lengths.copy_(torch.tensor(step))
        for graph, outs in graphs:
            graph.replay()
            assert_same_bits(outs, [decode(q, *caches, k, v, lengths) for caches in layers])


@pytest.mark.parametrize("wrapped", ["k", "v", "cache_seqlens", "sinks"])
def test_a_collectives_result_beside_a_plain_q(device, wrapped):
    (q, k, v), caches = random(device, 3, 3, 1, 2, 64), random(device, 2, 3, CAPACITY, 2, 64)
    given = {
        "k": k,
        "v": v,
        "cache_seqlens": torch.tensor(CACHED, device=device),
        "sinks": torch.rand(2, device=device),
    }
    outs = [
        flash_attn_3.flash_attn_with_kvcache(q, *caches.clone(), **given | change)
        for change in ({wrapped: AsyncCollectiveTensor(given[wrapped])}, {})
    ]
    assert_same_bits(*outs)
