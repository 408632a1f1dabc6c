"""`append_kv` as a plain copy."""

import itertools

import pytest
import torch
from appends import arguments, expected_caches
from views import VIEWS, gaps_are_untouched

from atomattn import append_kv
from atomattn.params import append_params


def assert_caches_equal(args, expected):
    assert torch.equal(args["k_cache"].cpu(), expected[0])
    assert torch.equal(args["v_cache"].cpu(), expected[1])


def assert_appends(args):
    expected = expected_caches(**args)
    append_kv(**args)
    assert_caches_equal(args, expected)


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 1, "heads": 1, "d": 8},
        {"tokens": 300, "pages": 40, "page_size": 16, "heads": 8, "d": 128},
        {"pages": 20, "page_size": 1, "d": 256},
        {"page_size": 7, "d": 72},
        {"d": 192, "dv": 128},
        {"d": 64, "dv": 96},
        {"d": 12, "dv": 5},
        {"tokens": 0},
    ],
    ids=str,
)
def test_tokens_land_in_their_slots_and_nowhere_else(device, dtype, sizes):
    assert_appends(arguments(device, dtype, **sizes))


@pytest.mark.parametrize("sizes", [{"d": 24, "dv": 320}, {"d": 5, "dv": 3}], ids=str)
def test_float32(device, sizes):
    assert_appends(arguments(device, torch.float32, **sizes))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["k", "v", "k_cache", "v_cache"])
def test_any_view(device, name, view):
    args = arguments(device)
    args[name] = VIEWS[view](args[name])
    assert_appends(args)
    assert gaps_are_untouched(args[name])


def test_one_layout_at_aligned_and_misaligned_addresses(device):
    args = arguments(device)
    shape, size = args["k_cache"].shape, args["k_cache"].numel()
    for start in (0, 3, 8):
        pool = torch.zeros(size + 8, dtype=torch.bfloat16, device=device)
        assert_appends({**args, "k_cache": pool[start : start + size].view(shape)})


def test_fused_projection_into_an_interleaved_cache(device):
    args = arguments(device)
    _, args["k"], args["v"] = torch.randn(11, 12, 64).to(args["k"]).split([6, 3, 3], dim=1)
    args["k_cache"], args["v_cache"] = torch.randn(5, 3, 4, 128).to(args["k"]).transpose(1, 2).chunk(2, dim=-1)
    assert_appends(args)


def test_expanded_keys(device):
    args = arguments(device)
    assert_appends({**args, "k": args["k"][:1, :1].expand(11, 3, 64)})


@pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64])
def test_strided_slots_with_some_outside_the_cache(device, slot_dtype):
    limits = torch.iinfo(slot_dtype)
    wraps_to_one = 2**32 + 1 if slot_dtype == torch.int64 else -1
    slots = torch.tensor([0, -1, 19, 20, -2, limits.max, limits.min, wraps_to_one, 7, -1, 4], dtype=slot_dtype)
    args = arguments(device)
    assert_appends({**args, "slots": slots.to(device).repeat_interleave(3)[1::3]})


def test_rows_beyond_the_slots_are_ignored(device):
    args = arguments(device)
    assert_appends({**args, "slots": args["slots"][:6]})


def test_cache_without_pages(device):
    assert_appends({**arguments(device, pages=0), "slots": torch.arange(11, device=device)})


def test_cache_stays_outside_autograd(device):
    args = arguments(device)
    args["k"].requires_grad_()
    assert_appends(args)
    assert not args["k_cache"].requires_grad


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("k", lambda x: x.tolist(), TypeError, "k must be a tensor"),
        ("k", lambda x: x[0], ValueError, "k must have the shape"),
        ("k", lambda x: x.half(), TypeError, "k must have the dtype"),
        ("k", lambda x: x[:, :2], ValueError, "k must have heads = 3"),
        ("v", lambda x: x[:9], ValueError, "v must have tokens = 11"),
        ("v", lambda x: x[..., :32], ValueError, "v must have head size = 64"),
        ("v", lambda x: x.to("meta"), ValueError, "v must be on the device"),
        ("k_cache", lambda x: x.to(torch.float8_e4m3fn), TypeError, "v_cache must have the dtype"),
        ("k_cache", lambda x: x[:1].expand_as(x), ValueError, "k_cache is written to"),
        ("v_cache", lambda x: x[:, :2], ValueError, "v_cache must have page size = 4"),
        ("v_cache", lambda x: x[:1].expand_as(x), ValueError, "v_cache is written to"),
        ("slots", lambda x: x.float(), TypeError, "slots must have the dtype"),
        ("slots", lambda x: x.repeat(2), ValueError, "slots must have at most"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(device, name, spoil, error, message):
    append_kv(**arguments(device))  # A good call must not let a bad one through.
    args = arguments(device)
    before = args["k_cache"].cpu().clone(), args["v_cache"].cpu().clone()
    with pytest.raises(error, match=message):
        append_kv(**{**args, name: spoil(args[name])})
    assert_caches_equal(args, before)


def test_params_fields():
    k, v = torch.empty(11, 3, 64).half(), torch.empty(3, 11, 32).half().transpose(0, 1)
    k_cache, v_cache = torch.empty(5, 4, 3, 96).half().split([64, 32], dim=-1)
    slots = torch.zeros(18, dtype=torch.int64)[::2]
    params = append_params(k, v, k_cache, v_cache, slots)

    assert (params.k.new_ptr, params.k.cache_ptr) == (k.data_ptr(), k_cache.data_ptr())
    assert (params.v.new_ptr, params.v.cache_ptr) == (v.data_ptr(), k_cache.data_ptr() + 128)
    assert (params.k.new_strides, params.v.new_strides) == ([192, 64, 1], [32, 352, 1])
    assert params.k.cache_strides == params.v.cache_strides == [1152, 288, 96, 1]
    assert (params.k.d, params.v.d) == (64, 32)
    assert (params.slots.ptr, params.slots.stride, params.slots.is_int64) == (slots.data_ptr(), 2, True)
    assert (params.num_tokens, params.num_pages, params.page_size, params.h_k) == (9, 5, 4, 3)
    assert not append_params(k, v, k_cache, v_cache, slots.int()).slots.is_int64


@pytest.mark.cuda
def test_graph_replay_sees_new_slots_and_data():
    args = arguments("cuda")
    append_kv(**args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        append_kv(**args)
    for name, fresh in arguments("cuda").items():
        args[name].copy_(fresh)
    expected = expected_caches(**args)
    graph.replay()
    assert_caches_equal(args, expected)


@pytest.mark.cuda
def test_each_launch_waits_for_the_one_before():
    rows = [torch.zeros(512, 8, 128, dtype=torch.bfloat16, device="cuda") for _ in range(20)]
    slots = torch.arange(512, device="cuda").flip(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for source, target in itertools.pairwise(rows):
            append_kv(source, source, target[None], target[None], slots)
    rows[0].normal_()
    graph.replay()
    assert torch.equal(rows[-1], rows[0].flip(0))


@pytest.mark.cuda
def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    args = arguments("cuda")
    pool = torch.empty(2**32 + 2048, dtype=torch.bfloat16, device="cuda")
    for name, start in (("k_cache", 0), ("v_cache", 1024)):
        args[name] = pool.as_strided((5, 4, 3, 64), (2**30, 192, 64, 1), start).copy_(args[name])
    assert_appends({**args, "slots": torch.arange(9, 20, dtype=torch.int32, device="cuda")})
