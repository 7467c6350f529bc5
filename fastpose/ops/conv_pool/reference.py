"""The op in plain torch: the specification that the kernels are tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def conv_relu_pool(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: int | Sequence[int], dropout: float = 0.0
) -> Tensor:
    # ReLU commutes with the maximum, and after it has a quarter of the elements to visit.
    pooled = F.relu(F.max_pool2d(F.conv2d(input, weight, bias, padding=padding), 2))
    return F.dropout(pooled, dropout).contiguous(memory_format=torch.channels_last)


def at_winners(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: tuple[int, int],
    winners: Tensor,
    scale: float,
) -> Tensor:
    """The same, once it is known which element of each window is passed on: linear in each argument."""
    height, width = winners.shape[2:]
    unpooled = F.conv2d(input, weight, bias, padding=padding)[:, :, : 2 * height, : 2 * width]
    pooled = unpooled.new_zeros(())
    for element in range(4):
        pooled = torch.where(winners == element, unpooled[:, :, element // 2 :: 2, element % 2 :: 2], pooled)
    return pooled * scale
