// A small layer's matrix products: one launch before the forward scan, and one after the backward scan.
// `width` is G * H, and the other letters and tensors are those of layer.h.
#pragma once

#include "cuda/recurrent/gemm.h"

namespace fastpose::recurrent {

template <class Config>
struct ProjectionArguments {
  using T = typename Config::T;
  using W = typename Config::W;
  int rows, inputs, width;
  const T* x;
  const W *ih, *ih_reverse;
  T* projected;
};

// Block (tile, direction).
template <class Config>
__device__ void project(const ProjectionArguments<Config>& args) {
  const auto ih = blockIdx.y ? args.ih_reverse : args.ih;
  const Factor<typename Config::T, false> left{args.x, args.x, args.inputs, args.rows};
  const Factor<typename Config::W, false> right{ih, ih, args.inputs, args.width};
  multiply_tile<Config>(args.projected + blockIdx.y * args.width, gridDim.y * args.width, left, right, args.inputs, 1,
                        blockIdx.x);
}

// A null result is skipped, and takes no blocks.
template <class Config>
struct GradientArguments {
  using T = typename Config::T;
  using W = typename Config::W;
  using Real = RealOf<Config>;
  int rows, inputs, hidden, outputs, width, directions, saved_width;
  const T *x, *saved, *dprojected, *drecurrent, *doutput;
  const W *ih, *ih_reverse;
  const Real* partial_sums;
  int partial_rows, partial_width;
  T* dx;
  W *dih, *dhh, *dbias_ih, *dbias_hh, *dhr, *dch;
  W *dih_reverse, *dhh_reverse, *dbias_ih_reverse, *dbias_hh_reverse, *dhr_reverse, *dch_reverse;
};

// Adds up 32 columns of partial_sums, which backward.h lays out, and hands each to its gradient.
template <class Config>
FASTPOSE_MATH void finish_sums(const GradientArguments<Config>& args, int block) {
  using W = typename Config::W;
  using Real = RealOf<Config>;
  constexpr int warps = Config::threads / 32;
  const int stride = args.directions * args.partial_width, at = block * 32 + threadIdx.x % 32;
  Real total = 0;
  if (at < stride) {
#pragma unroll 8
    for (int row = threadIdx.x / 32; row < args.partial_rows; row += warps)
      total += args.partial_sums[static_cast<long long>(row) * stride + at];
  }
  Real* totals = shared_memory<Real>();
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= 32 || at >= stride) return;
#pragma unroll
  for (int warp = 1; warp < warps; ++warp) total += totals[warp * 32 + threadIdx.x];

  const bool reverse = at >= args.partial_width;
  const int column = at - reverse * args.partial_width, hh_at = args.drecurrent == args.dprojected ? 0 : args.width;
  const auto deliver = [&](W* gradient, int start, int size) {
    if (gradient && column >= start && column < start + size) gradient[column - start] = W(total);
  };
  deliver(reverse ? args.dbias_ih_reverse : args.dbias_ih, 0, args.width);
  deliver(reverse ? args.dbias_hh_reverse : args.dbias_hh, hh_at, args.width);
  deliver(reverse ? args.dch_reverse : args.dch, hh_at + args.width, 3 * args.hidden);
}

// The blocks go to dx, then to each direction's dih, dhh and dhr, and the rest to the sums.
template <class Config>
__device__ void gradients(const GradientArguments<Config>& args) {
  using T = typename Config::T;
  using W = typename Config::W;
  const int directions = args.directions;
  int block = blockIdx.x;
  const int dx_tiles = args.dx ? count_tiles<Config>(args.rows, args.inputs) : 0;
  if (block < dx_tiles) {
    const Factor<T, false> left{args.dprojected, args.dprojected + args.width, directions * args.width,
                                        args.rows};
    const Factor<W, true> right{args.ih, args.ih_reverse, args.inputs, args.inputs};
    return multiply_tile<Config>(args.dx, args.inputs, left, right, args.width, directions, block);
  }
  block -= dx_tiles;

  // Each is the transpose of a gradient, (rows, D, height), times a part of x or of `saved`.
  W* out = nullptr;
  Factor<T, true> left, right;
  const auto claim = [&](W* forward, W* reverse, const T* gradient, int height, const T* input, int input_width,
                         bool per_direction, int columns) {
    if (out || !forward) return;
    const int tiles = count_tiles<Config>(height, columns);
    if (block < directions * tiles) {
      const bool second = block >= tiles;
      out = second ? reverse : forward, block -= second * tiles;
      gradient += second * height, input += second * per_direction * input_width;
      left = {gradient, gradient, directions * height, height};
      right = {input, input, (per_direction ? directions : 1) * input_width, columns};
    } else {
      block -= directions * tiles;
    }
  };
  const T* saved_h = args.saved + args.saved_width - args.outputs;
  claim(args.dih, args.dih_reverse, args.dprojected, args.width, args.x, args.inputs, false, args.inputs);
  claim(args.dhh, args.dhh_reverse, args.drecurrent, args.width, saved_h, args.saved_width, true, args.outputs);
  claim(args.dhr, args.dhr_reverse, args.doutput, args.outputs, saved_h - args.hidden, args.saved_width, true,
        args.hidden);
  if (out) multiply_tile<Config>(out, right.extent, left, right, args.rows, 1, block);
  else finish_sums(args, block);
}

}  // namespace fastpose::recurrent
