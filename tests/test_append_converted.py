"""What `append_kv` does on the way: quantising and rotary embedding."""

import math

import pytest
import torch
from accuracy import assert_same_bits
from appends import arguments, expected_caches, rotated
from views import VIEWS, gaps_are_untouched

from atomattn import append_kv

FP8 = pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])


def with_fp8_caches(args, fp8):
    return args | {name: args[name].to(fp8) for name in ("k_cache", "v_cache")}


def with_rotary(args, angles, table_dtype=torch.float32, *, heads=5):
    k = args["k"]
    turns = torch.randn(50, angles, device=k.device) * 3
    tables = {"cos": turns.cos().to(table_dtype), "sin": turns.sin().to(table_dtype)}
    q = torch.randn(len(k), heads, k.shape[2]).to(k)
    return args | tables | {"q": q, "positions": torch.randint(50, (len(k),), device=k.device)}


def assert_rounded(found, exact):
    """Within one rounding of the exact values, after saturation and beside float32's own errors."""
    limits = torch.finfo(found.dtype)
    exact = exact.clamp(limits.min, limits.max)
    slack = 1e-6 * exact.abs().max().item() + limits.tiny * limits.eps / 2 if exact.numel() else 0
    torch.testing.assert_close(found.cpu().double(), exact, rtol=limits.eps / 2, atol=slack)


def assert_converts(args):
    before = {name: args[name].cpu().double() for name in ("k", "v", "k_cache", "v_cache")}
    k, v = (
        x / torch.as_tensor(args.get(name, 1.0)).cpu().reshape(-1, 1)
        for x, name in ((rotated(before["k"], **args), "k_scale"), (before["v"], "v_scale"))
    )
    q = rotated(args["q"], **args) if "q" in args else None
    append_kv(**args)
    expected = expected_caches(k, v, before["k_cache"], before["v_cache"], args["slots"])
    assert_rounded(args["k_cache"], expected[0])
    assert_rounded(args["v_cache"], expected[1])
    assert torch.equal(args["k"].cpu().double(), before["k"])
    if q is not None:
        assert_rounded(args["q"], q)


