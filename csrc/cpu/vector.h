// The SIMD vector of the instruction set being compiled. Arithmetic comes from the compiler's vector extension,
// so the portable build uses SSE2 on x86 and NEON on Arm; intrinsics fill in only what that cannot express.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "math/inline.h"

namespace fastpose {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64, vector_registers = 32;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32, vector_registers = 16;
#elif defined(__aarch64__)
constexpr int vector_bytes = 16, vector_registers = 32;
#else
constexpr int vector_bytes = 16, vector_registers = 16;
#endif

#ifdef __FP_FAST_FMAF
constexpr bool fuses_multiply_add = true;
#else
constexpr bool fuses_multiply_add = false;
#endif

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(vector_bytes)));
  typedef T unaligned __attribute__((vector_size(vector_bytes), aligned(sizeof(T))));
};
template <class T>
using Vector = typename VectorOf<T>::type;
template <class V>
using Scalar = std::decay_t<decltype(std::declval<V>()[0])>;
template <class T>
using Bits = Vector<std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>>;
template <class T>
constexpr int lanes = vector_bytes / sizeof(T);

template <class T>
FASTPOSE_MATH Vector<T> splat(T value) {
  return value - Vector<T>{};
}

template <class T>
FASTPOSE_MATH Vector<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}

template <class T>
FASTPOSE_MATH void store(T* to, Vector<T> value) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = value;
}

#if defined(__AVX2__) && !defined(__AVX512F__)
FASTPOSE_MATH __m256i first_words(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// The first `count` lanes, 0 <= count <= lanes. The others load as zero, and their memory is not touched.
template <class T>
FASTPOSE_MATH Vector<T> load(const T* from, int count) {
  if (count == lanes<T>) return load(from);
#if defined(__AVX512F__)
  return (Vector<T>)_mm512_maskz_loadu_ps((1u << count * (sizeof(T) / 4)) - 1, from);
#elif defined(__AVX2__)
  return (Vector<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(from), first_words(count * (sizeof(T) / 4)));
#else
  Vector<T> value{};
  for (int i = 0; i < lanes<T>; ++i) value[i] = i < count ? from[i] : 0;
  return value;
#endif
}

template <class T>
FASTPOSE_MATH void store(T* to, Vector<T> value, int count) {
  if (count == lanes<T>) return store(to, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count * (sizeof(T) / 4)) - 1, (__m512)value);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(reinterpret_cast<float*>(to), first_words(count * (sizeof(T) / 4)), (__m256)value);
#else
  for (int i = 0; i < lanes<T>; ++i)
    if (i < count) to[i] = value[i];
#endif
}

// Both return b if either argument is NaN.
template <class V>
FASTPOSE_MATH V maximum(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

template <class V>
FASTPOSE_MATH V minimum(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

// Cuts a and b into blocks of Width lanes, and swaps a's odd blocks with b's even ones.
template <int Width, class V, std::size_t... Lane>
FASTPOSE_MATH void swap_blocks(V& a, V& b, std::index_sequence<Lane...>) {
  constexpr int n = sizeof...(Lane);
  const V even = __builtin_shufflevector(a, b, (Lane & Width ? n + Lane - Width : Lane)...);
  b = __builtin_shufflevector(a, b, (Lane & Width ? n + Lane : Lane + Width)...);
  a = even;
}

// Transposes the square whose rows are the vectors row[0] to row[lanes - 1].
template <class V, int Width = lanes<Scalar<V>> / 2>
FASTPOSE_MATH void transpose(V* row) {
  constexpr int n = lanes<Scalar<V>>;
#pragma GCC unroll 16
  for (int i = 0; i < n; ++i)
    if (!(i & Width)) swap_blocks<Width>(row[i], row[i + Width], std::make_index_sequence<n>{});
  if constexpr (Width > 1) transpose<V, Width / 2>(row);
}

// Lane i of the result is the sum of row[i], for `lanes` rows, which it overwrites.
template <class V, int Width = lanes<Scalar<V>> / 2>
FASTPOSE_MATH V sum_rows(V* row) {
#pragma GCC unroll 8
  for (int i = 0; i < Width; ++i) {
    swap_blocks<Width>(row[i], row[i + Width], std::make_index_sequence<lanes<Scalar<V>>>{});
    row[i] += row[i + Width];
  }
  if constexpr (Width > 1) return sum_rows<V, Width / 2>(row);
  return row[0];
}

}  // namespace fastpose
