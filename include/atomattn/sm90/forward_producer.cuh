// The four warps that feed the math warps: one finds atoms, and the others load Q, K and V.
// Each has its own ring, so none holds up another, and all run ahead across atoms.
#pragma once

#include "atomattn/core/gather.cuh"
#include "atomattn/core/keys.cuh"
#include "atomattn/core/output.cuh"
#include "atomattn/sm90/forward_config.cuh"
#include "atomattn/sm90/tma.cuh"

namespace atomattn::sm90 {

template <class Config>
CUTE_DEVICE void load_queries(const ForwardArgs& args, const CUtensorMap& map, Rings<Config> rings) {
  using Element = typename Config::Element;
  for (; has_work(rings.atoms); rings.atoms.release(), rings.queries.advance()) {
    const Atom& atom = rings.atoms.slot();
    const bool is_narrow = uniform(atom.is_narrow());
    auto& tile = rings.queries.wait_empty();
    Barrier& full = rings.queries.full();
    if (args.rows_form_boxes && !is_narrow && !uniform(atom.has_sharers())) {
      // Rows past the atom's end may bring other tokens. Their results are dropped.
      const RowPlace corner = place_of(args, atom, 0);
      wait_for_tensors();
      load_tile(tile, map, full, corner.head, corner.token, corner.batch);
      full.arrive_expecting(sizeof(tile));
    } else {
      const int rows = is_narrow ? 8 * NarrowTeams<kNarrowWarps>(uniform(atom.num_rows)).row_groups : Config::kRows;
      gather_rows(tile, {0, rows}, args.d, [&](int row) {
        const Element* address = query_row<Element>(args, atom, row);
        wait_for_tensors();
        return address;
      });
      full.track_async_copies();
      full.arrive_as_warp();
    }
  }
}

// Loads the tiles of K or V: by TMA, one box at a time, or by cp.async where pages are too small for boxes.
//
// A slot outside the request may hold NaN. That is harmless in K, whose scores are masked. In V it must become zeros,
// since 0 * NaN is NaN. Narrow atoms see to that in registers. For a wide one, a box that the request only partly fills
// comes by cp.async too.
//
// wgmma cannot widen FP8 as it reads. So for a wide atom, this warp waits for each raw tile and widens it in place.
template <class Config, bool kIsValues, class Tile, int kStages>
class CacheLoader {
  using Element = typename Tile::Element;

 public:
  CUTE_DEVICE CacheLoader(const ForwardArgs& args, const CUtensorMap& map, ForwardShared<Config>& shared,
                          Cursor<Tile, kStages> tiles)
      : args_(args), map_(map), shared_(shared), atoms_(shared.atoms.start()), tiles_(tiles) {}

  CUTE_DEVICE void run() {
    if (args_.box_rows > 1) cute::prefetch_tma_descriptor(&map_);
    for (; has_work(atoms_); atoms_.release())
      takes_boxes(atoms_.slot()) ? load_boxes(atoms_.slot()) : load_rows(atoms_.slot());
  }

 private:
  // Where rows end inside a later panel, as at head size 96, TMA gets only 0.65 of the memory's bandwidth.
  CUTE_DEVICE bool takes_boxes(const Atom& atom) const {
    const int count = columns().count;
    const bool is_ragged = args_.is_paged && count > kPanelColumns && count % kPanelColumns != 0;
    return args_.box_rows > 1 && !(is_ragged && uniform(atom.is_narrow()));
  }

  CUTE_DEVICE void load_rows(const Atom atom) {
    for_each_tile(atom, [&](int first_key, int rows, Barrier& landed) {
      Tile& tile = tiles_.wait_empty();
      wait_for_tensors();
      const bool has_single_keys = args_.is_paged && args_.page_size == 1 && uint64_t(cache().page_stride) >> 30 == 0;
      has_single_keys ? gather_pages(tile, atom, first_key, rows, landed)
                      : gather(tile, atom, first_key, {0, rows}, landed);
      landed.arrive_as_warp();
    });
  }

  // Where a page is one key, its id is all that lanes need to trade. With whole addresses, a warp cannot keep up with
  // wide atoms.
  CUTE_DEVICE void gather_pages(Tile& tile, const Atom& atom, int first_key, int rows, Barrier& landed) const {
    constexpr int kStep = Tile::kRows % 32 == 0 ? 32 : 16;
    const Element* head = cache().data + atom.kv_head * cache().head_stride;
    const int page_bytes = cache().page_stride * sizeof(Element), lane = lane_id();
    const int32_t* table = args_.block_table + atom.request.first_page + first_key + lane;
    const Interval held = Interval{atom.key_begin - first_key, atom.request.num_keys - first_key}.clip(0, rows);
    int next_pages = held.holds(lane) ? table[0] : -1;
    CUTE_NO_UNROLL
    for (int first = 0; first < uniform(rows); first += kStep) {
      const int pages = next_pages;
      next_pages = held.holds(first + kStep + lane) ? table[first + kStep] : -1;
      copy_rows<kStep>(tile, first, columns(), [&](int row, int own_row, int column) {
        const int page = from_lane(pages, row + own_row);
        const Element* address;  // the compiler would multiply in 64 bits
        asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(page), "r"(page_bytes), "l"(head + column));
        return RowSource<Element>{address, unsigned(page) >= args_.num_pages};
      });
    }
    landed.track_async_copies();
  }

