// Single-threaded matrix products C = A B, for kernels that give each thread a share of the work.
#pragma once

#include "cpu/vector.h"
#include "cpu/workspace.h"

namespace fastpose {

// A: element (i, k) is data[i * row_stride + k * depth_stride]. It is read in place, one number at a time, so a
// transposed A is as fast. Strides that are multiples of 4 KiB crowd the cache: see padded().
template <class T>
struct Left {
  const T* data;
  Index row_stride, depth_stride = 1;
};

// B, as contiguous lines. They are its rows, or its columns if `transposed` (a weight matrix as torch stores it).
// After every `run` lines, `gap` lines are skipped, which selects the same units from each gate.
template <class T>
struct Lines {
  const T* data;
  Index stride;
  bool transposed = false;
  Index run = INT64_MAX, gap = 0;

  const T* line(Index i) const { return data + (gap ? i + i / run * gap : i) * stride; }
};

// A row stride of whole cache lines, odd in number, so that rows fall into different cache sets.
template <class T>
constexpr Index padded(Index width) {
  constexpr Index line = 64 / sizeof(T);
  return (ceil_div(width, line) | 1) * line;
}

// B (depth x columns), which the first product packs as it goes.
template <class T>
class Right {
 public:
  // `products` and `rows` (of A, over all products) are estimates that say how much packing will repay. With
  // `allows_bfloat16`, A and B may be rounded to it where that is quicker; sums stay in float.
  Right(Lines<T> source, Index depth, Index columns, Index products, Index rows, bool allows_bfloat16 = false);

  // Packs all of B now, to be kept. Any number of threads can then each multiply through a borrower of it.
  Right(Lines<T> source, Index depth, Index columns, bool allows_bfloat16);
  struct Borrow {};
  Right(const Right& kept, Borrow);

  // C (rows x columns) = A B, or C += A B.
  void multiply(Left<T> a, Index rows, T* c, Index c_stride, bool accumulate = false);

  // The source holds new values, in `depth` rows: no more than at construction.
  void reload(Index depth) { depth_ = depth, packed_ = false; }

 private:
  enum class Storage { none, one_block, whole };
  static Storage storage_for(bool may_dot, Index depth, Index products, Index rows);

  template <bool Pairs>
  void multiply_packed(Left<T> a, Index rows, T* c, Index c_stride, bool accumulate);

  Lines<T> source_;
  Index depth_, columns_;
  Storage storage_;
  bool pairs_;
  Workspace memory_, paired_rows_;
  T* blocks_;
  bool packed_ = false, backwards_ = false;
};

}  // namespace fastpose
