// Convolution, bias, ReLU, 2 x 2 max pooling and dropout in one pass.
#pragma once

#include "cpu/storage.h"

namespace fastpose::conv_pool {

using storage::Activations;

// Fewer channels would leave vectors empty, so such input comes as (N, C, H, W) rather than (N, H, W, C).
constexpr Index planar_below = 8;

struct Shape {
  Index batch, channels, height, width, filters, kernel_height, kernel_width, padding_y, padding_x;

  Index pooled_height() const { return (height + 2 * padding_y - kernel_height + 1) / 2; }
  Index pooled_width() const { return (width + 2 * padding_x - kernel_width + 1) / 2; }
  bool planar() const { return channels < planar_below; }
};

// (filters, channels, kernel_height, kernel_width), dense in that order or with the channels last.
struct Weight {
  float* data;
  bool channels_last;
};

// For each pooled output, a byte says which of its window's elements it came from: 2 * row + column, or this if
// ReLU or dropout made it zero.
constexpr int inactive = 4;

// Whether pack() may be asked for `paired` filters, which multiply in bfloat16.
bool can_pair(const Shape& shape);
// In floats. The packed filters depend only on the weight's shape, and on the instruction set.
Index packed_size(const Shape& shape, bool paired);
void pack(const Shape& shape, Weight weight, bool paired, float* packed, int threads);

struct Forward {
  Activations input;
  const float* packed;
  bool paired;
  const float* bias;  // or null
  double dropout;
  float scale;  // of the outputs that dropout spares
  std::uint64_t seed;
  Activations output;     // (N, pooled_height, pooled_width, filters)
  std::uint8_t* winners;  // the same shape, or null
};

// False if it met a NaN or an infinity. The results are then of no use, as the transforms mix these up.
bool forward(const Shape& shape, const Forward& pass, int threads);

// The gradient at the output, which counts `scale` times where it has a winner.
struct Cotangent {
  Activations values;
  const std::uint8_t* winners;
  float scale;
};

// `dweight.data` or `dbias` may be null. The sums are taken in an order that only `threads` changes.
void weight_gradient(const Shape& shape, Activations input, Cotangent dout, Weight dweight, float* dbias, int threads);
// `dinput` is (N, H, W, C) for any number of channels.
void input_gradient(const Shape& shape, Weight weight, bool paired, Cotangent dout, Activations dinput, int threads);

}  // namespace fastpose::conv_pool
