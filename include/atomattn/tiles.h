// The shapes that the kernels are built for. Atoms are cut to fit them.
#pragma once

namespace atomattn {

struct Tile {
  int head_dim, head_dim_v;  // smaller heads are padded with zeros in shared memory
  int rows, keys;
};

// Small heads spend longer on exponentials than on products, so a third warpgroup pays where rows are plenty.
inline constexpr Tile kForwardTiles[] = {{64, 64, 192, 96},    {64, 64, 128, 128},  {128, 128, 128, 128},
                                         {192, 128, 128, 128}, {192, 192, 128, 96}, {256, 256, 128, 80}};

// In backward a CTA owns `rows` keys or queries, and the other kind streams past in tiles of about `keys`.
inline constexpr Tile kBackwardTiles[] = {
    {64, 64, 128, 128}, {128, 128, 128, 64}, {192, 128, 128, 64}, {192, 192, 128, 64}, {256, 256, 128, 64}};

// The first tile that holds these head sizes, or all zeros.
template <int kCount>
constexpr Tile find_tile(const Tile (&tiles)[kCount], int head_dim, int head_dim_v, int most_rows) {
  for (const Tile& tile : tiles) {
    if (head_dim <= tile.head_dim && head_dim_v <= tile.head_dim_v && tile.rows <= most_rows) return tile;
  }
  return {};
}

constexpr Tile forward_tile(int head_dim, int head_dim_v, int most_rows) {
  return find_tile(kForwardTiles, head_dim, head_dim_v, most_rows);
}

constexpr Tile backward_tile(int head_dim, int head_dim_v) {
  return find_tile(kBackwardTiles, head_dim, head_dim_v, 128);
}

// Whether the walk over keys has the registers to add up grad_q as well.
constexpr bool can_fuse_backward(int head_dim, int head_dim_v) { return head_dim <= 128 && head_dim_v <= 128; }

}  // namespace atomattn
