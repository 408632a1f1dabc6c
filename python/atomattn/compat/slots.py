"""Where new tokens go in a cache, for callers that give lengths and a block table instead of slots."""

import torch
from torch import Tensor

from atomattn import _C, checks
from atomattn.params.plan import int_vector


class Locator:
    """Finds each new token's slot and position, and each request's new length, in one launch.

    Without `cu_seqlens` the requests share the tokens evenly, and without a table request i has the one page i. A token
    beyond its request's pages, or of a request with a negative length, gets the slot -1. Each call takes tensors laid
    out like the first, which fit each other, and overwrites the results of the call before.
    """

    def __init__(
        self, tokens: int, page_size: int, cached_lens: Tensor, cu_seqlens: Tensor | None, block_table: Tensor | None
    ) -> None:
        self._params = params = _C.LocateParams()
        params.num_tokens, params.page_size = tokens, checks.whole("the cache's page size", page_size, 1)
        params.num_requests, params.cached_lens, params.num_columns = len(cached_lens), int_vector(cached_lens), 1
        params.tokens_per_request = tokens // max(1, len(cached_lens))
        if cu_seqlens is not None:
            params.cu_seqlens = int_vector(cu_seqlens)
        if block_table is not None:
            params.block_table, params.block_table_row_stride = int_vector(block_table), block_table.stride(0)
            params.num_columns = block_table.shape[1]
        memory = cached_lens.new_empty(2 * tokens + len(cached_lens), dtype=torch.int64)
        self._results = memory.split_with_sizes((tokens, tokens, len(cached_lens)))
        self._address, self._device = memory.data_ptr(), memory.get_device()

    def __call__(
        self, cached_lens: Tensor, cu_seqlens: Tensor | None, block_table: Tensor | None
    ) -> tuple[Tensor, ...]:
        offsets = 0 if cu_seqlens is None else cu_seqlens.data_ptr()
        table = 0 if block_table is None else block_table.data_ptr()
        arguments = self._params, cached_lens.data_ptr(), offsets, table, self._address
        if self._device < 0:
            _C.locate_on_host(*arguments)
        else:
            _C.locate_on_device(*arguments, self._device, torch._C._cuda_getCurrentRawStream(self._device))
        return self._results


def locate(
    tokens: int, page_size: int, cached_lens: Tensor, cu_seqlens: Tensor | None, block_table: Tensor | None
) -> tuple[Tensor, ...]:
    return Locator(tokens, page_size, cached_lens, cu_seqlens, block_table)(cached_lens, cu_seqlens, block_table)
