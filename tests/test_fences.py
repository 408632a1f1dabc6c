"""Tensors with unmapped memory on both sides. compute-sanitizer does not see where TMA reads, but the hardware does."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from accuracy import assert_same_bits
from batches import make_batch, random_spans, random_trees, share_pages
from problems import KERNEL_SIZES, KINDS, make_problem

import atomattn

pytestmark = pytest.mark.cuda

PAGE, GAP = 2 << 20, 1 << 30
SPOILED_BATCHES = 20


@pytest.fixture(params=["start", "end"])
def fence(request):
    """Copies a tensor to one edge of a mapping of its own."""
    from cuda.bindings import driver

    def call(function, *arguments):
        status, *results = function(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS
        return int(results[0]) if results else None

    properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (properties.location, access.location):
        location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, torch.cuda.current_device()
    mappings = []

    def place(tensor):
        size = -(-tensor.nbytes // PAGE) * PAGE
        start = call(driver.cuMemAddressReserve, size + 2 * GAP, 0, 0, 0) + GAP
        handle = call(driver.cuMemCreate, size, properties, 0)
        call(driver.cuMemMap, start, size, 0, handle, 0)
        call(driver.cuMemRelease, handle)
        call(driver.cuMemSetAccess, start, size, [access], 1)
        mappings.append((start, size))
        address = start if request.param == "start" else start + size - tensor.nbytes
        interface = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (address, False), "version": 3}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    yield place
    torch.cuda.synchronize()
    for start, size in mappings:
        call(driver.cuMemUnmap, start, size)
        call(driver.cuMemAddressFree, start - GAP, size + 2 * GAP)


LENGTHS = KINDS | {"tiny": [(3, 5)], "no-queries": [(1500, 1500), (0, 9), (700, 3000)], "no-keys": [(90, 0), (9, 200)]}


@pytest.mark.parametrize("sizes", [(40, 40), *KERNEL_SIZES], ids=str)
@pytest.mark.parametrize("kind", LENGTHS)
@pytest.mark.parametrize("heads", [(6, 2), (2, 1)], ids=str)
def test_dense_and_packed(fence, heads, kind, sizes):
    problem = make_problem(LENGTHS[kind], "cuda", heads=heads, sizes=sizes, window=(1400, 30))
    fenced = {name: fence(getattr(problem, name)) for name in ("q", "k", "v", "grad_out")}
    problem.check(replace(problem, **fenced).run())


@pytest.mark.parametrize("head_dim", [40, 128, 256])
@pytest.mark.parametrize("page_size", [1, 16, 256])
def test_paged(fence, page_size, head_dim):
    requests = [(1, 3000), (0, 0), (4, 37), (150, 700), (50, 0)]
    batch = make_batch(requests, "cuda", heads=(4, 2), head_dim=head_dim, page_size=page_size)
    fenced = {name: fence(getattr(batch, name)) for name in ("q", "k_cache", "v_cache", "block_table", "kv_lens")}
    batch.check(*replace(batch, **fenced).attend())


def spoiled(tensor, dice):
    """A copy with a few values, or all, that are extreme, negative, or just too large or small."""
    if tensor.dtype == torch.bool:
        return torch.rand_like(tensor, dtype=torch.float32) < dice.choice([0, 0.5, 1])
    limits, values = torch.iinfo(tensor.dtype), tensor.flatten().clone()
    for index in dice.sample(range(len(values)), min(len(values), dice.choice([0, 1, 3, 300]))):
        near = int(values[index]) % 2**20 + dice.randint(-200, 200)
        values[index] = dice.choice([limits.min, limits.max, 2**30, -1, 0, near, near, near, dice.randint(-9, 5000)])
    return values.view(tensor.shape)


def spoil_in_turn(tensors):
    """Yields each time that it has overwritten the tensors. The last time, they hold their own values again."""
    pairs = [(tensor, tensor.to("cpu", copy=True)) for tensor in tensors]
    for dice in [*map(random.Random, range(SPOILED_BATCHES)), None]:
        for tensor, clean in pairs:
            tensor.copy_(spoiled(clean, dice) if dice else clean, non_blocking=True)
        yield


WIDTHS = pytest.mark.parametrize("width", [torch.int32, torch.int64], ids=["int32", "int64"])
BACKENDS = pytest.mark.parametrize("backend", ["cute", "triton"])


@BACKENDS
@WIDTHS
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("option", ["none", "window", "chunk", "spans", "tree_mask", "prefixes", "invariant", "fp8"])
def test_spoiled_paged_metadata(fence, option, page_size, width, backend):
    requests = [(1, 1500), (0, 0), (4, 1100), (150, 1200), (50, 0), *[(2, 1030)] * 8]
    options = {
        "window": (200, 0),
        "chunk": 96,
        "spans": random_spans(requests, "cuda").to(width),
        "tree_mask": random_trees(requests, 40, "cuda"),
    }
    options = {option: options[option]} if option in options else {}
    batch = make_batch(requests, "cuda", page_size=page_size, **options)
    if option == "prefixes":
        share_pages(batch.block_table, [[("prompt", 1024 // page_size)] * (keys > 0) for _, keys in requests])
    if option == "fp8":
        batch.k_cache, batch.v_cache = (x.to(torch.float8_e4m3fn) for x in batch.tensors[1:])
    # On a few SMs, sharing pays even for this small batch.
    margin = torch.cuda.get_device_properties("cuda").multi_processor_count - 4 if option == "prefixes" else 0
    plan = batch.plan(batch_invariant=option == "invariant", sm_margin=margin, backend=backend)
    expected, _ = batch.attend(plan)

    clean = dict(zip(("cu_seqlens_q", "kv_lens", "block_table"), (x.to(width) for x in batch.metadata), strict=True))
    clean |= {name: x for name, x in options.items() if isinstance(x, torch.Tensor)}
    metadata = {name: fence(x) for name, x in clean.items()}
    tensors, out = [*map(fence, batch.tensors)], fence(expected)
    plan.workspace = fence(plan.workspace)
    for _ in spoil_in_turn(metadata.values()):
        plan.update(**metadata)
        atomattn.paged_attention(*tensors, plan, out=out)
    assert_same_bits(out, expected)


@BACKENDS
@WIDTHS
@pytest.mark.parametrize("kind", ["packed", "packed-long"])
@pytest.mark.parametrize("option", ["causal", "spans", "dropout"])
def test_spoiled_packed_metadata(fence, option, kind, width, backend):
    problem = make_problem(KINDS[kind], "cuda", sizes=(128, 128), causal=True)
    clean = {name: x.to(width) for name, x in problem.offsets.items()}
    if option == "spans":
        clean["spans"] = problem.options["spans"] = random_spans(KINDS[kind], "cuda").to(width)
    if option == "dropout":
        problem.options |= {"dropout_p": 0.1, "dropout_seed": torch.tensor([5], device="cuda")}
    metadata = {name: fence(x) for name, x in clean.items()}
    fenced = replace(problem, **{name: fence(getattr(problem, name)) for name in ("q", "k", "v", "grad_out")})
    fenced.offsets = {name: metadata[name] for name in problem.offsets}
    options = {"spans": metadata.get("spans"), "backend": backend}
    out, lse = map(fence, fenced.attend(*fenced.inputs, **options))
    for _ in spoil_in_turn(metadata.values()):
        forward, gradients = fenced.attend(*fenced.inputs, **options), fenced.backward(out, lse, **options)
    problem.check((*forward, *gradients))


@pytest.mark.parametrize("page_size", [3, 64])
def test_spoiled_deepspeed_atoms(fence, page_size):
    """An atom's address and its number of pages describe memory that only the caller knows, so they stay right."""
    requests = [(1, 1500), (4, 37), (150, 700)]
    batch = make_batch(requests, "cuda", page_size=page_size)
    table, tensors, out = fence(batch.block_table), [*map(fence, batch.tensors)], fence(batch.q)
    atoms = fence(atomattn.build_atoms(*zip(*requests, strict=True), table, page_size=page_size))
    for _ in spoil_in_turn([table, atoms[:, 2:4], atoms[:, 5:]]):
        atomattn.flash_attn_by_atoms(out, *tensors, atoms, 128**-0.5, True)
    batch.check(out)


@WIDTHS
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=["bf16", "fp8"])
@pytest.mark.parametrize("rotates", [False, True], ids=["plain", "rotary"])
def test_spoiled_slots_and_positions(fence, rotates, cache_dtype, width):
    q, k, v = map(fence, torch.randn(3, 40, 2, 128, device="cuda").bfloat16())
    caches = [fence(torch.zeros(5, 16, 2, 128, device="cuda").to(cache_dtype)) for _ in range(2)]
    clean = {name: torch.arange(40, dtype=width, device="cuda") for name in ("slots", "positions")[: 1 + rotates]}
    metadata, angles = {name: fence(x) for name, x in clean.items()}, torch.randn(40, 64, device="cuda")
    rotary = {"q": q, "cos": fence(angles.cos()), "sin": fence(angles.sin())} if rotates else {}
    for _ in spoil_in_turn(metadata.values()):
        atomattn.append_kv(k, v, *caches, **metadata, **rotary)
    assert_same_bits(caches[1].flatten(0, 1)[:40].float(), v.to(cache_dtype).float())
