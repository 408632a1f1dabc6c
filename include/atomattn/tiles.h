// The shapes that the forward kernels are built for. The planner cuts its atoms to fit them.
#pragma once

namespace atomattn {

struct ForwardTile {
  int head_dim, head_dim_v;  // smaller heads are padded with zeros in shared memory
  int rows, keys;
};

inline constexpr ForwardTile kForwardTiles[] = {
    {64, 64, 128, 128}, {128, 128, 128, 128}, {192, 128, 128, 128}, {192, 192, 128, 96}, {256, 256, 128, 80}};

// The smallest tile that holds these head sizes, or all zeros.
constexpr ForwardTile forward_tile(int head_dim, int head_dim_v) {
  for (const ForwardTile& tile : kForwardTiles) {
    if (head_dim <= tile.head_dim && head_dim_v <= tile.head_dim_v) return tile;
  }
  return {};
}

}  // namespace atomattn
