// Winograd's F(2 x 2, 3 x 3), whose output tile is one pooling window: 16 products in place of 36.
//
// A kernel of any size is cut into blocks of up to 3 x 3 taps, which are summed like further channels. So even a
// one-channel layer has a sum to spread the cost of the output transform over. The transforms only add and halve,
// and so keep exact the ties of flat regions and of small integers, which larger tiles would break at random.
#pragma once

#include "cpu/conv_pool/tensors.h"

namespace fastpose::conv_pool {

// The blocks along one axis of the kernel. The last may have two taps or one, and then needs fewer of the four
// products.
struct Axis {
  Index taps;

  Index blocks() const { return ceil_div(taps, 3); }
  int block_taps(Index block) const { return std::min<Index>(3, taps - 3 * block); }
  Index blocks_using(int product) const { return (taps + (product == 2 ? 0 : product == 1 ? 1 : 2)) / 3; }
};

// Each of the 16 products is a matrix product over (block row, block column, channel). Depths count 32-bit words,
// which hold one float or, if paired, two channels in bfloat16.
struct Products {
  Axis rows, columns;
  Index block_depth, depth[16], start[16], total_depth = 0;

  Products(const Shape& s, bool paired)
      : rows{s.kernel_height}, columns{s.kernel_width}, block_depth(ceil_div(s.channels, 1 + paired)) {
    for (int p = 0; p < 16; ++p) {
      start[p] = total_depth;
      total_depth += depth[p] = rows.blocks_using(p / 4) * columns.blocks_using(p % 4) * block_depth;
    }
  }

  // Where a block starts within the depth of product p, or -1 if it has no part in it.
  Index offset(int p, Index block_y, Index block_x) const {
    const Index across = columns.blocks_using(p % 4);
    return block_y < rows.blocks_using(p / 4) && block_x < across ? (block_y * across + block_x) * block_depth : -1;
  }
};

// Filters are packed as [panel][product][depth][filters of the panel, in whole vectors].
constexpr int max_panel_vectors = vector_registers == 32 ? 4 : 2;
// With few channels, a narrower panel stays in the L1 cache along with its products.
inline Index panel_filters(const Shape& s) { return (s.planar() ? 2 : max_panel_vectors) * width; }

// Each transform works along one axis, on vectors that lie `step` apart. Short blocks have transforms of their own:
// padded with zero taps, they would let round-off from outside a patch turn its exact zero into a winner.
FASTPOSE_MATH void transform_input(Floats* d, int step, int taps) {
  const Floats a = d[0], b = d[step], c = d[2 * step], e = d[3 * step];
  if (taps == 3) d[0] = a - c, d[step] = b + c, d[2 * step] = c - b, d[3 * step] = b - e;
  if (taps == 2) d[0] = a - b, d[3 * step] = b - c;
  if (taps == 1) d[3 * step] = -b;
}

FASTPOSE_MATH void transform_filter(Floats* g, int step, int taps) {
  const Floats a = g[0], b = g[step], c = g[2 * step];
  if (taps == 3) g[step] = (a + c + b) * .5f, g[2 * step] = (a + c - b) * .5f, g[3 * step] = c;
  if (taps == 2) g[step] = a + b, g[3 * step] = b;
  if (taps == 1) g[3 * step] = a;
}

FASTPOSE_MATH void transform_output(Floats* m, int step, int) {
  const Floats b = m[step], c = m[2 * step];
  m[0] += b + c, m[step] = b - c - m[3 * step];
}

// Applies a transform to the columns of a 4 x 4 tile, then to its rows.
template <auto Transform>
FASTPOSE_MATH void transform_tile(Floats* tile, int taps_down = 3, int taps_across = 3) {
  const auto each = [&](int line_step, int step, int taps) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) Transform(tile + i * line_step, step, taps);
  };
  taps_down == 3 ? each(1, 4, 3) : taps_down == 2 ? each(1, 4, 2) : each(1, 4, 1);
  taps_across == 3 ? each(4, 1, 3) : taps_across == 2 ? each(4, 1, 2) : each(4, 1, 1);
}

}  // namespace fastpose::conv_pool
