"""Paged attention on FP8 caches, which must be as accurate as on the widened caches."""

import dataclasses

import pytest
import torch
from accuracy import assert_same_bits
from batches import make_batch
from variants import cases, sinks, slopes

import atomattn

FP8 = pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])
REQUESTS = {
    "decode": [(1, 3000), (1, 1), (0, 0), (2, 517), (1, -1), (8, 2100), (1, 130)],
    "prefill": [(300, 300), (130, 900), (40, 20)],
    "mixed": [(1, 2500), (200, 700), (4, 130), (33, 33)],
}
SMALL = [(1, 150), (20, 50), (0, 0), (9, 3)]


def make_fp8_batch(case, fp8, requests="mixed", **arguments):
    """Unused slots hold NaN, as ever."""
    sizes = {"head_dim": case.sizes[0], "head_dim_v": case.sizes[1]} | arguments
    batch = make_batch(REQUESTS[requests] if case.is_large else SMALL, case.device, dtype=case.dtype, **sizes)
    return dataclasses.replace(batch, k_cache=batch.k_cache.to(fp8), v_cache=batch.v_cache.to(fp8))


def check(batch, **scoring):
    batch.check(*batch.attend(**scoring), **scoring)


@cases("paged", every_kernel=True)
@FP8
@pytest.mark.parametrize("requests", REQUESTS)
def test_accuracy(case, fp8, requests):
    check(make_fp8_batch(case, fp8, requests))


@cases("paged", every_kernel=True)
@pytest.mark.parametrize(
    "form",
    [lambda x: x[0].item(), lambda x: x[0], lambda x: x[:1].half(), lambda x: x, lambda x: x.repeat(2)[::3]],
    ids=["float", "scalar", "one", "by-head", "strided"],
)
def test_scales(case, form):
    k_scale, v_scale = torch.tensor([[0.6, 1.4], [0.01, 5.0]], device=case.device)
    check(make_fp8_batch(case, torch.float8_e4m3fn), k_scale=form(k_scale), v_scale=form(v_scale))


@cases("paged", every_kernel=True)
@FP8
@pytest.mark.parametrize("end", ["largest", "subnormal"])
def test_the_ends_of_the_range(case, fp8, end):
    batch, limits = make_fp8_batch(case, fp8), torch.finfo(fp8)
    size = limits.max / 3 if end == "largest" else limits.tiny
    for name in ("k_cache", "v_cache"):
        setattr(batch, name, (getattr(batch, name).float() * size).clamp(limits.min, limits.max).to(fp8))
    check(batch, k_scale=1 / size, v_scale=1 / size)


@cases("paged")
@FP8
@pytest.mark.parametrize(
    "arguments",
    [
        {"page_size": 1},
        {"page_size": 7},
        {"page_size": 256},
        {"window": (100, 0)},
        {"causal": False},
        {"heads": (3, 3)},
        {"heads": (16, 1)},
        {"head_dim": 96, "head_dim_v": 112},
        {"head_dim": 104, "head_dim_v": 120},
    ],
    ids=lambda arguments: "-".join(f"{name}-{value}" for name, value in arguments.items()),
)
def test_shapes_and_bands(case, fp8, arguments):
    check(make_fp8_batch(case, fp8, **arguments), v_scale=0.3)


@cases("paged", every_kernel=True)
def test_the_scale_comes_before_the_score_variants(case):
    batch = make_fp8_batch(case, torch.float8_e4m3fn)
    options = {"softcap": 2.0, "alibi_slopes": slopes(batch.q), "sinks": sinks(batch.q)}
    check(batch, k_scale=torch.tensor([0.5, 3.0], device=case.device), v_scale=2.0, **options)


@cases("paged")
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x.transpose(1, 2).contiguous().transpose(1, 2), id="heads-first"),
        pytest.param(lambda x: torch.stack([x, x], 2)[:, :, 1], id="interleaved"),
        pytest.param(lambda x: torch.cat([x[..., :8], x], -1)[..., 8:], id="misaligned"),
    ],
)
def test_views(case, view):
    batch = make_fp8_batch(case, torch.float8_e4m3fn)
    batch.k_cache, batch.v_cache = (view(x.view(torch.uint8)).view(x.dtype) for x in (batch.k_cache, batch.v_cache))
    check(batch)


@cases("paged")
def test_compiles(case):
    batch = make_fp8_batch(case, torch.float8_e4m3fn)
    plan, scales = batch.plan(), {"k_scale": torch.tensor([0.5, 2.0], device=case.device), "v_scale": 0.25}
    attend = torch.compile(atomattn.paged_attention, fullgraph=True, backend="aot_eager")
    assert_same_bits(attend(*batch.tensors, plan, **scales), batch.attend(plan, **scales)[0])


@cases("paged")
def test_refusals(case):
    batch = make_fp8_batch(case, torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="v_scale must have the shape"):
        batch.attend(v_scale=torch.ones(8, device=case.device))
    batch.v_cache = batch.v_cache.to(case.dtype)
    with pytest.raises(TypeError, match="v_cache must have the dtype"):
        batch.attend()
    batch.k_cache = batch.k_cache.to(case.dtype)
    with pytest.raises(ValueError, match="k_scale is only for FP8 caches"):
        batch.attend(k_scale=2.0)
