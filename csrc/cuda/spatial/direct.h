// Small kernels, by plain sums in float32. Every term is positive, so nothing cancels and nothing is redone.
//
// A thread takes a strip of Config::strip pixels in one column, and holds in registers the patch of a source map
// that their messages read.
#pragma once

#include "cuda/spatial/pixels.h"

namespace fastpose::spatial {

struct DirectArguments {
  const float *heatmaps, *weight, *bias;
  int samples, joints, sources, slices;
  double beta, eps, least_bias;
  const float* dout;
  float *dheatmaps, *dweight, *dbias, *patches, *partials, *out;
  unsigned char* redone;
};

template <class Config>
struct Strip : Layout<Config> {
  static constexpr int height = Config::height, width = Config::width, strip = Config::strip;
  static constexpr int tap_rows = Config::tap_rows, tap_columns = Config::tap_columns, taps = tap_rows * tap_columns;
  static constexpr int patch = (strip + tap_rows - 1) * tap_columns, per_map = ceil_div(height, strip) * width;
  // How far the patch reaches above and to the left of the strip.
  static constexpr int above = tap_rows - 1 - Config::centre_row, left = tap_columns - 1 - Config::centre_column;
  // A pair's taps and then its background, padded to a power of two. Shared memory holds `staged` pairs.
  static constexpr int slots = Config::slots, staged = Config::shared_bytes / (4 * slots);
  static_assert(taps < slots && slots <= 32);

  int sample, y, x;
  bool live;

  FASTPOSE_MATH Strip(const DirectArguments& args, long long index)
      : sample(index / per_map), y(index % per_map / width * strip), x(index % width), live(sample < args.samples) {}

  // Where the tap meets the patch for pixel `row` of the strip.
  static FASTPOSE_MATH constexpr int meets(int row, int tap) { return row * tap_columns + taps - 1 - tap; }

  FASTPOSE_MATH bool has(int row) const { return live && y + row < height; }
  FASTPOSE_MATH long long at(int maps, int map) const {
    return (1LL * sample * maps + map) * this->pixels + y * width + x;
  }

  FASTPOSE_MATH void load(const DirectArguments& args, const Terms<float>& terms, int source, float* values) const {
    const float* from = args.heatmaps + at(args.sources, source);
#pragma unroll
    for (int i = 0; i < patch; ++i) {
      const int dy = i / tap_columns - above, dx = i % tap_columns - left;
      const bool inside = live && unsigned(y + dy) < height && unsigned(x + dx) < width;
      const float heatmap = inside ? from[dy * width + dx] : 0;
      values[i] = at_least(heatmap, inside ? terms.eps : 0);
    }
  }

  static FASTPOSE_MATH int weight_index(int tap) {
    return Strip::first_tap + tap / tap_columns * Config::kernel_columns + tap % tap_columns;
  }

  // The block puts the terms of `pair(0)` to `pair(count - 1)` in shared memory.
  template <class Pair>
  static FASTPOSE_MATH void stage(const DirectArguments& args, const Terms<float>& terms, int count, Pair pair) {
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < count * slots; i += Config::threads) {
      const int slot = i % slots, index = pair(i / slots);
      const float raw =
          __ldg(slot < taps ? args.weight + index * Strip::weights + weight_index(slot) : args.bias + index);
      shared_memory<float>()[i] = at_least(terms.prior(raw), slot < taps ? 0 : terms.least_bias);
    }
    __syncthreads();
  }

  static FASTPOSE_MATH Pack<float, slots> staged_pair(int index) {
    return load_pack<slots>(shared_memory<float>() + index * slots);
  }

  // Message plus background.
  static FASTPOSE_MATH float message(const Pack<float, slots>& pair, const float* values, int row) {
    float sum = pair[taps];
#pragma unroll
    for (int tap = 0; tap < taps; ++tap) sum += pair[tap] * values[meets(row, tap)];
    return sum;
  }
};

