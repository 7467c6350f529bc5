// The two ways to convolve one map with one prior, behind one interface.
#pragma once

#include <memory>
#include <vector>

#include "cpu/spatial/line.h"

namespace fastpose::spatial {

// As in fastpose/ops/spatial/plan.py.
struct Axis {
  Index size, kernel, start, taps, centre;
};

enum class Plane { map, prior, message };

// Planes go in and out by strips: one vector wide, all rows, with zeros going in past the last column. An operand
// is a map or prior, or its gradient, in the convolver's own form. Calls of one thread talk through its `scratch`.
template <class T>
class Convolver {
 public:
  using V = Vector<T>;

  virtual ~Convolver() = default;
  // Whether round-off is relative to a message's peak, rather than to each pixel.
  virtual bool spreads_error() const = 0;
  // In vectors.
  virtual Index operand_size(Plane plane) const = 0;
  virtual Index scratch_size() const = 0;

  // Write every strip of a map or prior, then save it.
  virtual void write(V* scratch, Plane plane, Index strip, const V* column) const = 0;
  virtual void save(V* scratch, Plane plane, V* operand) const = 0;

  // Convolve, or restore a gradient, then read each strip once.
  virtual void convolve(V* scratch, const V* map, const V* prior) const = 0;
  virtual void restore(V* scratch, Plane plane, const V* gradient) const = 0;
  virtual void read(V* scratch, Plane plane, Index strip, V* column) const = 0;

  // Write the gradient of each strip of the message after reading it, then correlate.
  virtual void correlate(V* scratch, const V* map, const V* prior, Sum<V> dmap, Sum<V> dprior) const = 0;
};

// The radices multiply to half the vertical length, and to the horizontal one.
template <class T>
std::unique_ptr<Convolver<T>> fourier_convolver(Axis rows, Axis columns, const std::vector<int>& vertical,
                                                const std::vector<int>& horizontal);

template <class T>
std::unique_ptr<Convolver<T>> direct_convolver(Axis rows, Axis columns);

}  // namespace fastpose::spatial
