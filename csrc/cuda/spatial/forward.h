// The forward pass: `spectra`, then `messages`, then `redo_messages` for what float32 could not resolve.
#pragma once

#include "cuda/spatial/last_resort.h"

namespace fastpose::spatial {

// Members named after a part of the workspace are offsets in bytes (Forward in gpu_plan.py).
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
    const auto store = [&](Offset bin, Z z) { record[bin] = z; };
    const auto sums = task < args.priors ? block.prior_spectrum(args.weight, task, store)
                                         : block.map_spectrum(args.heatmaps, task - args.priors, store);
    float totals[] = {sums.squares, sums.mass};
    Block::reduce(totals, [](int, float a, float b) { return a + b; });
    Block::close(record, 1, {sqrtf(totals[0]) + 1e-16f, totals[1]});  // The addend covers squares that underflowed.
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
  float norm_error, peak_error, tolerance, least_share;
  double exact_error;  // of a float64 transform, per norm and tolerance
};

// A task sums one group of sources for one (sample, joint). Few samples would leave the card idle, so then there
// are several groups: each leaves a partial sum, and the last to arrive adds them in order.
template <class Config>
struct Task {
  using S = typename Config::Storage;
  static constexpr int pixels = Layout<Config>::pixels, wide = 16 / sizeof(S);
  // Sums over the sources that decide on a redo. They follow a partial sum's pixels.
  using Verdict = Pack<S, wide>;
  static constexpr int verdict_at = ceil_div(pixels, wide) * wide;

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

  // A transform's barriers come between this and the first addition.
  FASTPOSE_MATH void clear() const {
    constexpr int count = pixels % wide == 0 ? wide : 1;
#pragma unroll 1
    for (int i = threadIdx.x * count; i < pixels; i += Config::threads * count) store_pack(total + i, Pack<S, count>{});
  }

  // Whether this block has completed the map. If so, thread 0's verdict has become that of all the groups.
  FASTPOSE_MATH bool finish(Verdict& verdict) const {
    if (args.groups == 1) return true;
    if (threadIdx.x == 0) store_pack(total + verdict_at, verdict);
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

    // Thread 0 starts at the end, where the verdicts are.
    constexpr int batch = 8;
#pragma unroll 1
    for (int first = verdict_at - int(threadIdx.x) * wide; first >= 0; first -= Config::threads * wide) {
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
      if (first == verdict_at) {
        verdict = sum;
      } else if constexpr (pixels % wide == 0) {
        store_pack(out + first, sum);
      } else {
#pragma unroll
        for (int i = 0; i < wide; ++i)
          if (first + i < pixels) out[first + i] = sum[i];
      }
    }
    return true;
  }
};

// Multiply, inverse transform, bias, log and sum. Two things send a (sample, joint) to the redo:
//  - Its error bound. A source adds its round-off over its least message, which is no less than its share at any
//    pixel. Round-off follows the convolution's peak, which may lie off the map; the sum of the bins bounds it.
//  - All that its sources send above eps falling off the map. Its true gradients are then below their round-off.
template <class Config>
__device__ void messages(const MessageArguments<Config>& args) {
  using Block = Pairs<Config>;
  using Z = typename Block::Z;
  const Block block(args);
  for (int index = blockIdx.x; index < args.samples * args.joints * args.groups; index += gridDim.x) {
    const Task<Config> task(args, index);
    task.clear();
    float error = 0, sent = 0, heard = 0;
#pragma unroll 1
    for (int source = task.first_source; source < task.end_source; ++source) {
      const int pair = task.joint * args.sources + source;
      const Bin<float>* prior = reinterpret_cast<const Bin<float>*>(args.prior_spectra) + pair * Block::record;
      const Bin<float>* map =
          Block::records(args, args.map_spectra) + (task.sample * args.sources + source) * Block::record;
      const float background = block.terms.background(args.bias[pair]);
      const Z map_size = read(map[Block::norm]), prior_size = read(prior[Block::norm]);
      const float norms = map_size.re * prior_size.re;
      float figures[] = {3e38f, 0, 0}, &least = figures[0], &most = figures[1], &peak = figures[2];
      const auto product = [&](Offset bin) {
        const Z z = read(map[bin]) * read(prior[bin]);
        return peak += fabsf(z.re) + fabsf(z.im), z;
      };
      block.add_logs(product, background, task.total, least, most);
      Block::reduce(figures, [](int i, float a, float b) {
        return i == 0 ? fminf(a, b) : i == 1 ? fmaxf(a, b) : a + b;
      });
      const float round_off = fminf(args.norm_error * norms, args.peak_error * peak);
      // Norms that are NaN or near overflow leave nothing to trust.
      error += norms < 1e30f ? round_off * reciprocal(fmaxf(least, 0) + background) : 1;
      sent += map_size.im > 0;
      heard += map_size.im > 0 && most - block.terms.eps * prior_size.im >= args.least_share * peak;
    }
    typename Task<Config>::Verdict verdict{error, sent, heard};
    if (task.finish(verdict) && threadIdx.x == 0)
      args.redone[task.map] = !(verdict[0] <= args.tolerance) || (verdict[1] > 0 && verdict[2] == 0);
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
    task.clear();
#pragma unroll 1
    for (int source = task.first_source; source < task.end_source; ++source) {
      const int pair = task.joint * args.sources + source;
      const int map = task.sample * args.sources + source;
      const auto load = [&](Offset bin) { return read(product[bin]); };
      const double map_squares =
          block.map_spectrum(args.heatmaps, map, [&](Offset bin, Z z) { product[bin] = z; }).squares;
      const double prior_squares =
          block.prior_spectrum(args.weight, pair, [&](Offset bin, Z z) { product[bin] = z * load(bin); }).squares;
      const PlainSums<Config> sums(block, args, map, pair);
      double least = 0, most = 0;
      if (sums.needed(load, map_squares, prior_squares)) sums.add_logs(task.total);
      else block.add_logs(load, sums.background, task.total, least, most);
    }
    typename Task<Config>::Verdict unused{};
    task.finish(unused);
  }
}

}  // namespace fastpose::spatial
