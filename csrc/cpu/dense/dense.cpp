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
// Rows of B that are read side by side. They often share the L1 cache's sets, which then hold these and the next.
constexpr int streams = 4;
constexpr int block_rows = vector_registers == 32 ? 4 : 2;  // of A, whose factors stay in registers
constexpr Index gap_floats = 4096;

void start_from_bias(const float* bias, float* c, Index rows, Index columns, Index first, Index count) {
  for (Index i = 0; i < rows; ++i)
    bias ? std::copy_n(bias + first, count, c + i * columns + first) : std::fill_n(c + i * columns + first, count, 0.f);
}

Index first_column(Index columns, Index part, Index parts) {
  return std::min(columns, ceil_div(columns, column_unit) * part / parts * column_unit);
}

// Adds columns [first, last) of rows used[0, streams) of B, which are `columns` long, to `Rows` rows of sums that hold
// only those columns. Rows past `count` are left out. Meanwhile it fetches the next group of rows.
template <bool Bfloat16, int Rows>
void add_rows(const float* a, void* b, float* sums, const Index* used, Index count, Index rows, Index depth, Index columns,
              Index first, Index last) {
  if constexpr (Rows > 1)
    if (rows < Rows) return add_rows<Bfloat16, Rows - 1>(a, b, sums, used, count, rows, depth, columns, first, last);
  const Activations matrix{b, Bfloat16};
  Floats factor[Rows][streams];
  Index at[streams], next[streams];
  for (int s = 0; s < streams; ++s) {
    for (int i = 0; i < Rows; ++i) factor[i][s] = splat(s < count ? a[i * depth + used[s]] : 0.f);
    at[s] = used[s] * columns, next[s] = used[streams + s] * columns;
  }
  const auto add = [&](Index j, int lanes, bool fetch) __attribute__((always_inline)) {
    Floats weights[streams];
#pragma GCC unroll 4
    for (int s = 0; s < streams; ++s) {
      if (fetch) __builtin_prefetch(address(matrix, next[s] + j));
      weights[s] = read(matrix, at[s] + j, lanes);
    }
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) {
      Floats sum{};
#pragma GCC unroll 4
      for (int s = 0; s < streams; ++s) sum += factor[i][s] * weights[s];
      float* const to = sums + i * (last - first) + (j - first);
      store(to, load(to, lanes) + sum, lanes);
    }
  };
  constexpr int line = Bfloat16 ? 32 : 16;
  Index j = first;
  for (; j + line <= last; j += line)
#pragma GCC unroll 8
    for (int v = 0; v < line; v += width) add(j + v, width, v == 0);
  for (; j < last; j += width) add(j, lanes_within(last - j), false);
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
  const Workspace list((depth + 2 * streams) * sizeof(Index));
  Index *const used = list.as<Index>(), count = 0;
  std::fill_n(used, depth, 0);
  for (Index i = 0; i < rows; ++i)
    for (Index k = 0; k < depth; ++k) used[k] |= left[i * depth + k] != 0;
  for (Index k = 0; k < depth; ++k) {
    const Index any = used[k];
    used[count] = k, count += any;
  }
  std::fill_n(used + count, 2 * streams, 0);
  // Each thread sums in pages of its own. In C, its prefetcher would keep taking lines away from its neighbour.
  threads = std::min<Index>(threads, ceil_div(columns, column_unit));
  const Workspace scratch((rows * columns + threads * gap_floats) * sizeof(float));
  parallel(threads, [&](int thread, int team) {
    const Index first = first_column(columns, thread, team), last = first_column(columns, thread + 1, team);
    const Index share = last - first;
    float* const sums = scratch.as<float>() + rows * first + thread * gap_floats;
    start_from_bias(bias ? (float*)bias + first : nullptr, sums, rows, share, 0, share);
    const auto add = bfloat16 ? add_rows<true, block_rows> : add_rows<false, block_rows>;
    for (Index k = 0; k < count; k += streams)
      for (Index i = 0; i < rows; i += block_rows)
        add(left + i * depth, (void*)b, sums + i * share, used + k, count - k, rows - i, depth, columns, first, last);
    for (Index i = 0; i < rows; ++i) std::copy_n(sums + i * share, share, (float*)c + i * columns + first);
  });
}

}  // namespace fastpose::dense
