// Logarithms on SIMD vectors.
#pragma once

#include "cpu/activations.h"

namespace fastpose::spatial {

// log(1 + x) for 0 <= x <= 1, as 2 atanh(x / (2 + x)).
template <class V>
FASTPOSE_MATH V log1p_of_fraction(V x) {
  using T = Scalar<V>;
  constexpr int terms = sizeof(T) == 4 ? 7 : 16;
  const V s = x / (x + 2), square = s * s;
  V series = splat(T(2.0 / (2 * terms - 1)));
#pragma GCC unroll 16
  for (int k = terms - 2; k >= 0; --k) series = series * square + T(2.0 / (2 * k + 1));
  return series * s;
}

// softplus(z) = max(z, 0) + log1p(exp(-|z|)). Up to this z, as in most of a prior, `log1p_of_small` serves.
constexpr double small_softplus = -2.78;

// log(1 + x) for 0 <= x <= 1/16, with no division.
template <class V>
FASTPOSE_MATH V log1p_of_small(V x) {
  using T = Scalar<V>;
  constexpr int terms = sizeof(T) == 4 ? 6 : 13;
  V series = splat(T(1.0 / terms));
#pragma GCC unroll 16
  for (int k = terms - 1; k > 0; --k) series = T(1.0 / k) - series * x;
  return series * x;
}

// log(x * 2^shift), for x positive and normal.
template <class V>
FASTPOSE_MATH V shifted_log(V x, int shift) {
  using T = Scalar<V>;
  using Word = Scalar<Bits<T>>;
  constexpr int digits = sizeof(T) == 4 ? 23 : 52, bias = sizeof(T) == 4 ? 127 : 1023;
  const auto bits = (Bits<T>)x;
  const V mantissa = (V)((bits & ((Word(1) << digits) - 1)) | Word(bias) << digits);
  const V power = __builtin_convertvector((bits >> digits) + (shift - bias), V);
  return power * T(0.6931471805599453) + log1p_of_fraction(mantissa - 1);
}

}  // namespace fastpose::spatial
