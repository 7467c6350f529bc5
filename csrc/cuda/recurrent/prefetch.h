// Three ways to read a step's inputs, each called as `read(slot, address)` for the same list of them.
//
// The resident kernels prefetch through shared memory. Loads into registers do not work for this: the assembler
// waits for all of them before the next inner loop.
#pragma once

#include "cuda/recurrent/arithmetic.h"

namespace fastpose::recurrent {

struct ReadNow {
  template <class Value>
  FASTPOSE_MATH Value operator()(int, const Value* address) const {
    return *address;
  }
};

// A thread reads only its own slots, so it needs no barrier.
template <class Config>
struct Slots {
  static constexpr int stride = Config::capacity * Config::units;
  RealOf<Config>* first;
  unsigned parity;  // of the thread's hidden unit

  // With even sizes, and tensors aligned to a word, a 16-bit value always shares its word with the same neighbour.
  template <class Value>
  static constexpr bool paired = sizeof(Value) == 2 && Config::hidden % 2 == 0 && Config::outputs % 2 == 0;

  // A copy moves at least an aligned word, so a smaller value arrives at its offset within one.
  template <class Value>
  FASTPOSE_MATH unsigned offset(const Value* address) const {
    if constexpr (sizeof(Value) >= 4) return 0;
    else return paired<Value> ? 2 * parity : reinterpret_cast<unsigned long long>(address) % 4;
  }
};

template <class Config>
struct ReadAhead : Slots<Config> {
  template <class Value>
  FASTPOSE_MATH Value operator()(int slot, const Value* address) const {
    const unsigned skipped = this->offset(address);
    const int size = Slots<Config>::template paired<Value> ? 4 : skipped + sizeof(Value);
    copy_async_prefix<sizeof(Value) < 4 ? 4 : sizeof(Value)>(this->first + slot * this->stride,
                                                             reinterpret_cast<const char*>(address) - skipped, size);
    return {};
  }
};

template <class Config>
struct ReadPrefetched : Slots<Config> {
  template <class Value>
  FASTPOSE_MATH Value operator()(int slot, const Value* address) const {
    const char* word = reinterpret_cast<const char*>(this->first + slot * this->stride);
    return *reinterpret_cast<const Value*>(word + this->offset(address));
  }
};

}  // namespace fastpose::recurrent
