// Turns a caller's metadata into requests. Whatever the metadata holds, they stay inside the tensors.
#pragma once

#include "atomattn/core/band.h"
#include "atomattn/plan/workspace.h"

namespace atomattn::plan {

ATOMATTN_HD int num_paged_keys(const PlanParams& params, const Batch& batch, int index) {
  const int64_t capacity = lesser<int64_t>(int64_t(batch.num_columns) * params.page_size, kMaxLength);
  return int(clamp<int64_t>(batch.kv_lens[index], 0, capacity));
}

ATOMATTN_HD Interval clamp_range(int64_t begin, int64_t end, int limit) {
  if (begin < 0 || begin >= limit) return {0, 0};
  return {int(begin), int(clamp<int64_t>(end, begin, limit))};
}

ATOMATTN_HD void place_tokens(Request& request, int64_t begin, int64_t end, int max_tokens) {
  const Interval tokens = clamp_range(begin, end, max_tokens);
  request.first_token = tokens.begin;
  request.num_tokens = tokens.size();
}

ATOMATTN_HD Request describe(const PlanParams& params, const Batch& batch, int index) {
  Request request{};
  if (batch.deepspeed_atoms) {
    const DeepSpeedAtom& atom = batch.deepspeed_atoms[index];
    place_tokens(request, atom.q_start_idx, int64_t(atom.q_start_idx) + atom.q_len, params.max_tokens);
    request.first_page = reinterpret_cast<intptr_t>(atom.block_idx_list) / sizeof(int32_t);
    const int64_t capacity = clamp<int64_t>(int64_t(atom.kv_blocks) * params.page_size, 0, kMaxLength);
    request.num_keys = atom.block_idx_list ? int(clamp<int64_t>(atom.total_extent, 0, capacity)) : 0;
    request.first_position = clamp(atom.global_q_idx, -kMaxLength, kMaxLength);
    return request;
  }
  place_tokens(request, batch.cu_seqlens_q[index], batch.cu_seqlens_q[index + 1], params.max_tokens);
  if (params.is_paged) {
    request.first_page = int64_t(index) * params.max_columns;
    request.num_keys = num_paged_keys(params, batch, index);
  } else {
    const Interval keys = clamp_range(batch.cu_seqlens_k[index], batch.cu_seqlens_k[index + 1], params.page_size);
    request.first_key = keys.begin;
    request.num_keys = keys.size();
  }
  request.first_position = request.num_keys - request.num_tokens;
  return request;
}

// An id that no int32 holds is outside every cache.
ATOMATTN_HD int32_t page_at(const Batch& batch, int index, int column) {
  const int64_t page =
      batch.block_table.at_offset(index * batch.block_table_row_stride + column * batch.block_table.stride);
  return page == int32_t(page) ? int32_t(page) : -1;
}

// The plan keeps its own copy of the table, so that captured graphs find it at one address.
// Copies the used entries among the columns first, first + step, ... below `end` of one row.
ATOMATTN_HD void copy_pages(const PlanParams& params, const Workspace& workspace, const Batch& batch, int index,
                            int first, int end, int step) {
  end = lesser(end, divide_up(num_paged_keys(params, batch, index), params.page_size));
  int32_t* pages = workspace.block_table + int64_t(index) * params.max_columns;
  for (int column = first; column < end; column += step) pages[column] = page_at(batch, index, column);
}

}  // namespace atomattn::plan
