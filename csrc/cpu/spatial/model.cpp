#include "cpu/spatial/model.h"

#include <sys/mman.h>

#include <stdexcept>

namespace fastpose::spatial {

void advise_huge_pages([[maybe_unused]] Address tensor, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Index page = 2 << 20;
  const Index begin = round_up(tensor, page), end = (tensor + bytes) / page * page;
  if (tensor && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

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
