// The forward pass: `spectra`, then `messages`, then `redo_messages` for what float32 could not resolve.
#pragma once

#include "cuda/spatial/pairs.h"

namespace fastpose::spatial {

// Members named after a part of the workspace are offsets in bytes (Workspace in gpu_plan.py).
struct SpectraArguments {
  const float *heatmaps, *weight;
  unsigned char* workspace;
  long long scratch, arrivals;
  int priors, maps, counters;
  double beta, eps, least_bias;
};

// Fills the workspace's first records with the priors' spectra and then the maps', and zeroes the counters.
template <class Config>
__device__ void spectra(const SpectraArguments& args) {
  using Block = Pairs<Config>;
  using Z = typename Block::Z;
  int* arrivals = reinterpret_cast<int*>(args.workspace + args.arrivals);
  for (int i = blockIdx.x * Config::threads + threadIdx.x; i < args.counters; i += gridDim.x * Config::threads)
    arrivals[i] = 0;

  const Block block(args);
  for (int task = blockIdx.x; task < args.priors + args.maps; task += gridDim.x) {
    Bin<float>* record = Block::records(args, 0) + task * Block::record;
    const auto store = [&](int bin, Z z) { record[bin] = z; };
    const float squares = Block::sum(task < args.priors ? block.prior_spectrum(args.weight, task, store)
                                                        : block.map_spectrum(args.heatmaps, task - args.priors, store));
    Block::close(record, 1, sqrtf(squares) + 1e-16f);  // The addend stands for squares that underflowed.
  }
}

template <class Config>
struct MessageArguments {
  const typename Config::Storage *heatmaps, *weight, *bias;
  const unsigned char* prior_spectra;
  typename Config::Storage* out;
  unsigned char *redone, *workspace;
  long long scratch, arrivals, map_spectra, partials;
  int samples, joints, sources, groups;
  double beta, eps, least_bias;
  float norm_error, peak_error, tolerance;
};

// A task sums one group of sources for one (sample, joint). Few samples would leave the card idle, so then there
// are several groups: each leaves a partial sum and its error bound, and the last to arrive adds them in order.
template <class Config>
struct Task {
  using S = typename Config::Storage;
  static constexpr int pixels = Layout<Config>::pixels;

  const MessageArguments<Config>& args;
  int map, sample, joint, first_source, end_source;
  S *out, *total;

  FASTPOSE_MATH Task(const MessageArguments<Config>& args, int index)
      : args(args), map(index / args.groups), sample(map / args.joints), joint(map % args.joints) {
    const int group = index % args.groups, each = args.sources / args.groups, extra = args.sources % args.groups;
    first_source = group * each + min(group, extra), end_source = first_source + each + (group < extra);
    out = args.out + 1LL * map * pixels;
    total = args.groups == 1 ? out : partial(group);
  }

  FASTPOSE_MATH S* partial(int group) const {
    return reinterpret_cast<S*>(args.workspace + args.partials) + (1LL * map * args.groups + group) * Config::partial;
  }

  // Whether this block has completed the map. If so, thread 0's `error` has become that of all the groups.
  FASTPOSE_MATH bool finish(S& error) const {
    if (args.groups == 1) return true;
    if (threadIdx.x == 0) total[pixels] = error;
    __threadfence();
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      int* arrivals = reinterpret_cast<int*>(args.workspace + args.arrivals) + map;
      last = atomicAdd(arrivals, 1) == args.groups - 1;
      if (last) *arrivals = 0;  // for the redo
      __threadfence();
    }
    if (!__syncthreads_or(last)) return false;