// A block serves Config::block_joints joints, which share each patch.
template <class Config>
__device__ void direct_messages(const DirectArguments& args) {
  using Pixels = Strip<Config>;
  constexpr int joints = Config::block_joints, sources = Pixels::staged / joints;
  const Terms<float> terms(args);
  const int teams = ceil_div(args.joints, joints), first_joint = blockIdx.x % teams * joints;
  const Pixels pixels(args, 1LL * (blockIdx.x / teams) * Config::threads + threadIdx.x);
  float totals[joints][Pixels::strip] = {};
  for (int first = 0; first < args.sources; first += sources) {
    const int count = min(sources, args.sources - first);
    Pixels::stage(args, terms, count * joints, [&](int i) {
      return min(first_joint + i % joints, args.joints - 1) * args.sources + first + i / joints;
    });
#pragma unroll 1
    for (int source = 0; source < count; ++source) {
      float values[Pixels::patch];
      pixels.load(args, terms, first + source, values);
#pragma unroll
      for (int joint = 0; joint < joints; ++joint) {
        const auto pair = Pixels::staged_pair(source * joints + joint);
#pragma unroll
        for (int row = 0; row < Pixels::strip; ++row)
          totals[joint][row] += logarithm(Pixels::message(pair, values, row), 0.f);
      }
    }
  }
#pragma unroll
  for (int joint = 0; joint < joints; ++joint) {
    if (first_joint + joint >= args.joints) break;
    float* out = args.out + pixels.at(args.joints, first_joint + joint);
#pragma unroll
    for (int row = 0; row < Pixels::strip; ++row)
      if (pixels.has(row)) out[row * Config::width] = totals[joint][row];
    if (pixels.live && pixels.y + pixels.x == 0) args.redone[pixels.sample * args.joints + first_joint + joint] = 0;
  }
}

// Lane l gets the warp's sum of values[l % Count], in about Count shuffles.
template <int Count, int Step = Count / 2>
FASTPOSE_MATH float sum_across_warp(float* values) {
  if constexpr (Step > 0) {
    const bool upper = threadIdx.x & Step;
#pragma unroll
    for (int i = 0; i < Step; ++i) {
      const float low = values[i], high = values[i + Step];
      values[i] = (upper ? high : low) + __shfl_xor_sync(whole_warp, upper ? low : high, Step);
    }
    return sum_across_warp<Count, Step / 2>(values);
  } else {
#pragma unroll
    for (int bit = Count; bit < 32; bit *= 2) values[0] += __shfl_xor_sync(whole_warp, values[0], bit);
    return values[0];
  }
}

// A block takes one source and a slice of the strips. Each thread leaves its patch's gradient in `patches`
// (source, patch, strip), and each warp its sums for the taps in `partials` (source, slice, warp, joint, slot).
template <class Config>
__device__ void direct_adjoints(const DirectArguments& args) {
  using Pixels = Strip<Config>;
  constexpr int slots = Pixels::slots;
  const Terms<float> terms(args);
  const int source = blockIdx.x / args.slices, lane = threadIdx.x % 32;
  const long long strips = 1LL * args.samples * Pixels::per_map,
                  start = 1LL * (blockIdx.x % args.slices) * Config::threads;
  float* partials =
      args.partials + (1LL * blockIdx.x * (Config::threads / 32) + threadIdx.x / 32) * args.joints * slots;
  for (long long first = start; first < strips; first += args.slices * Config::threads) {
    const Pixels pixels(args, first + threadIdx.x);
    float values[Pixels::patch], dvalues[Pixels::patch] = {}, next[Pixels::strip];
    pixels.load(args, terms, source, values);
    const auto fetch = [&](int joint) {
      const float* dout = args.dout + pixels.at(args.joints, joint);
#pragma unroll
      for (int row = 0; row < Pixels::strip; ++row)
        next[row] = pixels.has(row) && joint < args.joints ? __ldg(dout + row * Config::width) : 0;
    };
    fetch(0);
#pragma unroll 1
    for (int joint = 0; joint < args.joints; ++joint) {
      if (joint % Pixels::staged == 0 && (first == start || args.joints > Pixels::staged))
        Pixels::stage(args, terms, min(Pixels::staged, args.joints - joint),
                      [&](int i) { return (joint + i) * args.sources + source; });
      const auto pair = Pixels::staged_pair(joint % Pixels::staged);
      float slopes[Pixels::strip], dpair[slots] = {};
#pragma unroll
      for (int row = 0; row < Pixels::strip; ++row) slopes[row] = next[row];
      fetch(joint + 1);
#pragma unroll
      for (int row = 0; row < Pixels::strip; ++row) {
        const float slope = slopes[row] * reciprocal(Pixels::message(pair, values, row));
        dpair[Pixels::taps] += slope;
#pragma unroll
        for (int tap = 0; tap < Pixels::taps; ++tap) {
          dpair[tap] += slope * values[Pixels::meets(row, tap)];
          dvalues[Pixels::meets(row, tap)] += slope * pair[tap];
        }
      }
      // Only this lane touches the place, so the order of the additions is fixed.
      const float sum = sum_across_warp<slots>(dpair);
      float* place = partials + joint * slots + lane;
      if (lane < slots && first == start) *place = sum;
      else if (lane < slots) add_to(place, sum);
    }
    if (args.dheatmaps && pixels.live) {
      float* to = args.patches + source * strips * Pixels::patch + first + threadIdx.x;
#pragma unroll
      for (int i = 0; i < Pixels::patch; ++i) to[i * strips] = dvalues[i];
    }
  }
}

