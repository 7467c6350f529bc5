// One square tile of a matrix product, for products so small that launches cost more than arithmetic. Its
// operands may differ in type, so float32 weights need no converted copy under autocast.
//
// Each warp makes 32 x 32 results. The warps beyond those that the tile needs split the summed axis.
#pragma once

#include "cuda/recurrent/arithmetic.h"

namespace fastpose::recurrent {

// A factor with `extent` rows (of the left one) or columns (of the right one). Memory runs along the summed axis,
// or if Across, along the other. The sum may go on from the first matrix into a second.
template <class Stored, bool Across>
struct Factor {
  const Stored *first, *second;
  int stride, extent;
};

// Brings a tile's part of a factor through the stages in shared memory to the warps.
template <class Config, class Stored, bool Across>
struct Feed {
  using Math = Arithmetic<Config>;
  static constexpr int side = Config::side, per_lane = Math::per_lane, wide = 16 / sizeof(Stored);
  static constexpr int splits = Config::threads / 32 / (side / 32) / (side / 32), depth = splits * Math::chunk;
  static constexpr int rows = Across ? depth : side, columns = Across ? side : depth;
  // Either padding sends the lanes that load together to different banks.
  static constexpr int padding = (Across ? 32 : per_lane * sizeof(Stored) == 16 ? 64 : 16) / sizeof(Stored);
  static FASTPOSE_MATH constexpr int start(int row) {
    return row * columns + (Across ? row / per_lane : row) * padding;
  }
  static constexpr int stage_bytes = (rows * columns + (Across ? rows / per_lane : rows) * padding) * sizeof(Stored);

  const Factor<Stored, Across> factor;
  int aligned;
  // This thread's first piece of a stage, how much of the matrix lies beyond that, and its first operand.
  const Stored* from;
  char* to;
  int rows_left, columns_left;
  const char* operands;

  FASTPOSE_MATH Feed(Factor<Stored, Across> factor, int length, int origin, char* stage, int warp_origin, int split)
      : factor(factor) {
    using Address = unsigned long long;
    const Address starts = reinterpret_cast<Address>(factor.first) | reinterpret_cast<Address>(factor.second);
    aligned = pin(int(starts % 16 == 0 && (factor.stride | (Across ? factor.extent : length)) % wide == 0));
    const int pieces = aligned ? columns / wide : columns;
    const int row = threadIdx.x / pieces, column = threadIdx.x % pieces * (aligned ? wide : 1);
    const int top = row + (Across ? 0 : origin), edge = column + (Across ? origin : 0);
    from = pin_global(factor.first + static_cast<long long>(top) * factor.stride + edge);
    to = pin_shared(stage + (start(row) + column) * sizeof(Stored));
    rows_left = pin((Across ? length : factor.extent) - top);
    columns_left = pin((Across ? factor.extent : length) - edge);
    const int own = Math::tensor_cores ? offset(position(0, lane_row()), lane_quarter() * per_lane) : 0;
    operands = pin_shared(stage + (offset(warp_origin, split * Math::chunk) + own) * sizeof(Stored));
  }

  static FASTPOSE_MATH constexpr int offset(int position, int k) {
    return Across ? start(k) + position : start(position) + k;
  }

  FASTPOSE_MATH void advance(int turns) {
    from += turns * depth * (Across ? static_cast<long long>(factor.stride) : 1);
    (Across ? rows_left : columns_left) -= turns * depth;
  }

  FASTPOSE_MATH void go_to_second(int turns_taken) { advance(-turns_taken), from += factor.second - factor.first; }

  // Starts copying the next stage, with zeros beyond the matrix.
  FASTPOSE_MATH void copy(int stage_offset) {
    if (aligned) copy_pieces<wide>(stage_offset);
    else copy_pieces<1>(stage_offset);
    advance(1);
  }

  template <int Width>
  FASTPOSE_MATH void copy_pieces(int stage_offset) const {
    constexpr int at_once = Config::threads * Width / columns;
    static_assert(at_once > 0 && rows % at_once == 0);
#pragma unroll
    for (int i = 0; i < rows; i += at_once) {
      const Stored* source = from + static_cast<long long>(i) * factor.stride;
      Stored* target = reinterpret_cast<Stored*>(to + stage_offset) + start(i);
      const bool live = i < rows_left && columns_left > 0;
      if constexpr (Width * sizeof(Stored) >= 4) copy_async<Width * sizeof(Stored)>(target, source, live);
      else *target = live ? *source : Stored{};
    }
  }

  // A warp's 32 rows or columns are four sets of eight, dealt so that each lane's loads are wide.
  static FASTPOSE_MATH constexpr int position(int set, int member) {
    return Across ? 4 * member + set : 8 * set + member;
  }

