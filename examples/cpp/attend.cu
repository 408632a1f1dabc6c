// Causal attention over one sequence, without Python. docs/install.md says how to build it.
#include <cmath>
#include <cstdio>
#include <numbers>

#include "atomattn/sm80/forward_launch.cuh"

using Element = cutlass::half_t;
constexpr int kTokens = 512, kHeads = 4, kD = 64, kRowStride = kHeads * kD;

// A [token, head, column] tensor in which every element holds its token's index times `step`.
static Element* ramp(float step) {
  Element* tensor;
  atomattn::check_cuda(cudaMallocManaged(&tensor, kTokens * kRowStride * sizeof(Element)), "allocating a tensor");
  for (int i = 0; i < kTokens * kRowStride; ++i) tensor[i] = Element(i / kRowStride * step);
  return tensor;
}

// python/atomattn/params has the general rules, which also split long rows and balance the SMs.
static atomattn::ForwardParams causal_params(const Element* q, const Element* k, const Element* v, Element* out) {
  constexpr atomattn::Tile kTile = atomattn::forward_tile(80, kD, kD, 128);
  atomattn::ForwardParams p{};
  p.q_ptr = q;
  p.k_ptr = k;
  p.v_ptr = v;
  p.o_ptr = out;
  p.q_row_stride = p.k_row_stride = p.v_row_stride = p.o_row_stride = kRowStride;
  p.q_head_stride = p.k_head_stride = p.v_head_stride = p.o_head_stride = kD;
  p.b = p.num_pages = 1;
  p.total_q = p.page_size = kTokens;
  p.h = p.h_k = kHeads;
  p.h_h_k_ratio = 1;
  p.d = p.dv = p.d_rounded = p.dv_rounded = kD;
  p.scale_softmax = 1 / std::sqrt(float(kD));
  p.scale_softmax_log2 = p.scale_softmax * std::numbers::log2e_v<float>;
  p.is_causal = true;
  p.window_size_left = p.window_size_right = -1;

  // One atom for each row tile and head, and one CTA for each atom.
  p.tile_rows = p.partial_stride = kTile.rows;
  p.tile_keys = p.box_rows = kTile.keys;
  p.num_atoms = p.num_sm = kHeads * atomattn::divide_up(kTokens, kTile.rows);
  p.num_splits = p.last_heads = 1;
  return p;
}

int main() {
  Element *q = ramp(0), *k = ramp(0), *v = ramp(1), *out = ramp(0);
  atomattn::sm80::forward_launcher<Element, kD, kD>::run(causal_params(q, k, v, out), /*device=*/0, /*stream=*/0);
  atomattn::check_cuda(cudaDeviceSynchronize(), "running attention");

  // Equal scores make each output the mean of the values so far.
  const float last = out[kTokens * kRowStride - 1], expected = (kTokens - 1) / 2.0f;
  std::printf("the last output is %g, and should be %g\n", last, expected);
  for (Element* tensor : {q, k, v, out}) cudaFree(tensor);
  return std::abs(last - expected) < 0.5f ? 0 : 1;
}
