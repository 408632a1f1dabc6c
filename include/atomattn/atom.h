// The records that the planner writes and the attention kernels run.
#pragma once

#include "atomattn/portable.h"

namespace atomattn {

// A row is one token with one query head of a GQA group: row = token * group + head.
// Up to this many rows make a request's atoms narrow (bound by memory). More make them wide (bound by tensor cores).
inline constexpr int kNarrowRows = 32;
inline constexpr int kNoAtom = -1, kNone = -1;

struct Interval {
  int32_t begin, end;

  ATOMATTN_HD int size() const { return end - begin; }
  ATOMATTN_HD bool holds(int value) const { return (begin <= value) & (value < end); }

  template <class T>
  ATOMATTN_HD Interval clip(T low, T high) const {
    const int first = int(clamp<T>(low, begin, end));
    return {first, int(clamp<T>(high, first, end))};
  }

  // The shortest interval that holds both.
  ATOMATTN_HD Interval hull(Interval other) const {
    return other.size() == 0 ? *this
           : size() == 0     ? other
                             : Interval{lesser(begin, other.begin), greater(end, other.end)};
  }
};

// One sequence, as every entry point describes it.
struct Request {
  int64_t first_page;      // where its page ids start in the block table, or its tiles in a mask's lists
  int32_t batch;           // index into the first dimension of dense tensors, else 0
  int32_t first_token;     // where its tokens start in q
  int32_t first_position;  // the position of its first token among its keys
  int32_t first_key;       // where its contiguous keys start in k and v
  int32_t num_keys;
  int32_t num_tokens;

  ATOMATTN_HD friend bool operator==(const Request& a, const Request& b) {
    return a.first_page == b.first_page && a.batch == b.batch && a.first_token == b.first_token &&
           a.first_position == b.first_position && a.first_key == b.first_key && a.num_keys == b.num_keys &&
           a.num_tokens == b.num_tokens;
  }
};

// Who a row is. In the walk over keys it is a key, and its position counts among the queries.
struct RowIdentity {
  int batch, head, token, position;
};

// A token whose request shares its first keys with others.
struct alignas(16) Sharer {
  int32_t token, position;
  int32_t first_partial, num_parts;  // part p of query head i has the scratch row first_partial + i * num_parts + p
};

// Some rows of a request, one KV head and a range of keys.
struct alignas(16) Atom {
  Request request;
  int32_t first_row;
  uint8_t num_rows;  // 0 tells a CTA to stop
  bool narrow;
  int16_t kv_head;
  int32_t key_begin, key_end;

  // Rows whose keys are cut into several parts meet in scratch memory, where one of the parts merges them.
  int16_t part, num_parts;
  int32_t first_partial;  // the first of its num_rows * num_parts scratch rows

  // Where its tokens start in the plan's list of sharers. Such an atom holds shared keys if it is wide, and is then
  // one of the sharers' parts. If it is narrow it holds a request's own keys, which together make the last part.
  int32_t first_sharer = kNone;

  int32_t next = kNoAtom;  // the atom that the same CTA runs after this one; with kNoAtom it draws from a queue

  ATOMATTN_HD bool is_narrow() const { return narrow; }
  ATOMATTN_HD bool has_sharers() const { return first_sharer != kNone; }
  ATOMATTN_HD bool is_shared() const { return has_sharers() & !narrow; }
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