// The first blocks each add up a pair's partial sums. In the rest, a thread gathers one pixel from the patches.
template <class Config>
__device__ void direct_gradients(const DirectArguments& args) {
  using Pixels = Strip<Config>;
  constexpr int slots = Pixels::slots;
  const Terms<float> terms(args);
  const int pairs = args.joints * args.sources;
  if (const int pair = blockIdx.x; pair < pairs) {
    const int warps = args.slices * (Config::threads / 32), slot = threadIdx.x % slots;
    const float* partials =
        args.partials + (1LL * (pair % args.sources) * warps * args.joints + pair / args.sources) * slots;
    float sum = 0;
#pragma unroll 8
    for (int warp = threadIdx.x / slots; warp < warps; warp += Config::threads / slots)
      sum += __ldg(partials + 1LL * warp * args.joints * slots + slot);
    shared_memory<float>()[threadIdx.x] = sum;
    __syncthreads();
    if (args.dweight) Pixels::clear_margins(args.dweight + pair * Pixels::weights);
    if (threadIdx.x > Pixels::taps) return;
    for (int i = slots; i < Config::threads; i += slots) sum += shared_memory<float>()[i + slot];
    const long long index = pair * Pixels::weights + Pixels::weight_index(slot);
    if (slot < Pixels::taps && args.dweight) args.dweight[index] = sum * terms.prior_slope(args.weight[index]);
    if (slot == Pixels::taps && args.dbias) args.dbias[pair] = sum * terms.background_slope(args.bias[pair]);
    return;
  }
  const long long index = 1LL * (blockIdx.x - pairs) * Config::threads + threadIdx.x;
  if (index >= Pixels::pixels * args.samples * args.sources) return;
  const int map = index / Pixels::pixels, y = index % Pixels::pixels / Config::width, x = index % Config::width;
  const long long strips = 1LL * args.samples * Pixels::per_map;
  const float* patches =
      args.patches + map % args.sources * strips * Pixels::patch + 1LL * (map / args.sources) * Pixels::per_map;
  constexpr int patch_rows = Pixels::patch / Pixels::tap_columns;
  float sum = 0;
#pragma unroll
  for (int step = 0; step < ceil_div(patch_rows, Pixels::strip); ++step) {
    const int strip = (y + Pixels::above) / Pixels::strip - step, row = y + Pixels::above - strip * Pixels::strip;
    if (row >= patch_rows || strip < 0 || strip * Pixels::strip >= Config::height) continue;
#pragma unroll
    for (int column = 0; column < Pixels::tap_columns; ++column) {
      const int owner = x + Pixels::left - column;
      if (unsigned(owner) < Config::width)
        sum += __ldg(patches + (row * Pixels::tap_columns + column) * strips + strip * Config::width + owner);
    }
  }
  args.dheatmaps[index] = terms.clamped(args.heatmaps[index]) ? 0 : sum;
}

}  // namespace fastpose::spatial
