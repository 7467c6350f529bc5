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

// exp(r) - 1 for |r| <= log(2) / 2.
template <class V>
FASTPOSE_MATH V small_expm1(V r) {
  const V square = r * r;
  if constexpr (sizeof(Scalar<V>) == 4) {
    // A minimax fit, within 2e-8 of the value. Pairing its terms shortens the chain that bounds the gates' speed.
    const V low = r * 0.166665435f + 0.499999982f, high = r * 0.00836653825f + 0.0416672004f;
    return ((square * 0.00138825182f + high) * square + low) * square + r;
  } else {
    constexpr int degree = 13;
    double coefficient = 1;
    for (int k = 2; k <= degree; ++k) coefficient /= k;
    V series = r * coefficient + coefficient * degree;
    coefficient *= degree;
#pragma GCC unroll 16
    for (int k = degree - 1; k > 2; --k) series = series * r + (coefficient *= k);
    return series * square + r;
  }
}

template <class V>
FASTPOSE_MATH V at_most(V x, Scalar<V> limit) {
  return each([&](auto v) { return minimum(splat(limit), v); }, x);
}

template <class V>
FASTPOSE_MATH V within_exp_limit(V x) {
  constexpr auto limit = exp_limit<Scalar<V>>;
  return at_most(each([](auto v) { return maximum(splat(-limit), v); }, x), limit);
}

// For |x| <= exp_limit.
template <class V>
FASTPOSE_MATH Exponential<V> split_exp(V x) {
  using T = Scalar<V>;
  constexpr bool single = sizeof(T) == 4;
  constexpr int mantissa = single ? 23 : 52, bias = single ? 127 : 1023;
  // Adding this rounds to a whole number, and leaves that number's biased exponent in the lowest bits.
  constexpr T rounder = T(3LL << (mantissa - 1)) + bias;
  // The first part of log(2) is short, so that its product with n is exact.
  constexpr T log2_high = 0.693359375, log2_low = -2.1219444005469058e-4;

  const V shifted = x * T(1.4426950408889634) + rounder, n = shifted - rounder;
  // A fused product is exact anyway, and the float nearest to log(2) happens to be right to 28 bits.
  const V r = single && fuses_multiply_add ? x - n * T(0.6931471805599453) : x - n * log2_high - n * log2_low;
  using Word = std::make_unsigned_t<Scalar<Bits<T>>>;
  return {each([](Vector<T> v) { return (Vector<T>)((Vector<Word>)v << mantissa); }, shifted), small_expm1(r)};
}

template <class V>
FASTPOSE_MATH V exp(V x) {
  const auto [scale, fraction] = split_exp(within_exp_limit(x));
  return scale * fraction + scale;
}

template <class V>
FASTPOSE_MATH V sigmoid(V x) {
  const auto [scale, fraction] = split_exp(each([](auto v) { return -v; }, within_exp_limit(x)));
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
  const auto [scale, fraction] = split_exp(at_most(size + size, exp_limit<T>));
  const V e = scale * fraction + (scale - 1);
  const V ratio = at_most(e, 2) / (e + 2);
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
