"""Softcap, ALiBi, sinks, chunks and spans: alone, and in random combinations with masks and dropout."""

import math
import random

import pytest
import torch
from accuracy import assert_accurate, assert_accurate_lse, assert_same_bits
from batches import make_batch
from variants import DENSE, PACKED, as_bias, blocks, cases, check, image_spans, score_shape, seed, sinks, slopes

pytestmark = pytest.mark.usefixtures("small_tiles")

# Each takes q. The cap is low enough to bend every score.
SCORE_VARIANTS = {
    "softcap": lambda q: {"softcap": 1.5},
    "alibi": lambda q: {"alibi_slopes": slopes(q)},
    "sinks": lambda q: {"sinks": sinks(q)},
}
EXTREMES = {
    "high-cap": lambda q: {"softcap": 50.0},
    "saturated-cap": lambda q: {"softcap": 5.0, "scale": 1.0},
    "cap-and-negative-scale": lambda q: {"softcap": 2.0, "scale": -0.1},
    "zero-scale": lambda q: {"softcap": 2.0, "scale": 0.0, "alibi_slopes": slopes(q), "sinks": sinks(q)},
    "biases-and-negative-scale": lambda q: {"scale": -0.1, "alibi_slopes": slopes(q), "sinks": sinks(q)},
    "rising-slopes": lambda q: {"alibi_slopes": -slopes(q)},
    "16-bit": lambda q: {"alibi_slopes": slopes(q).half(), "sinks": sinks(q).bfloat16()},
    "strided": lambda q: {"alibi_slopes": slopes(q).repeat_interleave(2)[::2], "sinks": sinks(q)[1].expand(q.shape[1])},
    "absent-sink": lambda q: {"sinks": sinks(q).masked_fill(sinks(q) < 0, -math.inf)},
}


def score_variants(q, *names):
    return {option: value for name in names for option, value in SCORE_VARIANTS[name](q).items()}


@cases(*DENSE, *PACKED, every_kernel=True)
@pytest.mark.parametrize("name", SCORE_VARIANTS)
def test_alone(case, name):
    problem = case.problem(causal=case.kind in ("tall", "waves", "few", "packed"), with_grad_lse=case.kind != "dense")
    check(problem, **score_variants(problem.q, name))


@cases("tall", "long", "few", "packed")
@pytest.mark.parametrize("name", EXTREMES)
def test_extremes(case, name):
    problem = case.problem(causal=True, with_grad_lse=True)
    check(problem, **EXTREMES[name](problem.q))


@cases("tall", "waves", every_kernel=True)
def test_steep_slopes(case):
    problem = case.problem(causal=True)
    check(problem, alibi_slopes=slopes(problem.q, 0.5))


@cases("dense", "long", "decode")
def test_steep_slopes_over_a_long_past(case):
    problem = case.problem()
    problem.options["alibi_slopes"] = slopes(problem.q, 0.5)
    references = (x.reference(*x.inputs) for x in (problem, problem.to(torch.float64)))
    outs, lses = zip(problem.attend(*problem.inputs), *references, strict=True)
    assert_accurate(*outs)
    assert_accurate_lse(*lses)


@cases("dense", "few")
@pytest.mark.parametrize("offset", [-20, 0, 5000])
def test_alibi_follows_the_offset(case, offset):
    problem = case.problem(causal_offset=offset)
    check(problem, alibi_slopes=slopes(problem.q))


@cases("dense", "long", "decode", "packed")
def test_a_sink_far_above_the_scores_takes_all_the_weight(case):
    problem = case.problem()
    results = problem.run(sinks=torch.full_like(sinks(problem.q), 500))
    torch.testing.assert_close(results.lse, torch.full_like(results.lse, 500))
    assert not any(x.any() for x in (results.out, *results[2:]))


@cases("dense", "packed")
def test_options_that_are_off_change_no_bit(case):
    problem = case.problem()
    off = {"softcap": 0.0, "dropout_p": 0, "chunk": None, "sinks": None}
    assert_same_bits(problem.run(deterministic=True, **off), problem.run(deterministic=True))


@cases("dense")
def test_sinks_without_any_keys(case):
    problem = case.problem(with_grad_lse=True)
    problem.k, problem.v = problem.k[:, :, :0], problem.v[:, :, :0]
    check(problem, sinks=sinks(problem.q))


@cases(*DENSE, *PACKED)
@pytest.mark.parametrize("chunk", [1, 13, 256, 300])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_chunk(case, chunk, causal):
    check(case.problem(chunk=chunk, causal=causal))


@cases(*PACKED, every_kernel=True)
@pytest.mark.parametrize("band", [{}, {"window": (5, 0)}, {"chunk": 11}], ids=["causal", "window", "chunk"])
def test_spans(case, band):
    problem = case.problem(causal=True, **band)
    check(problem, spans=image_spans(problem))


@cases(*DENSE, *PACKED, every_kernel=True)
@pytest.mark.parametrize("draw", range(3))
def test_combinations(case, draw):
    dice = random.Random(f"{case}-{draw}")
    problem = case.problem(with_grad_lse=dice.random() < 0.5)
    length = problem.k.shape[-2] if case.kind in DENSE else len(problem.k) // 4
    choices = [
        *(variant(problem.q) for variant in SCORE_VARIANTS.values()),
        {"causal": True},
        dice.choice([{"window": (dice.randrange(length), dice.randrange(9))}, {"chunk": dice.randrange(5, length)}]),
        {"dropout_p": 0.2, "dropout_seed": seed(case.device)},
    ]
    if problem.offsets:
        choices.append({"spans": image_spans(problem)})
    else:
        mask = blocks([dice.choice([size, size, 1]) for size in score_shape(problem)[:3]] + [length], case.device)
        choices.append({"mask": dice.choice([mask, as_bias(mask, case.dtype), as_bias(mask, torch.float32, spread=1)])})
    # The first draw has them all.
    for choice in choices:
        problem.options |= choice if not draw or dice.random() < 0.5 else {}
    check(problem, deterministic=dice.random() < 0.3)


def check_paged(case, names, **arguments):
    large = [(1, 3000), (200, 900), (4, 130), (0, 0), (2, -1), (140, 140), (8, 2100), (9, 3), (1, 1)]
    requests = large if case.is_large else [(1, 300), (20, 50), (0, 0), (2, -1), (9, 3)]
    sizes = {"head_dim": case.sizes[0], "head_dim_v": case.sizes[1], "tokens": sum(n for n, _ in requests) + 3}
    batch = make_batch(requests, case.device, dtype=case.dtype, **sizes, **arguments)
    options = score_variants(batch.q, *names)
    if "alibi" in names:
        options["alibi_slopes"] = slopes(batch.q, 0.25)
    batch.check(*batch.attend(**options), **options)


@cases("paged", every_kernel=True)
@pytest.mark.parametrize("names", [*zip(SCORE_VARIANTS), tuple(SCORE_VARIANTS)], ids="+".join)
def test_paged(case, names):
    check_paged(case, names)


@cases("paged")
@pytest.mark.parametrize(
    "arguments",
    [{"causal": False}, {"window": (127, 0)}, {"chunk": 100}, {"page_size": 1}, {"heads": (3, 3)}, {"heads": (40, 1)}],
    ids=lambda arguments: "-".join(arguments),
)
def test_paged_combinations(case, arguments):
    check_paged(case, SCORE_VARIANTS, **arguments)
