// Transforms the filters and lays them out for the forward pass.
#include "cpu/bfloat16.h"
#include "cpu/conv_pool/winograd.h"
#include "cpu/threads.h"
#include "cpu/workspace.h"

namespace fastpose::conv_pool {
namespace {

// Turns `count` rows of `length` floats into `length` vectors.
void interleave(const float* rows, int count, Index length, Floats* to) {
  for (Index k = 0; k < length; k += width) {
    Floats square[width];
#pragma GCC unroll 16
    for (int i = 0; i < width; ++i) square[i] = load(rows + i * length + k, i < count ? lanes_within(length - k) : 0);
    transpose(square);
    std::copy_n(square, width, to + k);
  }
}

// `taps` holds one vector of filters. Its words go to `to`, `stride` floats apart.
void pack_vector(const Shape& s, const Products& products, Weight weight, bool paired, const Floats* taps, float* to,
                 Index stride) {
  const Index channel_step = weight_index(s, weight, 0, 1, 0, 0);
  for (Index by = 0; by < products.rows.blocks(); ++by)
    for (Index bx = 0; bx < products.columns.blocks(); ++bx) {
      Index source[16], offset[16];
      const int down = products.rows.block_taps(by), across = products.columns.block_taps(bx);
      for (int p = 0; p < 16; ++p) {
        source[p] = p / 4 < down && p % 4 < across ? weight_index(s, weight, 0, 0, 3 * by + p / 4, 3 * bx + p % 4) : -1;
        offset[p] = products.offset(p, by, bx);
      }
      for (Index c = 0; c < s.channels; ++c) {
        Floats tile[16];
#pragma GCC unroll 16
        for (int p = 0; p < 16; ++p)
          tile[p] = p / 4 == 3 || p % 4 == 3 || source[p] < 0 ? Floats{} : taps[source[p] + c * channel_step];
        transform_tile<transform_filter>(tile, down, across);
#pragma GCC unroll 16
        for (int p = 0; p < 16; ++p) {
          if (offset[p] < 0) continue;
          float* word = to + (products.start[p] + offset[p] + (c >> paired)) * stride;
          if (paired) tile[p] = (Floats)(c & 1 ? (Words)load(word) | rounded(tile[p]) << 16 : rounded(tile[p]));
          store(word, tile[p]);
        }
      }
    }
}

}  // namespace

bool can_pair(const Shape& shape) { return !shape.planar() && has_bfloat16_products(); }

Index packed_size(const Shape& shape, bool paired) {
  return Products(shape, paired).total_depth * round_up(shape.filters, width);
}

void pack(const Shape& s, Weight weight, bool paired, float* packed, int threads) {
  const Products products(s, paired);
  const Index length = weight_index(s, weight, 1, 0, 0, 0), vectors = ceil_div(s.filters, width);
  threads = useful_threads(threads, 40. * length * s.filters, vectors);
  const Workspace taps(threads * round_up(length, width) * sizeof(Floats));
  parallel(threads, [&](int thread, int team) {
    Floats* mine = taps.as<Floats>() + thread * round_up(length, width);
    for (Index v = vectors * thread / team; v < vectors * (thread + 1) / team; ++v) {
      const Index filter = v * width, panel = filter - filter % panel_filters(s);
      interleave(weight.data + filter * length, lanes_within(s.filters - filter), length, mine);
      pack_vector(s, products, weight, paired, mine, packed + panel * products.total_depth + filter - panel,
                  std::min(panel_filters(s), vectors * width - panel));
    }
  });
}

}  // namespace fastpose::conv_pool
