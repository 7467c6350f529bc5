// The gradient of each input patch is a weighted sum of the filters that it won for. A group of filters, a vector
// of channels at a time, stays in the L1 cache while the patches are added up on a padded canvas.
//
// In bfloat16, neighbouring filters are paired and count as one, which wins wherever either does. That saves few
// products, but twice as many filters fit the cache, so there are half as many lists.
#include <deque>

#include "cpu/bfloat16.h"
#include "cpu/conv_pool/sparse.h"
#include "cpu/threads.h"
#include "cpu/workspace.h"

namespace fastpose::conv_pool {
namespace {

constexpr Index run_pixels = 256;  // pooled pixels that are listed at a time

// Filters are [chunk][filter][y][x][channel], with each row in whole vectors. The canvas is [chunk][y][x][channel].
struct Layout {
  bool paired;
  Index members, chunk_channels, chunks;  // Members are filters, or pairs of them.
  Patch patch;
  Index filter_floats, group_members, canvas_pitch, canvas_floats;

  Layout(const Shape& s, bool paired)
      : paired(paired),
        members(ceil_div(s.filters, 1 + paired)),
        chunk_channels(s.planar() ? s.channels : width),
        chunks(ceil_div(s.channels, chunk_channels)),
        // Larger pieces would leave room in the cache for so few filters that the lists grew too short.
        patch(s.kernel_height, ceil_div(s.kernel_width * chunk_channels, width), small_piece),
        filter_floats(patch.rows * patch.vectors * width),
        canvas_pitch((s.width + 2 * s.padding_x) * chunk_channels),
        canvas_floats(round_up((s.height + 2 * s.padding_y) * canvas_pitch + width, 16)) {
    const Index fitting = source_bytes / (patch.piece_rows * patch.piece_vectors * vector_bytes);
    group_members = round_up(ceil_div(members, ceil_div(members, round_up(fitting, width))), width);
  }
};

void arrange_filter(const Shape& s, const Layout& layout, Weight weight, Index chunk, Index filter, float* to) {
  const Index first = chunk * layout.chunk_channels, count = std::min(layout.chunk_channels, s.channels - first);
  const Index step = weight_index(s, weight, 0, 1, 0, 0);
  std::fill_n(to, layout.filter_floats, 0.f);
  for (Index y = 0; y < s.kernel_height; ++y, to += layout.patch.vectors * width)
    for (Index x = 0; x < s.kernel_width; ++x) {
      const float* from = weight.data + weight_index(s, weight, filter, first, y, x);
      for (Index c = 0; c < count; ++c) to[x * layout.chunk_channels + c] = from[c * step];
    }
}

// `spare` has room for one filter.
void arrange_member(const Shape& s, const Layout& layout, Weight weight, Index chunk, Index member, float* to,
                    float* spare) {
  arrange_filter(s, layout, weight, chunk, member << layout.paired, to);
  if constexpr (builds_bfloat16_products)
    if (layout.paired) {
      // A last filter without a partner meets only zeros in that place.
      arrange_filter(s, layout, weight, chunk, std::min(2 * member + 1, s.filters - 1), spare);
      for (Index i = 0; i < layout.filter_floats; i += width) store(to + i, pair_across(load(to + i), load(spare + i)));
    }
}

class Worker {
 public:
  Worker(const Shape& s, const Layout& layout, Index most_chunks)
      : s_(s),
        layout_(layout),
        capacity_(run_pixels * (layout.group_members << layout.paired) + width),  // a term for each filter at most
        canvas_(most_chunks * layout.canvas_floats * sizeof(float)),
        lists_(4 * run_pixels * sizeof(List)),
        terms_(2 * capacity_ * sizeof(float)) {}

  // Chunks [first_chunk, first_chunk + chunks) of one image.
  void run(const float* filters, const Cotangent& dout, Activations dinput, Index image, Index first_chunk,
           Index chunks) {
    float* const canvas = canvas_.as<float>();
    std::fill_n(canvas, chunks * layout_.canvas_floats, 0.f);
    const Index pixels = s_.pooled_height() * s_.pooled_width(), runs = ceil_div(pixels, run_pixels);
    for (Index run = 0; run < runs; ++run)
      for (Index member = 0; member < layout_.members; member += layout_.group_members) {
        const Index lists = list_winners(dout, image, pixels * run / runs, pixels * (run + 1) / runs, member);
        for (Index chunk = 0; chunk < chunks; ++chunk)
          add_patches(layout_.patch, lists_.as<List>(), lists, terms(),
                      filters + ((first_chunk + chunk) * layout_.members + member) * layout_.filter_floats,
                      canvas + chunk * layout_.canvas_floats, {layout_.patch.vectors * width, layout_.canvas_pitch});
      }
    crop(dinput, image, first_chunk, chunks);
  }

