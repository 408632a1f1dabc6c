// How a wide atom's keys and values reach shared memory.
#pragma once

#include "atomattn/core/keys.cuh"
#include "atomattn/sm80/cta.cuh"

namespace atomattn::sm80 {

// Of a request's keys or values, where they are not paged.
template <class Element>
CUTE_DEVICE const Element* first_row_of(const Cache<Element>& cache, const Atom& atom) {
  return cache.data + atom.request.batch * cache.page_stride + atom.request.first_key * cache.row_stride +
         atom.kv_head * cache.head_stride;
}

// Loads the tile of K or V at `key`. `first_row` is as above.
template <class Config, class Tile, class Element>
CUTE_DEVICE void load_keys(const ForwardArgs& args, const Atom& atom, const Cache<Element>& cache,
                           const Element* const& first_row, Tile& tile, int warp, int key) {
  constexpr bool kIsPlain = Config::kFeatures == Features::none;
  if (Config::kTakesPages && args.is_paged) {
    load_scattered<kWarps>(tile, warp, {cache.columns.count, kIsPlain ? 0 : cache.columns.is_raw},
                           [&](int row) { return cache.template row_of<Config::kFeatures>(args, atom, key + row); });
  } else {
    if (!kIsPlain) key = args.rule.lists.key_of(atom.request, key);
    load_strided<kWarps>(
        tile, warp,
        {first_row + key * cache.row_stride, cache.row_stride, atom.request.num_keys - key, cache.columns.count});
  }
  cute::cp_async_fence();
}

}  // namespace atomattn::sm80
