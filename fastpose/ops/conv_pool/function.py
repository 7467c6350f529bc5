"""Chooses a back end for conv_relu_pool and connects it to autograd."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.conv_pool import cpu, reference
from fastpose.ops.conv_pool.plan import Kernels, NotFiniteError, Plan, make_plan
from fastpose.runtime import backend
from fastpose.runtime.derivatives import needs_reference, reference_gradients
from fastpose.runtime.packing import Packed

_KERNELS: dict[str, Kernels] = {"cpu": cpu}


def _refusal(plan: Plan, input: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if backend.current() == "reference":
        return "the back end is 'reference'"
    if input.device.type not in _KERNELS:
        return f"there is no kernel for {input.device.type} tensors"
    if reason := backend.transform_refusal():
        return reason
    if not all(tensor is None or backend.has_memory(tensor) for tensor in (input, weight, bias)):
        return "a tensor subclass needs torch's own ops"
    return _KERNELS[input.device.type].refusal(plan, input, weight, bias)


def describe(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int], dropout: float
) -> str:
    input = input[None] if input.dim() == 3 else input
    plan = make_plan(input, weight, bias, padding, dropout)
    if reason := _refusal(plan, input, weight, bias):
        return f"reference: torch's conv2d and max_pool2d, because {reason}"
    return f"native: {_KERNELS[input.device.type].describe(plan)}"


def _layout(*tensors: Tensor) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


class ConvReluPool(torch.autograd.Function):
    """Saves its inputs and one byte for each output."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, kernels: Kernels, plan: Plan
    ) -> Tensor:
        out, winners = kernels.forward(plan, input, weight, bias, True)
        assert winners is not None
        ctx.kernels, ctx.plan, ctx.layout = kernels, plan, _layout(input, weight, winners)
        ctx.save_for_backward(input, weight, bias, winners)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, winners = ctx.saved_tensors
        plan, needed = ctx.plan, ctx.needs_input_grad[:3]
        # Assigning to `.data`, as `layer.double()` does, changes a saved tensor without autograd's knowledge.
        if _layout(input, weight, winners) != ctx.layout:
            raise RuntimeError(
                "input or weight changed shape, dtype or device after conv_relu_pool's forward pass"
            )
        if not needs_reference([dout]):
            return *ctx.kernels.backward(plan, input, weight, winners, dout, needed), None, None

        def linear(*inputs: Any) -> list[Tensor]:
            x, w, b = (tensor if tensor is None else tensor.to(plan.dtype) for tensor in inputs)
            with torch.autocast(input.device.type, enabled=False):
                return [reference.at_winners(x, w, b, plan.shape.padding, winners, plan.scale)]

        return *reference_gradients(linear, (input, weight, bias), needed, [dout]), None, None


def run(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int | Sequence[int],
    dropout: float,
    packed: Packed | None = None,
) -> Tensor:
    if input.dim() == 3:
        return run(input[None], weight, bias, padding, dropout, packed)[0]
    if torch.jit.is_tracing():
        return reference.conv_relu_pool(input, weight, bias, padding, dropout)
    plan = make_plan(input, weight, bias, padding, dropout)
    if (
        not torch.compiler.is_compiling()
        and plan.shape.batch
        and backend.use_native(_refusal(plan, input, weight, bias))
    ):
        kernels = _KERNELS[input.device.type]
        with suppress(NotFiniteError):
            if torch.is_grad_enabled() and any(
                x is not None and x.requires_grad for x in (input, weight, bias)
            ):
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
    for name, value in (("input", input), ("weight", weight), ("bias", weight if bias is None else bias)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    return run(input, weight, bias, padding, dropout)
