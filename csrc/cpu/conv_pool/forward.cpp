// The forward pass. A tile is one pooled pixel; a thread takes a group of consecutive tiles through the input
// transform, the 16 products, and the output transform with its pooling, all within its cache.
#include <array>
#include <vector>

#include "cpu/bfloat16.h"
#include "cpu/conv_pool/tiles.h"
#include "cpu/conv_pool/winograd.h"
#include "cpu/threads.h"
#include "cpu/workspace.h"

namespace fastpose::conv_pool {
namespace {

constexpr int step_tiles = 6;  // multiplied together, in registers
constexpr int max_group_tiles = 96;
// Vectors from one tile's products to the next's. The odd number spreads them over the cache's sets.
constexpr int product_stride(int vectors) { return 16 * vectors + 1; }

enum class Kind { channels_last, planar, paired };

template <std::size_t... Lane>
FASTPOSE_MATH Floats every_other(const float* from, std::index_sequence<Lane...>) {
  return __builtin_shufflevector(load(from), load(from + width), 2 * Lane...);
}

// Uniform bits that depend only on the seed, the tile and the filter, and not on threads or vector width.
FASTPOSE_MATH std::uint32_t tile_key(std::uint64_t seed, Index tile) {
  std::uint64_t x = seed + tile * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  return (x ^ x >> 27) * 0x94d049bb133111eb >> 32;
}

FASTPOSE_MATH Words random_bits(std::uint32_t key, Index filter) {
  Words x = (Words)lane_numbers() * 0x9e3779b9u + std::uint32_t(key + filter * 0x9e3779b9u);
  x = (x ^ x >> 16) * 0x85ebca6bu;
  return (x ^ x >> 13) * 0xc2b2ae35u;
}

// The sizes of a thread's buffers. The transformed input is [product][tile][depth], or [product][depth][tile] if the
// input is planar, as vectors then run along a row of tiles.
struct Layout : Products {
  Index group_tiles, batch_tiles, row_floats, transformed_floats, product_floats;
  // For each block, where in the transformed input each product's part starts, or -1.
  std::vector<std::array<Index, 16>> targets;

  Layout(const Shape& s, bool paired) : Products(s, paired) {
    // The transformed input takes up to 384 KiB, beside a panel of filters in a 1 MiB L2 cache.
    group_tiles =
        s.planar() ? max_group_tiles : std::clamp<Index>(96 * 1024 / total_depth / step_tiles * step_tiles, 24, 60);
    // The tiles whose products are formed before any is pooled: more of them share each fetch of the filters.
    batch_tiles = s.planar() ? step_tiles : group_tiles;
    row_floats = row_buffer_size(s, row_columns(s, group_tiles));
    transformed_floats = round_up(transformed_at(15) + depth[15] * group_tiles, 16);
    product_floats = round_up(batch_tiles * product_stride(max_panel_vectors) * width, 16);
    targets.resize(rows.blocks() * columns.blocks());
    for (std::size_t block = 0; block < targets.size(); ++block)
      for (int p = 0; p < 16; ++p) {
        const Index at = offset(p, block / columns.blocks(), block % columns.blocks());
        targets[block][p] = at < 0 ? -1 : transformed_at(p) + at * (s.planar() ? group_tiles : 1);
      }
  }

  // The input columns that the transform of `tiles` tiles reads.
  Index row_columns(const Shape& s, Index tiles) const {
    return 3 * (columns.blocks() - 1) + (s.planar() ? 2 * round_up(tiles, width) + 3 : 2 * tiles + 2);
  }
  Index transformed_at(int p) const { return start[p] * group_tiles + 16 * p; }
  Index floats() const { return 4 * row_floats + transformed_floats + product_floats; }
};

template <Kind kind, int Vectors>
__attribute__((noinline)) void multiply(const Layout& layout, const float* transformed, Index first_tile, Index tiles,
                                        const float* panel, Floats* products) {
  constexpr bool planar = kind == Kind::planar;
  const Index depth_stride = planar ? layout.group_tiles : 1;
  for (int p = 0; p < 16; ++p) {
    const Index depth = layout.depth[p], tile_stride = planar ? 1 : depth;
    const float* const panel_end = panel + depth * Vectors * width;
    for (Index tile = 0; tile < tiles; tile += step_tiles) {
      const float* a = transformed + layout.transformed_at(p) + (first_tile + tile) * tile_stride;
      Floats sum[step_tiles][Vectors] = {};
      for (const float* b = panel; b != panel_end; b += Vectors * width, a += depth_stride) {
        Floats filters[Vectors];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) filters[v] = load(b + v * width);
#pragma GCC unroll 6
        for (int i = 0; i < step_tiles; ++i) {
          const Floats x = splat(a[i * tile_stride]);
#pragma GCC unroll 4
          for (int v = 0; v < Vectors; ++v) sum[i][v] = multiply_add<kind == Kind::paired>(x, filters[v], sum[i][v]);
        }
      }
#pragma GCC unroll 6
      for (int i = 0; i < step_tiles; ++i)
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) products[(tile + i) * product_stride(Vectors) + p * Vectors + v] = sum[i][v];
    }
    panel = panel_end;
  }
}

