// The functions that math/cells.h needs, each within about two units in the last place. NaN propagates.
#pragma once

#include "cuda/numbers.h"

namespace fastpose {

FASTPOSE_MATH float sigmoid(float x) {
  const float exponent = x * -1.44269504f;
  const float denominator = 1 + approximate_exp2(exponent > 126 ? 126 : exponent);
  // A forget gate near 1 compounds its error over many steps, so the reciprocal gets a Newton step.
  const float estimate = approximate_reciprocal(denominator);
  return fmaf(estimate, fmaf(-denominator, estimate, 1), estimate);
}

FASTPOSE_MATH double sigmoid(double x) { return 1 / (1 + ::exp(-x)); }

FASTPOSE_MATH float tanh(float x) { return ::tanhf(x); }
FASTPOSE_MATH double tanh(double x) { return ::tanh(x); }

template <class Real>
FASTPOSE_MATH Real relu(Real x) {
  return x < 0 ? 0 : x;
}

template <class Real>
FASTPOSE_MATH Real if_active(Real y, Real gradient) {
  return y <= 0 ? 0 : gradient;
}

}  // namespace fastpose