 private:
  Terms terms() const { return {terms_.as<std::int32_t>(), terms_.as<float>() + capacity_, layout_.paired}; }

  // One list for each element of each window that won for a filter of the group. Returns their number.
  Index list_winners(Cotangent dout, Index image, Index first_pixel, Index last_pixel, Index first_member) {
    const Index across = s_.pooled_width(), all_filters = s_.filters;
    const bool paired = builds_bfloat16_products && layout_.paired;
    const Index first_filter = first_member << paired;
    const Index filters = std::min(layout_.group_members << paired, all_filters - first_filter);
    const Index x_pitch = layout_.chunk_channels, y_pitch = layout_.canvas_pitch;
    const int filter_floats = layout_.filter_floats;
    const Integers lane_offsets = lane_numbers() * filter_floats;
    const Terms to = terms();
    List* list = lists_.as<List>();
    int end = 0;
    Index at = (image * s_.pooled_height() * across + first_pixel) * all_filters + first_filter;
    for (Index pixel = first_pixel, y = pixel / across, x = pixel % across; pixel < last_pixel;
         ++pixel, at += all_filters) {
      for (int element = 0; element < 4; ++element) {
        const int begin = end;
        for (Index f = 0; f < filters; f += width << paired) {
          const auto [value, winner] = read_gradient(dout, at + f, lanes_within(filters - f));
          const Integers offsets = lane_offsets + int((f >> paired) * filter_floats);
          if constexpr (builds_bfloat16_products)
            if (paired) {
              const auto next = read_gradient(dout, at + f + width, std::max(lanes_within(filters - f - width), 0));
              const Floats pairs =
                  pair_along(winner == element ? value : Floats{}, next.winner == element ? next.value : Floats{});
              end = to.append(end, offsets, pairs, (Integers)pairs != 0);
              continue;
            }
          end = to.append(end, offsets, value, winner == element);
        }
        *list = {begin, end, (2 * y + element / 2) * y_pitch + (2 * x + element % 2) * x_pitch};
        list += end > begin;
      }
      if (++x == across) x = 0, ++y;
    }
    return list - lists_.as<List>();
  }

  void crop(Activations dinput, Index image, Index first_chunk, Index chunks) const {
    const Shape s = s_;
    const Layout layout = layout_;
    for (Index y = 0; y < s.height; ++y) {
      const float* row =
          canvas_.as<float>() + (y + s.padding_y) * layout.canvas_pitch + s.padding_x * layout.chunk_channels;
      const Index at = (image * s.height + y) * s.width * s.channels;
      if (s.planar()) {
        for (Index i = 0; i < s.width * s.channels; i += width)
          write(dinput, at + i, load(row + i), lanes_within(s.width * s.channels - i));
        continue;
      }
      for (Index x = 0; x < s.width; ++x)
        for (Index chunk = 0, c = first_chunk * width; chunk < chunks; ++chunk, c += width)
          write(dinput, at + x * s.channels + c, load(row + chunk * layout.canvas_floats + x * width),
                lanes_within(s.channels - c));
    }
  }

  const Shape& s_;
  const Layout& layout_;
  Index capacity_;
  Workspace canvas_, lists_, terms_;
};

}  // namespace

void input_gradient(const Shape& s, Weight weight, bool paired, Cotangent dout, Activations dinput, int threads) {
  const Layout layout(s, paired);
  threads = useful_threads(threads, multiplications(s), s.batch * layout.chunks);
  // Small batches are split by channels as well.
  const Index parts = s.batch % threads && s.batch < 4 * threads ? std::min<Index>(threads, layout.chunks) : 1;
  const Index patches = layout.chunks * layout.members;
  const Workspace filters((patches + threads) * layout.filter_floats * sizeof(float));
  std::deque<Worker> workers;
  for (int i = 0; i < threads; ++i) workers.emplace_back(s, layout, ceil_div(layout.chunks, parts));

  parallel(threads, [&](int thread, int team) {
    for (Index i = patches * thread / team; i < patches * (thread + 1) / team; ++i)
      arrange_member(s, layout, weight, i / layout.members, i % layout.members,
                     filters.as<float>() + i * layout.filter_floats,
                     filters.as<float>() + (patches + thread) * layout.filter_floats);
  });
  std::atomic<Index> next{0};
  parallel(threads, [&](int thread, int) {
    for (Index task; (task = next++) < s.batch * parts;) {
      const Index first = layout.chunks * (task % parts) / parts, last = layout.chunks * (task % parts + 1) / parts;
      workers[thread].run(filters.as<float>(), dout, dinput, task / parts, first, last - first);
    }
  });
}

}  // namespace fastpose::conv_pool