template <Kind kind>
class Worker {
 public:
  Worker(const Shape& shape, const Forward& pass, const Layout& layout, float* scratch)
      : s_(shape),
        pass_(pass),
        layout_(layout),
        rows_(scratch),
        transformed_(rows_ + 4 * layout.row_floats),
        products_(reinterpret_cast<Floats*>(transformed_ + layout.transformed_floats)) {}

  // Tiles [first, first + tiles) of `all`, for the filters of panels [first_panel, last_panel).
  void run(const Tiles& all, Index first, Index tiles, Index first_panel, Index last_panel) {
    const Index across = s_.pooled_width(), down = s_.pooled_height();
    Index slot = 0;
    all.for_each_run(first, tiles, [&](Index row, Index x, Index count) {
      transform_row(row / down, row % down, x, count, slot);
      for (Index i = 0; i < count; ++i) pixels_[slot++] = row * across + x + i;
    });
    for (Index panel = first_panel; panel < last_panel; ++panel) {
      const Index filter = panel * panel_filters(s_);
      finish_panel<max_panel_vectors>(tiles, filter, std::min(panel_filters(s_), s_.filters - filter));
    }
  }

  bool all_finite() const {
    for (int i = 0; i < width; ++i)
      if (suspect_[i] != 0) return false;
    return true;
  }

 private:
  // `tiles` tiles from pooled pixel (y, x) on, which are the group's tiles from `slot` on.
  void transform_row(Index image, Index y, Index x, Index tiles, Index slot) {
    const Index planes = kind == Kind::planar ? s_.channels : 1;
    for (Index plane = 0; plane < planes; ++plane)
      for (Index by = 0; by < layout_.rows.blocks(); ++by) {
        const float* row[4];
        for (int i = 0; i < 4; ++i)
          row[i] = padded_row(s_, pass_.input, image * planes + plane, 2 * y - s_.padding_y + 3 * by + i,
                              2 * x - s_.padding_x, layout_.row_columns(s_, tiles), rows_ + i * layout_.row_floats);
        for (Index bx = 0; bx < layout_.columns.blocks(); ++bx)
          transform_block(row, by, bx, tiles, transformed_ + plane * layout_.group_tiles, slot);
      }
  }

  __attribute__((noinline)) void transform_block(const float* const* rows, Index by, Index bx, Index tiles, float* to,
                                                 Index slot) const {
    const Index channels = s_.channels, *target = layout_.targets[by * layout_.columns.blocks() + bx].data();
    const int down = layout_.rows.block_taps(by), across = layout_.columns.block_taps(bx);
    const float* const row[] = {rows[0], rows[1], rows[2], rows[3]};
    const auto transform = [&](Index t, Index c, int count) __attribute__((always_inline)) {
      Floats d[16];
#pragma GCC unroll 16
      for (int p = 0; p < 16; ++p) {
        const Index x = 3 * bx + 2 * t + p % 4;
        d[p] = kind == Kind::planar ? every_other(row[p / 4] + x, std::make_index_sequence<width>{})
                                    : load(row[p / 4] + x * channels + c, count);
      }
      transform_tile<transform_input>(d, down, across);
#pragma GCC unroll 16
      for (int p = 0; p < 16; ++p) {
        if (target[p] < 0) continue;
        float* const tile = to + target[p] + (slot + t) * (kind == Kind::planar ? 1 : layout_.depth[p]);
        if constexpr (kind == Kind::planar) store(tile, d[p], count);
        if constexpr (kind == Kind::channels_last) store(tile + c, d[p], count);
        if constexpr (kind == Kind::paired) store(tile + c / 2, pair_along(d[p], d[p]), (count + 1) / 2);
      }
    };
    if constexpr (kind == Kind::planar) {
      for (Index t = 0; t < tiles; t += width) transform(t, 0, lanes_within(tiles - t));
    } else {
      for (Index t = 0; t < tiles; ++t) {
        Index c = 0;
        for (; c + width <= channels; c += width) transform(t, c, width);
        if (c < channels) transform(t, c, channels - c);
      }
    }
  }

