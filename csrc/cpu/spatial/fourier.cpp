// Convolution by a two-dimensional FFT that skips the strips which are zero going in, or unwanted coming out.
//
// Nothing that wraps around is kept, so vertically it may as well wrap with a change of sign. A real negacyclic
// convolution of length 2M is a complex cyclic one of length M, with row d entering as exp(i pi d / 2M) at index
// d mod M. That halves the work as a real FFT does, but leaves no Hermitian symmetry or Nyquist row to handle.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "cpu/spatial/convolver.h"

namespace fastpose::spatial {
namespace {

// Where a plane lies in the padded area that is transformed.
struct Window {
  Index top, left, rows, columns;
};

// The scratch is one horizontal line, then the half-transformed plane as [strip][frequency]. A spectrum is
// [band][horizontal frequency], where a band is as many vertical frequencies as there are lanes.
template <class T>
class Fourier final : public Convolver<T> {
  using V = Vector<T>;
  using P = Point<T>;
  static constexpr int n = lanes<T>;

 public:
  Fourier(Axis rows, Axis columns, const std::vector<int>& vertical, const std::vector<int>& horizontal)
      : vertical_(vertical),
        horizontal_(horizontal),
        half_(vertical_.length()),
        width_(horizontal_.length()),
        bands_(ceil_div(half_, n)),
        windows_{{0, 0, rows.size, columns.size},
                 {0, 0, rows.taps, columns.taps},
                 {rows.centre, columns.centre, rows.size, columns.size}} {
    if (2 * half_ < rows.size + rows.centre || width_ < columns.size + columns.centre)
      throw std::invalid_argument("the transform is too short");
    for (Index row = 0; row < 2 * half_; ++row) {
      const double angle = M_PI * row / (2 * half_), cos = std::cos(angle), sin = std::sin(angle);
      twist_.push_back({T(cos), T(sin)});
      untwist_.push_back({T(cos / (half_ * width_)), T(sin / (half_ * width_))});
    }
  }

  bool spreads_error() const override { return true; }
  Index operand_size(Plane) const override { return 2 * bands_ * width_; }
  Index scratch_size() const override { return 2 * (width_ + n + ceil_div(width_, n) * strip_pitch()); }

  void write(V* scratch, Plane plane, Index strip, const V* column) const override {
    const Window window = windows_[int(plane)];
    const fft::Complex<T>* twist = twist_.data() + window.top;
    P* z = strips(scratch) + strip * strip_pitch();
    // Rows fill z once round, starting at the window's top, and those that are left add to it.
    const Index half = half_, top = window.top % half;
    for (Index row = 0; row < half; ++row) {
      P sum{};
      if (row < window.rows) sum = {column[row] * twist[row].re, column[row] * twist[row].im};
      if (const Index lower = row + half; lower < window.rows)
        sum = {sum.re + column[lower] * twist[lower].re, sum.im + column[lower] * twist[lower].im};
      z[top + row < half ? top + row : top + row - half] = sum;
    }
    for (Index row = half; row < bands_ * n; ++row) z[row] = P{};
    vertical_.forward(z, z);
  }

  void save(V* scratch, Plane plane, V* operand) const override {
    for (Index band = 0; band < bands_; ++band)
      horizontal_.forward(gather(scratch, plane, band), line(operand, band));
  }

  void convolve(V* scratch, const V* map, const V* prior) const override {
    for (Index band = 0; band < bands_; ++band) {
      horizontal_.inverse_of_product(line(map, band), line(prior, band), line(scratch, 0));
      scatter(scratch, Plane::message, band);
    }
  }

  void restore(V* scratch, Plane plane, const V* gradient) const override {
    for (Index band = 0; band < bands_; ++band) {
      horizontal_.inverse(line(gradient, band), line(scratch, 0));
      scatter(scratch, plane, band);
    }
  }

  void read(V* scratch, Plane plane, Index strip, V* column) const override {
    const Window window = windows_[int(plane)];
    const fft::Complex<T>* untwist = untwist_.data() + window.top;
    P* z = strips(scratch) + strip * strip_pitch();
    vertical_.inverse(z, z);
    const Index half = half_;
    for (Index row = 0, at = window.top % half; row < window.rows; at = 0)
      for (const Index end = std::min(window.rows, row + half - at); row < end; ++row, ++at)
        column[row] = z[at].re * untwist[row].re + z[at].im * untwist[row].im;
  }

  void correlate(V* scratch, const V* map, const V* prior, Sum<V> dmap, Sum<V> dprior) const override {
    for (Index band = 0; band < bands_; ++band) {
      const auto part = [&](Sum<V> sum) { return Sum<P>{sum.data ? line(sum.data, band) : nullptr, sum.fresh}; };
      horizontal_.correlate(gather(scratch, Plane::message, band), line(map, band), line(prior, band), part(dmap),
                            part(dprior));
    }
  }

 private:
  // Odd, so that the strips do not all fall in the same cache sets.
  Index strip_pitch() const { return bands_ * n + 1; }
  P* line(V* spectrum, Index band) const { return reinterpret_cast<P*>(spectrum) + band * width_; }
  const P* line(const V* spectrum, Index band) const { return reinterpret_cast<const P*>(spectrum) + band * width_; }
  // A window's last strip may overhang the line.
  P* strips(V* scratch) const { return line(scratch, 1) + n; }

  static FASTPOSE_MATH void copy_transposed(const P* from, P* to) {
    for (const auto part : {&P::re, &P::im}) {
      V rows[n];
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) rows[i] = from[i].*part;
      transpose(rows);
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) to[i].*part = rows[i];
    }
  }

  // From the strips to the line.
  P* gather(V* scratch, Plane plane, Index band) const {
    const Window window = windows_[int(plane)];
    P* z = line(scratch, 0);
    const P* from = strips(scratch) + band * n;
    Index x = 0;
    for (; x < window.left; ++x) z[x] = P{};
    for (; x < window.left + window.columns; x += n, from += strip_pitch()) copy_transposed(from, z + x);
    for (const Index width = width_; x < width; ++x) z[x] = P{};
    return z;
  }

  // From the line to the strips.
  void scatter(V* scratch, Plane plane, Index band) const {
    const Window window = windows_[int(plane)];
    P* z = line(scratch, 0) + window.left;
    P* to = strips(scratch) + band * n;
    for (Index x = window.columns; x % n; ++x) z[x] = P{};
    for (Index x = 0; x < window.columns; x += n, to += strip_pitch()) copy_transposed(z + x, to);
  }

  Line<T> vertical_, horizontal_;
  Index half_, width_, bands_;
  Window windows_[3];  // by Plane
  std::vector<fft::Complex<T>> twist_, untwist_;
};

}  // namespace

template <class T>
std::unique_ptr<Convolver<T>> fourier_convolver(Axis rows, Axis columns, const std::vector<int>& vertical,
                                                const std::vector<int>& horizontal) {
  return std::make_unique<Fourier<T>>(rows, columns, vertical, horizontal);
}

template std::unique_ptr<Convolver<float>> fourier_convolver(Axis, Axis, const std::vector<int>&,
                                                             const std::vector<int>&);
template std::unique_ptr<Convolver<double>> fourier_convolver(Axis, Axis, const std::vector<int>&,
                                                              const std::vector<int>&);

}  // namespace fastpose::spatial
