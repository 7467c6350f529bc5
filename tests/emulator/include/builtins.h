// CUDA's keywords and built-in functions, for the host compiler. Add to it what a kernel needs.
#pragma once

#include "machine.h"

#define __device__
#define __host__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) alignas(bytes)

#define threadIdx (emulator::running->thread)
#define blockIdx (emulator::running->block)
#define blockDim (emulator::running->block_size)
#define gridDim (emulator::running->grid_size)

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};

namespace emulator {

template <class T>
T from_lane(const unsigned char* lanes, int lane) {
  T value;
  __builtin_memcpy(&value, lanes + lane * lane_bytes, sizeof value);
  return value;
}

template <class T>
const unsigned char* share(unsigned mask, T value) {
  if (mask != 0xffffffff) fail("the emulator knows only whole warps");
  return exchange(&value, sizeof value);
}

inline int lane() { return threadIdx.x % 32; }

}  // namespace emulator

inline void __syncthreads() { emulator::sync_block(false); }
inline int __syncthreads_or(int vote) { return emulator::sync_block(vote) > 0; }
inline void __syncwarp(unsigned mask = 0xffffffff) { emulator::share(mask, 0); }
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return emulator::from_lane<T>(emulator::share(mask, value), (emulator::lane() & -width) + (lane & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, emulator::lane() ^ bits);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta) {
  return __shfl_sync(mask, value, emulator::lane() + delta < 32 ? emulator::lane() + delta : emulator::lane());
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const unsigned char* lanes = emulator::share(mask, vote != 0);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(emulator::from_lane<bool>(lanes, lane)) << lane;
  return votes;
}

inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }

// Fibers are never pre-empted, so plain code is atomic.
#define ATOMIC(name, update)      \
  template <class T>              \
  T name(T* address, T value) {   \
    const T old = *address;       \
    *address = update;            \
    return old;                   \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicMax, old > value ? old : value)
ATOMIC(atomicExch, value)
#undef ATOMIC

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
T __ldcg(const T* address) {
  return *address;
}

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline long long min(long long a, long long b) { return a < b ? a : b; }
inline long long max(long long a, long long b) { return a > b ? a : b; }

// <math.h> would double the time that a kernel takes to compile. Like CUDA, give each name, its float overload
// and its f form.
#define MATH(name, parameters, arguments)                       \
  extern "C" double name parameters(double) noexcept;           \
  extern "C" float name##f parameters(float) noexcept;          \
  inline float name parameters(float) { return name##f arguments; }
#define ONE(T) (T x)
#define TWO(T) (T x, T y)
#define THREE(T) (T x, T y, T z)
MATH(exp, ONE, (x))
MATH(expm1, ONE, (x))
MATH(log, ONE, (x))
MATH(log2, ONE, (x))
MATH(log1p, ONE, (x))
MATH(tanh, ONE, (x))
MATH(sqrt, ONE, (x))
MATH(fabs, ONE, (x))
MATH(fmin, TWO, (x, y))
MATH(fmax, TWO, (x, y))
MATH(copysign, TWO, (x, y))
MATH(fma, THREE, (x, y, z))
#undef MATH
#undef ONE
#undef TWO
#undef THREE

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __fdividef(float x, float y) { return x / y; }

template <class T>
void sincospi(T x, T* sine, T* cosine) {
  constexpr long double pi = 3.14159265358979323846264338L;
  *sine = __builtin_sinl(pi * x), *cosine = __builtin_cosl(pi * x);
}
