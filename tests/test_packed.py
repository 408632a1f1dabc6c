"""`varlen_attention` and its gradients against the reference, on every device. A sequence is (Sq, Sk)."""

import math
import random
from dataclasses import replace

import pytest
import torch
from accuracy import assert_same_bits
from problems import KERNEL_SIZES, LONG, SHORT, Results, check_random_problem, make_problem

causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
short_or_long = pytest.mark.parametrize("lengths", [SHORT["packed"], LONG["packed-long"]], ids=["short", "long"])


def assert_harms_only(victim, clean, results):
    """Every sequence of the clean problem but the victim must be right in `results`."""
    (rows, keys), expected = clean.sequences()[victim], clean.expected()
    for result, right, place in zip(results, expected, Results(rows, (..., rows), rows, keys, keys), strict=True):
        result[place] = right[place]
    clean.check(results)


class TestShapes:
    @causal_or_not
    @pytest.mark.parametrize("sizes", KERNEL_SIZES, ids=str)
    def test_each_kernel(self, device, dtype, sizes, causal):
        check_random_problem(SHORT["packed"], device, dtype=dtype, heads=(2, 1), sizes=sizes, causal=causal)

    @pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (40, 40), (120, 72), (200, 136)], ids=str)
    def test_long_keys(self, device, dtype, sizes):
        check_random_problem(LONG["packed-long"], device, dtype=dtype, heads=(2, 1), sizes=sizes, causal=True)

    @short_or_long
    @pytest.mark.parametrize("heads", [(1, 1), (3, 3), (9, 3), (7, 1), (16, 1)], ids=str)
    def test_gqa_ratios(self, device, heads, lengths):
        check_random_problem(lengths, device, heads=heads, causal=True)

    def test_lengths_around_tiles(self, device):
        lengths = [(n, n) for n in (1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 256, 257)]
        check_random_problem(lengths, device, heads=(2, 2), causal=True)

    def test_one_query_each_over_split_keys(self, device):
        check_random_problem([(1, 4096)] * 4, device, heads=(8, 2))

    @pytest.mark.cuda
    @pytest.mark.parametrize(("size", "deterministic"), [(64, False), (128, False), (128, True), (256, False)])
    def test_more_tiles_than_sms(self, size, deterministic):
        lengths = [(n, n) for n in (3000, 1, 2500, 130, 1900, 2222)]
        check_random_problem(
            lengths, "cuda", heads=(16, 8), sizes=(size, size), causal=True, deterministic=deterministic
        )

    @pytest.mark.cuda
    def test_more_sequences_than_a_grid_dimension_holds(self):
        dense = make_problem((4, 4), "cuda", batch=66_000, heads=(1, 1), causal=True)
        offsets = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], 4 * torch.arange(66_001, device="cuda"))
        tensors = {name: getattr(dense, name).view(-1, 1, 64) for name in ("q", "k", "v", "grad_out")}
        out, lse, *gradients = replace(dense, offsets=offsets, **tensors).run()
        dense.check(Results(out.view_as(dense.q), lse.view(-1, 1, 4), *(x.view_as(dense.q) for x in gradients)))

    @pytest.mark.parametrize("seed_", range(16))
    def test_random_configurations(self, device, seed_):
        rng = random.Random(seed_)
        heads_kv, size, most_keys = rng.randint(1, 2), 8 * rng.randint(1, rng.choice([16, 32])), rng.choice([200, 2500])
        lengths = [
            (rng.choice([0, 1, rng.randint(2, 9), rng.randint(10, 200)]), rng.randint(0, most_keys))
            for _ in range(rng.randint(1, 5))
        ]
        check_random_problem(
            lengths,
            device,
            dtype=rng.choice([torch.bfloat16, torch.float16]),
            heads=(heads_kv * rng.randint(1, 4), heads_kv),
            sizes=(size, rng.choice([size, 8 * rng.randint(1, size // 8)])),
            padding=(rng.randint(0, 3), rng.randint(0, 3)),
            with_grad_lse=rng.random() < 0.5,
            causal=rng.random() < 0.5,
            window=rng.choice([None, (rng.randint(0, most_keys), rng.choice([-1, 0, rng.randint(1, 200)]))]),
        )


class TestVisibility:
    @causal_or_not
    @pytest.mark.parametrize(
        "window", [(0, 0), (3, 0), (127, 0), (100, 17), (-1, 5), (20, -1), (1, 100), (2**31 - 1, 2**31 - 1)], ids=str
    )
    def test_windows(self, device, window, causal):
        check_random_problem([*SHORT["packed"], (8, 2)], device, heads=(2, 1), causal=causal, window=window)

    @pytest.mark.parametrize("deterministic", [False, True], ids=["fused", "passes"])
    @pytest.mark.parametrize("window", [(800, 0), (750, 40)], ids=str)
    def test_windows_over_long_keys(self, device, window, deterministic):
        check_random_problem(LONG["packed-long"], device, window=window, deterministic=deterministic)

    @causal_or_not
    def test_more_queries_than_keys(self, device, causal):
        check_random_problem([(8, 2), (300, 20), (2, 1), (140, 130)], device, causal=causal, with_grad_lse=True)


class TestPadding:
    @short_or_long
    @pytest.mark.parametrize("padding", [(0, 2), (3, 0), (150, 300)], ids=str)
    @pytest.mark.parametrize("sizes", [(64, 64), (192, 128)], ids=str)
    def test_rows_outside_every_sequence(self, device, lengths, padding, sizes):
        check_random_problem(lengths, device, heads=(2, 1), sizes=sizes, padding=padding, with_grad_lse=True)

    @causal_or_not
    @pytest.mark.parametrize(
        "lengths",
        [
            pytest.param([(0, 0), (1, 3), (0, 0), (1, 5)], id="between-decodes"),
            pytest.param([(0, 200), (150, 150), (40, 40), (0, 7)], id="no-queries"),
            pytest.param([(200, 0), (150, 150), (1, 0)], id="no-keys"),
            pytest.param([(0, 0), (0, 1), (140, 0), (0, 1500), (130, 3045)], id="beside-long-keys"),
        ],
    )
    def test_empty_sequences(self, device, lengths, causal):
        check_random_problem(lengths, device, heads=(3, 1), sizes=(128, 128), causal=causal)

    @pytest.mark.parametrize("padding", [(0, 0), (0, 5)], ids=["empty-tensors", "only-padding"])
    @pytest.mark.parametrize("lengths", [[(0, 0)], [(0, 9), (0, 200)], [(9, 0), (200, 0)]], ids=str)
    def test_nothing_to_attend(self, device, lengths, padding):
        check_random_problem(lengths, device, padding=padding, causal=True)

    def test_no_sequences(self, device):
        problem = make_problem([(0, 0)], device, padding=(0, 5))
        problem.check(replace(problem, offsets={name: x[:1] for name, x in problem.offsets.items()}).run())


class TestIsolation:
    @short_or_long
    @pytest.mark.parametrize("poisoned", ["q", "k", "v", "grad_out"])
    def test_nan_stays_in_its_sequence(self, device, lengths, poisoned):
        clean = make_problem(lengths, device, heads=(2, 1))
        tensor, (rows, keys) = getattr(clean, poisoned).clone(), clean.sequences()[1]
        tensor[keys if poisoned in ("k", "v") else rows] = math.nan
        assert_harms_only(1, clean, replace(clean, **{poisoned: tensor}).run())

    @short_or_long
    @pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
    @pytest.mark.parametrize(("index", "offset"), [(-1, 5000), (-1, 2**31 - 1), (-1, 0), (0, -5), (0, -(2**31))])
    def test_bad_offset_harms_only_its_sequence(self, device, lengths, name, index, offset):
        clean = make_problem(lengths, device, heads=(1, 1))
        bad = clean.offsets[name].clone()
        bad[index] = offset
        assert_harms_only(index, clean, replace(clean, offsets=clean.offsets | {name: bad}).run())


@pytest.mark.parametrize(
    "convert",
    [pytest.param(torch.Tensor.long, id="int64"), pytest.param(lambda x: torch.stack([x, ~x], -1)[:, 0], id="strided")],
)
def test_any_view_of_the_offsets(device, convert):
    problem = make_problem(SHORT["packed"], device, causal=True)
    converted = replace(problem, offsets={name: convert(x) for name, x in problem.offsets.items()})
    assert_same_bits(converted.run(deterministic=True), problem.run(deterministic=True))


def test_same_shapes_with_other_lengths(device):
    for lengths in ([(100, 100), (200, 200)], [(299, 1), (1, 299)], [(0, 0), (300, 300)]):
        check_random_problem(lengths, device, causal=True)
