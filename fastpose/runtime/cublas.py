"""Matrix products through torch's cuBLAS, with the precision chosen per call.

`torch.mm` takes its precision from a global flag, and CuPy's wrapper moves the handle to CuPy's stream.
"""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fastpose.runtime.cuda import torch_libraries

_DATA_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}
# Pedantic, because torch's handle would otherwise apply the flag of torch.mm.
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 69, 70, 77
_DEFAULT_ALGORITHM = -1
_NO_REDUCED_PRECISION_REDUCTION = 16  # A long sum may otherwise be split into parts that meet in 16 bits.
_FLOATS, _DOUBLES = (ctypes.c_float * 2)(0, 1), (ctypes.c_double * 2)(0, 1)


@cache
def _gemm_ex() -> Callable[..., int]:
    function = torch_libraries().cublasGemmEx
    pointer, number = ctypes.c_void_p, ctypes.c_int
    matrix: list[Any] = [pointer, number, number]
    function.argtypes = [pointer, *[number] * 5, pointer, *matrix, *matrix, pointer, *matrix, number, number]
    return function


def _call(device: torch.device, arguments: tuple[int, ...], _kept_alive: object) -> None:
    with torch.cuda.device(device):
        handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
        libraries, mode = torch_libraries(), ctypes.c_int()
        libraries.cublasGetMathMode(handle, ctypes.byref(mode))
        libraries.cublasSetMathMode(handle, _NO_REDUCED_PRECISION_REDUCTION)
        status = _gemm_ex()(handle, *arguments)
        libraries.cublasSetMathMode(handle, mode)
    if status:
        raise RuntimeError(f"cublasGemmEx failed with status {status}")


def _layout(matrix: Tensor) -> tuple[int, tuple[int, int, int]]:
    """Whether the matrix is stored transposed, and its address, type and leading dimension."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    transposed = column_stride != 1 and columns != 1
    leading = max(column_stride, rows) if transposed else max(row_stride, columns)
    return int(transposed), (matrix.data_ptr(), _DATA_TYPES[matrix.dtype], leading)


def bind(out: Tensor, a: Tensor, b: Tensor, tf32: bool, accumulate: bool = False) -> Callable[[], None]:
    """A call that queues `out = a @ b` (or `+=`) on the current stream.

    Each matrix has one stride of 1, and for `out` it is the last. `out` may be float32 where a and b have 16 bits.
    """
    (a_transposed, left), (b_transposed, right), (_, result) = _layout(a), _layout(b), _layout(out)
    if a.dtype == torch.float32:
        compute = _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F_PEDANTIC
    else:
        compute = _COMPUTE_64F if a.dtype == torch.float64 else _COMPUTE_32F
    scalars = _DOUBLES if a.dtype == torch.float64 else _FLOATS
    zero = ctypes.addressof(scalars)
    one = zero + ctypes.sizeof(scalars) // 2
    # cuBLAS is column-major, so it sees out' = b' @ a'.
    shape = b_transposed, a_transposed, b.shape[1], *a.shape
    arguments = *shape, one, *right, *left, one if accumulate else zero, *result, compute, _DEFAULT_ALGORITHM
    return partial(_call, out.device, arguments, (out, a, b))
