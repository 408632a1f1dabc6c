// Where an atom's rows lie in q, the output and the LSE.
#pragma once

#include <cutlass/fast_math.h>

#include "atomattn/core/scores.cuh"
#include "atomattn/params.h"

namespace atomattn {

template <class Element, int kD, int kDv, class Params>
bool has_heads(const Params& params) {
  return params.is_bf16 == std::is_same_v<Element, cutlass::bfloat16_t> && params.d_rounded == kD &&
         params.dv_rounded == kDv;
}

// The params as a kernel takes them, with its divisions prepared.
struct ForwardArgs : ForwardParams {
  cutlass::FastDivmod by_group, by_page, by_alignment;
  ScoreRule rule;
  bool rows_form_boxes;  // whether any aligned 16 rows are a rectangle of tokens and heads

  explicit ForwardArgs(const ForwardParams& params)
      : ForwardParams(params),
        by_group(h_h_k_ratio),
        by_page(greater(page_size, 1)),
        by_alignment(key_alignment),
        rule(scale_softmax_log2),
        rows_form_boxes((h_h_k_ratio & (h_h_k_ratio - 1)) == 0 && tile_rows % h_h_k_ratio == 0) {}
};

struct RowPlace {
  int batch, token, head;
  bool exists;

  template <class Element>
  CUTE_DEVICE const Element* q(const ForwardParams& p) const {
    return static_cast<const Element*>(p.q_ptr) + batch * p.q_batch_stride + token * p.q_row_stride +
           head * p.q_head_stride;
  }

  template <class Element>
  CUTE_DEVICE Element* out(const ForwardParams& p) const {
    return static_cast<Element*>(p.o_ptr) + batch * p.o_batch_stride + token * p.o_row_stride + head * p.o_head_stride;
  }

  CUTE_DEVICE void store_lse(const ForwardParams& p, float lse) const {
    if (p.softmax_lse_ptr) p.softmax_lse_ptr[(int64_t(batch) * p.h + head) * p.total_q + token] = lse;
  }
};

CUTE_DEVICE RowPlace place_of(const ForwardArgs& args, const Atom& atom, int row) {
  int token, head;
  args.by_group(token, head, atom.first_row + row);
  token += atom.request.first_token;
  return {atom.request.batch, token, atom.kv_head * args.h_h_k_ratio + head,
          row < atom.num_rows && token < args.total_q};
}

// Null for a row past the atom's end.
template <class Element>
CUTE_DEVICE const Element* query_row(const ForwardArgs& args, const Atom& atom, int row) {
  const RowPlace place = place_of(args, atom, row);
  return place.exists ? place.q<Element>(args) : nullptr;
}

// The scores of a warp whose rows start at `first_row`. Rows past the atom's end copy its last row's keys, so that
// they never force a mask.
template <class View>
CUTE_DEVICE Scores<View> scores_of(const ForwardArgs& args, const Atom& atom, int first_row) {
  Scores<View> scores;
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int row = atom.first_row + min(first_row + View::row(r), atom.num_rows - 1);
    scores.keys[r] = Band::of(args).visible(atom, args.by_group.div(row));
  }
  return scores;
}

// Where an atom's first key tile starts. In a paged cache that is the start of a box, so no box spans two pages.
CUTE_DEVICE int first_tile_key(const ForwardArgs& args, const Atom& atom) {
  return args.by_alignment.div(atom.key_begin) * args.key_alignment;
}

// Even an atom without keys has one tile, which spares every loop a special case.
template <int kTileKeys>
CUTE_DEVICE int num_key_tiles(const ForwardArgs& args, const Atom& atom) {
  return uniform(max(1, divide_up(atom.key_end - first_tile_key(args, atom), kTileKeys)));
}

}  // namespace atomattn