@FP8
@pytest.mark.parametrize("d", [64, 4], ids=["wide", "narrow"])
@pytest.mark.parametrize("scale", [None, 0.37, [3.0], [0.01, 1.0, 7.0, 300.0]], ids=["none", "float", "one", "by-head"])
def test_every_16_bit_value_is_rounded_to_nearest_and_saturates(device, dtype, fp8, d, scale):
    k = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 4, d)
    v, caches = k.flip(0, 1), torch.zeros(2, 1, *k.shape, device=device).to(fp8)
    given = torch.tensor(scale, device=device) if isinstance(scale, list) else scale
    append_kv(k.to(device), v.to(device), *caches, torch.arange(len(k), device=device), k_scale=given, v_scale=2.0)
    largest = torch.finfo(fp8).max
    for cache, new, divisor in zip(caches, (k, v), (scale or 1.0, 2.0), strict=True):
        expected = (new.float() / torch.tensor(divisor).reshape(-1, 1)).clamp(-largest, largest).to(fp8)
        torch.testing.assert_close(cache[0].cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(
    ("d", "dv", "angles"), [(128, 128, 64), (192, 128, 32), (72, 200, 8), (96, 8, 48), (80, 80, 10), (7, 9, 3)]
)
@pytest.mark.parametrize("fp8", [None, torch.float8_e4m3fn], ids=["16-bit", "e4m3"])
def test_rotary(device, dtype, interleaved, d, dv, angles, fp8):
    args = with_rotary(arguments(device, dtype, tokens=37, pages=12, d=d, dv=dv), angles)
    if fp8:
        args = with_fp8_caches(args, fp8) | {"k_scale": 0.005, "v_scale": torch.tensor([0.1, 1, 2], device=device)}
    assert_converts(args | {"interleaved": interleaved})


@pytest.mark.parametrize("table_dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("left_out", ["q", "positions"])
def test_rotary_dtypes_and_defaults(device, dtype, table_dtype, left_out):
    args = with_rotary(arguments(device, dtype), 16, table_dtype)
    del args[left_out]
    assert_converts(args)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["q", "k", "v", "k_cache", "cos", "sin"])
def test_any_view(device, name, view):
    args = with_fp8_caches(with_rotary(arguments(device), 16), torch.float8_e4m3fn)
    args[name] = VIEWS[view](args[name])
    assert_converts(args)
    assert gaps_are_untouched(args[name])


def test_a_fused_projection_and_one_table_for_cos_and_sin(device):
    args = with_rotary(arguments(device), 32)
    args["q"], args["k"], args["v"] = torch.randn(11, 12, 64).to(args["k"]).split([6, 3, 3], dim=1)
    args["cos"], args["sin"] = torch.cat([args["cos"], args["sin"]], 1).chunk(2, 1)
    assert_converts(args)


@pytest.mark.parametrize("pages", [5, 0])
def test_tokens_without_a_slot_still_rotate_q_and_positions_are_clamped(device, pages):
    args = with_rotary(arguments(device, pages=pages), 32)
    args["slots"] = torch.tensor([3, -1, 20, 0, -1, 7, 8, 9, 19, 2**40, 1], device=device)
    args["positions"] = torch.tensor([-1, 50, 2**31 - 1, *range(8)], dtype=torch.int32, device=device)
    assert_converts(args)


def test_rows_of_q_beyond_the_slots_stay_as_they_are(device):
    args = with_rotary(arguments(device), 32)
    before = args["q"].clone()
    append_kv(**args | {"slots": args["slots"][:6]})
    assert_same_bits(args["q"][6:], before[6:])
    assert_rounded(args["q"][:6], rotated(before, **args)[:6])


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("k", lambda x: x.to(torch.float8_e4m3fn), "k must have the dtype"),
        ("v", lambda x: x.half(), "v must have the dtype"),
        ("v_cache", lambda x: x.view(torch.float8_e5m2), "v_cache must have the dtype"),
        ("k_scale", lambda _: 0.0, "k_scale must be positive"),
        ("v_scale", lambda _: math.nan, "v_scale must be finite"),
        ("k_scale", lambda x: x[:2], "k_scale must have the shape"),
        ("k_scale", lambda x: x.int(), "k_scale must have a float dtype"),
        ("k_scale", lambda x: x.to("meta"), "k_scale must be a float, or a tensor on the device"),
        ("cos", lambda _: None, "cos must be a tensor"),
        ("cos", lambda x: x.int(), "cos must have the dtype"),
        ("sin", lambda _: None, "sin must be a tensor"),
        ("sin", lambda x: x[:, :8], "sin must have angles = 32"),
        ("positions", lambda x: x[:5], "positions' tokens must be at least 11"),
        ("positions", lambda x: x.float(), "positions must have the dtype"),
        ("q", lambda x: x[:5], "q's tokens must be at least 11"),
        ("q", lambda x: x[..., :32], "q must have head size = 64"),
        ("q", lambda x: x[:1].expand_as(x), "q is written to"),
        ("interleaved", lambda _: "yes", "interleaved must be True or False"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(device, name, spoil, message):
    args = with_fp8_caches(with_rotary(arguments(device), 32), torch.float8_e4m3fn)
    args["k_scale"] = torch.ones(3, device=device)
    append_kv(**args)
    args["slots"] = args["slots"].flip(0)
    before = [args[written].float() for written in ("q", "k_cache", "v_cache")]
    with pytest.raises((TypeError, ValueError), match=message):
        append_kv(**args | {name: spoil(args.get(name))})
    assert_same_bits([args[written].float() for written in ("q", "k_cache", "v_cache")], before)


def test_options_that_cannot_be_honoured(device):
    args = arguments(device)
    with pytest.raises(ValueError, match="k_scale is only for FP8 caches"):
        append_kv(**args, k_scale=0.5)
    with pytest.raises(ValueError, match=r"cos's angles.* at most 32"):
        append_kv(**with_rotary(args, 64))
    with pytest.raises(ValueError, match="cos's positions must be at least 60"):
        append_kv(**with_rotary(arguments(device, tokens=60, pages=20), 8) | {"positions": None})
