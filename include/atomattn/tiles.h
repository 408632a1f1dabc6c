// The shapes that the kernels are built for. Atoms are cut to fit them.
#pragma once

#ifndef ROWS64
#define ROWS64 128
#define KEYS64 128
#endif
namespace atomattn {

struct Tile {
  int head_dim, head_dim_v;  // smaller heads are padded with zeros in shared memory
  int rows, keys;
};

inline constexpr Tile kForwardTiles[] = {
    {64, 64, ROWS64, KEYS64}, {128, 128, 128, 128}, {192, 128, 128, 128}, {192, 192, 128, 96}, {256, 256, 128, 80}};

// In backward a CTA owns `rows` keys or queries, and the other kind streams past in tiles of `keys`.
inline constexpr Tile kBackwardTiles[] = {
    {64, 64, 128, 128}, {128, 128, 128, 64}, {192, 128, 128, 64}, {192, 192, 128, 64}, {256, 256, 128, 64}};

// The smallest tile that holds these head sizes, or all zeros.
template <int kCount>
constexpr Tile smallest_tile(const Tile (&tiles)[kCount], int head_dim, int head_dim_v) {
  for (const Tile& tile : tiles) {
    if (head_dim <= tile.head_dim && head_dim_v <= tile.head_dim_v) return tile;
  }
  return {};
}

constexpr Tile forward_tile(int head_dim, int head_dim_v) { return smallest_tile(kForwardTiles, head_dim, head_dim_v); }

constexpr Tile backward_tile(int head_dim, int head_dim_v) { return smallest_tile(kBackwardTiles, head_dim, head_dim_v); }

// Whether the walk over keys has the registers to add up grad_q as well.
constexpr bool can_fuse_backward(int head_dim, int head_dim_v) { return head_dim <= 128 && head_dim_v <= 128; }

}  // namespace atomattn
