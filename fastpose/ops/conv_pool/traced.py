"""The CPU kernels as registered operators, so that torch.compile keeps them within one graph."""

from contextlib import suppress
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastpose.ops.conv_pool import cpu, reference
from fastpose.ops.conv_pool.plan import NotFiniteError, Plan, make_plan
from fastpose.runtime import cpu as builds
from fastpose.runtime.cpu import channels_last
from fastpose.runtime.operators import Pass, define_passes, is_exporting

_BUILT = builds.refusal() is None


def _autocast(mixed: bool) -> torch.autocast:
    # A compiled graph runs with autocast off, so the operators carry its state.
    return torch.autocast("cpu", torch.bfloat16, enabled=mixed, cache_enabled=False)


def _plan(input: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], mixed: bool) -> Plan:
    with _autocast(mixed):
        plan = make_plan(input, weight, bias, padding, 0.0)
    if reason := cpu.refusal(plan, input, weight, bias) if plan.shape.batch else "the batch is empty":
        raise RuntimeError(reason)
    return plan


def _like(tensor: Tensor, size: Any, dtype: torch.dtype) -> Tensor:
    return tensor.new_empty_strided(size, channels_last(size), dtype=dtype)


def _forward_shapes(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], mixed: bool
) -> tuple[Tensor, Tensor]:
    plan = _plan(input, weight, bias, padding, mixed)
    return _like(input, plan.shape.output, plan.dtype), _like(input, plan.shape.output, torch.uint8)


def _forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], mixed: bool
) -> tuple[Tensor, Tensor]:
    plan = _plan(input, weight, bias, padding, mixed)
    with suppress(NotFiniteError):
        out, winners = cpu.forward(plan, input, weight, bias, True)
        assert winners is not None
        return out, winners
    out, winners = _forward_shapes(input, weight, bias, padding, mixed)
    arguments = input, weight, bias, plan.shape.padding
    with _autocast(mixed):
        return out.copy_(reference.conv_relu_pool(*arguments)), winners.copy_(reference.winners(*arguments))


def _backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    winners: Tensor,
    dout: Tensor,
    padding: list[int],
    mixed: bool,
    needed: list[bool],
) -> list[Tensor]:
    plan = _plan(input, weight, bias, padding, mixed)
    for name, tensor, dtype in (("dout", dout, plan.dtype), ("winners", winners, torch.uint8)):
        if (tensor.shape, tensor.dtype) != (plan.shape.output, dtype):
            raise ValueError(f"{name} must have the shape and dtype of the forward pass's result")
    gradients = cpu.backward(plan, input, weight.contiguous(), winners, dout, needed)
    return [gradient for gradient in gradients if gradient is not None]


def _backward_shapes(input: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    floats = [weight.new_empty(size, dtype=torch.float32) for size in (weight.shape, weight.shape[:1])]
    return list(compress([_like(input, input.shape, input.dtype), *floats], others[-1]))


define_passes("conv_pool", "CPU", Pass(_forward, _forward_shapes), Pass(_backward, _backward_shapes))


def record(plan: Plan, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Exporters get standard operators, as does the compiler on a GPU, where it fuses all but the convolution."""
    standard = is_exporting() or torch._C._are_functorch_transforms_active()
    if standard or not (_BUILT and input.is_cpu and plan.shape.batch) or cpu.unsupported(plan, input):
        return reference.conv_relu_pool(input, weight, bias, plan.shape.padding, plan.dropout)
    mixed = torch.is_autocast_enabled("cpu")
    out, _ = torch.ops.fastpose.conv_pool_forward(input, weight, bias, plan.shape.padding, mixed)
    return F.dropout(out, plan.dropout)
