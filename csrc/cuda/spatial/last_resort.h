// One pair by plain sums, for messages too faint for even a float64 transform: below about 1e-13 of their peak,
// with a bias to match. It is far slower than the transform, but no term is negative and so none cancels.
#pragma once

#include "cuda/spatial/pairs.h"

namespace fastpose::spatial {

template <class Config>
class PlainSums {
  using Block = Pairs<Config>;
  using S = typename Block::S;
  static constexpr int height = Config::height, width = Config::width;
  static constexpr int tap_rows = Config::tap_rows, tap_columns = Config::tap_columns;
  static constexpr int centre_row = Config::centre_row, centre_column = Config::centre_column;

 public:
  template <class Arguments>
  FASTPOSE_MATH PlainSums(const Block& block, const Arguments& args, long long map, long long pair)
      : block(block),
        heatmap(args.heatmaps + map * Block::pixels),
        weight(args.weight + pair * Block::weights + Block::first_tap),
        background(block.terms.background(args.bias[pair])),
        error_per_norm(args.exact_error * args.sources) {}

  const Block& block;
  const S *const heatmap, *const weight;
  const double background, error_per_norm;

  // Whether the pair needs them, given this thread's sums of squares. An ordinary bias settles that at once.
  template <class Load>
  FASTPOSE_MATH bool needed(Load product, double map_squares, double prior_squares) const {
    double squares[] = {map_squares, prior_squares}, least[] = {1e300};
    Block::reduce(squares, [](int, double a, double b) { return a + b; });
    const double bound = squares[0] * squares[1] * (error_per_norm * error_per_norm);
    if (!__syncthreads_or(threadIdx.x == 0 && background * background < bound)) return false;
    block.template inverse<typename Block::Message>(
        product, nullptr, [&](Offset, S, double message) { least[0] = fmin(least[0], message); });
    Block::reduce(least, [](int, double a, double b) { return fmin(a, b); });
    const double faintest = fmax(least[0], 0.0) + background;
    return __syncthreads_or(threadIdx.x == 0 && faintest * faintest < bound);
  }

  // The methods below end with a barrier, which orders their additions before any others.

  FASTPOSE_MATH void add_logs(S* total) const {
    each<height, width>([&](int y, int x) { add_to(total + y * width + x, logarithm(message(y, x), S())); });
  }

  // Fills `slopes` with the message's gradient, and returns this thread's share of its sum.
  FASTPOSE_MATH double pull_back(const S* dout, double* slopes) const {
    double total = 0;
    each<height, width>([&](int y, int x) { total += slopes[y * width + x] = dout[y * width + x] / message(y, x); });
    return total;
  }

  // Each takes the gradient of the whole tensor, and the tensor itself.

  FASTPOSE_MATH void add_prior_gradient(const double* slopes, S* dweight, const S* weights) const {
    each<tap_rows, tap_columns>([&](int row, int column) {
      const int dy = row - centre_row, dx = column - centre_column;
      const double sum = over(max(dy, 0), height + min(dy, 0), max(dx, 0), width + min(dx, 0),
                              [&](int y, int x) { return slopes[y * width + x] * map(y - dy, x - dx); });
      const S* raw = weight + row * Config::kernel_columns + column;
      add_to(dweight + (raw - weights), S(sum * block.terms.prior_slope(*raw)));
    });
  }

  FASTPOSE_MATH void add_map_gradient(const double* slopes, S* dheatmaps, const S* heatmaps) const {
    each<height, width>([&](int y, int x) {
      const S* raw = heatmap + y * width + x;
      if (block.terms.clamped(*raw)) return;
      const int top = y - centre_row, left = x - centre_column;
      const double sum =
          over(max(-top, 0), min(tap_rows, height - top), max(-left, 0), min(tap_columns, width - left),
               [&](int row, int column) { return prior(row, column) * slopes[(top + row) * width + left + column]; });
      add_to(dheatmaps + (raw - heatmaps), S(sum));
    });
  }

 private:
  FASTPOSE_MATH double map(int y, int x) const { return block.terms.map(heatmap[y * width + x]); }
  FASTPOSE_MATH double prior(int row, int column) const {
    return block.terms.prior(weight[row * Config::kernel_columns + column]);
  }

  // With the background.
  FASTPOSE_MATH double message(int y, int x) const {
    const int bottom = y + centre_row, right = x + centre_column;
    return background + over(max(bottom - height + 1, 0), min(tap_rows, bottom + 1), max(right - width + 1, 0),
                             min(tap_columns, right + 1), [&](int row, int column) {
                               return prior(row, column) * map(bottom - row, right - column);
                             });
  }

  template <int Rows, int Columns, class Act>
  static FASTPOSE_MATH void each(Act act) {
#pragma unroll 1
    for (int i = threadIdx.x; i < Rows * Columns; i += Config::threads) act(i / Columns, i % Columns);
    __syncthreads();
  }

  template <class Term>
  static FASTPOSE_MATH double over(int top, int bottom, int left, int right, Term term) {
    double sum = 0;
#pragma unroll 1
    for (int y = top; y < bottom; ++y) {
#pragma unroll 1
      for (int x = left; x < right; ++x) sum += term(y, x);
    }
    return sum;
  }
};

}  // namespace fastpose::spatial
