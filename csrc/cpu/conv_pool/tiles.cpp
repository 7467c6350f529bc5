#include "cpu/conv_pool/tiles.h"

#include "cpu/threads.h"

namespace fastpose::conv_pool {
namespace {

using Span = Tiles::Span;

// How many of `size` bytes are equal from the start or, if `Backwards`, from the end. `size` is even.
template <bool Backwards>
Index equal_bytes(const char* a, const char* b, Index size) {
  Index count = 0;
  const auto advance = [&](Index step) __attribute__((always_inline)) {
    for (; count + step <= size; count += step) {
      const Index at = Backwards ? size - count - step : count;
      if (std::memcmp(a + at, b + at, step)) break;
    }
  };
  advance(32), advance(2);
  return count;
}

// For each input row of the batch, the columns outside which all is background. Empty if there is no such thing.
std::vector<Span> foreground(const Shape& s, Activations input, int threads) {
  const Index planes = s.planar() ? s.channels : 1, pixel = s.channels / planes * (input.bfloat16 ? 2 : 4);
  const Index line = s.width * pixel, rows = s.batch * s.height;
  const char* const data = static_cast<const char*>(input.data);
  if (s.width < 2 || std::memcmp(data, data + pixel, pixel)) return {};
  std::vector<char> flat(planes * line);
  for (Index plane = 0; plane < planes; ++plane)
    for (Index x = 0; x < line; x += pixel) std::memcpy(&flat[plane * line + x], data + plane * s.height * line, pixel);
  // Padding continues only a background of zeros.
  if ((s.padding_y || s.padding_x) && std::any_of(flat.begin(), flat.end(), [](char byte) { return byte; })) return {};

  std::vector<Span> spans(rows, {s.width, 0});
  parallel(threads, [&](int thread, int team) {
    for (Index row = rows * thread / team; row < rows * (thread + 1) / team; ++row)
      for (Index plane = 0; plane < planes; ++plane) {
        const char* const from = data + ((row / s.height * planes + plane) * s.height + row % s.height) * line;
        const Index left = equal_bytes<false>(from, &flat[plane * line], line) / pixel;
        if (left == s.width) continue;
        const Index right = s.width - equal_bytes<true>(from, &flat[plane * line], line) / pixel;
        spans[row] = {std::min(spans[row].first, left), std::max(spans[row].last, right)};
      }
  });
  return spans;
}

}  // namespace

Tiles::Tiles(const Shape& shape, const Forward& pass, int threads)
    : shape_(shape), pass_(pass), spans_(shape.batch * shape.pooled_height(), {0, shape.pooled_width()}), before_{0} {
  if (!pass.dropout)
    if (const auto input_rows = foreground(shape, pass.input, threads); !input_rows.empty()) narrow_to(input_rows);
  before_.reserve(spans_.size() + 1);
  for (const Span& span : spans_) before_.push_back(before_.back() + span.last - span.first);
}

void Tiles::narrow_to(const std::vector<Span>& input_rows) {
  const Shape& s = shape_;
  const Index down = s.pooled_height(), across = s.pooled_width();
  for (Index row = 0; row < Index(spans_.size()); ++row) {
    // A tile sees one row and one column more than the kernel has.
    const Index top = 2 * (row % down) - s.padding_y, bottom = std::min(s.height, top + s.kernel_height + 1);
    Span seen{s.width, 0};
    for (Index y = std::max<Index>(top, 0); y < bottom; ++y) {
      const Span& columns = input_rows[row / down * s.height + y];
      seen = {std::min(seen.first, columns.first), std::max(seen.last, columns.last)};
    }
    Span& span = spans_[row];
    span.first = ceil_div(std::max<Index>(seen.first + s.padding_x - s.kernel_width, 0), 2);
    span.last = std::min(across, ceil_div(seen.last + s.padding_x, 2));
    if (seen.first >= seen.last || span.first >= span.last) span = {0, 0};
    if (sample_ < 0 && span.last - span.first < across) sample_ = row * across + (span.first ? --span.first : span.last++);
  }
}

void Tiles::fill_background(int threads) const {
  if (sample_ < 0) return;
  const Index rows = spans_.size(), across = shape_.pooled_width();
  parallel(threads, [&](int thread, int team) {
    const auto fill = [&](void* tensor, Index pixel) {
      char* const data = static_cast<char*>(tensor);
      for (Index row = rows * thread / team; row < rows * (thread + 1) / team; ++row)
        for (const Span& side : {Span{0, spans_[row].first}, Span{spans_[row].last, across}})
          for (Index x = side.first; x < side.last; ++x)
            std::memcpy(data + (row * across + x) * pixel, data + sample_ * pixel, pixel);
    };
    fill(pass_.output.data, shape_.filters * (pass_.output.bfloat16 ? 2 : 4));
    if (pass_.winners) fill(pass_.winners, shape_.filters);
  });
}

}  // namespace fastpose::conv_pool
