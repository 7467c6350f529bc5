#include "cpu/spatial/line.h"

#include <cmath>
#include <stdexcept>

namespace fastpose::spatial {
namespace {

template <int... Radix>
struct Butterflies {
  // Calls body(radix as a constant), or returns false.
  template <class Body>
  static FASTPOSE_MATH bool dispatch(int radix, const Body& body) {
    return ((radix == Radix && (body(std::integral_constant<int, Radix>{}), true)) || ...);
  }
};
using Radices = Butterflies<2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 16>;

// Decimation in frequency going forward, and in time coming back.
template <int R, int Sign, class T>
__attribute__((noinline)) void twiddled_stage(Point<T>* z, Index length, Index stride, const fft::Complex<T>* table) {
  for (Point<T>* block = z; block < z + length; block += R * stride) {
    const fft::Complex<T>* twiddles = table;
    for (Point<T>* at = block; at < block + stride; ++at, twiddles += R - 1) {
      Point<T> x[R];
#pragma GCC unroll 16
      for (int i = 0; i < R; ++i)
        x[i] = Sign == fft::inverse && i ? times_conjugate(at[i * stride], twiddles[i - 1]) : at[i * stride];
      fft::dft<R, Sign>(x);
#pragma GCC unroll 16
      for (int i = 0; i < R; ++i) at[i * stride] = Sign == fft::forward && i ? x[i] * twiddles[i - 1] : x[i];
    }
  }
}

template <int R, int Sign, class Read, class Write>
__attribute__((noinline)) void innermost_stage(Index length, Read read, Write write) {
  for (Index at = 0; at < length; at += R) {
    decltype(read(0)) x[R];
#pragma GCC unroll 16
    for (int i = 0; i < R; ++i) x[i] = read(at + i);
    fft::dft<R, Sign>(x);
#pragma GCC unroll 16
    for (int i = 0; i < R; ++i) write(at + i, x[i]);
  }
}

template <int Sign, class Read, class Write>
void run_innermost(int radix, Index length, Read read, Write write) {
  Radices::dispatch(radix, [&](auto r) { innermost_stage<decltype(r)::value, Sign>(length, read, write); });
}

template <class P>
auto reader(const P* from) {
  return [=](Index i) { return P{from[i].re, from[i].im}; };
}

template <class P>
auto writer(P* to) {
  return [=](Index i, const P& value) { to[i].re = value.re, to[i].im = value.im; };
}

template <class P>
FASTPOSE_MATH void add_conjugate_product(Sum<P> sum, Index i, const P& g, const P* other) {
  if (!sum.data) return;
  P term = times_conjugate(g, other[i]);
  if (!sum.fresh) term = term + sum.data[i];
  writer(sum.data)(i, term);
}

}  // namespace

template <class T>
Line<T>::Line(const std::vector<int>& radices) {
  if (radices.empty()) throw std::invalid_argument("a transform needs a radix");
  for (const int radix : radices) {
    if (!Radices::dispatch(radix, [](auto) {})) throw std::invalid_argument("no butterfly has this radix");
    length_ *= radix;
  }
  innermost_ = radices.back();
  Index block = length_;
  for (std::size_t s = 0; s + 1 < radices.size(); block /= radices[s++]) {
    Stage& stage = stages_.emplace_back(Stage{radices[s], block / radices[s], {}});
    for (Index j = 0; j < stage.stride; ++j)
      for (int k = 1; k < stage.radix; ++k) {
        const double angle = -2 * M_PI * (j * k) / block;
        stage.twiddles.push_back({T(std::cos(angle)), T(std::sin(angle))});
      }
  }
}

template <class T>
template <int Sign>
void Line<T>::run_stages(P* z) const {
  for (std::size_t s = 0; s < stages_.size(); ++s) {
    const Stage& stage = stages_[Sign == fft::forward ? s : stages_.size() - 1 - s];
    Radices::dispatch(stage.radix, [&](auto r) {
      twiddled_stage<decltype(r)::value, Sign, T>(z, length_, stage.stride, stage.twiddles.data());
    });
  }
}

template <class T>
void Line<T>::forward(P* z, P* spectrum) const {
  run_stages<fft::forward>(z);
  run_innermost<fft::forward>(innermost_, length_, reader(z), writer(spectrum));
}

template <class T>
void Line<T>::correlate(P* z, const P* a, const P* b, Sum<P> da, Sum<P> db) const {
  run_stages<fft::forward>(z);
  run_innermost<fft::forward>(innermost_, length_, reader(z), [=](Index i, const P& g) __attribute__((always_inline)) {
    add_conjugate_product(da, i, g, b);
    add_conjugate_product(db, i, g, a);
  });
}

template <class T>
void Line<T>::inverse(const P* spectrum, P* z) const {
  run_innermost<fft::inverse>(innermost_, length_, reader(spectrum), writer(z));
  run_stages<fft::inverse>(z);
}

template <class T>
void Line<T>::inverse_of_product(const P* a, const P* b, P* z) const {
  run_innermost<fft::inverse>(innermost_, length_, [=](Index i) { return a[i] * b[i]; }, writer(z));
  run_stages<fft::inverse>(z);
}

template class Line<float>;
template class Line<double>;

}  // namespace fastpose::spatial
