// Small kernels, right and wrong, for testing the run time and the emulator.
#pragma once

#include "cuda/numbers.h"

namespace fastpose {

template <class Config>
struct ProbeArguments {
  using T = typename Config::T;
  const T* x;
  int shift;  // leaves a gap before the next pointer
  T* y;
  float scale;
  long long offset, count;
};

// Reverses each block's values through shared memory.
template <class Config>
__device__ void reverse(const ProbeArguments<Config>& args) {
  using T = typename Config::T;
  T* tile = shared_memory<T>();
  const long long i = blockIdx.x * Config::threads + threadIdx.x;
  tile[threadIdx.x] = args.x[i + args.shift];
  if (Config::synchronised) __syncthreads();
  if (i < args.count) args.y[i + args.offset] = T(args.scale * tile[Config::threads - 1 - threadIdx.x]);
}

template <class Config>
__device__ void copy_packs(const ProbeArguments<Config>& args) {
  store_pack(args.y + 4 * threadIdx.x, load_pack<4>(args.x + 4 * threadIdx.x + args.shift));
}

template <class Config>
__device__ void divergent_shuffle(const ProbeArguments<Config>& args) {
  if (threadIdx.x < 16) args.y[threadIdx.x] = __shfl_xor_sync(whole_warp, args.x[threadIdx.x], 1);
}

#if __CUDA_ARCH__ >= 900
// Each block gets the values of the one before it in the cluster.
template <class Config>
__device__ void pass_on(const ProbeArguments<Config>& args) {
  Mailbox* mailbox = shared_memory<Mailbox>();
  float* tile = reinterpret_cast<float*>(mailbox + 2) + 4 * threadIdx.x;
  const int i = 4 * (blockIdx.x * Config::threads + threadIdx.x);
  if (threadIdx.x == 0) open_mailbox(mailbox), expect_bytes(mailbox, 16 * Config::threads);
  cluster_sync();
  const auto words = __builtin_bit_cast(Pack<unsigned, 4>, load_pack<4>(args.x + i));
  send(tile, words.value, mailbox, (blockIdx.x + 1) % Config::cluster);
  wait_for_round(mailbox, 0);
  store_pack(args.y + i, load_pack<4>(tile));
}

// y (16 x 8) = x[0:16] * x[16:24]', for rows of eight words.
template <class Config>
__device__ void multiply(const ProbeArguments<Config>& args) {
  using T = typename Config::T;
  const int row = threadIdx.x / 4, word = threadIdx.x % 4;
  const unsigned* x = reinterpret_cast<const unsigned*>(args.x) + row * 8 + word;
  const unsigned a[4] = {x[0], x[64], x[4], x[68]}, b[2] = {x[128], x[132]};
  float c[4] = {};
  same_type<T, Half> ? mma_half(c, a, b) : same_type<T, BFloat16> ? mma_bfloat16(c, a, b) : mma_tf32(c, a, b);
  for (int i = 0; i < 4; ++i) args.y[(row + i / 2 * 8) * 8 + 2 * word + i % 2] = T(c[i]);
}
#endif

}  // namespace fastpose
