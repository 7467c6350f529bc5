// The yardstick of the benchmarks: multiply-adds that touch no memory.
#pragma once

#include "cpu/vector.h"

namespace fastpose {

// Runs `repeats` rounds of independent float multiply-adds on each thread, and returns the operations done.
double fma_loop(Index repeats, int threads);

}  // namespace fastpose
