// Marks a function that both the CPU and the CUDA kernels inline.
#pragma once

#ifdef __CUDACC__
#define FASTPOSE_MATH __device__ __forceinline__
#else
#define FASTPOSE_MATH inline __attribute__((always_inline))
#endif
