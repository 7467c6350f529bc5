// The gradient of each filter is a weighted sum of the input patches under its winners. The pooled image is cut
// into blocks whose input, a vector of channels at a time, is staged in the L1 cache.
#include <cmath>
#include <deque>

#include "cpu/conv_pool/sparse.h"
#include "cpu/threads.h"
#include "cpu/workspace.h"

namespace fastpose::conv_pool {
namespace {

// A chunk of channels-last input is staged as [y][x][channel]. Planar input is one chunk, staged as
// [x][y][channel][kernel column], so that a whole patch is contiguous.
struct Layout {
  Index chunks, run, block_height, block_width, blocks_down, blocks_across;
  Index x_pitch, y_pitch, staged_floats, list_capacity, filter_floats;
  Patch patch;

  explicit Layout(const Shape& s)
      : chunks(s.planar() ? 1 : ceil_div(s.channels, width)),
        run(s.planar() ? s.channels * s.kernel_width : width),
        patch(s.planar() ? 1 : s.kernel_height, s.planar() ? ceil_div(s.kernel_height * run, width) : s.kernel_width) {
    const Index pixels = source_bytes / (run * sizeof(float)), extra_columns = s.planar() ? 0 : s.kernel_width - 1;
    blocks_across = ceil_div(s.pooled_width(), std::max<Index>(1, 0.7 * std::sqrt(pixels)));
    block_width = ceil_div(s.pooled_width(), blocks_across);
    const Index columns = 2 * block_width + extra_columns;
    blocks_down = ceil_div(s.pooled_height(), std::max<Index>(4, (pixels / columns - s.kernel_height + 1) / 2));
    block_height = ceil_div(s.pooled_height(), blocks_down);
    const Index rows = 2 * block_height + s.kernel_height - 1;
    x_pitch = s.planar() ? rows * run : run, y_pitch = s.planar() ? run : columns * run;
    staged_floats = round_up(rows * columns * run + width, 16);
    list_capacity = (ceil_div(block_height * block_width + width, 16) | 1) * 16;
    filter_floats = patch.rows * patch.vectors * width;
  }
};

struct Block {
  Index image, y, x, height, width;
};

// A share of the (block, chunk) pairs, with sums of its own.
class Share {
 public:
  Share(const Shape& s, const Layout& layout, bool with_weight)
      : s_(s),
        layout_(layout),
        sums_(with_weight * layout.chunks * s.filters * layout.filter_floats * sizeof(float)),
        bias_sums_(round_up(s.filters, width) * sizeof(double)),
        staged_((layout.staged_floats + row_buffer_size(s, 2 * layout.block_width + s.kernel_width + width)) *
                sizeof(float)),
        lists_(s.filters * sizeof(List)),
        terms_(2 * s.filters * layout.list_capacity * sizeof(float)) {}

  void run(Activations input, const Cotangent& dout, Index begin, Index end) {
    std::memset(sums_.as<char>(), 0, sums_.bytes());
    std::memset(bias_sums_.as<char>(), 0, bias_sums_.bytes());
    std::memset(staged_.as<char>(), 0, staged_.bytes());
    for (Index task = begin; task < end; ++task) {
      const Index chunk = task % layout_.chunks;
      const Block block = block_at(task / layout_.chunks);
      if (chunk == 0 || task == begin) list_winners(dout, block, chunk == 0);
      if (!sums_.bytes()) continue;
      s_.planar() ? stage_planes(input, block) : stage_chunk(input, block, chunk);
      add_patches(layout_.patch, lists_.as<List>(), s_.filters, terms(), staged_.as<float>(),
                  sums() + chunk * s_.filters * layout_.filter_floats,
                  {layout_.y_pitch, layout_.patch.vectors * width});
    }
  }

  float* sums() const { return sums_.as<float>(); }
  double* bias_sums() const { return bias_sums_.as<double>(); }

 private:
  Terms terms() const { return {terms_.as<std::int32_t>(), terms_.as<float>() + s_.filters * layout_.list_capacity}; }

  Block block_at(Index number) const {
    const Index row = number / layout_.blocks_across, x = number % layout_.blocks_across * layout_.block_width;
    const Index y = row % layout_.blocks_down * layout_.block_height;
    return {row / layout_.blocks_down, y, x, std::min(layout_.block_height, s_.pooled_height() - y),
            std::min(layout_.block_width, s_.pooled_width() - x)};
  }

