// The host's twin of csrc/cuda/ptx.h, written from the PTX manual. It is found first on the include path.
#pragma once

#include "math/inline.h"

// Forced inlining would only slow the host compiler down.
#undef FASTPOSE_MATH
#define FASTPOSE_MATH inline

namespace fastpose {

template <class T>
T* shared_memory() {
  return reinterpret_cast<T*>(emulator::running->shared);
}

template <class T>
T pin(T value) {
  return __syncwarp(), value;
}
template <class T>
T* pin_shared(T* pointer) {
  return pin(pointer);
}
template <class T>
T* pin_global(T* pointer) {
  return pin(pointer);
}
template <class T>
void keep(T&) {}

inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

// Each errs by about as much as the manual allows, in a direction that the argument's bits decide.
inline float perturbed(double exact, float x, double error) {
  return exact * (1 + error * (int(__float_as_uint(x) * 2654435761u) / 2147483648.0));
}
inline float approximate_reciprocal(float x) { return perturbed(1.0 / x, x, 0x1p-24); }
inline float approximate_exp2(float x) { return x < -126 ? 0 : perturbed(__builtin_exp2(x), x, 0x1p-23); }
inline float approximate_log2(float x) { return perturbed(__builtin_log2(x), x, 0x1p-23); }

template <class T>
void add_to(T* place, T x) {
  *place += x;
}

template <int Bytes>
void copy_async_prefix(void* to, const void* from, int size) {
  emulator::copy_async(to, from, Bytes, size);
}
inline void commit_copies() { emulator::commit_copies(); }
template <int Pending>
void wait_for_copies() {
  emulator::wait_for_copies(Pending);
}

inline void count_up(unsigned* counter) { ++*counter; }
inline void wait_for_count(const unsigned* counter, unsigned count) { emulator::wait_for_count(counter, count); }

#if __CUDA_ARCH__ >= 800
inline unsigned short float_to_bfloat16(float value) {
  const unsigned word = __float_as_uint(value), tie_goes_down = (word & 0x1ffff) == 0x8000;
  return value != value ? 0x7fff : (word + 0x8000 - tie_goes_down) >> 16;
}

inline unsigned floats_to_halves(float low, float high) {
  return float_to_half(low) | unsigned(float_to_half(high)) << 16;
}
inline unsigned floats_to_bfloat16s(float low, float high) {
  return float_to_bfloat16(low) | unsigned(float_to_bfloat16(high)) << 16;
}

inline void mma_half(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  emulator::mma(emulator::Operand::half, c, a, b);
}
inline void mma_bfloat16(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  emulator::mma(emulator::Operand::bfloat16, c, a, b);
}
inline void mma_tf32(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  emulator::mma(emulator::Operand::tf32, c, a, b);
}
#endif

inline void cluster_sync() { emulator::sync_cluster(); }

struct alignas(8) Mailbox {
  unsigned long long state;
};
inline void open_mailbox(Mailbox* mailbox) { emulator::open_mailbox(mailbox); }
inline void expect_bytes(Mailbox* mailbox, int bytes) { emulator::expect_bytes(mailbox, bytes); }
inline void wait_for_round(Mailbox* mailbox, int round) { emulator::wait_for_round(mailbox, round); }
inline void send(void* to, const unsigned (&word)[4], Mailbox* mailbox, int rank) {
  emulator::send(to, word, sizeof word, mailbox, rank);
}

}  // namespace fastpose
