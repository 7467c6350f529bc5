"""The public function."""

from torch import Tensor

from fastpose.ops.conv_pool import reference


def conv_relu_pool(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int | tuple[int, int] = 0,
    dropout: float = 0.0,
) -> Tensor:
    """`dropout(max_pool2d(relu(conv2d(input, weight, bias, padding=padding)), 2))`, channels-last."""
    pair = (padding, padding) if isinstance(padding, int) else padding
    return reference.conv_relu_pool(input, weight, bias, pair, dropout)
