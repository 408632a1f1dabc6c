"""The plugin, driven through vLLM's own registry, base classes and metadata as its model runner drives a backend.

`make test-vllm` installs what this needs.
"""

import importlib.metadata
import inspect
import math
from types import SimpleNamespace

import pytest
import torch
from accuracy import assert_accurate_paged
from batches import make_batch
from launches import counted_launches
from problems import make_problem

pytest.importorskip("vllm")

from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec

HEADS, HEADS_KV, SIZE, PAGE = 8, 2, 128, 16
TOKENS, PAGES, COLUMNS = 64, 60, 20
# Requests that pad a graph have no tokens and no keys.
STEPS = [[(1, 1), (1, 1), (1, 1)], [(1, 300), (40, 90), (4, 17)], [(30, 30), (1, 200), (0, 0)]]


@pytest.fixture(scope="module")
def backend():
    (entry_point,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="atomattn")
    entry_point.load()()
    return AttentionBackendEnum.CUSTOM.get_class()


def make_layer(
    backend, *, slopes=None, window=None, cache_dtype="auto", softcap=None, kind=AttentionType.DECODER, **more
):
    arguments = HEADS, SIZE, 0.1, HEADS_KV, slopes, window, cache_dtype, softcap, kind, None
    return SimpleNamespace(impl=backend.get_impl_cls()(*arguments, **more))


def make_builder(backend, layers, device, max_requests=4):
    named = {f"layers.{index}": layer for index, layer in enumerate(layers)}
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(static_forward_context=named, max_cudagraph_capture_size=None),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=TOKENS, max_num_seqs=max_requests),
    )
    spec = AttentionSpec(block_size=PAGE, num_kv_heads=HEADS_KV, head_size=SIZE, dtype=torch.bfloat16)
    return backend.get_builder_cls()(spec, list(named), config, device)


