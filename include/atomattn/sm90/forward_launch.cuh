// Launches the forward kernel from its params.
#pragma once

#include "atomattn/sm90/forward_kernel.cuh"
#include "atomattn/sm90/tma.cuh"

namespace atomattn::sm90 {

template <class Element, int kD, int kDv, int kRows>
struct forward_launcher {
  static bool serves(const ForwardParams& p) { return has_heads<Element, kD, kDv>(p) && p.tile_rows == kRows; }

  static void run(const ForwardParams& p, int device, uintptr_t stream) {
    const Destination on(device, stream);
    const ForwardArgs args = prepare_forward(p, on);
    ForwardMaps maps{};
    if (p.box_rows > 1) {
      // Narrow atoms would evict a neighbouring head's bytes before anyone used them.
      const bool reads_ahead = !p.is_paged && p.total_q * p.h_h_k_ratio > kNarrowRows;
      maps.keys = make_tensor_map(p.k_ptr, p.d >> args.is_raw,
                                  {{p.page_size, args.k_row_stride, p.box_rows},
                                   {p.h_k, args.k_head_stride},
                                   {p.num_pages, args.k_batch_stride}},
                                  reads_ahead);
      maps.values = make_tensor_map(p.v_ptr, p.dv >> args.is_raw,
                                    {{p.page_size, args.v_row_stride, p.box_rows},
                                     {p.h_k, args.v_head_stride},
                                     {p.num_pages, args.v_batch_stride}},
                                    reads_ahead);
    }
    if (args.rows_form_boxes) {
      const int q_heads = p.h_h_k_ratio, o_heads = lesser(p.h_h_k_ratio, 16);
      maps.queries = make_tensor_map(
          p.q_ptr, p.d,
          {{p.h, p.q_head_stride, q_heads}, {p.total_q, p.q_row_stride, kRows / q_heads}, {p.b, p.q_batch_stride}});
      maps.out = make_tensor_map(
          p.o_ptr, p.dv,
          {{p.h, p.o_head_stride, o_heads}, {p.total_q, p.o_row_stride, 16 / o_heads}, {p.b, p.o_batch_stride}});
    }
    with_features<kD>(features_of(args.rule, args, args.is_raw), greater(p.d, p.dv), [&](auto features, auto columns) {
      using Config = ForwardConfig<Element, kD, kDv, kRows, decltype(features)::value, decltype(columns)::value>;
      launch<forward_kernel<Config>>(on, p.num_sm, Config::kThreads, sizeof(ForwardShared<Config>), args, maps);
    });
  }
};

}  // namespace atomattn::sm90
