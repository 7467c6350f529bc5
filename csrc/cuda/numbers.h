// The 16-bit storage types, and wide loads and stores.
#pragma once

#include "cuda/ptx.h"

namespace fastpose {

template <class A, class B>
constexpr bool same_type = false;
template <class A>
constexpr bool same_type<A, A> = true;

template <bool First, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool First, class A, class B>
using Either = typename Choice<First, A, B>::Type;

// Both widen to float implicitly, and narrow only when told: Half(x).
struct Half {
  unsigned short bits;
  Half() = default;
  FASTPOSE_MATH explicit Half(float value) : bits(float_to_half(value)) {}
  FASTPOSE_MATH operator float() const { return half_to_float(bits); }
};

struct BFloat16 {
  unsigned short bits;
  BFloat16() = default;
  FASTPOSE_MATH explicit BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    bits = float_to_bfloat16(value);
#else
    const unsigned word = __float_as_uint(value);
    bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  FASTPOSE_MATH operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// N values that move in one instruction, or in several of 16 bytes. N is a power of two.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T value[N];
  FASTPOSE_MATH T& operator[](int i) { return value[i]; }
  FASTPOSE_MATH const T& operator[](int i) const { return value[i]; }
};

template <int N, class T>
FASTPOSE_MATH Pack<T, N> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <class T, int N>
FASTPOSE_MATH void store_pack(T* to, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// Unless `live`, nothing is read and zeros are written.
template <int Bytes>
FASTPOSE_MATH void copy_async(void* to, const void* from, bool live = true) {
  copy_async_prefix<Bytes>(to, from, live ? Bytes : 0);
}

FASTPOSE_MATH constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

constexpr unsigned whole_warp = 0xffffffff;

}  // namespace fastpose
