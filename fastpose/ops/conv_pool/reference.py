"""The op in plain torch: the specification that the kernels are tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fastpose.ops.conv_pool.plan import INACTIVE


def conv_relu_pool(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: int | Sequence[int], dropout: float = 0.0
) -> Tensor:
    # ReLU commutes with the maximum, and after it has a quarter of the elements to visit.
    pooled = F.relu(F.max_pool2d(F.conv2d(input, weight, bias, padding=padding), 2))
    dropped = F.dropout(pooled, dropout) if dropout else pooled
    # Channels-last, in a form that vmap accepts.
    return dropped.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def winners(input: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
    """Which element of each window is passed on."""
    unpooled = F.conv2d(input, weight, bias, padding=padding)
    pooled, index = F.max_pool2d(unpooled, 2, return_indices=True)
    row, column = index // unpooled.shape[3], index % unpooled.shape[3]
    return torch.where(pooled <= 0, INACTIVE, row % 2 * 2 + column % 2).to(torch.uint8)


def at_winners(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: tuple[int, int],
    winners: Tensor,
    scale: float,
) -> Tensor:
    """The op once its winners are known, which is linear in each argument."""
    height, width = winners.shape[2:]
    unpooled = F.conv2d(input, weight, bias, padding=padding)[:, :, : 2 * height, : 2 * width]
    pooled = unpooled.new_zeros(())
    for element in range(4):
        pooled = torch.where(winners == element, unpooled[:, :, element // 2 :: 2, element % 2 :: 2], pooled)
    return pooled * scale
