"""The op in plain torch: the specification that the kernels are tested against."""

import torch
from torch import Tensor
from torch.nn import functional as F


def conv_relu_pool(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int], dropout: float = 0.0
) -> Tensor:
    # ReLU commutes with the maximum, and after it has a quarter of the elements to visit.
    pooled = F.relu(F.max_pool2d(F.conv2d(input, weight, bias, padding=padding), 2))
    return F.dropout(pooled, dropout).contiguous(memory_format=torch.channels_last)
