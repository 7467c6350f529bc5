"""Connects the kernels to autograd."""

from typing import Any

import torch
from torch import Tensor

from fastpose.ops.conv_pool import reference
from fastpose.ops.conv_pool.plan import Kernels, Plan
from fastpose.runtime.derivatives import needs_reference, reference_gradients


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

        def linear(x: Tensor, w: Tensor, b: Tensor | None) -> list[Tensor]:
            x, w, b = x.to(plan.dtype), w.to(plan.dtype), None if b is None else b.to(plan.dtype)
            with torch.autocast(input.device.type, enabled=False):
                return [reference.at_winners(x, w, b, plan.shape.padding, winners, plan.scale)]

        return *reference_gradients(linear, (input, weight, bias), needed, [dout]), None, None
