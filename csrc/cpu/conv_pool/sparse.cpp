#include "cpu/conv_pool/sparse.h"

#include <array>

#include "cpu/bfloat16.h"

namespace fastpose::conv_pool {
namespace {

constexpr int max_rows = 5, max_vectors = 10, max_piece = vector_registers == 32 ? 25 : 12;

template <bool Pairs, int Rows, int Vectors>
void add_pieces(const List* lists, Index count, Terms terms, const float* source, float* target, Pitches pitches) {
  if constexpr (Rows * Vectors <= (Pairs ? small_piece : max_piece))
    for (const List* list = lists; list != lists + count; ++list) {
      Index i = list->begin;
      const Index end = list->end;
      if (i == end) continue;
      Floats sum[Rows][Vectors] = {};
      do {
        const float* from = source + terms.offsets[i];
        const Floats value = splat(terms.values[i]);
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 16
          for (int v = 0; v < Vectors; ++v)
            sum[r][v] = multiply_add<Pairs>(value, load(from + r * pitches.source + v * width), sum[r][v]);
      } while (++i != end);
      float* const patch = target + list->target;
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 16
        for (int v = 0; v < Vectors; ++v) {
          float* to = patch + r * pitches.target + v * width;
          store(to, load(to) + sum[r][v]);
        }
    }
}

template <bool Pairs, std::size_t... I>
constexpr auto piece_table(std::index_sequence<I...>) {
  return std::array{add_pieces<Pairs, I / max_vectors + 1, I % max_vectors + 1>...};
}
template <bool Pairs>
constexpr auto piece_kernels = piece_table<Pairs>(std::make_index_sequence<max_rows * max_vectors>{});

// The size of the fewest equal parts, of at most `limit`, that cover `total`.
Index even_part(Index total, Index limit) { return ceil_div(total, ceil_div(total, limit)); }

}  // namespace

Patch::Patch(Index rows, Index vectors, int limit) : rows(rows), vectors(vectors) {
  limit = std::min(limit, max_piece);
  piece_vectors = even_part(vectors, std::min(limit, max_vectors));
  piece_rows = even_part(rows, std::min<Index>(limit / piece_vectors, max_rows));
}

void add_patches(const Patch& patch, const List* lists, Index count, Terms terms, const float* source, float* target,
                 Pitches pitches) {
  const auto& kernels = terms.paired ? piece_kernels<builds_bfloat16_products> : piece_kernels<false>;
  for (Index r = 0; r < patch.rows; r += patch.piece_rows)
    for (Index v = 0; v < patch.vectors; v += patch.piece_vectors) {
      const Index rows = std::min(patch.piece_rows, patch.rows - r);
      const Index vectors = std::min(patch.piece_vectors, patch.vectors - v);
      kernels[(rows - 1) * max_vectors + vectors - 1](lists, count, terms, source + r * pitches.source + v * width,
                                                      target + r * pitches.target + v * width, pitches);
    }
}

}  // namespace fastpose::conv_pool
