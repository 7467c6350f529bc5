// Dot products of bfloat16 pairs, which travel in float vectors. The instructions are written out so that the
// AVX-512 build still runs on processors without them: ask has_bfloat16_products() first.
#pragma once

#include "cpu/vector.h"

namespace fastpose {

#ifdef __AVX512F__
constexpr bool builds_bfloat16_products = true;

inline bool has_bfloat16_products() { return __builtin_cpu_supports("avx512bf16"); }

// Rounds the 32 numbers of `first` then `second`, and pairs neighbours.
FASTPOSE_MATH Vector<float> pair_along(Vector<float> first, Vector<float> second) {
  Vector<float> pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  return pairs;
}

// Lane i of the result pairs first[i] with second[i].
FASTPOSE_MATH Vector<float> pair_across(Vector<float> first, Vector<float> second) {
  const auto halves = (Vector<std::int16_t>)pair_along(first, second);
  return (Vector<float>)__builtin_shufflevector(halves, halves, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23,
                                                8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
}

FASTPOSE_MATH void add_pair_products(Vector<float>& sum, Vector<float> a, Vector<float> b) {
  Vector<float> total = sum;  // GCC keeps an array in memory if one of its elements is the operand.
  asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  sum = total;
}
#else
constexpr bool builds_bfloat16_products = false;

inline bool has_bfloat16_products() { return false; }

// Named only in discarded branches.
Vector<float> pair_along(Vector<float>, Vector<float>);
Vector<float> pair_across(Vector<float>, Vector<float>);
void add_pair_products(Vector<float>&, Vector<float>, Vector<float>);
#endif

// By value: GCC keeps an array in memory once an element is an operand of inline assembly.
template <bool Pairs>
FASTPOSE_MATH Vector<float> multiply_add(Vector<float> a, Vector<float> b, Vector<float> sum) {
  if constexpr (Pairs) add_pair_products(sum, a, b);
  else sum += a * b;
  return sum;
}

}  // namespace fastpose
