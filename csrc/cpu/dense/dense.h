// The products of a fully connected layer, on all threads. Matrices are contiguous, and arrive as addresses.
#pragma once

#include "cpu/vector.h"

namespace fastpose::dense {

using Address = std::uintptr_t;

// C (rows x columns) = A (rows x depth) B + bias, in float32. B is stored columns x depth if `transposed`. The bias,
// one number a column, may be null.
void multiply(Address a, Address b, bool transposed, Address bias, Address c, Index rows, Index depth, Index columns,
              bool allows_bfloat16, int threads);

// The same for a few rows, where the time goes into reading B: its rows that meet only zeros of A are skipped, so
// it must be finite. B is depth x columns, in float32 or bfloat16.
void multiply_nonzeros(Address a, Address b, bool bfloat16, Address bias, Address c, Index rows, Index depth,
                       Index columns, int threads);

}  // namespace fastpose::dense
