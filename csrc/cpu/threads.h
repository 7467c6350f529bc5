// Parallel regions on the OpenMP pool that torch uses.
#pragma once

#include <atomic>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/vector.h"

namespace fastpose {

// Calls work(thread, team) on each thread of a team, which may be smaller than asked for. `work` must not throw,
// so allocate first. One thread stays out of OpenMP, whose pool does not survive a fork.
template <class Work>
void parallel(int threads, const Work& work) {
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num(), omp_get_num_threads());
    return;
  }
#endif
  work(0, 1);
}

// Spins, because a scan meets it every microsecond; yields if a partner seems to have lost its core.
class alignas(64) Barrier {
 public:
  void wait(int members) {
    if (members == 1) return;
    const Index goal = (arrivals_.fetch_add(1, std::memory_order_acq_rel) / members + 1) * members;
    for (int spins = 0; arrivals_.load(std::memory_order_acquire) < goal;) {
      if (spins == 2000) {
        std::this_thread::yield();
        continue;
      }
      ++spins;
#ifdef __SSE2__
      _mm_pause();
#endif
    }
  }

 private:
  std::atomic<Index> arrivals_{0};
};

// Flushes this thread's subnormal results to zero. Vanishing gradients produce them, and some x86 processors
// take a hundred cycles over each.
class FlushSubnormals {
#ifdef __SSE2__
 public:
  FlushSubnormals() : outer_(_mm_getcsr()) { _mm_setcsr(outer_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(outer_); }

 private:
  unsigned outer_;
#endif
};

}  // namespace fastpose
