// The rows of a forward atom: where they lie in q, the output and the LSE, and what each of them sees.
#pragma once

#include "atomattn/core/forward_args.cuh"
#include "atomattn/core/scores.cuh"
#include "atomattn/core/softmax.cuh"

namespace atomattn {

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

}  // namespace atomattn
