"""Checks a call's arguments, and says what a back end must provide."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# A winner is 2 * row + column within the pooling window, or this where ReLU or dropout made the output zero.
INACTIVE = 4


class Shape(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int
    filters: int
    kernel_height: int
    kernel_width: int
    padding_y: int
    padding_x: int

    @property
    def padding(self) -> tuple[int, int]:
        return self.padding_y, self.padding_x

    @property
    def input(self) -> tuple[int, int, int, int]:
        return self.batch, self.channels, self.height, self.width

    @property
    def weight(self) -> tuple[int, int, int, int]:
        return self.filters, self.channels, self.kernel_height, self.kernel_width

    @property
    def output(self) -> tuple[int, int, int, int]:
        return (
            self.batch,
            self.filters,
            (self.height + 2 * self.padding_y - self.kernel_height + 1) // 2,
            (self.width + 2 * self.padding_x - self.kernel_width + 1) // 2,
        )


class Plan(NamedTuple):
    shape: Shape
    dtype: torch.dtype  # of the output, which autocast may choose
    dropout: float

    @property
    def scale(self) -> float:
        """What dropout multiplies the surviving outputs by."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
# Where a frozen layer lets a back end keep what it derives from the weight.
Packed = dict[object, Tensor]


class NotFiniteError(ArithmeticError):
    """A kernel met NaN or infinity, and leaves the call to the reference."""


class Kernels(Protocol):
    """A back end. Tensors arrive checked, in any layout; outputs and winners are channels-last."""

    def refusal(self, plan: Plan, input: Tensor, weight: Tensor, bias: Tensor | None) -> str | None: ...

    def disadvantage(self, plan: Plan, input: Tensor) -> str | None:
        """Why "auto" should take torch's ops although the kernels could run.

        With dropout the answer must not depend on autograd's state: torch draws another mask, and a reentrant
        checkpoint runs the call once without autograd and once with it.
        """

    def describe(self, plan: Plan) -> str: ...

    def forward(
        self,
        plan: Plan,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        training: bool,
        packed: Packed | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, if `training`, its winners."""

    def backward(
        self, plan: Plan, input: Tensor, weight: Tensor, winners: Tensor, dout: Tensor, needed: Sequence[bool]
    ) -> Gradients: ...


def checked_padding(padding: int | Sequence[int]) -> tuple[int, int]:
    pair = tuple(padding) if isinstance(padding, (tuple, list)) else (padding, padding)
    if len(pair) != 2 or not all(
        isinstance(size, (int, torch.SymInt, Integral)) and int(size) >= 0 for size in pair
    ):
        raise ValueError(f"padding must be one or two integers, zero or more, got {padding!r}")
    return int(pair[0]), int(pair[1])


def checked_dropout(dropout: float) -> float:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, got {dropout!r}")
    return float(dropout)


def _computed_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    cast = device != "meta" and torch.is_autocast_enabled(device)
    if cast and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def make_plan(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: int | Sequence[int], dropout: float
) -> Plan:
    """Raises an error that names the argument, unless the call is valid."""
    if input.dim() != 4:
        raise ValueError(f"input must be (N, C, H, W) or (C, H, W), got {tuple(input.shape)}")
    if weight.dim() != 4 or 0 in weight.shape:
        raise ValueError(f"weight must be (filters, C, kh, kw) and not empty, got {tuple(weight.shape)}")
    batch, channels, height, width = input.shape
    filters, expected, kernel_height, kernel_width = weight.shape
    if channels != expected:
        raise ValueError(f"input has {channels} channels, but weight expects {expected}")
    if bias is not None and bias.shape != (filters,):
        raise ValueError(f"bias must be ({filters},), got {tuple(bias.shape)}")
    if not input.is_floating_point():
        raise TypeError(f"input must be floating point, got {input.dtype}")
    dtype = _computed_dtype(input)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != input.device:
            raise ValueError(f"{name} is on {tensor.device}, but input is on {input.device}")
        if tensor is not None and tensor.dtype != input.dtype and _computed_dtype(tensor) != dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but input is {input.dtype}")
    shape = Shape(
        batch, channels, height, width, filters, kernel_height, kernel_width, *checked_padding(padding)
    )
    _, _, pooled_height, pooled_width = shape.output
    if height < 1 or width < 1 or pooled_height < 1 or pooled_width < 1:
        raise ValueError(
            f"input of {height} x {width} with padding {shape.padding} is too small for a "
            f"{kernel_height} x {kernel_width} kernel and a 2 x 2 pool"
        )
    return Plan(shape, dtype, checked_dropout(dropout))
