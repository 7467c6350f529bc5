#include "cpu/dense/dense.h"

#include <new>

#include "cpu/gemm.h"
#include "cpu/storage.h"
#include "cpu/threads.h"

namespace fastpose::dense {
namespace {

using namespace storage;

// A task's part of C, and the strip of A that it is working through, stay in the L2 cache.
constexpr Index task_rows = 256, task_columns = 512, column_unit = 64;
constexpr int streams = 8;  // rows of B that are read side by side

void start_from_bias(const float* bias, float* c, Index rows, Index columns, Index first, Index count) {
  for (Index i = 0; i < rows; ++i)
    bias ? std::copy_n(bias + first, count, c + i * columns + first) : std::fill_n(c + i * columns + first, count, 0.f);
}

Index first_column(Index columns, Index part, Index parts) {
  return std::min(columns, ceil_div(columns, column_unit) * part / parts * column_unit);
}

// Adds rows `used` of B, each `columns` long, to columns [first, last) of C. `used` has whole groups of streams.
template <bool Bfloat16>
void add_rows(const float* a, void* b, float* c, const Index* used, Index count, Index rows, Index depth, Index columns,
              Index first, Index last) {
  const Activations matrix{b, Bfloat16};
  for (Index k = 0; k < count; k += streams)
    for (Index i = 0; i < rows; ++i) {
      Floats factor[streams];
      Index at[streams], next[streams];
      for (int s = 0; s < streams; ++s) {
        factor[s] = splat(k + s < count ? a[i * depth + used[k + s]] : 0.f);
        at[s] = used[k + s] * columns, next[s] = used[k + (1 + Bfloat16) * streams + s] * columns;
      }
      const auto add = [&](Index j, int lanes) __attribute__((always_inline)) {
        Floats sum{};
#pragma GCC unroll 8
        for (int s = 0; s < streams; ++s) {
          __builtin_prefetch(address(matrix, next[s] + j), 0, 2);
          sum += factor[s] * read(matrix, at[s] + j, lanes);
        }
        store(c + i * columns + j, load(c + i * columns + j, lanes) + sum, lanes);
      };
      Index j = first;
      for (; j + width <= last; j += width) add(j, width);
      if (j < last) add(j, last - j);
    }
}

}  // namespace

void multiply(Address a, Address b, bool transposed, Address bias, Address c, Index rows, Index depth, Index columns,
              bool allows_bfloat16, int threads) {
  const Index down = ceil_div(rows, task_rows);
  const Index across = std::min(ceil_div(columns, column_unit), round_up(ceil_div(columns, task_columns), threads));
  std::atomic<Index> next{0};
  std::atomic<bool> out_of_memory{false};
  parallel(std::min<Index>(threads, down * across), [&](int, int) {
    for (Index task; (task = next++) < down * across;) {
      const Index row = rows * (task % down) / down, height = rows * (task % down + 1) / down - row;
      const Index first = first_column(columns, task / down, across);
      const Index count = first_column(columns, task / down + 1, across) - first;
      const Lines<float> lines{(float*)b + first * (transposed ? depth : 1), transposed ? depth : columns, transposed};
      float* const to = (float*)c + row * columns;
      if (bias) start_from_bias((float*)bias, to, height, columns, first, count);
      try {
        Right<float>(lines, depth, count, 1, height, allows_bfloat16)
            .multiply({(float*)a + row * depth, depth}, height, to + first, columns, bias);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

void multiply_nonzeros(Address a, Address b, bool bfloat16, Address bias, Address c, Index rows, Index depth,
                       Index columns, int threads) {
  const float* const left = (float*)a;
  const Workspace list((depth + 3 * streams) * sizeof(Index));
  Index *const used = list.as<Index>(), count = 0;
  for (Index k = 0; k < depth; ++k) {
    bool any = false;
    for (Index i = 0; i < rows; ++i) any |= left[i * depth + k] != 0;
    used[count] = k, count += any;
  }
  std::fill_n(used + count, 3 * streams, 0);
  parallel(std::min<Index>(threads, ceil_div(columns, column_unit)), [&](int thread, int team) {
    const Index first = first_column(columns, thread, team), last = first_column(columns, thread + 1, team);
    start_from_bias((float*)bias, (float*)c, rows, columns, first, last - first);
    (bfloat16 ? add_rows<true> : add_rows<false>)(left, (void*)b, (float*)c, used, count, rows, depth, columns, first,
                                                  last);
  });
}

}  // namespace fastpose::dense
