"""The public function, and its choice of back end."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from fastpose.ops.conv_pool import cpu, gpu, reference, traced
from fastpose.ops.conv_pool.function import ConvReluPool
from fastpose.ops.conv_pool.plan import Kernels, NotFiniteError, Packed, Plan, make_plan
from fastpose.runtime import backend
from fastpose.runtime.derivatives import needs_gradient

KERNELS: dict[str, Kernels] = {"cpu": cpu, "cuda": gpu}


def _refusal(plan: Plan, input: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if reason := backend.refusal(input, weight, bias):
        return reason
    if (kernels := KERNELS.get(input.device.type)) is None:
        return f"there is no kernel for {input.device.type} tensors"
    disadvantage = kernels.disadvantage(plan, input) if backend.current() == "auto" else None
    return disadvantage or kernels.refusal(plan, input, weight, bias)


def describe(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int], dropout: float
) -> str:
    input = input[None] if input.dim() == 3 else input
    plan = make_plan(input, weight, bias, padding, dropout)
    if reason := _refusal(plan, input, weight, bias) if plan.shape.batch else "the batch is empty":
        return f"reference: torch's conv2d and max_pool2d, because {reason}"
    return f"native: {KERNELS[input.device.type].describe(plan)}"


def run(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int | Sequence[int],
    dropout: float,
    packed: Packed | None = None,
) -> Tensor:
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")
    if input.dim() == 3:
        return run(input[None], weight, bias, padding, dropout, packed)[0]
    if torch.jit.is_tracing():
        return reference.conv_relu_pool(input, weight, bias, padding, dropout)
    plan = make_plan(input, weight, bias, padding, dropout)
    if torch.compiler.is_compiling():
        return traced.record(plan, input, weight, bias)
    if plan.shape.batch and backend.use_native(_refusal(plan, input, weight, bias)):
        kernels = KERNELS[input.device.type]
        with suppress(NotFiniteError):
            if needs_gradient(input, weight, bias):
                return ConvReluPool.apply(input, weight, bias, kernels, plan)
            return kernels.forward(plan, input, weight, bias, False, packed)[0]
    return reference.conv_relu_pool(input, weight, bias, plan.shape.padding, plan.dropout)


def conv_relu_pool(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int | Sequence[int] = 0,
    dropout: float = 0.0,
) -> Tensor:
    """`dropout(max_pool2d(relu(conv2d(input, weight, bias, padding=padding)), 2))`, with no unpooled tensor.

    `input` is (N, C, H, W) or (C, H, W) in any memory format, `weight` is (filters, C, kh, kw) and `bias` is
    (filters,). The result is channels-last. `dropout` is the share of outputs to drop: pass 0 outside training.
    """
    if not isinstance(weight, Tensor) or not (bias is None or isinstance(bias, Tensor)):
        raise TypeError(
            f"weight and bias must be tensors, got {type(weight).__name__} and {type(bias).__name__}"
        )
    return run(input, weight, bias, padding, dropout)
