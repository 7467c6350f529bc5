// Reads and writes float32 and bfloat16 tensors as float vectors.
#pragma once

#include <algorithm>

#include "cpu/vector.h"

namespace fastpose::storage {

// Dense float32 or bfloat16 numbers.
struct Activations {
  void* data;
  bool bfloat16;
};

using Floats = Vector<float>;
using Integers = Vector<std::int32_t>;
using Words = Vector<std::uint32_t>;
constexpr int width = lanes<float>;

FASTPOSE_MATH int lanes_within(Index remaining) { return std::min<Index>(width, remaining); }

template <class Small>
struct Narrow {
  typedef Small type __attribute__((vector_size(width * sizeof(Small))));
};

// `count` bytes or 16-bit numbers, one to a lane. The other lanes are zero.
template <class Small>
FASTPOSE_MATH Words load_widened(const Small* from, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(Small) == 1) return (Words)_mm512_maskz_cvtepu8_epi32(mask, _mm_maskz_loadu_epi8(mask, from));
  return (Words)_mm512_maskz_cvtepu16_epi32(mask, _mm256_maskz_loadu_epi16(mask, from));
#else
  Words words{};
  if (count < width) {
    for (int i = 0; i < count; ++i) words[i] = from[i];
    return words;
  }
#if defined(__AVX2__)
  if constexpr (sizeof(Small) == 1) return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
  return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
#else
  return Words{from[0], from[1], from[2], from[3]};
#endif
#endif
}

template <class Small>
FASTPOSE_MATH void store_narrowed(Small* to, Words words, int count) {
  const auto small = __builtin_convertvector(words, typename Narrow<Small>::type);
  if (count == width) {
    std::memcpy(to, &small, sizeof small);
    return;
  }
#if defined(__AVX512F__)
  if constexpr (sizeof(Small) == 1) _mm_mask_storeu_epi8(to, (1u << count) - 1, (__m128i)small);
  if constexpr (sizeof(Small) == 2) _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)small);
#else
  for (int i = 0; i < count; ++i) to[i] = small[i];
#endif
}

// To the nearest bfloat16, in the low half of each lane.
FASTPOSE_MATH Words rounded(Floats x) {
  const Words bits = (Words)x;
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

FASTPOSE_MATH Floats read(Activations from, Index at, int count) {
  if (!from.bfloat16) return load(static_cast<const float*>(from.data) + at, count);
  return (Floats)(load_widened(static_cast<const std::uint16_t*>(from.data) + at, count) << 16);
}

FASTPOSE_MATH void write(Activations to, Index at, Floats value, int count) {
  if (!to.bfloat16) return store(static_cast<float*>(to.data) + at, value, count);
  store_narrowed(static_cast<std::uint16_t*>(to.data) + at, rounded(value), count);
}

FASTPOSE_MATH const char* address(Activations in, Index at) {
  return static_cast<const char*>(in.data) + at * (in.bfloat16 ? 2 : 4);
}

}  // namespace fastpose::storage
