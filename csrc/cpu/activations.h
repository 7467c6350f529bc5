// Exponential and gate functions on SIMD vectors and bundles, each within a few units in the last place.
// NaN propagates.
#pragma once

#include "cpu/bundle.h"

namespace fastpose {

// exp(x) = scale * (1 + fraction), with scale a power of two.
template <class V>
struct Exponential {
  V scale, fraction;
};

// Arguments are held to the range in which exp(x) and its reciprocal are normal numbers.
template <class T>
constexpr T exp_limit = sizeof(T) == 4 ? 87 : 708;

template <class V>
FASTPOSE_MATH Exponential<V> split_exp(V x) {
  using T = Scalar<V>;
  constexpr bool single = sizeof(T) == 4;
  constexpr int mantissa = single ? 23 : 52, bias = single ? 127 : 1023, degree = single ? 7 : 13;
  // Adding this rounds to a whole number, and leaves that number's biased exponent in the lowest bits.
  constexpr T rounder = T(3LL << (mantissa - 1)) + bias;
  // The first part of log(2) is short, so that its product with n is exact.
  constexpr T log2_high = 0.693359375, log2_low = -2.1219444005469058e-4;

  x = each([](Vector<T> v) { return minimum(splat(exp_limit<T>), maximum(splat(-exp_limit<T>), v)); }, x);
  const V shifted = x * T(1.4426950408889634) + rounder, n = shifted - rounder;
  const V r = x - n * log2_high - n * log2_low;

  double coefficient = 1;
  for (int k = 2; k <= degree; ++k) coefficient /= k;
  V series = r * T(coefficient) + T(coefficient * degree);
  coefficient *= degree;
#pragma GCC unroll 16
  for (int k = degree - 1; k > 2; --k) series = series * r + T(coefficient *= k);
  using Word = std::make_unsigned_t<Scalar<Bits<T>>>;
  return {each([](Vector<T> v) { return (Vector<T>)((Vector<Word>)v << mantissa); }, shifted), series * (r * r) + r};
}

template <class V>
FASTPOSE_MATH V exp(V x) {
  const auto [scale, fraction] = split_exp(x);
  return scale * fraction + scale;
}

template <class V>
FASTPOSE_MATH V sigmoid(V x) {
  const auto [scale, fraction] = split_exp(0 - x);
  return 1 / (scale * fraction + (scale + 1));
}

// With e = exp(2|x|) - 1, the size is e / (e + 2), which is accurate near zero, or 1 - 2 / (e + 2), which is so near
// one. A saturated gate's gradient, 1 - tanh^2, rests on that last bit.
template <class V>
FASTPOSE_MATH V tanh(V x) {
  using T = Scalar<V>;
  using Part = Vector<T>;
  const auto sign = [](Part v) { return (Bits<T>)v & (Bits<T>)splat(T(-0.0)); };
  const V size = each([&](Part v) { return (Part)((Bits<T>)v ^ sign(v)); }, x);
  const auto [scale, fraction] = split_exp(size + size);
  const V e = scale * fraction + (scale - 1);
  const V ratio = each([](Part v) { return minimum(splat(T(2)), v); }, e) / (e + 2);
  return each([&](Part r, Part v, Part from) { return (Part)((Bits<T>)(v > 2 ? 1 - r : r) | sign(from)); }, ratio, e,
              x);
}

template <class V>
FASTPOSE_MATH V relu(V x) {
  return each([](auto v) { return maximum(decltype(v){}, v); }, x);
}

template <class V>
FASTPOSE_MATH V if_active(V y, V gradient) {
  return each([](auto v, auto d) { return v <= 0 ? decltype(d){} : d; }, y, gradient);
}

}  // namespace fastpose
