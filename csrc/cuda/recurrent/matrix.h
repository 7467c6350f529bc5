// A block's slice of a weight matrix, held in registers (and in shared memory once those are full) for a whole
// scan. gpu_plan.py::Tiling says what each of Tiling's constants means.
#pragma once

#include "cuda/recurrent/arithmetic.h"

namespace fastpose::recurrent {

template <class Element>
FASTPOSE_MATH Element* shared_at(int offset) {
  return reinterpret_cast<Element*>(shared_memory<char>() + offset);
}

// The source is (Gates * Rows, Columns), and the block takes Config::units rows of each gate. The forward pass sums
// over the columns, and the backward pass over those rows.
template <class Config, class Tiling, int Gates, int Rows, int Columns>
struct ResidentMatrix {
  using Math = Arithmetic<Config>;
  using W = typename Config::W;
  using Real = typename Math::Real;
  using Operand = typename Math::Operand;
  using Quarter = typename Math::Quarter;

  static constexpr int tiles = Tiling::tiles, chunks = Tiling::chunks, fragments = tiles * chunks;
  static constexpr int splits = Tiling::splits, warps_across = Config::threads / 32 / splits;
  static constexpr int height = warps_across * tiles * 16, depth = splits * chunks * Math::chunk;
  // Tiles are multiplied a few at a time, which bounds the registers that their sums take.
  static constexpr int group = tiles < 4 ? tiles : 4;

  // A lane's share of one tile and chunk: a quarter of two neighbouring rows.
  struct Fragment {
    Quarter top, bottom;
  };

  static constexpr int buffers = Tiling::buffers, operand_stride = Tiling::operand_stride;
  static constexpr int sum_stride = Tiling::sum_stride, at_once = Math::tensor_cores ? 8 : 1;

  Fragment held[Tiling::held ? Tiling::held : 1];
  Quarter* spill;
  // This lane's places in the first vectors and their sums, and how many batch rows there are from the latter on.
  const Operand* first_vector;
  Real* first_sum;
  int rows, own_rows;

  FASTPOSE_MATH ResidentMatrix(const W* source, int first_unit, int batch_rows) {
    if (Tiling::held < fragments) spill = pin_shared(shared_at<Quarter>(Tiling::spill_at) + threadIdx.x);
    load(source, first_unit);
    // Lanes past the last batch row repeat it, since there may be no room for eight.
    const int vector = Math::tensor_cores ? min(lane_row(), batch_rows - 1) : 0;
    const int sum = Math::tensor_cores ? 2 * lane_quarter() : 0;
    first_vector = pin_shared(vectors() + vector * operand_stride + first_column());
    first_sum = pin_shared(sums(split(), sum) + first_row() + (Math::tensor_cores ? 0 : threadIdx.x % 2));
    rows = batch_rows, own_rows = pin(batch_rows - sum);
  }

  static FASTPOSE_MATH int split() { return threadIdx.x / 32 / warps_across; }
  static FASTPOSE_MATH int first_row() { return threadIdx.x / 32 % warps_across * tiles * 16 + 2 * lane_row(); }
  static FASTPOSE_MATH int first_column() { return split() * chunks * Math::chunk + lane_quarter() * Math::per_lane; }

  // The fragments in shared memory are spread evenly among the others, so that their loads overlap arithmetic.
  static FASTPOSE_MATH constexpr int held_before(int i) { return i * Tiling::held / fragments; }
  static FASTPOSE_MATH constexpr bool is_held(int i) { return held_before(i + 1) > held_before(i); }
  FASTPOSE_MATH Quarter* spilled(int i) const { return spill + 2 * (i - held_before(i)) * Config::threads; }

  // Shared memory keeps the two rows' words interleaved, which is the order in which mma takes its registers.
  FASTPOSE_MATH void put(int i, const Fragment& fragment) {
    if (is_held(i)) {
      held[held_before(i)] = fragment;
      return;
    }
    Quarter halves[2];
#pragma unroll
    for (int w = 0; w < 2 * Math::words; ++w)
      halves[w / Math::words][w % Math::words] = (w % 2 ? fragment.bottom : fragment.top)[w / 2];
    spilled(i)[0] = halves[0], spilled(i)[Config::threads] = halves[1];
  }

  FASTPOSE_MATH Fragment get(int i) const {
    if (is_held(i)) return held[held_before(i)];
    const Quarter halves[2] = {spilled(i)[0], spilled(i)[Config::threads]};
    Fragment fragment;
#pragma unroll
    for (int w = 0; w < 2 * Math::words; ++w)
      (w % 2 ? fragment.bottom : fragment.top)[w / 2] = halves[w / Math::words][w % Math::words];
    return fragment;
  }

  // N values of row `row + next` of the slice, from `column` on, with zeros outside the source. The loads are as
  // wide as the source's rows are aligned.
  template <int N>
  static FASTPOSE_MATH Pack<W, N> read(const W* source, int first_unit, int row, int next, int column) {
    constexpr int sliced = Config::backward ? depth : height, whole = Config::backward ? height : depth;
    constexpr int aligned = Columns & -Columns, width = aligned < N ? aligned : N;
    const int gate = row / Config::units, unit = first_unit + row % Config::units + next;
    const bool inside =
        (sliced == Gates * Config::units || gate < Gates) && (Config::team * Config::units == Rows || unit < Rows);
    Pack<W, N> values;
#pragma unroll
    for (int i = 0; i < N; i += width) {
      Pack<W, width> piece = {};
      if (inside && (whole == Columns || column + i < Columns))
        piece = load_pack<width>(source + (gate * Rows + unit) * Columns + column + i);
#pragma unroll
      for (int j = 0; j < width; ++j) values[i + j] = piece[j];
    }
    return values;
  }

