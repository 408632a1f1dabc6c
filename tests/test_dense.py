"""`attention` and its gradients against the reference, on every device. Lengths are (Sq, Sk)."""

import math
import random
from dataclasses import replace

import pytest
import torch
from accuracy import assert_same_bits
from problems import KERNEL_SIZES, Results, check_random_problem, make_problem

import atomattn

causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
# Over long keys, this chooses between the fused backward pass and the separate ones.
both_backward_paths = pytest.mark.parametrize("deterministic", [False, True], ids=["fused", "passes"])


class TestShapes:
    @causal_or_not
    @pytest.mark.parametrize("sizes", KERNEL_SIZES, ids=str)
    def test_each_kernel(self, device, dtype, sizes, causal):
        check_random_problem((270, 270), device, dtype=dtype, batch=1, heads=(2, 2), sizes=sizes, causal=causal)

    @pytest.mark.parametrize("size", range(8, 257, 8))
    def test_every_head_size(self, device, size):
        check_random_problem((70, 139), device, batch=1, sizes=(size, size), causal=True)

    @pytest.mark.parametrize("size", range(8, 129, 8))
    def test_every_head_size_over_long_keys(self, device, size):
        check_random_problem((70, 901), device, batch=1, heads=(2, 1), sizes=(size, size), causal=True)

    @pytest.mark.parametrize("keys", [139, 901])
    @pytest.mark.parametrize(
        "sizes", [(64, 8), (128, 64), (136, 120), (192, 136), (256, 128), (64, 128), (8, 256)], ids=str
    )
    def test_v_of_another_size(self, device, sizes, keys):
        check_random_problem((70, keys), device, batch=1, heads=(2, 1), sizes=sizes)

    @causal_or_not
    @pytest.mark.parametrize(
        "lengths",
        [
            (1, 1),
            (1, 2),
            (2, 1),
            (32, 33),
            (33, 32),
            (64, 65),
            (127, 129),
            (128, 128),
            (129, 127),
            (256, 256),
            (385, 81),
            (5, 640),
        ],
        ids=str,
    )
    def test_lengths_around_tiles(self, device, lengths, causal):
        check_random_problem(lengths, device, heads=(2, 2), causal=causal)

    @pytest.mark.parametrize("lengths", [(45, 140), (45, 901), (1, 901)], ids=str)
    @pytest.mark.parametrize("heads", [(1, 1), (5, 5), (9, 3), (14, 2), (16, 1), (33, 1)], ids=str)
    def test_gqa_ratios(self, device, heads, lengths):
        check_random_problem(lengths, device, batch=1, heads=heads, causal=True)

    @both_backward_paths
    @pytest.mark.parametrize("lengths", [(1, 5000), (8, 9001), (40, 6000), (3001, 77), (1500, 750)], ids=str)
    def test_so_few_tiles_that_they_are_split(self, device, lengths, deterministic):
        check_random_problem(lengths, device, batch=1, heads=(2, 1), sizes=(128, 128), deterministic=deterministic)

    @pytest.mark.cuda
    @both_backward_paths
    @pytest.mark.parametrize("band", [{}, {"causal": True}, {"window": (800, 100)}], ids=["full", "causal", "window"])
    @pytest.mark.parametrize("size", [64, 128])
    def test_more_tiles_than_sms(self, dtype, size, band, deterministic):
        options = {"batch": 3, "heads": (16, 8), "sizes": (size, size), "deterministic": deterministic}
        check_random_problem((1700, 1801), "cuda", dtype=dtype, **options, **band)

    @pytest.mark.cuda
    @causal_or_not
    @pytest.mark.parametrize("sizes", KERNEL_SIZES, ids=str)
    def test_many_short_sequences(self, sizes, causal):
        check_random_problem((333, 333), "cuda", batch=20, heads=(12, 4), sizes=sizes, causal=causal)

    @pytest.mark.cuda
    @pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (3, 22_000)])
    def test_more_heads_than_a_grid_dimension_holds(self, batch, heads):
        check_random_problem((4, 4), "cuda", dtype=torch.float16, batch=batch, heads=(heads, heads), causal=True)

    @pytest.mark.parametrize(
        ("batch", "lengths"), [(0, (5, 7)), (2, (0, 7)), (2, (5, 0)), (2, (200, 0)), (2, (0, 0))], ids=str
    )
    def test_empty_tensors(self, device, batch, lengths):
        check_random_problem(lengths, device, batch=batch, causal=True, with_grad_lse=True)

    @pytest.mark.parametrize("seed_", range(24))
    def test_random_configurations(self, device, seed_):
        rng = random.Random(seed_)
        heads_kv, size, keys = (
            rng.randint(1, 3),
            8 * rng.randint(1, rng.choice([16, 32])),
            rng.randint(1, rng.choice([200, 2000])),
        )
        check_random_problem(
            (int(2 ** rng.uniform(0, 8)), keys),
            device,
            dtype=rng.choice([torch.bfloat16, torch.float16]),
            batch=rng.randint(1, 2),
            heads=(heads_kv * rng.randint(1, 4), heads_kv),
            sizes=(size, rng.choice([size, 8 * rng.randint(1, size // 8)])),
            with_grad_lse=rng.random() < 0.5,
            causal=rng.random() < 0.5,
            causal_offset=rng.choice([None, rng.randint(-20, keys)]),
            window=rng.choice([None, (rng.randint(0, keys), rng.choice([-1, 0, rng.randint(1, 200)]))]),
        )


class TestVisibility:
    @causal_or_not
    @pytest.mark.parametrize(
        "window", [(0, 0), (3, 0), (127, 0), (200, 17), (-1, 5), (20, -1), (-1, -1), (2**31 - 1, 2**31 - 1)], ids=str
    )
    def test_windows(self, device, window, causal):
        check_random_problem((300, 421), device, batch=1, heads=(2, 1), causal=causal, window=window)

    @pytest.mark.parametrize("offset", [-1000, -130, -1, 0, 1, 77, 200, 1000, 2**30 - 1, 1 - 2**30])
    @pytest.mark.parametrize("band", [{"causal": True}, {"window": (40, 9)}], ids=["causal", "window"])
    def test_offsets(self, device, band, offset):
        check_random_problem((200, 261), device, batch=1, heads=(2, 1), causal_offset=offset, **band)

    @both_backward_paths
    @pytest.mark.parametrize(
        "band",
        [
            pytest.param({"causal": True}, id="causal"),
            pytest.param({"causal": True, "causal_offset": 777}, id="last-keys-unseen"),
            pytest.param({"causal": True, "window": (900, 0)}, id="first-keys-unseen"),
            pytest.param({"window": (500, 333), "causal_offset": 600}, id="two-sided"),
        ],
    )
    def test_bands_over_long_keys(self, device, band, deterministic):
        check_random_problem((210, 1601), device, batch=1, heads=(3, 1), deterministic=deterministic, **band)

    @both_backward_paths
    def test_long_rows_after_empty_ones(self, device, deterministic):
        check_random_problem(
            (1900, 1750), device, batch=1, heads=(1, 1), causal=True, with_grad_lse=True, deterministic=deterministic
        )

    def test_right_window_is_not_cut_to_the_key_length(self, device):
        problem = make_problem((8, 2), device, window=(1, 100))
        results = problem.run()
        problem.check(results)
        assert results.lse.isfinite().all()

    @pytest.mark.parametrize("lengths", [(3, 100), (150, 203), (70, 901)], ids=str)
    @pytest.mark.parametrize("poisoned", ["q", "k", "v", "grad_out"])
    def test_nan_stays_in_its_sequence(self, device, lengths, poisoned):
        clean = make_problem(lengths, device, batch=3, heads=(2, 1))
        tensor = getattr(clean, poisoned).clone()
        tensor[1] = math.nan
        results = replace(clean, **{poisoned: tensor}).run()
        others = {name: getattr(clean, name)[::2] for name in ("q", "k", "v", "grad_out")}
        replace(clean, **others).check([x[::2] for x in results])


class TestRing:
    """Each rank holds a shard of K and V, and its backward gets the output and LSE merged over all of them."""

    @causal_or_not
    @pytest.mark.parametrize(("lengths", "shards"), [((300, 300), 3), ((100, 1900), 2)], ids=["short", "long"])
    def test_shards_add_up_to_the_whole(self, device, lengths, shards, causal):
        whole = make_problem(lengths, device, batch=1, causal=causal, with_grad_lse=True)
        first_offset, step = lengths[1] - lengths[0], lengths[1] // shards
        parts = [
            replace(whole, k=k, v=v, options={"causal": causal, "causal_offset": first_offset - rank * step})
            for rank, (k, v) in enumerate(zip(whole.k.split(step, 2), whole.v.split(step, 2), strict=True))
        ]
        out, lse = atomattn.merge_states(*zip(*(part.attend(*part.inputs) for part in parts), strict=True))
        dq, dk, dv = zip(*(part.backward(out, lse) for part in parts), strict=True)
        whole.check(Results(out, lse, torch.stack(dq).sum(0), torch.cat(dk, 2), torch.cat(dv, 2)))

    def test_half_of_the_rows_as_views(self, device):
        whole = make_problem((300, 300), device, causal=True)
        out, lse = (x[:, :, 150:] for x in whole.attend(*whole.inputs))
        half = replace(whole, q=whole.q[:, :, 150:], grad_out=whole.grad_out[:, :, 150:])
        half.check(Results(out, lse, *half.backward(out, lse)))

    def test_autograd_through_a_merge(self, device):
        problem = make_problem((100, 300), device)

        def attend_in_halves(q, k, v):
            parts = [problem.attend(q, *half) for half in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)]
            return atomattn.merge_states(*zip(*parts, strict=True))

        problem.check(problem.differentiate(attend_in_halves))


def test_defaults_are_not_causal_and_return_only_the_output(device):
    problem = make_problem((40, 50), device)
    assert_same_bits(atomattn.attention(*problem.inputs), problem.run().out)


@pytest.mark.cuda
@both_backward_paths
def test_memory_is_linear_in_the_length(deterministic):
    problem = make_problem((131_072, 131_072), "cuda", batch=1, heads=(2, 2), sizes=(128, 128), causal=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = problem.differentiate(deterministic=deterministic)
    assert torch.cuda.max_memory_allocated() - before < 6.5 * problem.q.nbytes

    # Only the last queries see the last keys, so all of their results follow from those queries alone.
    tail = replace(problem, q=problem.q[:, :, -64:], grad_out=problem.grad_out[:, :, -64:])
    expected = tail.expected()
    for gradient, known in ((expected.dk, results.dk), (expected.dv, results.dv)):
        gradient[:, :, -64:] = known[:, :, -64:]
    tail.check(Results(*(x[:, :, -64:] for x in results[:3]), expected.dk, expected.dv))
