"""`paged_attention` against the reference, on every device. A request is (query length, KV length)."""

import math
import random
from dataclasses import replace

import pytest
import torch
from accuracy import assert_close_to_float32, assert_same_bits
from batches import make_batch, make_batch_from_sequence
from jumps import JUMPS, add_score_jumps
from views import VIEWS, gaps_are_untouched

import atomattn
from atomattn import reference

# With the default 4 query heads for each KV head, these straddle the 8, 16 and 32 rows of narrow atoms and the 128
# rows of a wide one, and end on both sides of page and key tile boundaries.
NARROW = [(1, 1), (1, 300), (2, 17), (3, 128), (4, 129), (5, 5), (8, 255)]
WIDE = [(9, 64), (32, 256), (33, 33), (70, 401)]
MIXED = [*NARROW[:3], *WIDE[:2], *NARROW[3:], *WIDE[2:]]
# So little work over so many keys that the planner splits them.
SPLIT = [(1, 3000), (7, 1500), (20, 2500)]

kinds_of_batch = pytest.mark.parametrize("requests", [MIXED, SPLIT], ids=["mixed", "split"])
# Pages that are a multiple of 8 load by TMA, and others by cp.async.
kinds_of_page = pytest.mark.parametrize("page_size", [16, 5], ids=["page16", "page5"])


def check_random_batch(requests, device, **options):
    batch = make_batch(requests, device, **options)
    batch.check(*batch.attend())


def assert_harms_only(victim, clean, result):
    """Every request of the clean batch but the victim must be right in `result`."""
    kv_lens, rows = clean.kv_lens.clone(), clean.rows(victim)
    out, lse = (x.clone() for x in result)
    kv_lens[victim], out[rows], lse[:, rows] = 0, 0, -math.inf
    replace(clean, kv_lens=kv_lens).check(out, lse)


