"""cublasGemmEx on host memory, written from cuBLAS's manual."""

import ctypes

import torch

DATA_TYPES = {0: torch.float32, 1: torch.float64, 2: torch.float16, 14: torch.bfloat16}


def _column_major(address, data_type, leading, rows, columns):
    assert leading >= rows > 0 and columns > 0, "cuBLAS refuses this leading dimension"
    dtype = DATA_TYPES[data_type]
    memory = (ctypes.c_char * (((columns - 1) * leading + rows) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (1, leading))


def round_to_tf32(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32).where(x.isfinite(), x)


def gemm_ex(device, arguments, kept_alive):
    transpose_a, transpose_b, m, n, k, alpha, *matrices, compute, algorithm = arguments
    a = _column_major(*matrices[0:3], k, m).T if transpose_a else _column_major(*matrices[0:3], m, k)
    b = _column_major(*matrices[3:6], n, k).T if transpose_b else _column_major(*matrices[3:6], k, n)
    c = _column_major(*matrices[7:10], m, n)
    assert algorithm == -1 and a.dtype == b.dtype
    assert c.dtype == a.dtype or (a.dtype.itemsize, c.dtype) == (2, torch.float32)
    assert compute in {torch.float64: (70,), torch.float32: (69, 77)}.get(a.dtype, (68,))
    scalar = ctypes.c_double if compute == 70 else ctypes.c_float
    alpha, beta = (scalar.from_address(address).value for address in (alpha, matrices[6]))
    if compute == 77:
        a, b = round_to_tf32(a), round_to_tf32(b)
    c.copy_(alpha * (a.double() @ b.double()) + (beta * c.double() if beta else 0))
