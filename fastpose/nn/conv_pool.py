"""A convolutional stage as one layer."""

import torch
from torch import Tensor, nn

from fastpose.ops.conv_pool.function import conv_relu_pool


class ConvReluPool(nn.Conv2d):
    """Conv2d, ReLU, MaxPool2d(2) and Dropout, with the parameters and initialisation of the Conv2d."""

    padding: tuple[int, int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        *,
        padding: int | tuple[int, int] = 0,
        bias: bool = True,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, padding=padding, bias=bias, device=device, dtype=dtype
        )
        self.dropout = dropout

    def forward(self, input: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return conv_relu_pool(input, self.weight, self.bias, padding=self.padding, dropout=dropout)