  CUTE_DEVICE void load_boxes(const Atom& atom) {
    const int box = args_.box_rows;
    const Request request = atom.request;
    const int kv_head = atom.kv_head;
    const auto hint = atom.is_narrow() ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    const Interval data = atom.is_narrow() ? Interval{0, INT_MAX} : keys_with_data(args_, atom);

    for_each_tile(atom, [&](int first_key, int rows, Barrier& landed) {
      // Lane i finds box i. One that lies wholly past the request gets page -1, which reads as zeros.
      const int row = lane_id() * box, key = first_key + row;
      const KeyPlace place = place_of_key<Config::kFeatures>(args_, request, row < rows ? key : request.num_keys);
      const bool is_ragged = kIsValues && (key < data.begin || (key < data.end && key + box > data.end));
      uint32_t whole = __ballot_sync(kAllLanes, row < rows && !is_ragged);
      uint32_t ragged = kIsValues ? __ballot_sync(kAllLanes, row < rows && is_ragged) : 0;
      const int bytes =
          __popc(whole) * box * ((Tile::kPanels + is_raw()) >> is_raw()) * sizeof(Element) * kPanelColumns;

      Tile& tile = tiles_.wait_empty();
      wait_for_tensors();
      if (whole >> lane_id() & 1)
        load_box_alone(tile, row, columns(), map_, landed, hint, place.row, kv_head, place.page);
      __syncwarp();
      CUTE_NO_UNROLL
      for (; ragged; ragged &= ragged - 1) {
        const int first = (__ffs(ragged) - 1) * box;
        gather(tile, atom, first_key, {first, first + box}, landed);
      }
      landed.arrive_expecting(bytes);
    });
  }

  // Calls load(first key, rows that the math warps will read, the barrier that they land at) for each tile.
  template <class Load>
  CUTE_DEVICE void for_each_tile(const Atom& atom, Load load) {
    const int doubling = Config::kDoublesRawTiles && is_raw() && atom.is_narrow(), width = Tile::kRows << doubling;
    int key = first_tile_key(args_, atom), remaining = num_key_tiles<Tile::kRows>(args_, atom, doubling);
    const int end = key + (atom.is_narrow() ? round_up(atom.key_end - key, kSliceKeys) : remaining * Tile::kRows);
    const int draw_at = AtomRing::draw_point(atom, remaining);
    const bool widens = is_raw() && !uniform(atom.is_narrow());
    PagePrefetcher prefetcher;
    CUTE_NO_UNROLL
    for (; remaining > 0; --remaining, key += width, tiles_.advance()) {
      if (!kIsValues && remaining == draw_at) shared_.atoms.chain_ending.arrive_as_warp();
      load(key, min(end - key, width), widens ? shared_.raw_landed[kIsValues] : tiles_.full());
      if (!kIsValues) prefetcher.advance(args_, atoms_.slot(), key + width, width, shared_.unused);
      if (widens) widen();
    }
  }

  CUTE_DEVICE void widen() {
    shared_.raw_landed[kIsValues].await(raw_phase_);
    raw_phase_ ^= 1;
    args_.widening.widen_rows(tiles_.slot(), {0, Tile::kRows});
    fence_own_writes();
    tiles_.full().arrive_as_warp();
  }

  CUTE_DEVICE void gather(Tile& tile, const Atom& atom, int first_key, Interval rows, Barrier& landed) const {
    gather_rows(tile, rows, columns(),
                [&](int row) { return cache().template row_of<Config::kFeatures>(args_, atom, first_key + row); });
    landed.track_async_copies();
  }

  CUTE_DEVICE int is_raw() const { return Config::is_raw(args_); }
  CUTE_DEVICE Columns columns() const { return {cache().columns.count, is_raw()}; }
  CUTE_DEVICE auto cache() const { return kIsValues ? Cache<Element>::values(args_) : Cache<Element>::keys(args_); }

  const ForwardArgs& args_;
  const CUtensorMap& map_;
  ForwardShared<Config>& shared_;
  AtomRing::Position atoms_;
  Cursor<Tile, kStages> tiles_;
  uint32_t raw_phase_ = 0;
};

template <class Config>
CUTE_DEVICE void produce(const ForwardArgs& args, const ForwardMaps& maps, ForwardShared<Config>& shared, int warp) {
  const Rings<Config> rings(shared);
  if (warp == 0) {
    Scheduler(args, shared.atoms).run([&](const Atom& atom) {
      prefetch_sharers(args, atom, shared.unused);
      prefetch_pages(args, atom, atom.key_begin, shared.unused);
    });
    clear_uncovered_output<typename Config::Element>(args);
  } else if (warp == 1) {
    load_queries(args, maps.queries, rings);
  } else if (warp == 2) {
    CacheLoader<Config, false, typename Config::KeyTile, Config::kKeyStages>(args, maps.keys, shared, rings.keys).run();
  } else {
    CacheLoader<Config, true, typename Config::ValueTile, Config::kValueStages>(args, maps.values, shared, rings.values)
        .run();
  }
}

}  // namespace atomattn::sm90
