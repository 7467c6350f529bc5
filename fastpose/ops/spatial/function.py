"""Chooses a back end for the spatial model and connects it to autograd."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor

from fastpose.ops.spatial import reference
from fastpose.ops.spatial.plan import Gradients, Kernels, Plan, make_plan
from fastpose.runtime.backend import has_memory, transform_refusal, use_native

_MODULES = {"cpu": "fastpose.ops.spatial.cpu", "cuda": "fastpose.ops.spatial.gpu"}


@cache
def kernels_for(device_type: str) -> Kernels | None:
    name = _MODULES.get(device_type)
    return cast(Kernels, import_module(name)) if name and find_spec(name) else None


def refusal(plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor) -> str | None:
    kernels = kernels_for(heatmaps.device.type)
    if kernels is None:
        return f"there is no kernel for {heatmaps.device.type} tensors"
    if reason := transform_refusal():
        return reason
    if not (has_memory(heatmaps) and has_memory(weight) and has_memory(bias)):
        return "a tensor subclass needs torch's own ops"
    return kernels.refusal(plan, heatmaps, weight)


class SpatialMessages(torch.autograd.Function):
    """Saves only its inputs and one flag per (sample, joint): the backward pass recomputes the messages."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, plan: Plan, *inputs: Tensor) -> Tensor:
        out, redone = kernels.forward(plan, *inputs)
        ctx.kernels, ctx.plan = kernels, plan
        ctx.save_for_backward(*inputs, redone)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        heatmaps, weight, bias, redone = ctx.saved_tensors
        inputs = heatmaps, weight, bias
        gradients = Gradients(
            *(
                torch.empty_like(x) if need else None
                for x, need in zip(inputs, ctx.needs_input_grad[2:], strict=True)
            )
        )
        ctx.kernels.backward(ctx.plan, *inputs, redone, dout.contiguous(), gradients)
        return None, None, *gradients


def spatial_messages(
    heatmaps: Tensor, weight: Tensor, bias: Tensor, *, beta: float = 1.0, eps: float = 1e-6
) -> Tensor:
    """Log-energies (N, J, H, W) from maps (N, S, H, W), weight (J, S, kh, kw) and bias (J, S)."""
    dtype = torch.promote_types(heatmaps.dtype, torch.float32)
    inputs = [tensor.to(dtype).contiguous() for tensor in (heatmaps, weight, bias)]
    plan = make_plan(heatmaps, weight, beta, eps)
    if not use_native(refusal(plan, *inputs)):
        return reference.log_energies(plan, *inputs)
    return SpatialMessages.apply(kernels_for(heatmaps.device.type), plan, *inputs)
