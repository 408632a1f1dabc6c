// Where an atom's rows lie in q, the output and the LSE.
#pragma once

#include "atomattn/core/fp8.cuh"
#include "atomattn/core/scores.cuh"
#include "atomattn/core/softmax.cuh"
#include "atomattn/params.h"

namespace atomattn {

template <class Element, int kD, int kDv, class Params>
bool has_heads(const Params& params) {
  return params.is_bf16 == std::is_same_v<Element, cutlass::bfloat16_t> && params.d_rounded == kD &&
         params.dv_rounded == kDv;
}

// The params as a kernel takes them, with its divisions prepared.
struct ForwardArgs : ForwardParams {
  // What a plain call reads lies together, since each line of params costs a small call a cache miss.
  Divisor by_group, by_page, by_alignment;
  bool rows_form_boxes;  // whether any aligned 16 rows are a rectangle of tokens and heads
  bool varies_by_head;   // whether finishing a row takes more than out_scale
  bool has_rare_band;    // chunks, spans or a tree
  float out_scale;
  ScoreRule rule;
  int is_raw;  // 1 for an FP8 cache, whose strides here count pairs of its numbers
  Widening widening;

  explicit ForwardArgs(const ForwardParams& params)
      : ForwardParams(params),
        by_group(h_h_k_ratio),
        by_page(greater(page_size, 1)),
        by_alignment(key_alignment),
        rows_form_boxes((h_h_k_ratio & (h_h_k_ratio - 1)) == 0 && tile_rows % h_h_k_ratio == 0),
        varies_by_head(variants.sinks_ptr || variants.v_scale.ptr),
        has_rare_band(attention_chunk > 0 || token_keys),
        out_scale(Dropout(variants).scale * variants.v_scale.on_host()),
        rule(params, params),
        is_raw(kv_type != CacheType::like_q),
        widening(params) {
    for (int64_t* stride :
         {&k_batch_stride, &k_row_stride, &k_head_stride, &v_batch_stride, &v_row_stride, &v_head_stride})
      *stride >>= is_raw;
  }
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

  CUTE_DEVICE int64_t lse_index(const ForwardParams& p) const {
    return (int64_t(batch) * p.h + head) * p.total_q + token;
  }

  CUTE_DEVICE void store_lse(const ForwardParams& p, float lse) const {
    if (p.softmax_lse_ptr) p.softmax_lse_ptr[lse_index(p)] = lse;
  }
};

CUTE_DEVICE RowPlace place_of(const ForwardArgs& args, const Atom& atom, int row) {
  int token, head;
  args.by_group(token, head, atom.first_row + row);
  token += atom.request.first_token;
  return {atom.request.batch, token, atom.kv_head * args.h_h_k_ratio + head,
          row < atom.num_rows && token < args.total_q};
}

// For an atom that has sharers. Rows past its end stand in for its last.
CUTE_DEVICE const Sharer& sharer_of(const ForwardArgs& args, const Atom& atom, int row) {
  return args.sharers[atom.first_sharer + args.by_group.div(atom.first_row + min(row, atom.num_rows - 1))];
}

CUTE_DEVICE RowPlace place_of(const ForwardArgs& args, const Atom& atom, int row, int shared_token) {
  return {0, shared_token, place_of(args, atom, row).head, row < atom.num_rows && shared_token < args.total_q};
}

// Null for a row past the atom's end.
template <class Element>
CUTE_DEVICE const Element* query_row(const ForwardArgs& args, const Atom& atom, int row) {
  const RowPlace place =
      atom.is_shared() ? place_of(args, atom, row, sharer_of(args, atom, row).token) : place_of(args, atom, row);
  return place.exists ? place.q<Element>(args) : nullptr;
}

// The functions below serve a warp whose rows start at `first_row`. Rows past the atom's end stand in for its
// last, so that they never force a mask.

template <class View>
CUTE_DEVICE RowIdentity identity_of(const ForwardArgs& args, const Atom& atom, int first_row, int r) {
  const int row = min(first_row + View::row(r), atom.num_rows - 1);
  const RowPlace place = place_of(args, atom, row);
  const int position = atom.is_shared() ? sharer_of(args, atom, row).position
                                        : atom.request.first_position + (place.token - atom.request.first_token);
  return {place.batch, place.head, place.token, position};
}

template <class View>
CUTE_DEVICE Scores<View> scores_of(const ForwardArgs& args, const Atom& atom, int first_row) {
  const auto token_of = [&](int r) {
    return args.by_group.div(atom.first_row + min(first_row + View::row(r), atom.num_rows - 1));
  };
  Scores<View> scores;
  // One test for all that is rare: atoms of one or two tiles feel every branch here.
  if (__builtin_expect(args.has_rare_band || uniform(atom.is_shared()), false)) {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) scores.keys[r] = visible_keys(args, atom, token_of(r));
  } else {
    Band band = Band::of(args);
    band.chunk = 0;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) scores.keys[r] = band.visible(atom, token_of(r));
  }
  return scores;
}

