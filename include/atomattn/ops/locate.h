// Finds where new tokens go in a paged cache, for callers that give lengths and a block table instead of slots.
#pragma once

#include "atomattn/portable.h"

namespace atomattn {

struct LocateParams {
  // The requests' lengths before the new tokens. A negative one marks padding.
  IntVector cached_lens;
  // Without an address, every request has `tokens_per_request` new tokens.
  IntVector cu_seqlens;
  // Without an address, request i has the one page i.
  IntVector block_table;
  int64_t block_table_row_stride;
  int num_requests, num_tokens, tokens_per_request, num_columns, page_size;
  // The results, end to end: each token's slot or -1, each token's position, and each request's new length.
  int64_t* results;

  ATOMATTN_HD int num_items() const { return greater(num_tokens, num_requests); }
  ATOMATTN_HD int64_t first_token(int request) const {
    return cu_seqlens.ptr ? cu_seqlens[request] : int64_t{request} * tokens_per_request;
  }
};

ATOMATTN_HD int64_t slot_at(const LocateParams& params, int request, int64_t position) {
  const int64_t column = position / params.page_size;
  if (position < 0 || column >= params.num_columns) return -1;
  const IntVector& table = params.block_table;
  const int64_t page =
      table.ptr ? table.at_offset(request * params.block_table_row_stride + column * table.stride) : request;
  return page < 0 || page > INT32_MAX ? -1 : page * params.page_size + position % params.page_size;
}

ATOMATTN_HD void locate_token(const LocateParams& params, int token) {
  int64_t slot = -1, position = 0;
  if (params.num_requests > 0) {
    const int request = params.cu_seqlens.ptr
                            ? last_where(params.num_requests, [&](int i) { return params.cu_seqlens[i] <= token; })
                            : token / params.tokens_per_request;
    const int64_t first = params.first_token(request), cached = params.cached_lens[request];
    if (cached >= 0 && first <= token && token < params.first_token(request + 1)) {
      position = cached + token - first;
      slot = slot_at(params, request, position);
    }
  }
  params.results[token] = slot;
  params.results[params.num_tokens + token] = position;
}

// Item i is token i and request i, as far as either exists.
ATOMATTN_HD void locate(const LocateParams& params, int item) {
  if (item < params.num_tokens) locate_token(params, item);
  if (item >= params.num_requests) return;
  const int64_t cached = params.cached_lens[item], added = params.first_token(item + 1) - params.first_token(item);
  params.results[2 * int64_t{params.num_tokens} + item] = cached < 0 ? -1 : cached + added;
}

}  // namespace atomattn
