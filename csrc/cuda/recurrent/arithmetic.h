// How the scan and the projections multiply: on tensor cores (16 bits, or TF32 for float), or by plain FMA.
//
// Both walk the summed axis in chunks of 64 bytes. Lane l takes 16 consecutive bytes, quarter l % 4, of row l / 4.
// That is not the order in which mma numbers the axis, but a sum does not care as long as both sides agree.
#pragma once

#include "cuda/numbers.h"

namespace fastpose::recurrent {

// What sums and states are kept in.
template <class Config>
using RealOf = Either<same_type<typename Config::T, double>, double, float>;

template <class Config>
struct Arithmetic {
  using T = typename Config::T;
  using Real = RealOf<Config>;
  static constexpr bool tensor_cores = Config::tensor_cores;
  using Operand = Either<tensor_cores, T, Real>;
  using Word = Either<tensor_cores, unsigned, Real>;
  static constexpr int per_lane = 16 / sizeof(Operand), chunk = 4 * per_lane, words = 16 / sizeof(Word);
  using Quarter = Pack<Word, words>;

  static FASTPOSE_MATH Operand round(Real value) {
    // The tensor cores cut a float off after ten bits, so adding half of that last bit rounds it.
    if constexpr (tensor_cores && same_type<T, float>)
      return fmaf(__uint_as_float(__float_as_uint(value) & 0xff800000), 0x1p-11f, value);
    else return Operand(value);
  }

  template <class Stored>
  static FASTPOSE_MATH Quarter encode(const Stored* value) {
    Quarter quarter;
#pragma unroll
    for (int i = 0; i < words; ++i) {
      if constexpr (!tensor_cores) quarter[i] = value[i];
#if __CUDA_ARCH__ >= 800
      else if constexpr (same_type<T, float>) quarter[i] = __float_as_uint(round(value[i]));
      else if constexpr (same_type<T, Stored>) quarter[i] = value[2 * i].bits | unsigned(value[2 * i + 1].bits) << 16;
      else if constexpr (same_type<T, Half>) quarter[i] = floats_to_halves(value[2 * i], value[2 * i + 1]);
      else quarter[i] = floats_to_bfloat16s(value[2 * i], value[2 * i + 1]);
#endif
    }
    return quarter;
  }

  // Half a chunk: 16 rows of a, given as two quarters in each lane, times 8 rows of b. See ptx.h for c.
  static FASTPOSE_MATH void mma(float (&c)[4], const Quarter& top, const Quarter& bottom, const Quarter& b, int half) {
#if __CUDA_ARCH__ >= 800
    const unsigned left[4] = {top[2 * half], bottom[2 * half], top[2 * half + 1], bottom[2 * half + 1]};
    const unsigned right[2] = {b[2 * half], b[2 * half + 1]};
    if constexpr (same_type<T, float>) mma_tf32(c, left, right);
    else if constexpr (same_type<T, Half>) mma_half(c, left, right);
    else mma_bfloat16(c, left, right);
#endif
  }

  static FASTPOSE_MATH void add_dot(Real& sum, const Quarter& a, const Quarter& b) {
#pragma unroll
    for (int i = 0; i < words; ++i) sum = fma(a[i], b[i], sum);
  }
};

FASTPOSE_MATH int lane_row() { return threadIdx.x % 32 / 4; }
FASTPOSE_MATH int lane_quarter() { return threadIdx.x % 4; }

}  // namespace fastpose::recurrent
