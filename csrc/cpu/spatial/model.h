// The spatial model for one size of map and kernel. fastpose/ops/spatial/plan.py defines its terms.
#pragma once

#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "cpu/spatial/convolver.h"

namespace fastpose::spatial {

// A way to compute the messages. Each (sample, joint) goes on to the next one until it is accurate enough.
struct Method {
  bool fourier, float64;
};

// The estimate of round-off, and its limit.
struct Accuracy {
  double norm_factor, peak_factor, tolerance, least_bias;
};

struct Settings {
  Axis rows, columns;
  double beta, eps;
  Accuracy accuracy;
  bool float64;  // the tensors' type
};

// Tensors are contiguous, and come as addresses.
using Address = std::uintptr_t;

struct Call {
  Index batch, joints, sources;
  Address heatmaps, weight, bias;
  Address methods;  // (batch, joints) bytes: the index of the method that gave each result
  int threads;
};

class Model {
 public:
  // The last method must be direct, in float64. Throws std::invalid_argument.
  Model(const Settings& settings, const std::vector<Method>& methods, const std::vector<int>& vertical,
        const std::vector<int>& horizontal);

  // The size of one prior's spectrum, in bytes. An array of them is aligned as a vector is.
  Index spectrum_bytes() const;
  // Reads only the call's weight.
  void transform_priors(const Call& call, Address spectra) const;
  // Fills `out` and the call's methods. `spectra` may be 0.
  void forward(const Call& call, Address spectra, Address out) const;
  // Fills the gradients that are not 0.
  void backward(Call call, Address dout, Address dheatmaps, Address dweight, Address dbias) const;

 private:
  // Calls body(convolver, a value of the tensors' type).
  template <class Body>
  void with_method(std::size_t method, const Body& body) const {
    if (const auto* single = std::get_if<0>(&convolvers_[method])) body(**single, float{});
    else if (settings_.float64) body(*std::get<1>(convolvers_[method]), double{});
    else body(*std::get<1>(convolvers_[method]), float{});
  }

  Settings settings_;
  std::vector<std::variant<std::shared_ptr<Convolver<float>>, std::shared_ptr<Convolver<double>>>> convolvers_;
};

}  // namespace fastpose::spatial