def make_step(requests, device, **options):
    """A batch, vLLM's description of it, its cache before the step, and its new keys and values."""
    batch = make_batch(requests, device, tokens=TOKENS, pages=PAGES, columns=COLUMNS, **options)
    slots = torch.full((TOKENS,), -1, device=device)
    for request, (tokens, keys) in enumerate(requests):
        positions = torch.arange(keys - tokens, keys, device=device)
        slots[batch.rows(request)] = batch.block_table[request, positions // PAGE].long() * PAGE + positions % PAGE
    cache = torch.cat([batch.k_cache, batch.v_cache], -1)
    new = cache.flatten(0, 1)[slots]
    cache.flatten(0, 1)[slots[slots >= 0]] = math.nan
    common = CommonAttentionMetadata(
        query_start_loc=batch.cu_seqlens_q,
        query_start_loc_cpu=batch.cu_seqlens_q.cpu(),
        seq_lens=batch.kv_lens,
        num_reqs=len(requests),
        num_actual_tokens=TOKENS,
        max_query_len=TOKENS,
        max_seq_len=COLUMNS * PAGE,
        block_table_tensor=batch.block_table,
        slot_mapping=slots,
        causal=batch.causal,
    )
    return batch, common, cache.transpose(1, 2), new


def run_layer(layer, q, new, cache, slots, metadata):
    out, (k, v) = torch.full_like(q, math.nan), new.chunk(2, -1)
    layer.impl.do_kv_cache_update(layer, k, v, cache, slots)
    layer.impl.forward(layer, q, k, v, cache, metadata, output=out, output_scale=None, output_block_scale=None)
    return out


def test_vllm_accepts_the_backend(backend):
    assert AttentionBackendEnum[backend.get_name()] is AttentionBackendEnum.CUSTOM
    assert not any(map(inspect.isabstract, (backend, backend.get_impl_cls(), backend.get_builder_cls())))
    assert backend.get_builder_cls().get_cudagraph_support(None, None) is AttentionCGSupport.ALWAYS
    wishes = {
        "head_size": 128,
        "dtype": torch.bfloat16,
        "kv_cache_dtype": "fp8",
        "block_size": 16,
        "device_capability": DeviceCapability(8, 0),
        "attn_type": AttentionType.ENCODER_ONLY,
    }
    wishes |= dict.fromkeys(
        ["has_sink", "has_sliding_window", "use_non_causal", "use_batch_invariant", "use_per_head_quant_scales"], True
    )
    wishes |= dict.fromkeys(["use_mla", "use_sparse", "use_mm_prefix"], False)
    assert backend.validate_configuration(**wishes) == []
    for change in ({"use_mla": True}, {"use_mm_prefix": True}, {"device_capability": DeviceCapability(7, 5)}):
        assert len(backend.validate_configuration(**wishes | change)) == 1


@pytest.mark.parametrize("heads_first", [False, True], ids=["NHD", "HND"])
def test_steps_of_layers_with_different_options(backend, device, heads_first):
    sinks, slopes = torch.zeros(HEADS, device=device).bfloat16(), torch.rand(HEADS, device=device)
    layers = [
        (make_layer(backend), {}),
        (make_layer(backend, window=20, sinks=sinks), {"window": (19, 0), "sinks": sinks}),
        (make_layer(backend, slopes=slopes.tolist(), softcap=2.0), {"alibi_slopes": slopes, "softcap": 2.0}),
    ]
    sinks.normal_()  # Weights are loaded after the layers are made.
    builder, plans = make_builder(backend, [layer for layer, _ in layers], device), set()
    for requests in STEPS:
        batch, common, cache, new = make_step(requests, device)
        assert cache.shape == backend.get_kv_cache_shape(PAGES, PAGE, HEADS_KV, SIZE)
        metadata = builder.build(0, common)
        plans |= set(metadata.plans.values())
        for layer, options in layers:
            own_cache = cache.contiguous() if heads_first else cache.clone()
            with counted_launches() as counts:
                out = run_layer(layer, batch.q, new, own_cache, common.slot_mapping, metadata)
            assert counts == {"paged": 1}
            assert_accurate_paged(out, None, *batch.tensors, *batch.metadata, scale=0.1, **options)
    assert len(plans) == 2


@pytest.mark.parametrize(("causal", "max_requests"), [(False, 4), (True, 2)], ids=["non-causal", "more-requests"])
def test_unusual_steps(backend, device, causal, max_requests):
    layer, (batch, common, cache, new) = make_layer(backend), make_step(STEPS[1], device, causal=causal)
    metadata = make_builder(backend, [layer], device, max_requests).build(0, common)
    batch.check(run_layer(layer, batch.q, new, cache, common.slot_mapping, metadata), scale=0.1)


@pytest.mark.parametrize(("name", "fp8"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_fp8_cache(backend, device, name, fp8):
    assert backend.supports_kv_cache_dtype(name)
    layer, (batch, common, cache, new) = make_layer(backend, cache_dtype=name), make_step(STEPS[1], device)
    layer._k_scale, layer._v_scale = torch.tensor(0.5, device=device), torch.tensor(0.25, device=device)
    scales = torch.tensor([0.5, 0.25], device=device).bfloat16().repeat_interleave(SIZE)
    stored = (cache / scales).to(fp8).view(torch.uint8)
    out = run_layer(
        layer, batch.q, new, stored, common.slot_mapping, make_builder(backend, [layer], device).build(0, common)
    )
    batch.k_cache, batch.v_cache = (
        (x / s).to(fp8).bfloat16() * s for x, s in zip(batch.tensors[1:], (0.5, 0.25), strict=True)
    )
    batch.check(out, scale=0.1)


def test_encoder_layers_use_no_cache(backend, device):
    layer, requests = make_layer(backend, window=6, kind=AttentionType.ENCODER_ONLY), [(20, 20), (9, 9)]
    problem = make_problem(requests, device, heads=(HEADS, HEADS_KV), sizes=(SIZE, SIZE), window=(5, 5), scale=0.1)
    common = make_step(requests, device, causal=False)[1]
    metadata = make_builder(backend, [layer], device).build(0, common)
    out = run_layer(
        layer, problem.q, torch.cat([problem.k, problem.v], -1), torch.empty(0), common.slot_mapping, metadata
    )
    problem.check(problem.run()._replace(out=out))


def test_a_run_that_measures_memory_gives_zeros(backend):
    layer, out = make_layer(backend), torch.ones(4, HEADS, SIZE)
    assert not layer.impl.forward(layer, out, out, out, torch.empty(0), None, out).any()


@pytest.mark.cuda
def test_one_graph_serves_every_kind_of_step(backend):
    device, layer = torch.device("cuda"), make_layer(backend)
    builder, (batch, common, cache, new) = make_builder(backend, [layer], device), make_step(STEPS[0], device)
    inputs, metadata = (batch.q, new, cache, common.slot_mapping), builder.build_for_cudagraph_capture(common)
    run_layer(layer, *inputs, metadata)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run_layer(layer, *inputs, metadata)
    for requests in STEPS[1:]:
        batch, common, cache, new = make_step(requests, device)
        for target, source in zip(inputs, (batch.q, new, cache, common.slot_mapping), strict=True):
            target.copy_(source)
        builder.build(0, common)
        graph.replay()
        batch.check(out, scale=0.1)


def test_masks_that_a_plan_cannot_hold_are_refused(backend, device):
    layer = make_layer(backend)
    metadata = make_step(STEPS[0], device)[1]
    metadata.causal = torch.ones(3, dtype=torch.bool, device=device)
    with pytest.raises(ValueError, match="differ by request"):
        make_builder(backend, [layer], device).build(0, metadata)
    layer.doc_range_segments = True
    with pytest.raises(ValueError, match="see each other"):
        make_builder(backend, [layer], device)
