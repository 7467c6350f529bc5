// The backward pass: `spectra`, then `adjoints` and Triton's contraction on a piece of the pairs at a time, then
// `gradients`. `redo_gradients` adds the share of the flagged (sample, joint)s, which the others leave out.
#pragma once

#include "cuda/spatial/last_resort.h"

namespace fastpose::spatial {

struct AdjointArguments {
  const float *bias, *dout;
  const unsigned char* redone;
  unsigned char* workspace;
  long long scratch, map_spectra, adjoint_spectra;
  int joints, sources, first_sample, piece_samples, first_source, piece_sources;
  double beta, eps, least_bias;
};

// Recomputes a piece's messages, and stores the spectra of their gradients as (sample, joint, source) records.
template <class Config>
__device__ void adjoints(const AdjointArguments& args) {
  using Block = Pairs<Config>;
  using Z = typename Block::Z;
  const Block block(args);
  for (int task = blockIdx.x; task < args.piece_samples * args.joints * args.piece_sources; task += gridDim.x) {
    const int source = args.first_source + task % args.piece_sources;
    const int output = args.first_sample * args.joints + task / args.piece_sources;
    const int sample = output / args.joints, pair = output % args.joints * args.sources + source;
    Bin<float>* record = Block::records(args, args.adjoint_spectra) + task * Block::record;
    if (args.redone[output]) {
#pragma unroll 1
      for (int i = threadIdx.x; i < Block::record; i += Config::threads) record[i] = Z{};
      continue;
    }
    const Bin<float>* prior = Block::records(args, 0) + pair * Block::record;
    const Bin<float>* map = Block::records(args, args.map_spectra) + (sample * args.sources + source) * Block::record;
    const float total = Block::sum(block.pull_back(
        [&](Offset bin) { return read(map[bin]) * read(prior[bin]); }, block.terms.background(args.bias[pair]),
        args.dout + output * Block::pixels, [&](Offset bin, Z z) { record[bin] = z; }));
    Block::close(record, total, {});
  }
}

template <class Config>
struct GradientArguments {
  const typename Config::Storage *heatmaps, *weight, *bias, *dout;
  typename Config::Storage *dheatmaps, *dweight, *dbias;
  const unsigned char* redone;
  unsigned char* workspace;
  long long scratch, gradient_spectra;
  int samples, joints, sources;
  double beta, eps, least_bias;
  double exact_error = 0;  // as in MessageArguments, and only for the redo
};

// Both kernels below have a task per pair and then one per map, of which these are wanted.
template <class Config>
FASTPOSE_MATH int first_task(const GradientArguments<Config>& args) {
  return args.dweight || args.dbias ? 0 : args.joints * args.sources;
}

template <class Config>
FASTPOSE_MATH int end_task(const GradientArguments<Config>& args) {
  return (args.joints + (args.dheatmaps ? args.samples : 0)) * args.sources;
}

// From the contracted spectra, one record per task, to the gradients of the raw tensors.
template <class Config>
__device__ void gradients(const GradientArguments<Config>& args) {
  using Block = Pairs<Config>;
  const Block block(args);
  const int pairs = args.joints * args.sources;
  for (int task = first_task(args) + blockIdx.x; task < end_task(args); task += gridDim.x) {
    const Bin<float>* record = Block::records(args, args.gradient_spectra) + task * Block::record;
    const auto load = [&](Offset bin) { return read(record[bin]); };
    const auto write = [](float* place, float value) { *place = value; };
    if (task >= pairs) {
      block.map_gradient(load, args.heatmaps, args.dheatmaps, task - pairs, write);
      continue;
    }
    if (args.dweight) {
      Block::clear_margins(args.dweight + task * Block::weights);
      block.prior_gradient(load, args.weight, args.dweight, task, write);
    }
    if (args.dbias && threadIdx.x == 0)
      args.dbias[task] = record[Block::unit].re * block.terms.background_slope(args.bias[task]);
  }
}

// A task owns one prior or one map, and meets every partner whose message was flagged. So each such message is
// pulled back twice, but all of it is one launch, and the sums stay within a block.
template <class Config>
__device__ void redo_gradients(const GradientArguments<Config>& args) {
  using Block = Pairs<Config>;
  using S = typename Block::S;
  using Z = typename Block::Z;
  if (!Block::any(args.redone, args.samples * args.joints)) return;
  const Block block(args, 3);
  Bin<double>* const own = Block::own(args, 3);
  Bin<double>*const partner = own + Block::record, *const sum = partner + Block::record;
  const int pairs = args.joints * args.sources;
  for (int task = first_task(args) + blockIdx.x; task < end_task(args); task += gridDim.x) {
    const bool owns_prior = task < pairs;
    const int source = task % args.sources, row = task / args.sources;
    Bin<double>*const prior = owns_prior ? own : partner, *const map = owns_prior ? partner : own;
    bool met = false, empty = true;
    double total = 0, prior_squares = 0, map_squares = 0;
#pragma unroll 1
    for (int other = 0; other < (owns_prior ? args.samples : args.joints); ++other) {
      const int sample = owns_prior ? other : row - args.joints, joint = owns_prior ? row : other;
      const int output = sample * args.joints + joint, pair = joint * args.sources + source;
      if (!args.redone[output]) continue;
      const int index = sample * args.sources + source;
      if (!met || !owns_prior)
        prior_squares = block.prior_spectrum(args.weight, pair, [&](Offset bin, Z z) { prior[bin] = z; }).squares;
      if (!met || owns_prior)
        map_squares = block.map_spectrum(args.heatmaps, index, [&](Offset bin, Z z) { map[bin] = z; }).squares;
      met = true;

      const auto product = [&](Offset bin) { return read(own[bin]) * read(partner[bin]); };
      const S* dout = args.dout + output * Block::pixels;
      const PlainSums<Config> sums(block, args, index, pair);
      if (sums.needed(product, map_squares, prior_squares)) {
        double* slopes = reinterpret_cast<double*>(partner);
        total += sums.pull_back(dout, slopes);
        if (!owns_prior) sums.add_map_gradient(slopes, args.dheatmaps, args.heatmaps);
        else if (args.dweight) sums.add_prior_gradient(slopes, args.dweight, args.weight);
        continue;
      }
      total += block.pull_back(product, sums.background, dout, [&](Offset bin, Z z) {
        sum[bin] = times_conjugate(z, read(partner[bin])) + (empty ? Z{} : read(sum[bin]));
      });
      empty = false;
    }

    const auto load = [&](Offset bin) { return read(sum[bin]); };
    const auto add = [](S* place, S value) { add_to(place, value); };  // No other block adds to this place.
    if (!empty && !owns_prior) block.map_gradient(load, args.heatmaps, args.dheatmaps, task - pairs, add);
    if (!empty && owns_prior && args.dweight) block.prior_gradient(load, args.weight, args.dweight, task, add);
    if (met && owns_prior && args.dbias) {
      total = Block::sum(total);
      if (threadIdx.x == 0) args.dbias[task] += total * block.terms.background_slope(args.bias[task]);
    }
  }
}

}  // namespace fastpose::spatial
