"""A convolutional stage as one layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastpose.nn.frozen import Freezable
from fastpose.ops.conv_pool import interface
from fastpose.ops.conv_pool.plan import checked_dropout, checked_padding


class ConvReluPool(Freezable, nn.Conv2d):
    """Conv2d, ReLU, MaxPool2d(2) and Dropout, with the parameters and initialisation of the Conv2d.

    (N, in_channels, H, W) -> (N, out_channels, H', W'), channels-last.
    """

    padding: tuple[int, int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        *,
        padding: int | Sequence[int] = 0,
        bias: bool = True,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        padding = checked_padding(padding)
        super().__init__(
            in_channels, out_channels, kernel_size, padding=padding, bias=bias, device=device, dtype=dtype
        )
        self.dropout = checked_dropout(dropout)

    def _arguments(self) -> tuple[Tensor, Tensor | None, tuple[int, int], float]:
        return self.weight, self.bias, self.padding, self.dropout if self.training else 0.0

    def forward(self, input: Tensor) -> Tensor:
        arguments = self._arguments()
        return interface.run(input, *arguments, self._kept_for(arguments[0]))

    def _explain(self, input: Tensor) -> str:
        return interface.describe(input, *self._arguments())

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", dropout={self.dropout}" if self.dropout else "")
