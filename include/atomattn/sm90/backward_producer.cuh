// The four warps that feed the backward kernel's math warps: one finds atoms, one loads the owned rows and stores their
// gradients, and two load the streamed operands.
#pragma once

#include "atomattn/sm90/backward_config.cuh"

namespace atomattn::sm90 {

CUTE_DEVICE Sequence own_sequence(const BackwardArgs& args, const Request& request) {
  return {args.walk.atoms != nullptr, request.batch, request.first_token, request.num_tokens};
}

// Brings into L2 what the math warps will find D from.
template <class Config>
CUTE_DEVICE void prefetch_outputs(const BackwardArgs& args, const Atom& atom) {
  CUTE_NO_UNROLL
  for (int row = lane_id(); row < atom.num_rows; row += 32) {
    const int token = atom.request.first_token + atom.first_row + row;
    const auto* out = row_of<typename Config::Element>(args.o, atom.request.batch, token, atom.kv_head);
    CUTE_UNROLL
    for (int column = 0; column < Config::kDv; column += 32) prefetch_to_l2(out + min(column, args.dv - 1));
    prefetch_to_l2(args.softmax_lse_ptr + query_index(args, atom.request.batch, token, atom.kv_head));
  }
  __syncwarp();
}

// A slot comes back holding results, which must have left before the next rows land. The second operand goes first both
// ways.
template <class Config>
class OwnedLoader {
 public:
  CUTE_DEVICE OwnedLoader(const BackwardArgs& args, const BackwardMaps& maps, BackwardShared<Config>& shared)
      : args_(args), maps_(maps), shared_(shared), ring_(shared.own_ring()) {}

  CUTE_DEVICE void run() {
    for (auto atoms = shared_.atoms.start(); has_work(atoms); empty_next_slot()) {
      load(atoms.slot());
      atoms.release();
    }
    CUTE_NO_UNROLL
    for (int i = 1; i < Config::kOwnStages; ++i) empty_next_slot();
    wait_for_stores_to_read();
  }

 private:
  CUTE_DEVICE void load(const Atom& atom) {
    const Sequence sequence = own_sequence(args_, atom.request);
    auto& owned = ring_.slot();
    wait_for_tensors();
    if constexpr (Config::kHasScoreGradients) {
      wait_for_stores_to_read<1>();
      sequence.load(owned.for_gradients, maps_.own_for_gradients, ring_.full(), atom.first_row, atom.kv_head);
    }
    wait_for_stores_to_read();
    sequence.load(owned.for_scores, maps_.own_for_scores, ring_.full(), atom.first_row, atom.kv_head);
    if (lane_id() == 0)
      shared_.results[ring_.stage()] = {sequence, atom.first_row, atom.kv_head * atom.num_parts + atom.part};
    ring_.full().arrive_expecting(sizeof(owned));
    used_slots_ = max(used_slots_, ring_.stage() + 1);
    if (Config::kFindsDeltas && Config::kOwnStages > 1) prefetch_outputs<Config>(args_, atom);
  }

  CUTE_DEVICE void empty_next_slot() {
    ring_.advance();
    const auto& owned = ring_.wait_empty();
    if (Config::kAddsQueryGradients || ring_.stage() >= used_slots_) return;
    const ResultPlace& place = shared_.results[ring_.stage()];
    if constexpr (Config::kHasTwoResults)
      place.sequence.store(owned.for_gradients, maps_.second_result, place.row, place.head);
    place.sequence.store(owned.for_scores, maps_.first_result, place.row, place.head);
  }

  const BackwardArgs& args_;
  const BackwardMaps& maps_;
  BackwardShared<Config>& shared_;
  Cursor<typename Config::Owned, Config::kOwnStages> ring_;
  int used_slots_ = 0;
};

// With one stage, the owned rows load while the tensor cores idle. They then come from L2 at least.
template <class Config>
CUTE_DEVICE void prefetch_owned(const BackwardArgs& args, const BackwardMaps& maps, const Atom& atom) {
  const Sequence sequence = own_sequence(args, atom.request);
  sequence.prefetch<Config::kD>(maps.own_for_scores, atom.first_row, atom.kv_head);
  if (Config::kHasScoreGradients) sequence.prefetch<Config::kDv>(maps.own_for_gradients, atom.first_row, atom.kv_head);
  if (Config::kFindsDeltas) prefetch_outputs<Config>(args, atom);
}

template <bool kForGradients, class Config, class Ring>
CUTE_DEVICE void load_stream(const BackwardArgs& args, const BackwardMaps& maps, BackwardShared<Config>& shared,
                             Ring ring) {
  const CUtensorMap& map = kForGradients ? maps.for_gradients : maps.for_scores;
  for (auto atoms = shared.atoms.start(); has_work(atoms); atoms.release()) {
    const Request request = atoms.slot().request;
    const Sequence sequence(args.walk.atoms, request.batch, request.first_key, request.num_keys);
    Stream<Config> stream(args, atoms.slot());
    const int draw_at = AtomRing::draw_point(atoms.slot(), stream.remaining);
    wait_for_tensors();
    if (!kForGradients && Config::kOwnStages == 1) prefetch_owned<Config>(args, maps, atoms.slot());
    CUTE_NO_UNROLL
    for (; stream.remaining > 0; stream.advance(), ring.advance()) {
      if (!kForGradients && stream.remaining == draw_at) shared.atoms.chain_ending.arrive_as_warp();
      const int first_row = look_up<Config::kFeatures>(args.rule, request, stream.listed_row).place();
      auto& tile = ring.wait_empty();
      sequence.load(tile, map, ring.full(), first_row, stream.head);
      if constexpr (kForGradients && Config::kOwnsKeys) {
        load_stats<Config>(args, request, first_row, stream.head, shared.stats[ring.stage()]);
        ring.full().track_async_copies();
      }
      ring.full().arrive_expecting(sizeof(tile));
    }
  }
}

template <class Config>
CUTE_DEVICE void produce(const BackwardArgs& args, const BackwardMaps& maps, BackwardShared<Config>& shared, int warp) {
  if (warp == 0) {
    Scheduler(args.walk, shared.atoms).run([](const Atom&) {});
    clear_uncovered_gradients<Config>(args);
  } else if (warp == 1) {
    OwnedLoader<Config>(args, maps, shared).run();
  } else if (warp == 2) {
    load_stream<false>(args, maps, shared, shared.score_ring());
  } else {
    load_stream<true>(args, maps, shared, shared.gradient_ring());
  }
}

}  // namespace atomattn::sm90
