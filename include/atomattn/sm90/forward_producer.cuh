// The four warps that feed the math warps: one finds atoms, and the others load Q, K and V.
// Each has its own ring, so none holds up another, and all run ahead across atoms.
#pragma once

#include "atomattn/core/keys.cuh"
#include "atomattn/core/output.cuh"
#include "atomattn/core/queue.cuh"
#include "atomattn/plan/dense.h"
#include "atomattn/sm90/forward_config.cuh"
#include "atomattn/sm90/tma.cuh"

namespace atomattn::sm90 {

// Until this returns, the kernel before ours may still be running. Only the plan may be read before it.
CUTE_DEVICE void wait_for_tensors() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <class Config>
class Scheduler {
  static constexpr int kAtomWords = sizeof(Atom) / 4;

 public:
  CUTE_DEVICE Scheduler(const ForwardArgs& args, ForwardShared<Config>& shared)
      : args_(args), atoms_(Rings<Config>(shared).atoms), chain_ending_(shared.chain_ending), unused_(shared.unused) {}

  CUTE_DEVICE void run() {
    args_.atoms ? follow_plan() : derive_atoms();
    atoms_.wait_empty().num_rows = 0;
    publish();
    wait_for_tensors();
    if (args_.atoms) clear_uncovered_tokens<typename Config::Element>(args_);
  }

 private:
  CUTE_DEVICE void follow_plan() {
    const auto word_of = [&](int atom) { return reinterpret_cast<const int*>(args_.atoms + atom)[lane_id() % kAtomWords]; };
    int word = word_of(blockIdx.x);
    AtomQueues queues(args_.schedule);
    for (int atom = queues.first(); atom != kNoAtom;) {
      Atom& slot = atoms_.wait_empty();
      if (lane_id() < kAtomWords) reinterpret_cast<int*>(&slot)[lane_id()] = word;
      publish();
      prefetch_pages(args_, slot, slot.key_begin, unused_);
      atom = __shfl_sync(kAllLanes, word, offsetof(Atom, next) / 4);
      if (atom == kNoAtom && queues.may_hold_more()) {
        wait_to_draw();
        atom = queues.draw();
      }
      if (atom != kNoAtom) word = word_of(atom);
    }
  }

  CUTE_DEVICE void derive_atoms() {
    for (unsigned index = blockIdx.x; index < args_.num_atoms;) {
      Atom atom = plan::dense_atom(args_, index);
      if (!args_.draws) atom.next = index += gridDim.x;
      Atom& slot = atoms_.wait_empty();
      if (lane_id() == 0) slot = atom;
      publish();
      if (args_.draws) {
        wait_to_draw();
        index = gridDim.x + uniform(lane_id() == 0 ? atomicAdd(args_.draws, 1) : 0);
      }
    }
  }

  CUTE_DEVICE void publish() {
    atoms_.full().arrive_as_warp();
    atoms_.advance();
  }

  // Drawing late keeps the SMs balanced.
  CUTE_DEVICE void wait_to_draw() {
    wait_for_tensors();
    chain_ending_.await(phase_);
    phase_ ^= 1;
  }

  const ForwardArgs& args_;
  Cursor<Atom, Config::kAtomStages> atoms_;
  const Barrier& chain_ending_;
  int32_t& unused_;
  uint32_t phase_ = 0;
};

template <class Config>
CUTE_DEVICE void load_queries(const ForwardArgs& args, Rings<Config> rings) {
  using Element = typename Config::Element;
  for (; uniform(rings.atoms.wait_full().num_rows) > 0; rings.atoms.release()) {
    const Atom& atom = rings.atoms.slot();
    const int padded_rows = uniform(atom.is_narrow() ? 8 * NarrowTeams(atom.num_rows).row_groups : Config::kRows);
    auto& tile = rings.queries.wait_empty();
    wait_for_tensors();
    gather_rows(tile, {0, padded_rows}, args.d, [&](int row) {
      const RowPlace place = place_of(args, atom, row);
      return place.exists ? place.q<Element>(args) : nullptr;
    });
    rings.queries.full().track_async_copies();
    rings.queries.full().arrive_as_warp();
    rings.queries.advance();
  }
}

// Loads the tiles of K or V: by TMA, one box at a time, or by cp.async where pages are too small for boxes.
//
// A slot outside the request may hold NaN. That is harmless in K, whose scores are masked. In V it must become zeros,
// since 0 * NaN is NaN, so there a box that the request only partly fills comes by cp.async too.
template <class Config, bool kIsValues, class Tile, int kStages>
class CacheLoader {
  using Element = typename Tile::Element;

 public:
  CUTE_DEVICE CacheLoader(const ForwardArgs& args, const CUtensorMap& map, ForwardShared<Config>& shared, Cursor<Tile, kStages> tiles)
      : args_(args), map_(map), shared_(shared), atoms_(Rings<Config>(shared).atoms), tiles_(tiles) {}

  CUTE_DEVICE void run() {
    if (args_.box_rows > 1) {
      cute::prefetch_tma_descriptor(&map_);
      for (; uniform(atoms_.wait_full().num_rows) > 0; atoms_.release()) load_boxes(atoms_.slot());
    } else {
      for (; uniform(atoms_.wait_full().num_rows) > 0; atoms_.release()) load_rows(atoms_.slot());
    }
  }

