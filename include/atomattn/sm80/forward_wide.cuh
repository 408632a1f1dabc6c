// A wide atom. K and V have one tile each, and either loads while the other is multiplied.
#pragma once

#include "atomattn/core/keys.cuh"
#include "atomattn/core/output.cuh"
#include "atomattn/sm80/cta.cuh"
#include "atomattn/sm80/mma.cuh"

namespace atomattn::sm80 {

template <class Element, int kD, int kDv, int kRows, int kKeys>
struct WideTiles {
  SharedTile<Element, kRows, kD> queries;
  SharedTile<Element, kKeys, kD> keys;
  SharedTile<Element, kKeys, kDv> values;
};

template <class Element, int kD, int kDv, int kRows, int kKeys>
CUTE_DEVICE void run_wide_atom(const ForwardArgs& args, const Atom& atom,
                               WideTiles<Element, kD, kDv, kRows, kKeys>& tiles, int warp, int32_t& unused) {
  constexpr int kBlocks = kRows / kWarps / 16;
  const int first_row = 16 * kBlocks * warp, end_key = uniform(atom.key_end);
  const auto load = [&](auto& tile, const Cache<Element>& cache, int first_key) {
    load_tile(tile, warp, cache.columns, [&](int row) { return cache.row_of(args, atom, first_key + row); });
    cute::cp_async_fence();
  };
  // Each warp widens the rows that it has loaded.
  const auto wait_for = [&](auto& tile) ATOMATTN_INLINE {
    if (__builtin_expect(args.is_raw, false)) {
      cute::cp_async_wait<0>();
      __syncwarp();
      reread(args).widening.widen_rows(tile, {warp * kKeys / kWarps, (warp + 1) * kKeys / kWarps});
    }
    wait_for_tiles<0>();
  };

  int key = uniform(first_tile_key(args, atom));
  load_tile(tiles.queries, warp, args.d, [&](int row) { return query_row<Element>(args, atom, row); });
  load(tiles.keys, Cache<Element>::keys(args), key);
  PagePrefetcher prefetcher;

  Scores<RowsAsM> scores[kBlocks];
  Softmax<RowsAsM, Element> softmax[kBlocks];
  Accumulator<kDv> out[kBlocks];
  CUTE_UNROLL
  for (int m = 0; m < kBlocks; ++m) {
    scores[m] = scores_of<RowsAsM>(args, atom, first_row + 16 * m);
    softmax[m] = {};
    clear(out[m]);
  }

  CUTE_NO_UNROLL
  for (; key < end_key; key += kKeys) {
    Accumulator<kKeys> products[kBlocks];
    RegisterOperand<Element, kKeys> weights[kBlocks];
    wait_for(tiles.keys);
    load(tiles.values, Cache<Element>::values(args), key);
    multiply(tiles.queries, first_row, tiles.keys, products);

    wait_for(tiles.values);
    if (key + kKeys < end_key) load(tiles.keys, Cache<Element>::keys(args), key + kKeys);
    if (warp == 0) prefetcher.advance(args, atom, key + kKeys, kKeys, unused);
    CUTE_UNROLL
    for (int m = 0; m < kBlocks; ++m) {
      apply_rule(args, atom, first_row + 16 * m, scores[m], products[m], key);
      softmax[m].weigh(products[m], args.rule.softmax_scale, weights[m], out[m]);
      apply_dropout<RowsAsM>(args, atom, first_row + 16 * m, weights[m], key);
    }
    accumulate<kBlocks>(weights, tiles.values, out);
  }

  CUTE_UNROLL
  for (int m = 0; m < kBlocks; ++m) {
    const RowStats stats[2] = {softmax[m].total(0), softmax[m].total(1)};
    if (uniform(atom.num_parts) > 1) {
      store_part_and_merge_if_last<Element, kDv, 160 + 64 * (kBlocks == 1)>(args, atom, first_row + 16 * m,
                                                                            RowsAsM::view(out[m]), stats);
    } else {
      store_rows<Element>(args, atom, first_row + 16 * m, RowsAsM::view(out[m]),
                          finish_rows(args, atom, first_row + 16 * m, stats));
    }
  }
}

}  // namespace atomattn::sm80
