"""Launches the products of csrc/cpu/dense, on tensors whose shapes have been checked."""

import torch
from torch import Tensor

from fastpose.runtime import cpu

# With more rows than this, arithmetic outweighs reading the weight, and few inputs are zero in all of them.
FEW_ROWS = 12

# A frozen layer's transposed weight by dtype and shape, or None if it is not finite.
Packed = dict[object, Tensor | None]


def _launch(
    name: str, a: Tensor, b: Tensor, flag: bool, bias: Tensor | None, columns: int, *options: bool
) -> Tensor:
    a, bias = a.float().contiguous(), None if bias is None else bias.float().contiguous()
    rows, depth = a.shape
    out = cpu.empty((rows, columns), a)
    operands = a.data_ptr(), b.data_ptr(), flag, cpu.address(bias), out.data_ptr()
    cpu.launch(
        getattr(cpu.kernels(), name), *operands, rows, depth, columns, *options, torch.get_num_threads()
    )
    return out


def multiply(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`a @ b + bias` in float32, from products at least as precise as `dtype`."""
    transposed = b.t().is_contiguous()
    b = b.float() if transposed else b.float().contiguous()
    return _launch("dense_multiply", a, b, transposed, bias, b.shape[1], dtype == torch.bfloat16)


def forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, packed: Packed | None
) -> Tensor:
    if packed is not None and len(input) <= FEW_ROWS:
        key = dtype, weight.shape
        if key not in packed:
            copy = cpu.workspace(weight.numel(), dtype).view(weight.shape[::-1]).copy_(weight.t())
            packed[key] = copy if copy.isfinite().all() else None
        if (by_input := packed[key]) is not None:
            halved = dtype == torch.bfloat16
            return _launch("dense_multiply_nonzeros", input, by_input, halved, bias, len(weight)).to(dtype)
    return multiply(input, weight.t(), bias, dtype).to(dtype)