template <class View, class Weights>
CUTE_DEVICE void drop_weights(const ForwardArgs& args, const Atom& atom, int first_row, Weights& weights,
                              int listed_key) {
  uint32_t rows[2];
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) rows[r] = place_of(args, atom, first_row + View::row(r)).lse_index(args);
  const int first_key = look_up<Features::all>(args.rule, atom.request, listed_key).place();
  Dropout::drop_rounded(weights, args.rule.dropout.by_query<View, decltype(size(weights))::value>(rows, first_key));
}

// From products to scores, before softmax.
template <Features kFeatures = Features::all, class View, class Products>
CUTE_DEVICE void apply_rule(const ForwardArgs& args, const Atom& atom, int first_row, const Scores<View>& scores,
                            Products& products, ListedKey listed_key) {
  scores.template apply<kFeatures>(args.rule, atom, products, listed_key,
                                   [&](int r) { return identity_of<View>(reread(args), reread(atom), first_row, r); });
}

// After softmax.
template <class View, Features kFeatures = Features::all, class Weights>
CUTE_DEVICE void apply_dropout(const ForwardArgs& args, const Atom& atom, int first_row, Weights& weights,
                               int listed_key) {
  if (kFeatures == Features::all && __builtin_expect(args.rule.dropout.is_on, false))
    drop_weights<View>(reread(args), reread(atom), first_row, weights, listed_key);
}

// What a finished row's weighted sum is multiplied by, and its LSE.
struct RowResult {
  float factor, lse;
};

CUTE_DEVICE RowResult finish_row(const ForwardArgs& args, RowStats stats, const Atom& atom, int head) {
  float factor = args.out_scale;
  if (__builtin_expect(args.varies_by_head, false)) {
    factor *= args.variants.v_scale.on_device(atom.kv_head);
    if (const float* sinks = args.variants.sinks_ptr) {
      if (stats.sum == 0) return {0.f, sinks[head]};
      const float sink = sinks[head] * float(M_LOG2E), base = fmaxf(stats.base, sink);
      const float decay = fast_exp2(stats.base - base);
      stats = {base, stats.sum * decay + fast_exp2(sink - base)};
      factor *= decay;
    }
  }
  return {factor * stats.normalizer(), stats.lse()};
}

// Where an atom's first key tile starts. In a paged cache that is the start of a box, so no box spans two pages.
CUTE_DEVICE int first_tile_key(const ForwardArgs& args, const Atom& atom) {
  return args.by_alignment.div(atom.key_begin) * args.key_alignment;
}

// Even an atom without keys has one tile, which spares every loop a special case.
template <int kTileKeys>
CUTE_DEVICE int num_key_tiles(const ForwardArgs& args, const Atom& atom, int doubling = 0) {
  return uniform((max(1, divide_up(atom.key_end - first_tile_key(args, atom), kTileKeys)) + doubling) >> doubling);
}

}  // namespace atomattn
