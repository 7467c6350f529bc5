// Scratch memory from a pool, since the page faults of a fresh buffer cost more than most kernels' work on it.
#pragma once

#include <cstddef>

namespace fastpose {

// Uninitialised, 64-byte aligned, and owned by one caller until it is destroyed. Throws std::bad_alloc.
class Workspace {
 public:
  explicit Workspace(std::size_t bytes);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }
  std::size_t bytes() const { return bytes_; }

  // Returns the idle blocks to the system.
  static void release_idle();
  // The most bytes in use at once since the last call.
  static std::size_t take_peak();
  // For tests: fill every workspace with NaN before use.
  static void poison(bool on);

 private:
  // A tiny call takes a dozen small blocks, and the pool's lock would cost more than its arithmetic.
#ifdef __SANITIZE_ADDRESS__
  static constexpr std::size_t inline_bytes = 0;
#else
  static constexpr std::size_t inline_bytes = 2176;
#endif

  void* data_ = nullptr;
  std::size_t bytes_, capacity_;
  char inline_[inline_bytes + 64];
};

}  // namespace fastpose
