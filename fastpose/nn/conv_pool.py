"""A convolutional stage as one layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastpose.ops.conv_pool import function
from fastpose.ops.conv_pool.plan import Packed, checked_dropout, checked_padding


class ConvReluPool(nn.Conv2d):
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
        return function.run(input, *self._arguments())

    def _explain(self, input: Tensor) -> str:
        return function.describe(input, *self._arguments())

    def _freeze(self) -> nn.Module:
        return FrozenConvReluPool(self)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", dropout={self.dropout}" if self.dropout else "")


class FrozenConvReluPool(nn.Module):
    """A copy of a ConvReluPool for inference, which transforms its filters once rather than on every call."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, layer: ConvReluPool) -> None:
        super().__init__()
        self.padding = layer.padding
        for name, tensor in (("weight", layer.weight), ("bias", layer.bias)):
            self.register_buffer(name, None if tensor is None else tensor.detach().clone())
        self._packed: Packed = {}
        self.eval()

    def forward(self, input: Tensor) -> Tensor:
        return function.run(input, self.weight, self.bias, self.padding, 0.0, self._packed)

    def _explain(self, input: Tensor) -> str:
        return function.describe(input, self.weight, self.bias, self.padding, 0.0)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._packed = {}
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._packed = {}
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_packed": {}}