  // One quarter of the warp's chunk, for the given member of each set. On tensor cores a lane only ever takes
  // its own, so both numbers count from there.
  FASTPOSE_MATH void load(typename Math::Quarter (&sets)[4], int stage_offset, int member, int quarter) const {
    const auto own = reinterpret_cast<const Stored*>(operands + stage_offset) +
                     offset(position(0, member), quarter * per_lane);
    Pack<Stored, per_lane> values[4];
    if constexpr (Across) {
#pragma unroll
      for (int i = 0; i < per_lane; ++i) {
        const auto four = load_pack<4>(own + i * columns);
#pragma unroll
        for (int set = 0; set < 4; ++set) values[set][i] = four[set];
      }
    }
#pragma unroll
    for (int set = 0; set < 4; ++set) {
      if (!Across) values[set] = load_pack<per_lane>(own + start(position(set, 0)));
      sets[set] = Math::encode(values[set].value);
    }
  }
};

template <class Config>
FASTPOSE_MATH int count_tiles(int rows, int columns) {
  return ceil_div(rows, Config::side) * ceil_div(columns, Config::side);
}

// sums[a's set][b's set][side] is for a's member lane_row() and b's member 2 * lane_quarter() + side, as in mma.
template <class Config, class Left, class Right, class Real>
FASTPOSE_MATH void multiply_chunk(Real (&sums)[4][4][2], const Left& left, const Right& right, int stage) {
  using Math = Arithmetic<Config>;
  typename Math::Quarter a[4], b[4];
  if constexpr (Math::tensor_cores) {
    left.load(a, stage, 0, 0), right.load(b, stage, 0, 0);
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const int j = n % 4, i = n / 4 % 2 * 2;
      float c[4] = {sums[i][j][0], sums[i][j][1], sums[i + 1][j][0], sums[i + 1][j][1]};
      Math::mma(c, a[i], a[i + 1], b[j], n / 8);
      sums[i][j][0] = c[0], sums[i][j][1] = c[1], sums[i + 1][j][0] = c[2], sums[i + 1][j][1] = c[3];
    }
  } else {
#pragma unroll 1
    for (int quarter = 0; quarter < 4; ++quarter) {
      left.load(a, stage, lane_row(), quarter);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        right.load(b, stage, 2 * lane_quarter() + side, quarter);
#pragma unroll
        for (int n = 0; n < 16; ++n) Math::add_dot(sums[n / 4][n % 4][side], a[n / 4], b[n % 4]);
      }
    }
  }
}

// Tile number `tile` of out = the sum, over `segments` stretches of `length`, of left times right.
template <class Config, class Out, class A, bool AcrossA, class B, bool AcrossB>
FASTPOSE_MATH void multiply_tile(Out* out, int out_stride, Factor<A, AcrossA> a, Factor<B, AcrossB> b, int length,
                                 int segments, int tile) {
  using Left = Feed<Config, A, AcrossA>;
  using Right = Feed<Config, B, AcrossB>;
  using Real = RealOf<Config>;
  constexpr int side = Config::side, warps_along = side / 32, stage_bytes = Left::stage_bytes + Right::stage_bytes;
  constexpr int stages = Config::shared_bytes / stage_bytes < 4 ? Config::shared_bytes / stage_bytes : 4;
  static_assert(stages >= 2 && side * (side + 1) * sizeof(Real) <= Config::shared_bytes);

  const int across = ceil_div(b.extent, side), top = tile / across * side, edge = tile % across * side;
  const int warp = threadIdx.x / 32, split = warp / warps_along / warps_along;
  const int row = warp % warps_along * 32, column = warp / warps_along % warps_along * 32;
  const int per_segment = ceil_div(length, Left::depth), turns = per_segment * segments;
  char* shared = shared_memory<char>();
  Left left(a, length, top, shared, row, split);
  Right right(b, length, edge, shared + Left::stage_bytes, column, split);
  const int works = pin(int(top + row < a.extent && edge + column < b.extent));

  Real sums[4][4][2] = {};
  // Each pass starts the copies for turn `ahead`, into the stage that the pass before has finished with.
#pragma unroll 1
  for (int ahead = 0, stage = 0; ahead < turns + stages - 1; ++ahead) {
    const bool filled = ahead >= stages - 1;
    if (filled) wait_for_copies<stages - 2>(), __syncthreads();
    if (ahead < turns) {
      if (segments > 1 && ahead == per_segment) left.go_to_second(ahead), right.go_to_second(ahead);
      left.copy(stage), right.copy(stage);
    }
    commit_copies();
    stage = stage == (stages - 1) * stage_bytes ? 0 : stage + stage_bytes;
    if (filled && works) multiply_chunk<Config>(sums, left, right, stage);
  }

  // The splits add up in a fixed order, so results repeat bit for bit.
  const auto results = reinterpret_cast<Real(*)[side + 1]>(shared);
#pragma unroll 1
  for (int adder = 0; adder < Left::splits; ++adder) {
    __syncthreads();
    if (split != adder) continue;
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int i = n / 8, j = n / 2 % 4;
      Real& result =
          results[row + Left::position(i, lane_row())][column + Right::position(j, 2 * lane_quarter() + n % 2)];
      result = sums[i][j][n % 2] + (adder ? result : 0);
    }
  }
  __syncthreads();
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < side * side; i += Config::threads) {
    const int m = top + i / side, n = edge + i % side;
    if (m < a.extent && n < b.extent)
      out[static_cast<long long>(m) * out_stride + n] = Out(results[i / side][i % side]);
  }
}

}  // namespace fastpose::recurrent
