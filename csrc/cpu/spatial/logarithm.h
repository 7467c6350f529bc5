// Softplus, and a sum of logs that takes only one.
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

// A product of positive normal numbers that cannot overflow, since it counts its powers of two apart.
template <class T>
struct Product {
  static constexpr int digits = sizeof(T) == 4 ? 23 : 52, exponent_bias = sizeof(T) == 4 ? 127 : 1023;
  using Word = Scalar<Bits<T>>;

  Vector<T> mantissa;  // in [1, 2)
  Bits<T> exponents;   // the sum of the biased ones

  static FASTPOSE_MATH Product of(Vector<T> value) {
    const auto bits = (Bits<T>)value;
    using Unsigned = Vector<std::make_unsigned_t<Word>>;
    return {(Vector<T>)((bits & ((Word(1) << digits) - 1)) | Word(exponent_bias) << digits),
            (Bits<T>)((Unsigned)bits >> digits)};
  }

  FASTPOSE_MATH Product times(Vector<T> factor) const {
    const Product part = of(mantissa * factor);
    return {part.mantissa, exponents + part.exponents};
  }

  FASTPOSE_MATH Vector<T> log(Index factors) const {
    const auto power = __builtin_convertvector(exponents - Word(factors * exponent_bias), Vector<T>);
    return power * T(0.6931471805599453) + log1p_of_fraction(mantissa - 1);
  }
};

}  // namespace fastpose::spatial
