// The one home of inline PTX. tests/emulator/include/cuda/ptx.h is its twin for the host.
// Kernels include no CUDA header: NVRTC then needs no toolkit, and starts in milliseconds.
#pragma once

#include "math/inline.h"

namespace fastpose {

// The block's Config::shared_bytes, aligned to 16. Kernels declare no __shared__ variables of their own.
template <class T>
FASTPOSE_MATH T* shared_memory() {
  extern __shared__ __align__(16) unsigned char block_memory[];
  return reinterpret_cast<T*>(block_memory);
}

FASTPOSE_MATH unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// The value, through a shuffle that no compiler sees through. Without it they recompute loop-invariant addresses
// from the thread's index in every pass, which costs a latency-bound loop more than a register does.
// The whole warp must call these together.
template <class T>
FASTPOSE_MATH T pin(T value) {
  return __shfl_sync(0xffffffff, value, threadIdx.x % 32);
}

template <class T>
FASTPOSE_MATH T* pin_shared(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(pin(shared_address(pointer))));
}

template <class T>
FASTPOSE_MATH T* pin_global(T* pointer) {
  return static_cast<T*>(__cvta_global_to_generic(pin(__cvta_generic_to_global(pointer))));
}

// Keeps a load ahead of the selection that may discard it, which would otherwise become a branch around the load.
FASTPOSE_MATH void keep(float& value) { asm volatile("" : "+f"(value)); }
FASTPOSE_MATH void keep(double& value) { asm volatile("" : "+d"(value)); }

// Conversions, rounding to nearest.

FASTPOSE_MATH float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

FASTPOSE_MATH unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#if __CUDA_ARCH__ >= 800
FASTPOSE_MATH unsigned short float_to_bfloat16(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

FASTPOSE_MATH unsigned floats_to_halves(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

FASTPOSE_MATH unsigned floats_to_bfloat16s(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
#endif

// The special-function unit: about one unit in the last place for the reciprocal, and two for 2^x.

FASTPOSE_MATH float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FASTPOSE_MATH float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Off by 2^-22, or by that share of a result beyond 1.
FASTPOSE_MATH float approximate_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Adds to global memory without fetching the old value, which atomicAdd does in any kernel that has a fence.
FASTPOSE_MATH void add_to(float* place, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(__cvta_generic_to_global(place)), "f"(x));
}

FASTPOSE_MATH void add_to(double* place, double x) {
  asm volatile("red.global.add.f64 [%0], %1;" ::"l"(__cvta_generic_to_global(place)), "d"(x));
}

// Copies from global to shared memory that pass through no register (on sm_75 they do, and finish at once).

// Bytes is 4, 8 or 16, and aligns both addresses. Only the first `size` bytes are read, and zeros follow them.
template <int Bytes>
FASTPOSE_MATH void copy_async_prefix(void* to, const void* from, int size) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = shared_address(to);
  if constexpr (Bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from), "n"(Bytes), "r"(size)
                 : "memory");
#else
  struct alignas(Bytes) Chunk {
    unsigned word[Bytes / 4];
  };
  *static_cast<Chunk*>(to) = size == Bytes ? *static_cast<const Chunk*>(from) : Chunk{};
  for (int i = 0; i < size % Bytes; ++i) static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
#endif
}

// Closes the group of this thread's copies since the last call.
FASTPOSE_MATH void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until no more than the newest Pending groups of this thread are under way.
template <int Pending>
FASTPOSE_MATH void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// A counter in global memory, for the blocks of a cooperative grid. Whoever has waited for a count sees what was
// written before each count_up(), and through __syncthreads() so do the other threads of both blocks.

FASTPOSE_MATH void count_up(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

FASTPOSE_MATH void wait_for_count(const unsigned* counter, unsigned count) {
  unsigned seen;
  do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  while (int(seen - count) < 0);
}

// Tensor cores. A warp adds a (16 x K) * b (K x 8) to c, where a word holds two 16-bit values (K = 16) or one
// float, cut off to TF32 (K = 8). With row = lane / 4 and word = lane % 4:
//   a[0], a[1]  that word of rows `row` and `row + 8`;  a[2], a[3]  word + 4 of the same rows
//   b[0], b[1]  that word and word + 4 of column `row`
//   c[0], c[1]  columns 2 * word and 2 * word + 1 of `row`;  c[2], c[3]  the same of `row + 8`

#if __CUDA_ARCH__ >= 800
#define FASTPOSE_MMA(name, shape_and_types)                                                                       \
  FASTPOSE_MATH void name(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {                        \
    asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                                      \
  }
FASTPOSE_MMA(mma_half, "m16n8k16.row.col.f32.f16.f16.f32")
FASTPOSE_MMA(mma_bfloat16, "m16n8k16.row.col.f32.bf16.bf16.f32")
FASTPOSE_MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")
#undef FASTPOSE_MMA
#endif

// Clusters, from sm_90 on. A block may touch another's shared memory only after a cluster_sync(), and only while
// that block is running.

FASTPOSE_MATH void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
}

// A mailbox counts the bytes that send() delivers to its block. Unlike cluster_sync(), waiting on it does not
// wait for the stores to global memory that are under way.
struct alignas(8) Mailbox {
  unsigned long long state;
};

FASTPOSE_MATH void open_mailbox(Mailbox* mailbox) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\nfence.mbarrier_init.release.cluster;" ::"r"(
                   shared_address(mailbox))
               : "memory");
}

// One thread calls this once per round. The round ends when it has, and that many bytes have come.
FASTPOSE_MATH void expect_bytes(Mailbox* mailbox, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mailbox)), "r"(bytes)
               : "memory");
}

// Waits for the end of round number `round`, which must be the current round or the one before.
// It acquires at the block's scope: all that it guards is shared memory, and the cluster's would also empty the L1 cache.
FASTPOSE_MATH void wait_for_round(Mailbox* mailbox, int round) {
  asm volatile(
      "{\n.reg .pred done;\nwaiting:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra waiting;\n}" ::"r"(shared_address(mailbox)),
      "r"(round & 1)
      : "memory");
}

// Stores 16 aligned bytes at the place `to` of block `rank` (blockIdx.x % cluster), and counts them in its mailbox.
FASTPOSE_MATH void send(void* to, const unsigned (&word)[4], Mailbox* mailbox, int rank) {
  unsigned address, counter;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(to)), "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(counter) : "r"(shared_address(mailbox)), "r"(rank));
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               :
               : "r"(address), "r"(counter), "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3])
               : "memory");
}

}  // namespace fastpose
