// What the forward and backward passes of one method share. They compute in T, on tensors of type Stored.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/spatial/logarithm.h"
#include "cpu/spatial/model.h"

namespace fastpose::spatial {

// The samples and the joints that a method has to visit.
struct Work {
  std::vector<Index> samples, joints;
};

// Into the second-level cache. Strips cross rows, a pattern that the hardware's prefetcher catches too late.
FASTPOSE_MATH void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

template <class T, class Stored>
class Pass {
 public:
  using V = Vector<T>;
  static constexpr int n = lanes<T>, header = 2;

  Pass(const Settings& settings, const Convolver<T>& convolver, const Call& call, Stored)
      : settings(settings),
        convolver(convolver),
        call(call),
        height(settings.rows.size),
        width(settings.columns.size),
        strips(ceil_div(width, n)),
        column_size(std::max(height, settings.rows.taps)),
        scratch_size(column_size + convolver.scratch_size()) {}

  // An operand is a header of its plane's norms, then the convolver's data.
  struct Norms {
    double sum, euclidean, largest;
  };

  // The norms of the magnitudes that it is given.
  struct Gauge {
    V sums{}, squares{}, highs{};

    FASTPOSE_MATH void add(V magnitude) {
      sums += magnitude, squares += magnitude * magnitude, highs = maximum(highs, magnitude);
    }

    // Squares may have underflowed, and a norm must not come out too small.
    FASTPOSE_MATH Norms norms(Index count) const {
      const T lost = count * std::numeric_limits<T>::min();
      return {sum_of_lanes(sums), std::sqrt(sum_of_lanes(squares) + lost), largest_lane(highs)};
    }
  };

  static Norms norms_of(const V* operand) {
    Norms norms;
    std::memcpy(&norms, operand, sizeof norms);
    return norms;
  }

  Index operand_size(Plane plane) const { return header + convolver.operand_size(plane); }

  // How far the convolution of two planes may be off at any pixel. It goes by the peak that their norms allow,
  // because a peak that falls off the map still leaves its round-off there.
  double round_off(const Norms& a, const Norms& b) const {
    if (!convolver.spreads_error()) return 0;
    const double peak = std::min(a.sum * b.largest, a.largest * b.sum);
    return std::numeric_limits<T>::epsilon() / 2 *
           std::min(settings.accuracy.peak_factor * peak, settings.accuracy.norm_factor * a.euclidean * b.euclidean);
  }

  // Where a map or the used part of a prior lies in its tensor, or in its gradient's.
  struct Region {
    Index offset, rows, columns, pitch;
  };

  Region region(Plane plane, Index member, Index source) const {
    const Index index = member * call.sources + source;
    if (plane == Plane::map) return {index * height * width, height, width, width};
    const Axis &y = settings.rows, &x = settings.columns;
    return {(index * y.kernel + y.start) * x.kernel + x.start, y.taps, x.taps, x.kernel};
  }

  const Stored* tensor(Plane plane) const {
    return reinterpret_cast<const Stored*>(plane == Plane::map ? call.heatmaps : call.weight);
  }

