// One-dimensional Fourier transforms of as many signals as a vector has lanes.
#pragma once

#include <vector>

#include "cpu/vector.h"
#include "math/fft.h"

namespace fastpose::spatial {

template <class T>
using Point = fft::Complex<Vector<T>>;

// A sum under construction. While `fresh` it holds nothing, and the next term overwrites it.
template <class Element>
struct Sum {
  Element* data;  // null if nobody wants it
  bool fresh;
};

// Mixed radix, in place and unscaled. Spectra stay in digit-reversed order, which a convolution never notices.
template <class T>
class Line {
 public:
  using P = Point<T>;

  // The length is the product of `radices`. Throws std::invalid_argument if one has no butterfly.
  explicit Line(const std::vector<int>& radices);
  Index length() const { return length_; }

  // Both overwrite z. `spectrum` may be z.
  void forward(P* z, P* spectrum) const;
  // With g the spectrum of z: da += g conj(b), and db += g conj(a).
  void correlate(P* z, const P* a, const P* b, Sum<P> da, Sum<P> db) const;

  void inverse(const P* spectrum, P* z) const;
  void inverse_of_product(const P* a, const P* b, P* z) const;

 private:
  struct Stage {
    int radix;
    Index stride;
    std::vector<fft::Complex<T>> twiddles;  // [stride][radix - 1]
  };

  template <int Sign>
  void run_stages(P* z) const;

  Index length_ = 1;
  std::vector<Stage> stages_;  // all but the innermost, which has no twiddles and takes the fused work
  int innermost_;
};

}  // namespace fastpose::spatial
