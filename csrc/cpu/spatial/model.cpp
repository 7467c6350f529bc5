#include "cpu/spatial/model.h"

#include <stdexcept>

namespace fastpose::spatial {

Model::Model(const Settings& settings, const std::vector<Method>& methods, const std::vector<int>& vertical,
             const std::vector<int>& horizontal)
    : settings_(settings) {
  if (methods.empty() || methods.back().fourier || !methods.back().float64)
    throw std::invalid_argument("the last method must be direct, in float64");
  for (const Method method : methods) {
    const auto add = [&](auto real) {
      using T = decltype(real);
      convolvers_.emplace_back(std::shared_ptr(
          method.fourier ? fourier_convolver<T>(settings.rows, settings.columns, vertical, horizontal)
                         : direct_convolver<T>(settings.rows, settings.columns)));
    };
    if (method.float64 || settings.float64) add(double{});
    else add(float{});
  }
}

}  // namespace fastpose::spatial