  // Clamps a map, or takes a prior's softplus, and gives it to the convolver. `scratch` starts with a column.
  // Meanwhile it fetches the plane that the caller will ask for next, which is `step` planes further on.
  void make_operand(V* scratch, Plane plane, Index member, Index source, Index step, V* operand) const {
    const Region area = region(plane, member, source);
    // In the order of memory, one vector for each that is read.
    const Stored* next = tensor(plane) + region(plane, member, source + step).offset;
    auto fetch_ahead = [row = next, x = Index(0), area]() mutable {
      prefetch(row + x);
      if ((x += n) >= area.columns) x = 0, row += area.pitch;
    };
    const T beta = settings.beta, scale = 1 / settings.beta;
    const V eps = splat(T(settings.eps));
    V* column = scratch;
    Gauge gauge;
    for (Index strip = 0; strip * n < area.columns; ++strip) {
      const Stored* from = tensor(plane) + area.offset + strip * n;
      const int count = lanes_in(strip, area.columns);
      const auto inside = first_lanes(count);
      const auto input = [&](Index row) { return fetch(from + row * area.pitch, count); };
      const auto fill = [&](auto value_at) {
        for (Index row = 0; row < area.rows; ++row) {
          const V value = inside ? value_at(row) : V{};
          gauge.add(value);
          column[row] = value;
        }
      };
      if (plane == Plane::map) {
        fill([&](Index row) { return fetch_ahead(), maximum(eps, input(row)); });
      } else {
        // As one loop, the chain of dependent instructions is too long for the processor to overlap rows.
        V largest = splat(T(small_softplus));
        for (Index row = 0; row < area.rows; ++row) {
          fetch_ahead();
          const V z = input(row) * beta;
          largest = maximum(z, largest);
          column[row] = exp(minimum(z, -z));
        }
        if (largest_lane(inside ? largest - T(small_softplus) : V{}) == 0)
          fill([&](Index row) { return log1p_of_small(column[row]) * scale; });
        else fill([&](Index row) { return relu(input(row)) + log1p_of_fraction(column[row]) * scale; });
      }
      convolver.write(scratch + column_size, plane, strip, column);
    }
    convolver.save(scratch + column_size, plane, operand + header);
    const Norms norms = gauge.norms(area.rows * area.columns);
    std::memcpy(operand, &norms, sizeof norms);
  }

  // softplus(bias) and its derivative.
  std::pair<T, double> background(Index joint, Index source) const {
    const double z = settings.beta * reinterpret_cast<const Stored*>(call.bias)[joint * call.sources + source];
    const double small = std::exp(-std::abs(z)), value = (std::max(z, 0.0) + std::log1p(small)) / settings.beta;
    if (value < settings.accuracy.least_bias) return {settings.accuracy.least_bias, 0};
    return {value, (z < 0 ? small : 1) / (1 + small)};
  }

  std::uint8_t& method_of(Index sample, Index joint) const {
    return reinterpret_cast<std::uint8_t*>(call.methods)[sample * call.joints + joint];
  }

  // Those that have a cell with this method or, if `or_later`, with one after it.
  Work work_of(int method, bool or_later = false) const {
    Work work;
    std::vector<bool> seen(call.joints);
    for (Index sample = 0; sample < call.batch; ++sample) {
      bool any = false;
      for (Index joint = 0; joint < call.joints; ++joint) {
        const int own = method_of(sample, joint);
        if (own == method || (or_later && own > method)) any = seen[joint] = true;
      }
      if (any) work.samples.push_back(sample);
    }
    for (Index joint = 0; joint < call.joints; ++joint)
      if (seen[joint]) work.joints.push_back(joint);
    return work;
  }

  static int lanes_in(Index strip, Index columns) { return std::min<Index>(n, columns - strip * n); }

  static FASTPOSE_MATH Bits<T> first_lanes(int count) {
    Bits<T> lane;
    for (int i = 0; i < n; ++i) lane[i] = i;
    return lane < count;
  }

  static FASTPOSE_MATH T sum_of_lanes(V vector) {
    T total = 0;
    for (int i = 0; i < n; ++i) total += vector[i];
    return total;
  }

  static FASTPOSE_MATH T largest_lane(V vector) {
    T largest = vector[0];
    for (int i = 1; i < n; ++i) largest = std::max(largest, vector[i]);
    return largest;
  }

  static FASTPOSE_MATH V fetch(const Stored* from, int count) {
    if constexpr (std::is_same_v<T, Stored>) {
      return load(from, count);
    } else {
      const Vector<Stored> whole = load(from, count);
      Narrow half;
      std::memcpy(&half, &whole, sizeof half);
      return __builtin_convertvector(half, V);
    }
  }

  static FASTPOSE_MATH void put(Stored* to, V value, int count) {
    if constexpr (std::is_same_v<T, Stored>) {
      store(to, value, count);
    } else {
      const Narrow half = __builtin_convertvector(value, Narrow);
      Vector<Stored> whole{};
      std::memcpy(&whole, &half, sizeof half);
      store(to, whole, count);
    }
  }

  const Settings& settings;
  const Convolver<T>& convolver;
  const Call call;
  const Index height, width, strips, column_size, scratch_size;

 private:
  typedef float Narrow __attribute__((vector_size(vector_bytes / 2)));
};

}  // namespace fastpose::spatial
