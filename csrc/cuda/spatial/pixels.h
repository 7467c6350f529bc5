// What the spatial model does to single values. A relative error in a prior is the same relative error in a
// message, since every term is positive, so float32 tensors can use the special-function unit throughout.
#pragma once

#include "cuda/numbers.h"

namespace fastpose::spatial {

constexpr double ln2 = 0.6931471805599453;

FASTPOSE_MATH float decay(float z) { return approximate_exp2(fabsf(z) * float(-1 / ln2)); }
FASTPOSE_MATH double decay(double z) { return exp(-fabs(z)); }

FASTPOSE_MATH float reciprocal(float x) { return approximate_reciprocal(x); }
FASTPOSE_MATH double reciprocal(double x) { return 1 / x; }

// log(1 + t) for t in [0, 1], as 2 atanh(t / (2 + t)), which keeps its relative accuracy for the smallest t.
FASTPOSE_MATH float log_of_one_plus(float t) {
  const float s = t * reciprocal(2 + t), q = s * s;
  return s * (2 + q * (2.f / 3 + q * (2.f / 5 + q * (2.f / 7 + q * (2.f / 9 + q * (2.f / 11 + q * (2.f / 13)))))));
}
FASTPOSE_MATH double log_of_one_plus(double t) { return log1p(t); }

// The log of a normal number, as accurate as the type of the second argument.
FASTPOSE_MATH float logarithm(float x, float) { return approximate_log2(x) * float(ln2); }
FASTPOSE_MATH double logarithm(double x, double) { return log(x); }
FASTPOSE_MATH float logarithm(double x, float) {
  // Beyond float32's range the root brings it back.
  return x < 1e38 ? logarithm(float(x), 0.f) : 4 * logarithm(float(sqrt(sqrt(x))), 0.f);
}

// Unlike fmax, this keeps a NaN.
template <class T>
FASTPOSE_MATH T at_least(T x, T least) {
  return x < least ? least : x;
}

// From the layer's tensors, of type S, to the terms of the equation, and the slopes of those maps.
template <class S>
struct Terms {
  S beta, inverse_beta, eps, least_bias;
  bool eps_rounded_down;

  template <class Arguments>
  FASTPOSE_MATH explicit Terms(const Arguments& args)
      : beta(args.beta), inverse_beta(1 / beta), eps(args.eps), least_bias(args.least_bias),
        eps_rounded_down(eps < args.eps) {}

  FASTPOSE_MATH S map(S heatmap) const { return at_least(heatmap, eps); }
  FASTPOSE_MATH bool clamped(S heatmap) const { return heatmap < eps || (eps_rounded_down && heatmap == eps); }

  FASTPOSE_MATH S prior(S weight) const {
    return fmax(weight, S(0)) + log_of_one_plus(decay(weight * beta)) * inverse_beta;
  }
  FASTPOSE_MATH S prior_slope(S weight) const {
    const S t = decay(weight * beta);
    return (weight < 0 ? t : 1) * reciprocal(1 + t);
  }

  FASTPOSE_MATH S background(S bias) const { return at_least(prior(bias), least_bias); }
  FASTPOSE_MATH S background_slope(S bias) const { return prior(bias) < least_bias ? 0 : prior_slope(bias); }
};

// The sizes of one map and one weight, and the part of the weight that is used (Axis in plan.py).
template <class Config>
struct Layout {
  static constexpr long long pixels = 1LL * Config::height * Config::width;
  static constexpr long long weights = 1LL * Config::kernel_rows * Config::kernel_columns;
  static constexpr int first_tap = Config::start_row * Config::kernel_columns + Config::start_column;

  // The block zeroes the entries of one weight's gradient that lie outside the crop.
  template <class S>
  static FASTPOSE_MATH void clear_margins(S* dweight) {
    constexpr int columns = Config::kernel_columns, spare_columns = columns - Config::tap_columns;
    constexpr int above = Config::start_row * columns, inside = Config::tap_rows * columns;
#pragma unroll 1
    for (int i = threadIdx.x; i < weights - inside; i += Config::threads) dweight[i < above ? i : i + inside] = 0;
    if constexpr (spare_columns > 0) {
#pragma unroll 1
      for (int i = threadIdx.x; i < Config::tap_rows * spare_columns; i += Config::threads) {
        const int x = i % spare_columns;
        dweight[above + i / spare_columns * columns + (x < Config::start_column ? x : x + Config::tap_columns)] = 0;
      }
    }
  }
};

}  // namespace fastpose::spatial
