"""Where new tokens go in a cache, for callers that give lengths and a block table instead of slots."""

import torch
from torch import Tensor

from atomattn import _C, checks, layouts, tracing
from atomattn.params.plan import int_vector


def locate(
    tokens: int, page_size: int, cached_lens: Tensor, cu_seqlens: Tensor | None, block_table: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each new token's slot and position, and each request's new length, in one launch.

    Without `cu_seqlens` the requests share the tokens evenly, and without a table request i has the one page i. A token
    beyond its request's pages, or of a request with a negative length, gets the slot -1.
    """
    find = torch.ops.atomattn.locate if tracing.is_traced(cached_lens) else _locate
    requests = cached_lens.shape[0]
    results: Tensor = find(tokens, page_size, cached_lens, cu_seqlens, block_table)
    slots, positions, lengths = results.split_with_sizes((tokens, tokens, requests))
    return slots, positions, lengths


@layouts.by_layout
def _params(
    sizes: tuple[int, int], cached_lens: Tensor, cu_seqlens: Tensor | None, block_table: Tensor | None
) -> _C.LocateParams:
    """The caller has checked that the tensors fit each other."""
    params = _C.LocateParams()
    params.num_tokens, params.page_size = sizes[0], checks.whole("the cache's page size", sizes[1], 1)
    params.num_requests, params.cached_lens, params.num_columns = len(cached_lens), int_vector(cached_lens), 1
    params.tokens_per_request = params.num_tokens // max(1, params.num_requests)
    if cu_seqlens is not None:
        params.cu_seqlens = int_vector(cu_seqlens)
    if block_table is not None:
        params.block_table, params.block_table_row_stride = int_vector(block_table), block_table.stride(0)
        params.num_columns = block_table.shape[1]
    return params


def _allocate(tokens: int, page_size: int, cached_lens: Tensor, *_: object) -> Tensor:
    return cached_lens.new_empty(2 * tokens + cached_lens.shape[0], dtype=torch.int64)


@tracing.op(
    "locate(SymInt tokens, SymInt page_size, Tensor cached_lens, Tensor? cu_seqlens, Tensor? block_table) -> Tensor",
    _allocate,
)
def _locate(tokens: int, page_size: int, cached_lens: Tensor, *optional: Tensor | None) -> Tensor:
    params, results = _params((tokens, page_size), cached_lens, *optional), _allocate(tokens, page_size, cached_lens)
    addresses = [0 if x is None else x.data_ptr() for x in (cached_lens, *optional, results)]
    if cached_lens.is_cuda:
        device = cached_lens.get_device()
        _C.locate_on_device(params, *addresses, device, torch._C._cuda_getCurrentRawStream(device))
    else:
        _C.locate_on_host(params, *addresses)
    return results