  template <int Vectors>
  void finish_panel(Index tiles, Index filter, Index filters) {
    if constexpr (Vectors > 1)
      if (filters <= (Vectors - 1) * width) return finish_panel<Vectors - 1>(tiles, filter, filters);
    for (Index done = 0; done < tiles; done += layout_.batch_tiles) {
      const Index count = std::min(layout_.batch_tiles, tiles - done);
      multiply<kind, Vectors>(layout_, transformed_, done, count, pass_.packed + filter * layout_.total_depth,
                              products_);
      pool(pixels_ + done, count, filter, filters, Vectors);
    }
  }

  __attribute__((noinline)) void pool(const Index* pixels, Index tiles, Index first_filter, Index filters,
                                      int vectors) {
    const Forward pass = pass_;
    const Index pixel = s_.filters;
    const std::uint32_t drop_below = std::min(pass.dropout * 0x1p32, 0x1p32 - 1);
    Floats suspect = suspect_;
    for (Index t = 0; t < tiles; ++t) {
      const std::uint32_t key = tile_key(pass.seed, pixels[t]);
      for (int v = 0; v < vectors; ++v) {
        const Index filter = first_filter + v * width, at = pixels[t] * pixel + filter;
        const int count = lanes_within(filters - v * width);
        const Floats* from = products_ + t * product_stride(vectors) + v;
        Floats m[16];
#pragma GCC unroll 16
        for (int p = 0; p < 16; ++p) m[p] = from[p * vectors];
        transform_tile<transform_output>(m);

        // Of equal elements the first wins, as in torch.
        const Floats top = maximum(m[1], m[0]), bottom = maximum(m[5], m[4]);
        Floats best = maximum(bottom, top);
        if (pass.bias) best += load(pass.bias + filter, count);
        suspect += (m[0] + m[1] + (m[4] + m[5]) + best) * 0.f;
        if (drop_below) best = random_bits(key, filter) < drop_below ? Floats{} : best * pass.scale;
        __builtin_prefetch(address(pass.output, at + 2 * step_tiles * pixel), 1);
        write(pass.output, at, maximum(best, Floats{}), count);
        if (!pass.winners) continue;
        const Words zero{}, upper = m[1] > m[0] ? zero + 1 : zero, lower = m[5] > m[4] ? zero + 3 : zero + 2;
        store_narrowed(pass.winners + at, best > 0 ? (bottom > top ? lower : upper) : zero + inactive, count);
      }
    }
    suspect_ = suspect;
  }

  const Shape& s_;
  const Forward& pass_;
  const Layout& layout_;
  float *rows_, *transformed_;
  Floats* products_;
  Index pixels_[max_group_tiles];  // where in the output the group's tiles belong
  Floats suspect_{};               // zero until some output is not finite
};

template <Kind kind>
bool run(const Shape& s, const Forward& pass, int threads) {
  const Layout layout(s, pass.paired);
  threads = useful_threads(threads, multiplications(s), threads);
  const Tiles needed(s, pass, threads);
  const Index tiles = needed.count(), steps = ceil_div(tiles, step_tiles);
  const Index panels = ceil_div(s.filters, panel_filters(s));
  threads = std::min<Index>(threads, steps * panels);
  // With few tiles, threads share out the filters too, and so each fetches only a part of them.
  const Index shares = tiles >= threads * layout.group_tiles ? 1 : std::min<Index>(threads, panels);
  const Index groups = std::min(steps, round_up(ceil_div(tiles, layout.group_tiles), ceil_div(threads, shares)));

  const Workspace scratch(threads * layout.floats() * sizeof(float));
  std::atomic<Index> next{0};
  std::atomic<bool> finite{true};
  parallel(threads, [&](int thread, int) {
    Worker<kind> worker(s, pass, layout, scratch.as<float>() + thread * layout.floats());
    // Tasks are taken in runs, which shrink toward the end: neighbours share input rows and output pages.
    const Index tasks = groups * shares;
    for (;;) {
      const Index count = std::clamp<Index>((tasks - next) / (2 * threads), 1, 32), begin = next.fetch_add(count);
      if (begin >= tasks) break;
      for (Index task = begin; task < std::min(tasks, begin + count); ++task) {
        const Index group = task / shares, share = task % shares, first = steps * group / groups * step_tiles;
        const Index last = std::min(tiles, steps * (group + 1) / groups * step_tiles);
        worker.run(needed, first, last - first, panels * share / shares, panels * (share + 1) / shares);
      }
    }
    if (!worker.all_finite()) finite = false;
  });
  needed.fill_background(threads);
  return finite;
}

}  // namespace

bool forward(const Shape& shape, const Forward& pass, int threads) {
  if constexpr (builds_bfloat16_products)
    if (pass.paired) return run<Kind::paired>(shape, pass, threads);
  return (shape.planar() ? run<Kind::planar> : run<Kind::channels_last>)(shape, pass, threads);
}

}  // namespace fastpose::conv_pool
