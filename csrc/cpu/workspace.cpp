#include "cpu/workspace.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <new>

namespace fastpose {
namespace {

constexpr std::size_t huge_page = 2 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t idle_limit = 0;  // The sanitizer sees only the bounds of fresh blocks.
#else
constexpr std::size_t idle_limit = 1 << 30;
#endif

struct Pool {
  std::mutex mutex;
  std::multimap<std::size_t, void*> idle;
  std::size_t idle_bytes = 0, used_bytes = 0, peak_bytes = 0, most_ever_used = 0;
  std::atomic<bool> poisoned{false};

  void shrink_to(std::size_t bytes) {
    for (; idle_bytes > bytes; idle.erase(idle.begin())) {
      idle_bytes -= idle.begin()->first;
      std::free(idle.begin()->second);
    }
  }
};

// Never destroyed: tensors may outlive the module.
Pool& pool = *new Pool;

[[maybe_unused]] const int fork_safety =
    pthread_atfork([] { pool.mutex.lock(); }, [] { pool.mutex.unlock(); }, [] { pool.mutex.unlock(); });

void* allocate(std::size_t bytes) {
  void* data;
  if (posix_memalign(&data, bytes >= huge_page ? huge_page : 64, bytes)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (bytes >= huge_page) madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

}  // namespace

Workspace::Workspace(std::size_t bytes) : bytes_(bytes), capacity_(bytes) {
  if (!bytes) return;
  if (bytes <= inline_bytes) {
    data_ = inline_ + -reinterpret_cast<std::uintptr_t>(inline_) % 64;
  } else {
    const std::lock_guard lock(pool.mutex);
    const auto fit = pool.idle.lower_bound(capacity_);
    if (fit != pool.idle.end() && fit->first / 2 <= capacity_) {
      capacity_ = fit->first, data_ = fit->second;
      pool.idle_bytes -= capacity_;
      pool.idle.erase(fit);
    } else {
      // Changing shapes must not pile up blocks that nothing fits.
      pool.shrink_to(pool.most_ever_used);
      data_ = allocate(capacity_);
    }
    pool.used_bytes += capacity_;
    pool.peak_bytes = std::max(pool.peak_bytes, pool.used_bytes);
    pool.most_ever_used = std::max(pool.most_ever_used, pool.used_bytes);
  }
  if (pool.poisoned) std::memset(data_, 0xff, bytes);
}

Workspace::~Workspace() {
  if (bytes_ <= inline_bytes) return;
  const std::lock_guard lock(pool.mutex);
  pool.used_bytes -= capacity_;
  if (capacity_ > idle_limit) {
    std::free(data_);
    return;
  }
  pool.shrink_to(idle_limit - capacity_);
  pool.idle.emplace_hint(pool.idle.lower_bound(capacity_), capacity_, data_);  // The warmest goes out first.
  pool.idle_bytes += capacity_;
}

void Workspace::release_idle() {
  const std::lock_guard lock(pool.mutex);
  pool.shrink_to(0);
  pool.most_ever_used = pool.used_bytes;
}

std::size_t Workspace::take_peak() {
  const std::lock_guard lock(pool.mutex);
  const std::size_t peak = pool.peak_bytes;
  pool.peak_bytes = pool.used_bytes;
  return peak;
}

void Workspace::poison(bool on) { pool.poisoned = on; }

}  // namespace fastpose