 private:
  CUTE_DEVICE void load_rows(const Atom atom) {
    for_each_tile(atom, [&](int first_key, int rows) {
      Tile& tile = tiles_.wait_empty();
      wait_for_tensors();
      gather(tile, atom, first_key, {0, rows});
      tiles_.full().arrive_as_warp();
    });
  }

  CUTE_DEVICE void load_boxes(const Atom& atom) {
    const int box = args_.box_rows;
    const Request request = atom.request;
    const int key_begin = atom.key_begin, kv_head = atom.kv_head;
    const auto hint = atom.is_narrow() ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    // TMA itself writes zeros past the end of a tensor.
    const bool ends_in_data = args_.is_paged || request.first_key + request.num_keys < args_.page_size;
    const int data_end = ends_in_data ? request.num_keys : INT_MAX;

    for_each_tile(atom, [&](int first_key, int rows) {
      // Lane i finds box i. One that lies wholly past the request gets page -1, which reads as zeros.
      const int row = lane_id() * box, key = first_key + row;
      const KeyPlace place = place_of_key(args_, request, row < rows ? key : request.num_keys);
      const bool is_ragged = kIsValues && (key < key_begin || (key < data_end && key + box > data_end));
      uint32_t whole = __ballot_sync(kAllLanes, row < rows && !is_ragged);
      uint32_t ragged = kIsValues ? __ballot_sync(kAllLanes, row < rows && is_ragged) : 0;
      const int bytes = __popc(whole) * box * Tile::kColumns * sizeof(Element);

      Tile& tile = tiles_.wait_empty();
      wait_for_tensors();
#ifdef LANE_LOOP
      if (whole >> lane_id() & 1) {
        for (int panel = 0; panel < Tile::kPanels; ++panel) cute::SM90_TMA_LOAD_4D::copy(&map_, reinterpret_cast<uint64_t*>(&tiles_.full()), uint64_t(hint), tile.panels[panel][row], panel * kPanelColumns, place.row, kv_head, place.page);
      }
      __syncwarp();
#else
      const int end = 32 - __clz(whole);
      int i = 0;
      KeyPlace next = place.of_lane(i);
      CUTE_NO_UNROLL
      for (; i < end; ++i) {
        const KeyPlace current = next;
        next = place.of_lane(i + 1);
        if (!kIsValues || whole >> i & 1) load_box(tile, i * box, map_, {current.row, kv_head, current.page}, tiles_.full(), hint);
      }
#endif
      CUTE_NO_UNROLL
      for (; ragged; ragged &= ragged - 1) {
        const int first = (__ffs(ragged) - 1) * box;
        gather(tile, atom, first_key, {first, first + box});
      }
      tiles_.full().arrive_expecting(bytes);
    });
  }

  // Calls load(first key, rows that the math warps will read) for each tile.
  template <class Load>
  CUTE_DEVICE void for_each_tile(const Atom& atom, Load load) {
    constexpr int kDrawAhead = 2;  // tiles; enough to hide the draw and the next atom's first loads
    int key = first_tile_key(args_, atom), remaining = num_key_tiles<Tile::kRows>(args_, atom);
    const int end = key + (atom.is_narrow() ? round_up(atom.key_end - key, kSliceKeys) : remaining * Tile::kRows);
    const int draw_at = atom.next == kNoAtom ? min(remaining, kDrawAhead) : 0;
    // A prefetch covers 256 pages, and the scheduler has made the first.
    const int prefetch_step = args_.is_paged ? 64 * min(args_.page_size, 1024) : INT_MAX;
    int since_prefetch = 0;
    CUTE_NO_UNROLL
    for (; remaining > 0; --remaining, key += Tile::kRows, tiles_.advance()) {
      if (!kIsValues && remaining == draw_at) shared_.chain_ending.arrive_as_warp();
      load(key, min(end - key, Tile::kRows));
      if (!kIsValues && (since_prefetch += Tile::kRows) >= prefetch_step) {
        prefetch_pages(args_, atoms_.slot(), key + 2 * Tile::kRows, shared_.unused);
        since_prefetch = 0;
      }
    }
  }

  CUTE_DEVICE void gather(Tile& tile, const Atom& atom, int first_key, Interval rows) const {
    const auto cache = kIsValues ? Cache<Element>::values(args_) : Cache<Element>::keys(args_);
    gather_rows(tile, rows, cache.num_columns, [&](int row) { return cache.row_of(args_, atom, first_key + row); });
    tiles_.full().track_async_copies();
  }

  const ForwardArgs& args_;
  const CUtensorMap& map_;
  ForwardShared<Config>& shared_;
  Cursor<Atom, Config::kAtomStages> atoms_;
  Cursor<Tile, kStages> tiles_;
};

template <class Config>
CUTE_DEVICE void produce(const ForwardArgs& args, const CUtensorMap& key_map, const CUtensorMap& value_map,
                         ForwardShared<Config>& shared, int warp) {
  const Rings<Config> rings(shared);
  if (warp == 0) {
    Scheduler<Config>(args, shared).run();
  } else if (warp == 1) {
    load_queries(args, rings);
  } else if (warp == 2) {
    CacheLoader<Config, false, typename Config::KeyTile, Config::kKeyStages>(args, key_map, shared, rings.keys).run();
  } else {
    CacheLoader<Config, true, typename Config::ValueTile, Config::kValueStages>(args, value_map, shared, rings.values).run();
  }
  asm volatile("cp.async.wait_all;" ::: "memory");  // no copy may outlive the CTA
}

}  // namespace atomattn::sm90