  // One list for each filter. Squares of pixels by filters are transposed, so that lanes run along the lists.
  void list_winners(Cotangent dout, const Block& block, bool add_to_bias) {
    List* const lists = lists_.as<List>();
    const Terms to = terms();
    const Index filters = s_.filters, pixels = block.height * block.width;
    const int x_pitch = layout_.x_pitch, y_pitch = layout_.y_pitch;
    for (Index f = 0; f < filters; ++f) {
      const int begin = f * layout_.list_capacity;
      lists[f] = {begin, begin, f * layout_.filter_floats};
    }
    const Index corner = (block.image * s_.pooled_height() + block.y) * s_.pooled_width() + block.x;
    for (Index first = 0, y = 0, x = 0; first < pixels; first += width) {
      Index at[width];
      int origin[width];
      const int present = lanes_within(pixels - first);
      for (int i = 0; i < present; ++i) {
        at[i] = (corner + y * s_.pooled_width() + x) * filters, origin[i] = 2 * (y * y_pitch + x * x_pitch);
        if (++x == block.width) x = 0, ++y;
      }
      for (Index f = 0; f < filters; f += width) {
        const int count = lanes_within(filters - f);
        Floats values[width], total{};
        Integers offsets[width];
        for (int i = 0; i < present; ++i) {
          __builtin_prefetch(address(dout.values, at[i] + f + width * filters));
          __builtin_prefetch(dout.winners + at[i] + f + width * filters);
          const auto [value, winner] = read_gradient(dout, at[i] + f, count);
          const Integers offset = origin[i] + ((winner & 2) != 0 ? y_pitch : 0) + ((winner & 1) != 0 ? x_pitch : 0);
          total += values[i] = winner >= inactive ? Floats{} : value;
          offsets[i] = winner >= inactive ? -1 : offset;
        }
        for (int i = present; i < width; ++i) values[i] = Floats{}, offsets[i] = Integers{} - 1;
        if (add_to_bias)
          for (int i = 0; i < width; ++i) bias_sums()[f + i] += total[i];
        transpose(values), transpose(offsets);
#pragma GCC unroll 16
        for (int i = 0; i < width; ++i)
          if (i < count) lists[f + i].end = to.append(lists[f + i].end, offsets[i], values[i], offsets[i] >> 31 ^ -1);
      }
    }
  }

  void stage_chunk(Activations input, const Block& block, Index chunk) {
    const Shape s = s_;
    const Index columns = 2 * block.width + s.kernel_width - 1, left = 2 * block.x - s.padding_x;
    const int count = lanes_within(s.channels - chunk * width);
    for (Index row = 0; row < 2 * block.height + s.kernel_height - 1; ++row) {
      const Index y = 2 * block.y - s.padding_y + row;
      float* to = staged_.as<float>() + row * layout_.y_pitch;
      for (Index x = left; x < left + columns; ++x, to += width) {
        const Index at = ((block.image * s.height + y) * s.width + x) * s.channels + chunk * width;
        store(to, y >= 0 && y < s.height && x >= 0 && x < s.width ? read(input, at, count) : Floats{});
      }
    }
  }

  void stage_planes(Activations input, const Block& block) {
    const Index taps = s_.kernel_width, columns = 2 * block.width, x_pitch = layout_.x_pitch;
    float* to = staged_.as<float>();
    for (Index row = 0; row < 2 * block.height + s_.kernel_height - 1; ++row)
      for (Index c = 0; c < s_.channels; ++c, to += taps) {
        const float* from =
            padded_row(s_, input, block.image * s_.channels + c, 2 * block.y - s_.padding_y + row,
                       2 * block.x - s_.padding_x, columns + taps - 1, staged_.as<float>() + layout_.staged_floats);
        for (Index k = 0; k < taps; k += width) {
          const int count = lanes_within(taps - k);
          for (Index x = 0; x < columns; ++x) store(to + x * x_pitch + k, load(from + x + k, count), count);
        }
      }
  }

  const Shape& s_;
  const Layout& layout_;
  Workspace sums_, bias_sums_, staged_, lists_, terms_;
};

}  // namespace

void weight_gradient(const Shape& s, Activations input, Cotangent dout, Weight dweight, float* dbias, int threads) {
  const Layout layout(s);
  const Index tasks = s.batch * layout.blocks_down * layout.blocks_across * layout.chunks;
  threads = useful_threads(threads, multiplications(s), tasks);
  std::deque<Share> shares;
  for (int i = 0; i < threads; ++i) shares.emplace_back(s, layout, dweight.data != nullptr);

  parallel(threads, [&](int thread, int team) {
    for (int i = thread; i < threads; i += team)
      shares[i].run(input, dout, tasks * i / threads, tasks * (i + 1) / threads);
  });
  for (Index f = 0; dbias && f < s.filters; ++f) {
    double total = 0;
    for (const Share& share : shares) total += share.bias_sums()[f];
    dbias[f] = total;
  }
  if (!dweight.data) return;
  parallel(threads, [&](int thread, int team) {
    const Index chunk_channels = s.planar() ? s.channels : width, kw = s.kernel_width;
    const Index c_step = s.planar() ? kw : 1, x_step = s.planar() ? 1 : width, y_step = kw * chunk_channels;
    const Index weight_step = weight_index(s, dweight, 0, 1, 0, 0);
    for (Index f = s.filters * thread / team; f < s.filters * (thread + 1) / team; ++f)
      for (Index chunk = 0; chunk < layout.chunks; ++chunk) {
        const Index at = (chunk * s.filters + f) * layout.filter_floats, first = chunk * chunk_channels;
        float* total = shares[0].sums() + at;
        for (int i = 1; i < threads; ++i)
          for (Index k = 0; k < layout.filter_floats; k += width)
            store(total + k, load(total + k) + load(shares[i].sums() + at + k));
        for (Index y = 0; y < s.kernel_height; ++y)
          for (Index x = 0; x < kw; ++x) {
            float* to = dweight.data + weight_index(s, dweight, f, first, y, x);
            for (Index c = 0; c < std::min(chunk_channels, s.channels - first); ++c)
              to[c * weight_step] = total[y * y_step + x * x_step + c * c_step];
          }
      }
  });
}

}  // namespace fastpose::conv_pool
