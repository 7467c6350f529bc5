#include "cpu/fma_loop.h"

#include "cpu/threads.h"

namespace fastpose {

double fma_loop(Index repeats, int threads) {
  constexpr int chains = vector_registers * 3 / 4;  // Enough to hide the latency, and none spills.
  std::atomic<int> members{0};
  parallel(threads, [&](int, int) {
    volatile float opaque = 0.5f;
    const Vector<float> half = splat<float>(opaque);
    Vector<float> sums[chains];
    for (auto& sum : sums) sum = splat<float>(opaque);
    for (Index i = 0; i < repeats; ++i) {
#pragma GCC unroll 32
      for (auto& sum : sums) sum = sum * half + half;
    }
    Vector<float> total{};
#pragma GCC unroll 32
    for (const auto& sum : sums) total += sum;
    for (int lane = 0; lane < lanes<float>; ++lane) opaque = total[lane];
    ++members;
  });
  return 2.0 * chains * lanes<float> * repeats * members;
}

}  // namespace fastpose
