// The shapes that the kernels are built for. Atoms are cut to fit them.
#pragma once

namespace atomattn {

struct Tile {
  int arch;
  int head_dim, head_dim_v;  // smaller heads are padded with zeros in shared memory
  int rows, keys;
  int warps = 4;  // in a CTA, before Hopper
};

// clang-format off
inline constexpr Tile kForwardTiles[] = {
    // Small heads spend longer on exponentials than on products, so a third warpgroup pays where rows are plenty.
    {90, 64, 64, 192, 96},
    {90, 64, 64, 128, 128}, {90, 128, 128, 128, 128}, {90, 192, 128, 128, 128}, {90, 192, 192, 128, 96}, {90, 256, 256, 128, 80},
    {80, 64, 64, 128, 64},  {80, 128, 128, 128, 64},  {80, 192, 128, 64, 64},   {80, 192, 192, 64, 64},  {80, 256, 256, 64, 64}};

// In backward a CTA owns `rows` keys or queries, and the other kind streams past in tiles of about `keys`.
// Tiles for 86 fit in 99 KB of shared memory, and those for 80 in 163 KB.
inline constexpr Tile kBackwardTiles[] = {
    {90, 64, 64, 128, 128}, {90, 128, 128, 128, 64}, {90, 192, 128, 128, 64}, {90, 192, 192, 128, 64}, {90, 256, 256, 128, 64},
    {86, 64, 64, 128, 64},
    {80, 128, 128, 128, 64, 8}, {80, 192, 128, 64, 64, 8}, {80, 192, 192, 64, 64, 8}, {80, 256, 256, 64, 64, 8},
    {86, 128, 128, 128, 32, 8}, {86, 192, 128, 64, 32, 8}, {86, 192, 192, 64, 32, 8}, {86, 256, 256, 32, 32}};
// clang-format on

// The first tile that holds these head sizes, or all zeros.
template <int kCount>
constexpr Tile find_tile(const Tile (&tiles)[kCount], int arch, int head_dim, int head_dim_v, int most_rows) {
  for (const Tile& tile : tiles) {
    const bool runs = tile.arch == arch || (tile.arch == 86 && arch == 80);
    if (runs && head_dim <= tile.head_dim && head_dim_v <= tile.head_dim_v && tile.rows <= most_rows) return tile;
  }
  return {};
}

constexpr Tile forward_tile(int arch, int head_dim, int head_dim_v, int most_rows) {
  return find_tile(kForwardTiles, arch, head_dim, head_dim_v, most_rows);
}

constexpr Tile backward_tile(int arch, int head_dim, int head_dim_v) {
  return find_tile(kBackwardTiles, arch, head_dim, head_dim_v, 128);
}

// Whether the walk over keys has the registers to add up grad_q as well.
constexpr bool can_fuse_backward(int arch, int head_dim, int head_dim_v) {
  return arch != 90 || (head_dim <= 128 && head_dim_v <= 128);
}

}  // namespace atomattn
