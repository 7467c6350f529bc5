"""Connects the kernels to autograd."""

from typing import Any

import torch
from torch import Tensor

from fastpose.ops.conv_pool import reference
from fastpose.ops.conv_pool.plan import Kernels, Plan
from fastpose.runtime.derivatives import check_unchanged, needs_reference, reference_gradients, signature


class ConvReluPool(torch.autograd.Function):
    """Saves its inputs and one byte for each output."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, kernels: Kernels, plan: Plan
    ) -> Tensor:
        out, winners = kernels.forward(plan, input, weight, bias, True)
        saved = input, weight, bias, winners
        ctx.kernels, ctx.plan, ctx.signature = kernels, plan, signature(saved)
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, winners = saved = ctx.saved_tensors
        check_unchanged(saved, ctx.signature)
        plan, needed = ctx.plan, ctx.needs_input_grad[:3]
        if not needs_reference([dout]):
            return *ctx.kernels.backward(plan, input, weight, winners, dout, needed), None, None

        def linear(x: Tensor, w: Tensor, b: Tensor | None) -> list[Tensor]:
            x, w, b = x.to(plan.dtype), w.to(plan.dtype), None if b is None else b.to(plan.dtype)
            with torch.autocast(input.device.type, enabled=False):
                return [reference.at_winners(x, w, b, plan.shape.padding, winners, plan.scale)]

        return *reference_gradients(linear, (input, weight, bias), needed, [dout]), None, None