  FASTPOSE_MATH void load(const W* weights, int first_unit) {
    const unsigned zero = pin(threadIdx.x) - threadIdx.x;
    // The assembler would start every load before it narrows any, and spill to make room for them. So a fragment's
    // address is made to depend on the fourth fragment before it.
    unsigned delay[4] = {};
#pragma unroll
    for (int i = 0; i < fragments; ++i) {
      const int row = first_row() + i % tiles * 16, column = first_column() + i / tiles * Math::chunk;
      const W* source = weights + delay[i % 4];
      Pack<W, Math::per_lane> top, bottom;
      if constexpr (Config::backward) {
#pragma unroll
        for (int k = 0; k < Math::per_lane; ++k) {
          const auto pair = read<2>(source, first_unit, column, k, row);
          top[k] = pair[0], bottom[k] = pair[1];
        }
      } else {
        top = read<Math::per_lane>(source, first_unit, row, 0, column);
        bottom = read<Math::per_lane>(source, first_unit, row, 1, column);
      }
      Fragment fragment = {Math::encode(top.value), Math::encode(bottom.value)};
      // Words that come straight from a wide load would stay in its registers, and be reordered at every step.
      if constexpr (Math::tensor_cores && sizeof(W) == 2) {
#pragma unroll
        for (int w = 0; w < Math::words; ++w) fragment.top[w] ^= zero, fragment.bottom[w] ^= zero;
      }
      put(i, fragment);
      if constexpr (sizeof(W) > sizeof(Operand)) {
        unsigned bits = 0;
#pragma unroll
        for (int w = 0; w < Math::words; ++w) bits |= fragment.top[w] | fragment.bottom[w];
        delay[i % 4] = bits & zero;
      }
    }
  }

  static FASTPOSE_MATH Operand* vectors() { return shared_at<Operand>(Tiling::operand_at); }

  static FASTPOSE_MATH Real* sums(int split, int n) {
    return shared_at<Real>(Config::sums_at) + (split * Config::capacity + n) * sum_stride;
  }

  // N results, from their place in the first split's sums, once multiply() and a barrier have passed.
  template <int N>
  static FASTPOSE_MATH Pack<Real, N> total(const Real* first) {
    auto total = load_pack<N>(first);
#pragma unroll
    for (int split = 1; split < splits; ++split) {
      const auto term = load_pack<N>(first + split * Config::capacity * sum_stride);
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] += term[i];
    }
    return total;
  }

  // Multiplies the matrix with each of the vectors that start `offset` after vectors().
  FASTPOSE_MATH void multiply(int offset) const {
    int n = 0;
#pragma unroll 1
    do {
      const auto vector = reinterpret_cast<const Quarter*>(first_vector + offset + n * operand_stride);
#pragma unroll
      for (int tile = 0; tile < tiles; tile += group) {
        if constexpr (Math::tensor_cores) on_tensor_cores(vector, tile, n);
        else by_fma(vector, tile, n);
      }
    } while (Config::capacity > at_once && (n += at_once) < rows);
  }

  FASTPOSE_MATH void on_tensor_cores(const Quarter* vector, int first_tile, int n) const {
    // Four independent sums cover the latency of mma.
    constexpr int chains = group < 3 ? 4 / group : 1;
    float c[group][chains][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Quarter b = vector[4 * chunk];
#pragma unroll
      for (int j = 0; j < group; ++j) {
        if (first_tile + j >= tiles) continue;
        const Fragment a = get(chunk * tiles + first_tile + j);
#pragma unroll
        for (int half = 0; half < 2; ++half) Math::mma(c[j][(2 * chunk + half) % chains], a.top, a.bottom, b, half);
      }
    }
#pragma unroll
    for (int j = 0; j < group; ++j) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        Pack<float, 2> pair = {c[j][0][side], c[j][0][2 + side]};
#pragma unroll
        for (int chain = 1; chain < chains; ++chain) pair[0] += c[j][chain][side], pair[1] += c[j][chain][2 + side];
        keep(pair[0]), keep(pair[1]);
        if (first_tile + j < tiles && n + side < own_rows)
          store_pack(first_sum + (n + side) * sum_stride + (first_tile + j) * 16, pair);
      }
    }
  }

  FASTPOSE_MATH void by_fma(const Quarter* vector, int first_tile, int n) const {
    Real top[group] = {}, bottom[group] = {};
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Quarter b = vector[4 * chunk];
#pragma unroll
      for (int j = 0; j < group; ++j) {
        if (first_tile + j >= tiles) continue;
        const Fragment a = get(chunk * tiles + first_tile + j);
        Math::add_dot(top[j], a.top, b), Math::add_dot(bottom[j], a.bottom, b);
      }
    }
    // Even lanes collect the top row's four quarters, and odd lanes the bottom row's.
    const bool odd = threadIdx.x % 2;
#pragma unroll
    for (int j = 0; j < group; ++j) {
      if (first_tile + j >= tiles) continue;
      Real total = (odd ? bottom[j] : top[j]) + __shfl_xor_sync(whole_warp, odd ? top[j] : bottom[j], 1);
      total += __shfl_xor_sync(whole_warp, total, 2);
      if (lane_quarter() < 2) first_sum[n * sum_stride + (first_tile + j) * 16] = total;
    }
  }
};

}  // namespace fastpose::recurrent
