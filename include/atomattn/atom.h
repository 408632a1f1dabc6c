// The records that the planner writes and the attention kernels run.
#pragma once

#include "atomattn/portable.h"

namespace atomattn {

// A row is one token with one query head of a GQA group: row = token * group + head.
// Up to this many rows make a request's atoms narrow (bound by memory). More make them wide (bound by tensor cores).
inline constexpr int kNarrowRows = 32;
inline constexpr int kNoAtom = -1;

// One sequence, as every entry point describes it.
struct Request {
  int64_t first_page;      // where its page ids start in the block table, or its tiles in a mask's lists
  int32_t batch;           // index into the first dimension of dense tensors, else 0
  int32_t first_token;     // where its tokens start in q
  int32_t first_position;  // the position of its first token among its keys
  int32_t first_key;       // where its contiguous keys start in k and v
  int32_t num_keys;
  int32_t num_tokens;
};

// Some rows of a request, one KV head and a range of keys.
struct alignas(16) Atom {
  Request request;
  int32_t first_row;
  int16_t num_rows;  // 0 tells a CTA to stop
  int16_t kv_head;
  int32_t key_begin, key_end;

  // Rows whose keys are cut into several parts meet in scratch memory, where the last part to arrive merges them.
  int32_t part, num_parts;
  int32_t first_partial;  // the scratch row of part 0's first row; each part takes num_rows rows

  int32_t next;  // the atom that the same CTA runs after this one; with kNoAtom it draws from a queue

  ATOMATTN_HD bool is_narrow() const { return first_row == 0 && num_rows <= kNarrowRows; }
};
static_assert(sizeof(Atom) == 64);

// Atoms [begin, end), handed out in order to the CTAs that ask.
struct Queue {
  int32_t begin, end;
  uint32_t draws;  // wraps to 0 with the launch's last draw
};

// CTA c < num_ctas starts with atom c. Then it empties the queue of that atom's kind, and then the other.
struct Schedule {
  int32_t num_ctas;
  int32_t num_narrow_ctas;  // the first ones
  Queue narrow, wide;
};

}  // namespace atomattn
