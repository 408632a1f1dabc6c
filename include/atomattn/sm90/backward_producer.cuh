// The four warps that feed the backward kernel's math warps: one finds atoms, one loads the owned rows, and two load
// the streamed operands.
#pragma once

#include "atomattn/sm90/backward_config.cuh"
#include "atomattn/sm90/sequence.cuh"

namespace atomattn::sm90 {

template <class Config>
CUTE_DEVICE void load_owned(const BackwardArgs& args, const BackwardMaps& maps, BackwardShared<Config>& shared) {
  auto ring = shared.own_ring();
  for (auto atoms = shared.atoms.start(); has_work(atoms); atoms.release(), ring.advance()) {
    const Atom& atom = atoms.slot();
    const Sequence sequence(args.walk.atoms, atom.request.batch, atom.request.first_token, atom.request.num_tokens);
    auto& owned = ring.wait_empty();
    wait_for_tensors();
    sequence.load(owned.for_scores, maps.own_for_scores, ring.full(), atom.first_row, atom.kv_head);
    if constexpr (Config::kHasScoreGradients)
      sequence.load(owned.for_gradients, maps.own_for_gradients, ring.full(), atom.first_row, atom.kv_head);
    ring.full().arrive_expecting(sizeof(owned));
  }
}

template <bool kForGradients, class Config, class Ring>
CUTE_DEVICE void load_stream(const BackwardArgs& args, const CUtensorMap& map, BackwardShared<Config>& shared,
                             Ring ring) {
  for (auto atoms = shared.atoms.start(); has_work(atoms); atoms.release()) {
    const Request request = atoms.slot().request;
    const Sequence sequence(args.walk.atoms, request.batch, request.first_key, request.num_keys);
    Stream<Config> stream(args, atoms.slot());
    const int draw_at = AtomRing::draw_point(atoms.slot(), stream.remaining);
    wait_for_tensors();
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
    load_owned(args, maps, shared);
  } else if (warp == 2) {
    load_stream<false>(args, maps.for_scores, shared, shared.score_ring());
  } else {
    load_stream<true>(args, maps.for_gradients, shared, shared.gradient_ring());
  }
}

}  // namespace atomattn::sm90
