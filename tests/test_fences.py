"""Tensors with unmapped memory on both sides. compute-sanitizer does not see where TMA reads, but the hardware does."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from batches import make_batch
from problems import KERNEL_SIZES, KINDS, make_problem

pytestmark = pytest.mark.cuda

PAGE, GAP = 2 << 20, 1 << 30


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
