// What both gradients are made of. Only a window's winner has a gradient, and only if ReLU and dropout passed it,
// so at most a quarter of a dense convolution's terms count. They are gathered into lists, and each list adds a
// weighted sum of patches to one patch, which stays in registers meanwhile.
#pragma once

#include "cpu/conv_pool/tensors.h"

namespace fastpose::conv_pool {

// Terms [begin, end) are added to the patch that starts at `target`.
struct List {
  std::int32_t begin, end;
  Index target;
};

// Term i is values[i] times the patch that starts at offsets[i].
struct Terms {
  std::int32_t* offsets;
  float* values;
  bool paired = false;  // each value, and each number of a patch, then holds two in bfloat16

  // Stores the lanes where `keep` is set from `end` on, and returns the new end. It may write a whole vector.
  FASTPOSE_MATH int append(int end, Integers offset, Floats value, Integers keep) const {
#if defined(__AVX512F__)
    const __mmask16 mask = _mm512_movepi32_mask((__m512i)keep);
    store(offsets + end, (Integers)_mm512_mask_compress_epi32((__m512i)offset, mask, (__m512i)offset));
    store(values + end, (Floats)_mm512_mask_compress_ps(value, mask, value));
    return end + __builtin_popcount(mask);
#elif defined(__AVX2__)
    const int mask = _mm256_movemask_ps((__m256)keep);
    const __m256i order = (__m256i)load_widened(kept_lanes.of[mask], width);
    store(offsets + end, (Integers)_mm256_permutevar8x32_epi32((__m256i)offset, order));
    store(values + end, (Floats)_mm256_permutevar8x32_ps(value, order));
    return end + __builtin_popcount(mask);
#else
    for (int i = 0; i < width; ++i) offsets[end] = offset[i], values[end] = value[i], end -= keep[i];
    return end;
#endif
  }

#if defined(__AVX2__) && !defined(__AVX512F__)
  struct KeptLanes {
    std::uint8_t of[256][width];
  };
  static constexpr KeptLanes kept_lanes = [] {
    KeptLanes table{};
    for (int mask = 0; mask < 256; ++mask)
      for (int lane = 0, kept = 0; lane < width; ++lane)
        if (mask >> lane & 1) table.of[mask][kept++] = lane;
    return table;
  }();
#endif
};

struct Gradient {
  Floats value;
  Integers winner;
};

// `count` filters of one pooled pixel. The other lanes are inactive.
FASTPOSE_MATH Gradient read_gradient(const Cotangent& dout, Index at, int count) {
  const Integers winner = (Integers)load_widened(dout.winners + at, count);
  return {read(dout.values, at, count) * dout.scale, lane_numbers() < count ? winner : Integers{} + inactive};
}

// The source patches should fit the L1 cache, as every multiplication loads from them.
constexpr Index source_bytes = 36 << 10;

// The most vectors in a piece of paired numbers.
constexpr int small_piece = 10;

// Rows of whole vectors, cut into pieces of which one fits in registers.
struct Patch {
  Index rows, vectors, piece_rows, piece_vectors;

  // A piece has at most `limit` vectors.
  Patch(Index rows, Index vectors, int limit = vector_registers);
};

// The floats from one row of a patch to the next.
struct Pitches {
  Index source, target;
};

void add_patches(const Patch& patch, const List* lists, Index count, Terms terms, const float* source, float* target,
                 Pitches pitches);

}  // namespace fastpose::conv_pool