    // Thread 0 starts at the end, where the errors are.
    constexpr int wide = 16 / sizeof(S), batch = 8;
#pragma unroll 1
    for (int first = (pixels / wide - int(threadIdx.x)) * wide; first >= 0; first -= Config::threads * wide) {
      Pack<S, wide> sum = {};
#pragma unroll 1
      for (int group = 0; group < args.groups; group += batch) {
        const S* from = partial(group) + first;
        Pack<S, wide> parts[batch] = {};
#pragma unroll
        for (int i = 0; i < batch; ++i)
          if (group + i < args.groups) parts[i] = load_pack<wide>(from + 1LL * i * Config::partial);
#pragma unroll
        for (int i = 0; i < batch * wide; ++i) sum[i % wide] += parts[i / wide][i % wide];
      }
      if (first + wide > pixels) error = sum[pixels % wide];
      if (pixels % wide == 0 && first < pixels) store_pack(out + first, sum);
      if constexpr (pixels % wide != 0)
#pragma unroll
        for (int i = 0; i < wide; ++i)
          if (first + i < pixels) out[first + i] = sum[i];
    }
    return true;
  }
};

// Multiply, inverse transform, bias, log and sum. A source's share of the error bound is its round-off over its
// least message, which is no less than the share at any one pixel and needs no second plane of sums.
template <class Config>
__device__ void messages(const MessageArguments<Config>& args) {
  using Block = Pairs<Config>;
  using Z = typename Block::Z;
  const Block block(args);
  for (int index = blockIdx.x; index < args.samples * args.joints * args.groups; index += gridDim.x) {
    const Task<Config> task(args, index);
    float error = 0;
#pragma unroll 1
    for (int source = task.first_source; source < task.end_source; ++source) {
      const int pair = task.joint * args.sources + source;
      const Bin<float>* prior = reinterpret_cast<const Bin<float>*>(args.prior_spectra) + pair * Block::record;
      const Bin<float>* map = Block::records(args, args.map_spectra) + (task.sample * args.sources + source) * Block::record;
      const float background = block.terms.background(args.bias[pair]);
      const float norms = map[Block::norm].re * prior[Block::norm].re;
      const auto product = [&](int bin) { return read(map[bin]) * read(prior[bin]); };
      const Z range = Block::reduce(block.add_logs(product, background, task.total, source == task.first_source),
                                    [](Z a, Z b) { return Z{fminf(a.re, b.re), fmaxf(a.im, b.im)}; });
      const float round_off = fminf(args.norm_error * norms, args.peak_error * range.im);
      // Norms that are NaN or near overflow leave nothing to trust.
      error += norms < 1e30f ? round_off * reciprocal(fmaxf(range.re, 0) + background) : 1;
    }
    if (task.finish(error) && threadIdx.x == 0) args.redone[task.map] = !(error <= args.tolerance);
  }
}

// The flagged maps again, in float64 and from the raw tensors. Each pair gets both of its spectra afresh: storing
// them would cost every call a launch and twice the memory, though most calls flag nothing.
template <class Config>
__device__ void redo_messages(const MessageArguments<Config>& args) {
  using Block = Pairs<Config>;
  using Z = typename Block::Z;
  if (!Block::any(args.redone, args.samples * args.joints)) return;
  const Block block(args, 1);
  Bin<double>* product = Block::own(args, 1);
  for (int index = blockIdx.x; index < args.samples * args.joints * args.groups; index += gridDim.x) {
    const Task<Config> task(args, index);
    if (!args.redone[task.map]) continue;
#pragma unroll 1
    for (int source = task.first_source; source < task.end_source; ++source) {
      const int pair = task.joint * args.sources + source;
      block.map_spectrum(args.heatmaps, task.sample * args.sources + source, [&](int bin, Z z) { product[bin] = z; });
      block.prior_spectrum(args.weight, pair, [&](int bin, Z z) { product[bin] = z * read(product[bin]); });
      block.add_logs([&](int bin) { return read(product[bin]); }, block.terms.background(args.bias[pair]), task.total,
                     source == task.first_source);
    }
    typename Config::Storage error = 0;
    task.finish(error);
  }
}

}  // namespace fastpose::spatial
