// Finds things in the op's tensors.
#pragma once

#include "cpu/conv_pool/conv_pool.h"

namespace fastpose::conv_pool {

using namespace storage;

FASTPOSE_MATH Integers lane_numbers() {
  Integers numbers;
  for (int i = 0; i < width; ++i) numbers[i] = i;
  return numbers;
}

// A second thread repays its wake-up from some tens of microseconds of work.
inline int useful_threads(int threads, double multiplications, Index tasks) {
  return std::clamp<double>(multiplications / 1e6, 1, std::min<Index>(threads, tasks));
}

inline double multiplications(const Shape& s) {
  return 4. * s.batch * s.pooled_height() * s.pooled_width() * s.filters * s.channels * s.kernel_height *
         s.kernel_width;
}

// Where weight[filter, channel, y, x] lies.
inline Index weight_index(const Shape& s, Weight weight, Index filter, Index channel, Index y, Index x) {
  const Index taps = s.kernel_height * s.kernel_width, tap = y * s.kernel_width + x;
  return filter * s.channels * taps + (weight.channels_last ? tap * s.channels + channel : channel * taps + tap);
}

// Columns [x, x + columns) of row y, with zeros outside the image. `plane` counts images, or the channels of all
// images if the input is planar. The result lies in the input itself where it can, otherwise in `buffer`.
inline const float* padded_row(const Shape& s, Activations input, Index plane, Index y, Index x, Index columns,
                               float* buffer) {
  const Index pixel = s.planar() ? 1 : s.channels, at = ((plane * s.height + y) * s.width + x) * pixel;
  const Index first = std::clamp<Index>(-x, 0, columns) * pixel;
  const Index last = y < 0 || y >= s.height ? first : std::clamp<Index>(s.width - x, 0, columns) * pixel;
  if (!input.bfloat16 && last - first == columns * pixel) return static_cast<const float*>(input.data) + at;
  for (Index i = 0; i < first; i += width) store(buffer + i, Floats{});
  for (Index i = first; i < last; i += width) store(buffer + i, read(input, at + i, lanes_within(last - i)));
  for (Index i = last; i < columns * pixel; i += width) store(buffer + i, Floats{});
  return buffer;
}

// The floats that padded_row needs in its buffer.
inline Index row_buffer_size(const Shape& s, Index columns) {
  return round_up(columns * (s.planar() ? 1 : s.channels) + width, 16);
}

}  // namespace fastpose::conv_pool