class TestShapes:
    @kinds_of_page
    @pytest.mark.parametrize("requests", [NARROW, WIDE, MIXED, SPLIT], ids=["narrow", "wide", "mixed", "split"])
    def test_kinds_of_batch(self, device, dtype, requests, page_size):
        check_random_batch(requests, device, dtype=dtype, page_size=page_size)

    @pytest.mark.parametrize("head_dim", range(8, 257, 8))
    def test_every_head_size(self, device, head_dim):
        check_random_batch(MIXED, device, heads=(4, 1), head_dim=head_dim)

    @kinds_of_page
    @pytest.mark.parametrize("sizes", [(64, 64), (72, 72), (192, 128), (192, 192), (256, 256)], ids=str)
    def test_each_kernel_with_split_keys(self, device, dtype, sizes, page_size):
        options = {"head_dim": sizes[0], "head_dim_v": sizes[1], "page_size": page_size}
        check_random_batch([(3, 70), (40, 97), *SPLIT], device, dtype=dtype, heads=(4, 1), **options)

    @pytest.mark.parametrize("sizes", [(64, 8), (128, 64), (136, 120), (192, 128), (192, 136), (256, 128)], ids=str)
    def test_narrower_v(self, device, sizes):
        check_random_batch(MIXED, device, head_dim=sizes[0], head_dim_v=sizes[1])

    @pytest.mark.parametrize("sizes", [(64, 128), (128, 136), (8, 256)], ids=str)
    def test_wider_v(self, device, sizes):
        check_random_batch(MIXED, device, head_dim=sizes[0], head_dim_v=sizes[1])

    @pytest.mark.parametrize("head_dim", [128, 256])
    @pytest.mark.parametrize("page_size", [1, 2, 7, 8, 24, 32, 64, 100, 128, 136, 256, 1024])
    def test_page_sizes(self, device, page_size, head_dim):
        check_random_batch([*MIXED, (1, 1500)], device, page_size=page_size, head_dim=head_dim)

    @pytest.mark.parametrize("heads", [(1, 1), (5, 5), (9, 3), (28, 4), (32, 2), (32, 1), (33, 1), (160, 1)], ids=str)
    def test_gqa_ratios(self, device, heads):
        requests = [(1, 1100), (2, 130), (4, 4), (10, 200), (32, 77), (45, 140)]
        check_random_batch(requests, device, heads=heads, head_dim=64)

    @pytest.mark.parametrize("q_len", [1, 9])
    def test_every_length_of_the_last_tile(self, device, q_len):
        check_random_batch([(q_len, kv_len) for kv_len in range(1, 132)], device, heads=(4, 1), head_dim=64)

    @pytest.mark.parametrize("request_", [(1, 5000), (8, 9001), (40, 20000), (1, 70001)], ids=str)
    def test_one_long_request(self, device, request_):
        check_random_batch([request_], device, heads=(4, 1))

    @pytest.mark.cuda
    @kinds_of_page
    @pytest.mark.parametrize("head_dim", [64, 128, 192, 256])
    def test_more_atoms_than_sms(self, head_dim, page_size):
        decodes = [(1 + i % 3, 1 + 67 * i) for i in range(40)]
        requests = [(700, 1500), *decodes, (900, 900), (130, 4000)]
        check_random_batch(requests, "cuda", heads=(32, 8), head_dim=head_dim, page_size=page_size)

    @pytest.mark.cuda
    def test_more_requests_than_a_grid_dimension_holds(self):
        count = 70_000
        batch = make_batch([(1, 1)] * count, "cuda", heads=(1, 1), head_dim=64, page_size=1)
        out, _ = batch.attend()
        assert_same_bits(out, batch.v_cache[batch.block_table[:, 0], 0])

    @pytest.mark.parametrize("seed_", range(20))
    def test_random_configurations(self, device, seed_):
        rng = random.Random(seed_)
        heads_kv, head_dim = rng.randint(1, 3), 8 * rng.randint(1, 32)
        requests = [
            (rng.choice([0, 1, 1, rng.randint(2, 9), rng.randint(10, 150)]), int(2 ** rng.uniform(0, 11)))
            for _ in range(rng.randint(1, 8))
        ]
        check_random_batch(
            requests,
            device,
            dtype=rng.choice([torch.bfloat16, torch.float16]),
            heads=(heads_kv * rng.randint(1, 8), heads_kv),
            head_dim=head_dim,
            head_dim_v=rng.choice([head_dim, 8 * rng.randint(1, head_dim // 8)]),
            page_size=rng.choice([1, 16, rng.randint(1, 70), 8 * rng.randint(1, 20)]),
            causal=rng.random() < 0.6,
            window=rng.choice([None, (rng.randint(0, 400), rng.choice([-1, 0, rng.randint(1, 50)]))]),
            tokens=sum(q_len for q_len, _ in requests) + rng.randint(1, 3),
        )

    @pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=["fp32", "fp64"])
    @kinds_of_batch
    def test_torch_backend_takes_wide_floats(self, requests, precision):
        check_random_batch(requests, "cpu", dtype=precision)


class TestVisibility:
    @kinds_of_batch
    def test_non_causal(self, device, requests):
        check_random_batch(requests, device, causal=False)

    @pytest.mark.parametrize("causal", [True, False], ids=["causal", "non-causal"])
    @pytest.mark.parametrize(
        "window", [(0, 0), (3, 0), (127, 0), (200, 17), (-1, 5), (20, -1), (-1, -1), (2**31 - 1, 2**31 - 1)], ids=str
    )
    def test_windows(self, device, window, causal):
        check_random_batch([*MIXED, (150, 150), (50, 20)], device, head_dim=64, causal=causal, window=window)

    @kinds_of_page
    def test_window_over_split_keys(self, device, page_size):
        check_random_batch([(1, 9000), (20, 7001)], device, heads=(4, 1), page_size=page_size, window=(3000, 0))

    def test_right_window_is_not_cut_to_the_kv_length(self, device):
        batch = make_batch([(8, 2), (200, 2)], device, causal=False, window=(1, 100))
        out, lse = batch.attend()
        batch.check(out, lse)
        assert lse[:, :8].isfinite().all()

    @pytest.mark.parametrize("causal", [True, False], ids=["causal", "non-causal"])
    def test_more_queries_than_keys(self, device, causal):
        check_random_batch([(8, 2), (300, 20), (2, 1), (140, 130)], device, causal=causal)


class TestScores:
    @kinds_of_batch
    @pytest.mark.parametrize("scale", [0.5, 1e-4, 0.0, -0.1])
    def test_any_finite_scale(self, device, requests, scale):
        batch = make_batch(requests, device)
        batch.check(*batch.attend(scale=scale), scale=scale)

    @pytest.mark.parametrize("q_len", [1, 40])
    @pytest.mark.parametrize("kv_len", [4, 4096])
    def test_very_negative_scores_give_the_mean_of_v(self, device, q_len, kv_len):
        batch = make_batch([(q_len, kv_len)], device, causal=False)
        batch.q.fill_(32)
        batch.k_cache.fill_(-32)
        batch.check(*batch.attend())

    @pytest.mark.parametrize("q_len", [1, 40])
    def test_huge_scores_cancel(self, device, q_len):
        batch = make_batch([(q_len, q_len)], device, heads=(1, 1), head_dim=64)
        for tensor in batch.tensors:
            tensor.fill_(133120)
        out, _ = batch.attend()
        assert_same_bits(out, torch.full_like(out, 133120))

    def test_scores_beyond_the_range_of_fp16(self, device):
        batch = make_batch([(1, 1), (40, 1)], device, dtype=torch.float16, heads=(1, 1), causal=False)
        batch.q.fill_(200)
        batch.k_cache.fill_(200)
        out, _ = batch.attend()
        assert_same_bits(out, batch.v_cache[batch.block_table[[0] + [1] * 40, 0], 0])

    @pytest.mark.parametrize("slope", [0.5, -0.5], ids=["rising", "falling"])
    def test_maximum_that_moves_from_tile_to_tile(self, device, dtype, slope):
        batch = make_batch([(1, 2048), (20, 2048)], device, dtype=dtype, head_dim=64)
        batch.q[..., 0] = 8
        batch.k_cache[batch.block_table, :, :, 0] = slope * torch.arange(128, device=device).to(dtype)[:, None, None]
        batch.check(*batch.attend())

    @pytest.mark.parametrize("jump", JUMPS)
    @pytest.mark.parametrize("requests", [[(1, 700), (70, 700)] * 4, SPLIT], ids=["many", "split"])
    def test_scores_that_jump_in_a_later_tile(self, device, dtype, requests, jump):
        # A GPU needs this many heads to leave the many requests' keys unsplit.
        heads_kv = 32 if device.type == "cuda" and requests is not SPLIT else 1
        q, k, v = (torch.randn(3000, group * heads_kv, 64, dtype=dtype, device=device) for group in (4, 1, 1))
        add_score_jumps(q, k, jump)
        batch = make_batch_from_sequence(requests, q, k, v)
        out, lse = batch.attend()
        batch.check(out, lse)
        assert_close_to_float32(out, reference.paged_attention(*(x.float() for x in batch.tensors), *batch.metadata))


class TestPadding:
    def test_rows_outside_every_request(self, device):
        check_random_batch(MIXED, device, tokens=500)

    def test_rows_before_the_first_request(self, device):
        batch = make_batch(MIXED, device)
        batch = replace(
            batch, cu_seqlens_q=batch.cu_seqlens_q[4:], kv_lens=batch.kv_lens[4:], block_table=batch.block_table[4:]
        )
        batch.check(*batch.attend())

    def test_empty_requests_between_decodes(self, device):
        check_random_batch([(0, 0), (1, 3), (0, 0), (1, 5), (0, 40)], device, heads=(9, 3), head_dim=64)

    @pytest.mark.parametrize("kv_len", [0, -1])
    def test_requests_without_keys(self, device, kv_len):
        check_random_batch([(1, kv_len), (1, 50), (150, kv_len), (40, 90), (0, kv_len)], device)

    @pytest.mark.parametrize("requests", [[(0, 0)], [(1, -1)] * 3], ids=["no-queries", "no-keys"])
    def test_nothing_but_padding(self, device, requests):
        check_random_batch(requests, device, tokens=5)

    def test_cache_without_pages(self, device):
        batch = make_batch([(1, 0), (40, 0)], device)
        batch = replace(batch, k_cache=batch.k_cache[:0], v_cache=batch.v_cache[:0])
        batch.check(*batch.attend())

    def test_no_tokens(self, device):
        batch = make_batch([(0, 10)], device)
        out, lse = batch.attend(batch.plan(max_tokens=8))
        assert (out.shape, lse.shape) == ((0, 8, 128), (8, 0))

    def test_table_much_wider_than_any_request(self, device):
        check_random_batch(MIXED, device, columns=4096)

    @kinds_of_page
    @kinds_of_batch
    def test_unused_slots_and_entries_change_no_bit(self, device, requests, page_size):
        dirty = make_batch(requests, device, page_size=page_size, window=(250, 0))
        clean = replace(
            dirty,
            k_cache=dirty.k_cache.nan_to_num(),
            v_cache=dirty.v_cache.nan_to_num(),
            block_table=dirty.block_table.clamp(0, len(dirty.k_cache) - 1),
        )
        assert_same_bits(dirty.attend(), clean.attend())


@pytest.mark.parametrize("victim", [1, 4], ids=["decode", "prefill"])
class TestIsolation:
    @kinds_of_page
    @pytest.mark.parametrize("poisoned", ["q", "k_cache", "v_cache"])
    def test_nan_stays_in_its_request(self, device, victim, poisoned, page_size):
        clean = make_batch(MIXED, device, page_size=page_size)
        tensor = getattr(clean, poisoned).clone()
        pages = clean.block_table[victim, : math.ceil(MIXED[victim][1] / page_size)]
        tensor[clean.rows(victim) if poisoned == "q" else pages] = math.nan
        assert_harms_only(victim, clean, replace(clean, **{poisoned: tensor}).attend())

    @kinds_of_page
    @pytest.mark.parametrize("page_id", [-1, 10**6, 2**31 - 1, -(2**31)])
    def test_bad_page_id(self, device, victim, page_id, page_size):
        clean = make_batch(MIXED, device, page_size=page_size)
        block_table = clean.block_table.clone()
        block_table[victim, 2] = page_id
        assert_harms_only(victim, clean, replace(clean, block_table=block_table).attend())

    @pytest.mark.parametrize("kv_len", [-7, -(2**31), 5000, 2**31 - 1])
    def test_bad_kv_length(self, device, victim, kv_len):
        clean = make_batch(MIXED, device)
        kv_lens = clean.kv_lens.clone()
        kv_lens[victim] = kv_len
        assert_harms_only(victim, clean, replace(clean, kv_lens=kv_lens).attend())


class TestBadOffsets:
    @pytest.mark.parametrize(("index", "offset"), [(-1, 300), (-1, 2**31 - 1), (0, -5), (0, -(2**31))])
    def test_offset_outside_q_writes_nothing_outside_out(self, device, index, offset):
        clean = make_batch(MIXED, device)
        cu_seqlens_q = clean.cu_seqlens_q.clone()
        cu_seqlens_q[index] = offset
        bad, tokens = replace(clean, cu_seqlens_q=cu_seqlens_q), len(clean.q)
        guarded = clean.q.new_full((3, *clean.q.shape), 7)
        result = bad.attend(bad.plan(max_tokens=2 * tokens), out=guarded[1])
        assert_harms_only(index % len(MIXED), clean, result)
        assert (guarded[::2] == 7).all()

    def test_last_offset_that_goes_backwards(self, device):
        clean = make_batch(MIXED, device)
        cu_seqlens_q = clean.cu_seqlens_q.clone()
        cu_seqlens_q[-1] = 3
        assert_harms_only(len(MIXED) - 1, clean, replace(clean, cu_seqlens_q=cu_seqlens_q).attend())

    def test_bad_batch_leaves_no_trace_in_the_plan(self, device):
        batch = make_batch(SPLIT * 3, device)
        overlapping = torch.tensor([0, len(batch.q)] * 5, dtype=torch.int32, device=device)
        plan = replace(batch, cu_seqlens_q=overlapping).plan()
        batch.attend(plan)
        plan.update(*batch.metadata)
        batch.check(*batch.attend(plan))


def nan_like(tensor, *shape):
    return tensor.new_full(shape, math.nan)


# Each makes NaN-filled views (k, v) with the shape of an [NB,P,Hk,D] cache.
CACHE_VIEWS = {
    "vllm-nhd": lambda x, n, p, h, d: nan_like(x, n, p, h, 2 * d).chunk(2, 3),
    "vllm-hnd": lambda x, n, p, h, d: nan_like(x, n, h, p, 2 * d).transpose(1, 2).chunk(2, 3),
    "k-and-v-in-each-page": lambda x, n, p, h, d: nan_like(x, n, 2, p, h, d).unbind(1),
    "deepspeed": lambda x, n, p, h, d: nan_like(x, n, p, 2, h, d).unbind(2),
    "heads-first": lambda x, n, p, h, d: nan_like(x, 2, h, n, p, d).permute(0, 2, 3, 1, 4).unbind(0),
    "padded-pages": lambda x, n, p, h, d: nan_like(x, 2, n, p + 3, h, d)[:, :, :p].unbind(0),
    "unlike-k-and-v": lambda x, n, p, h, d: (nan_like(x, n, p, h, d), nan_like(x, n, h, p, d).transpose(1, 2)),
    "misaligned": lambda x, n, p, h, d: nan_like(x, 2, n, p, h, d + 3)[..., 1 : d + 1].unbind(0),
}


class TestViews:
    @pytest.mark.parametrize("view", VIEWS)
    def test_q(self, device, view):
        batch = make_batch(MIXED, device)
        batch.check(*replace(batch, q=VIEWS[view](batch.q)).attend())

    def test_q_sliced_from_fused_qkv(self, device):
        batch = make_batch(MIXED, device)
        qkv = torch.cat([batch.q, nan_like(batch.q, len(batch.q), 4, 128)], 1)
        batch.check(*replace(batch, q=qkv[:, :8]).attend())

    @kinds_of_batch
    @pytest.mark.parametrize("view", VIEWS)
    def test_out(self, device, view, requests):
        batch = make_batch(requests, device, head_dim=72, tokens=180)
        out = VIEWS[view](torch.full_like(batch.q, math.nan))
        returned, lse = batch.attend(out=out)
        assert returned is out
        batch.check(out, lse)
        assert gaps_are_untouched(out)

    @kinds_of_page
    @pytest.mark.parametrize("view", CACHE_VIEWS)
    def test_caches(self, device, view, page_size):
        batch = make_batch(MIXED, device, head_dim=72, page_size=page_size)
        k_cache, v_cache = CACHE_VIEWS[view](batch.k_cache, *batch.k_cache.shape)
        viewed = replace(batch, k_cache=k_cache.copy_(batch.k_cache), v_cache=v_cache.copy_(batch.v_cache))
        batch.check(*viewed.attend())

    def test_v_that_is_a_view_of_k(self, device):
        batch = make_batch(MIXED, device, head_dim=192)
        batch = replace(batch, v_cache=batch.k_cache[..., :128])
        batch.check(*batch.attend())

    def test_strides_of_zero(self, device):
        batch = make_batch(MIXED, device)
        q, k_cache = batch.q[:1].expand_as(batch.q), batch.k_cache[:, :, :1].expand_as(batch.k_cache)
        batch = replace(batch, q=q, k_cache=k_cache)
        batch.check(*batch.attend())

    def test_odd_strides_on_dimensions_of_size_one(self, device):
        batch = make_batch([(1, 100)], device, heads=(4, 1))
        q = batch.q.as_strided(batch.q.shape, (3, 128, 1))
        k_cache = batch.k_cache.as_strided(batch.k_cache.shape, (16 * 128, 128, 1, 1))
        batch.check(*replace(batch, q=q, k_cache=k_cache).attend())

    @pytest.mark.parametrize(
        "convert",
        [
            pytest.param(torch.Tensor.long, id="int64"),
            pytest.param(lambda x: torch.stack([x, ~x], -1)[..., 0], id="strided"),
            pytest.param(lambda x: torch.stack([~x, x], -1).long()[..., 1], id="strided-int64"),
            pytest.param(lambda x: torch.cat([x, ~x], -1)[..., : x.shape[-1]], id="sliced-columns"),
        ],
    )
    def test_metadata(self, device, convert):
        batch = make_batch(MIXED, device)
        plan = replace(
            batch,
            cu_seqlens_q=convert(batch.cu_seqlens_q),
            kv_lens=convert(batch.kv_lens),
            block_table=convert(batch.block_table),
        ).plan()
        batch.check(*batch.attend(plan))

    @pytest.mark.cuda
    @kinds_of_page
    def test_page_offsets_beyond_32_bits(self, page_size):
        batch = make_batch([(1, 100), (40, 100)], "cuda", page_size=page_size)
        pages, page_elements = len(batch.k_cache), batch.k_cache[0].numel()
        page_stride = (2**32 // (pages - 2) // 1024 + 1) * 1024
        if torch.cuda.mem_get_info()[0] < 2 * pages * page_stride:
            pytest.skip("needs about 10 GB of free GPU memory")
        pool = torch.empty(pages, page_stride, dtype=batch.q.dtype, device="cuda")
        k_cache, v_cache = pool[:, : 2 * page_elements].view(pages, 2, *batch.k_cache.shape[1:]).unbind(1)
        spread = replace(batch, k_cache=k_cache.copy_(batch.k_cache), v_cache=v_cache.copy_(batch.v_cache))
        batch.check(*spread.attend())


class TestPlan:
    def test_backend_follows_the_device(self, device):
        assert make_batch(MIXED, device).plan().backend == {"cpu": "torch", "cuda": "cute"}[device.type]

    def test_torch_backend_runs_on_any_device_when_named(self, device):
        batch = make_batch(MIXED, device)
        plan = batch.plan(backend="torch")
        assert plan.backend == "torch"
        batch.check(*batch.attend(plan))

    def test_summary_follows_updates(self, device):
        plan = make_batch(MIXED, device).plan()
        before = plan.summary()
        plan.update(*make_batch([(1, 10)], device).metadata)
        assert plan.summary() != before

    def test_defaults_are_causal_and_return_only_the_output(self, device):
        batch = make_batch(MIXED, device)
        plan = atomattn.plan(*batch.metadata, max_tokens=200, heads_q=8, heads_kv=2, head_dim=128, page_size=16)
        batch.check(atomattn.paged_attention(*batch.tensors, plan))

    @kinds_of_batch
    def test_same_call_gives_the_same_bits(self, device, requests):
        batch = make_batch(requests, device)
        plan = batch.plan()
        first = batch.attend(plan)
        for _ in range(20 if device.type == "cuda" else 1):
            assert_same_bits(batch.attend(plan), first)
        assert_same_bits(batch.attend(), first)

    def test_inputs_are_left_alone(self, device):
        batch = make_batch(MIXED, device)
        inputs = [*batch.tensors, *batch.metadata]
        copies = [x.clone() for x in inputs]
        batch.attend()
        torch.testing.assert_close(inputs, copies, rtol=0, atol=0, equal_nan=True)

    def test_one_plan_serves_layers_that_differ(self, device):
        batch = make_batch(SPLIT, device)
        plan = batch.plan()
        layers = [
            (batch, None),
            (replace(batch, q=-batch.q, k_cache=batch.v_cache, v_cache=batch.k_cache), None),
            (batch, 0.2),
            (replace(batch, q=batch.q.half(), k_cache=batch.k_cache.half(), v_cache=batch.v_cache.half()), None),
            (replace(batch, q=batch.q.transpose(0, 1).contiguous().transpose(0, 1)), None),
        ]
        for layer, scale in layers:
            layer.check(*layer.attend(plan, scale=scale), scale=scale)

    def test_update_inherits_nothing(self, device):
        plan = make_batch(MIXED, device, columns=200).plan(max_tokens=256)
        for requests in [SPLIT, [(1, 1)], [(256, 256)], [(0, 0)], MIXED, SPLIT[::-1]]:
            batch = make_batch(requests, device)
            plan.update(*batch.metadata)
            batch.check(*batch.attend(plan))

    def test_metadata_may_be_overwritten_after_planning(self, device):
        batch = make_batch(MIXED, device)
        plan, metadata = batch.plan(), [x.clone() for x in batch.metadata]
        plan.update(*metadata)
        for tensor in metadata:
            tensor.zero_()
        batch.check(*batch.attend(plan))

    def test_two_plans_share_nothing(self, device):
        batches = [make_batch(SPLIT, device), make_batch(MIXED, device, window=(30, 0))]
        plans = [batch.plan() for batch in batches]
        for batch, plan in zip(batches, plans, strict=True):
            batch.check(*batch.attend(plan))

    def test_requests_that_share_pages(self, device):
        batch = make_batch([(1, 700), (1, 530), (40, 600), (3, 512)], device)
        batch.block_table[:, :32] = batch.block_table[0, :32].clone()
        batch.check(*batch.attend())
