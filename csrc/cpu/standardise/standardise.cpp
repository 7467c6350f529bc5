// Each direction reads the batch twice: for its sums, and to write the result.
#include "cpu/standardise/standardise.h"

#include <cmath>
#include <vector>

#include "cpu/threads.h"

namespace fastpose::standardise {
namespace {

using namespace storage;

constexpr Index block_rows = 32;
constexpr Index least_per_thread = 1 << 15;

struct Terms {
  Floats a, b;
};

// Of a, and of a b. In double, so that a mean far larger than the deviation cancels safely.
struct Sums {
  double first = 0, second = 0;
};

// Rows [begin, end) of the `count` channels from `channel` on.
struct Strip {
  Index begin, end, channel, pitch;
  int count;

  FASTPOSE_MATH Floats of(Activations matrix, Index row) const {
    __builtin_prefetch(address(matrix, (row + block_rows) * pitch + channel));
    return read(matrix, row * pitch + channel, count);
  }
  FASTPOSE_MATH Floats of(const float* per_channel) const { return load(per_channel + channel, count); }
  FASTPOSE_MATH void set(Activations matrix, Index row, Floats value) const {
    __builtin_prefetch(address(matrix, (row + block_rows) * pitch + channel), 1);
    write(matrix, row * pitch + channel, value, count);
  }
};

class Batch {
 public:
  Batch(Index rows, Index channels, int threads)
      : rows_(rows), channels_(channels), shares_(std::clamp<Index>(rows * channels / least_per_thread, 1, threads)) {}

  // Calls visit(strip, share) in an order that only the number of threads changes.
  template <class Visit>
  void for_each_strip(const Visit& visit) const {
    parallel(shares_, [&](int thread, int team) {
      for (int share = thread; share < shares_; share += team)
        for (Index row = rows_ * share / shares_, end = rows_ * (share + 1) / shares_; row < end; row += block_rows)
          for (Index c = 0; c < channels_; c += width)
            visit(Strip{row, std::min(row + block_rows, end), c, channels_, lanes_within(channels_ - c)}, share);
    });
  }

  // Each channel's sums of terms_at(strip, row), over the number of rows.
  template <class Source>
  std::vector<Sums> means(const Source& terms_at) const {
    const Index pitch = channels_ + 256;  // keeps each thread to pages of its own
    std::vector<Sums> sums(shares_ * pitch);
    for_each_strip([&](Strip strip, int share) {
      double first[width] = {}, second[width] = {};
      for (Index row = strip.begin; row < strip.end; ++row) {
        const Terms terms = terms_at(strip, row);
#pragma omp simd
        for (int i = 0; i < width; ++i) first[i] += terms.a[i], second[i] += double(terms.a[i]) * terms.b[i];
      }
      Sums* const to = &sums[share * pitch + strip.channel];
      for (int i = 0; i < width; ++i) to[i].first += first[i], to[i].second += second[i];
    });
    std::vector<Sums> means(channels_);
    for (int share = 0; share < shares_; ++share)
      for (Index c = 0; c < channels_; ++c)
        means[c].first += sums[share * pitch + c].first / rows_,
            means[c].second += sums[share * pitch + c].second / rows_;
    return means;
  }

 private:
  const Index rows_, channels_;
  const int shares_;
};

std::vector<float> inverse_deviations(const float* variance, float eps, Index channels) {
  std::vector<float> scales(channels);
  for (Index c = 0; c < channels; ++c) scales[c] = 1 / std::sqrt(double(variance[c]) + eps);
  return scales;
}

}  // namespace

void forward(Activations x, Activations y, float* mean, float* variance, float eps, Index rows, Index channels,
             int threads) {
  const Batch batch(rows, channels, threads);
  const auto moments = batch.means([=](Strip strip, Index row) {
    const Floats value = strip.of(x, row);
    return Terms{value, value};
  });
  for (Index c = 0; c < channels; ++c) {
    mean[c] = moments[c].first;
    variance[c] = std::max(moments[c].second - moments[c].first * moments[c].first, 0.0);
  }
  const auto scales = inverse_deviations(variance, eps, channels);
  batch.for_each_strip([=, &scales](Strip strip, int) {
    const Floats centre = strip.of(mean), scale = strip.of(scales.data());
    for (Index row = strip.begin; row < strip.end; ++row) strip.set(y, row, (strip.of(x, row) - centre) * scale);
  });
}

void backward(Activations x, Activations dy, Activations dx, const float* mean, const float* variance, float eps,
              Index rows, Index channels, int threads) {
  const Batch batch(rows, channels, threads);
  const auto moments =
      batch.means([=](Strip strip, Index row) { return Terms{strip.of(dy, row), strip.of(x, row) - strip.of(mean)}; });
  const auto scales = inverse_deviations(variance, eps, channels);
  std::vector<float> levels(channels), slopes(channels);
  for (Index c = 0; c < channels; ++c)
    levels[c] = moments[c].first, slopes[c] = moments[c].second * scales[c] * scales[c];
  batch.for_each_strip([=, &scales, &levels, &slopes](Strip strip, int) {
    const Floats centre = strip.of(mean), scale = strip.of(scales.data());
    const Floats level = strip.of(levels.data()), slope = strip.of(slopes.data());
    for (Index row = strip.begin; row < strip.end; ++row)
      strip.set(dx, row, (strip.of(dy, row) - level - (strip.of(x, row) - centre) * slope) * scale);
  });
}

}  // namespace fastpose::standardise
