// The steps that the float32 kernels and the float64 redo share, each done by one block.
#pragma once

#include "cuda/spatial/pixels.h"
#include "cuda/spatial/transform.h"

namespace fastpose::spatial {

// A stored spectrum is a record of Config::record entries: the bins, then these two, then zeros.
//   unit  is 1 for a map, and the sum of the pixels for a message's gradient. The contraction that gives the
//         prior's gradient thereby leaves the bias's here.
//   norm  has the 2-norm of a map or prior as its real part, and as its imaginary part the mass: a prior's sum,
//         or a map's sum above eps.
// Priors are divided by the number of bins, so that inverse transforms come out at their true size.
template <class Config>
class Pairs : public Transform<Config>, public Layout<Config> {
  using Base = Transform<Config>;

 public:
  using T = typename Base::T;
  using S = typename Base::S;
  using Z = typename Base::Z;
  using Map = Window<0, Config::height, Config::width, 0, Config::width>;
  using Prior = Window<0, Config::tap_rows, Config::tap_columns, Config::centre_column, Config::kernel_columns>;
  using Message = Window<Config::centre_row, Config::height, Config::width, 0, Config::width>;
  static constexpr int unit = Base::bins, norm = unit + 1;
  static constexpr long long record = Config::record;
  static_assert(norm < record && record <= norm + Config::threads);

  const Terms<S> terms;

  // The block's own records begin at byte `args.scratch` of the workspace: `kept` of them, then the transform's.
  template <class Arguments>
  FASTPOSE_MATH explicit Pairs(const Arguments& args, int kept = 0)
      : Base(own(args, kept) + kept * record), terms(args) {
    Base::fill_tables();
  }

  template <class Arguments>
  static FASTPOSE_MATH Bin<T>* own(const Arguments& args, int kept) {
    return records(args, args.scratch) + blockIdx.x * record * (kept + !Config::resident);
  }

  template <class Arguments>
  static FASTPOSE_MATH Bin<T>* records(const Arguments& args, long long byte) {
    return reinterpret_cast<Bin<T>*>(args.workspace + byte);
  }

  // Writes what follows the bins. The values are thread 0's.
  static FASTPOSE_MATH void close(Bin<T>* spectrum, T unit_value, Z norm_value) {
    if (threadIdx.x == 0) spectrum[unit] = Z{unit_value, 0}, spectrum[norm] = norm_value;
    if (norm + 1 + threadIdx.x < record) spectrum[norm + 1 + threadIdx.x] = Z{};
  }

  // Whether any flag is set. If none is, a redo costs only its launch and this.
  static FASTPOSE_MATH bool any(const unsigned char* flags, int count) {
    int found = 0;
    for (int i = threadIdx.x; i < count; i += Config::threads) found |= flags[i];
    return __syncthreads_or(found);
  }

  // Over the pixels that one thread has seen.
  struct Sums {
    T squares, mass;
  };

  template <class Store>
  FASTPOSE_MATH Sums map_spectrum(const S* heatmaps, long long index, Store store) const {
    Sums sums{};
    const auto visit = [&](Offset, S heatmap, T) {
      const T value = terms.map(heatmap);
      sums.squares += value * value, sums.mass += value - terms.eps;
      return value;
    };
    Base::template forward<Map>(heatmaps + index * this->pixels, visit, store);
    return sums;
  }

  template <class Store>
  FASTPOSE_MATH Sums prior_spectrum(const S* weight, long long pair, Store store) const {
    Sums sums{};
    const auto visit = [&](Offset, S raw, T) {
      const T value = terms.prior(raw);
      sums.squares += value * value, sums.mass += value;
      return value * T(1. / Base::bins);
    };
    Base::template forward<Prior>(weight + pair * this->weights + this->first_tap, visit, store);
    return sums;
  }

  // Adds log(message + background) to `total`, and widens the range of messages that this thread has seen. A
  // pixel's additions all come from one thread, so their order is fixed.
  template <class Load>
  FASTPOSE_MATH void add_logs(Load product, T background, S* total, T& least, T& most) const {
    Base::template inverse<Message>(product, nullptr, [&](Offset pixel, S, T message) {
      least = fmin(least, message), most = fmax(most, message);
      add_to(total + pixel, logarithm(at_least(message, T(0)) + background, S()));
    });
  }

  // Stores the spectrum of the message's gradient, and returns this thread's share of that gradient's sum.
  template <class Load, class Store>
  FASTPOSE_MATH T pull_back(Load product, T background, const S* dout, Store store) const {
    T total = 0;
    const auto visit = [&](Offset, S cotangent, T message) {
      const T slope = cotangent * reciprocal(at_least(message, T(0)) + background);
      return total += slope, slope;
    };
    Base::template round_trip<Message>(product, dout, visit, store);
    return total;
  }

  // From the spectrum of a map's or a prior's gradient to `write(place, value)` on the raw tensor's gradient.
  template <class Load, class Write>
  FASTPOSE_MATH void map_gradient(Load load, const S* heatmaps, S* dheatmaps, long long index, Write write) const {
    S* gradient = dheatmaps + index * this->pixels;
    Base::template inverse<Map>(load, heatmaps + index * this->pixels, [&](Offset pixel, S heatmap, T value) {
      write(gradient + pixel, terms.clamped(heatmap) ? S(0) : S(value));
    });
  }

  template <class Load, class Write>
  FASTPOSE_MATH void prior_gradient(Load load, const S* weight, S* dweight, long long pair, Write write) const {
    const long long first = pair * this->weights + this->first_tap;
    S* gradient = dweight + first;
    Base::template inverse<Prior>(load, weight + first, [&](Offset tap, S raw, T value) {
      write(gradient + tap, S(value * T(1. / Base::bins) * terms.prior_slope(raw)));
    });
  }
};

}  // namespace fastpose::spatial
