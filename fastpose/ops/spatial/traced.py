"""The spatial model as registered operators, for torch.compile and the exporters."""

from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.spatial import function, reference
from fastpose.ops.spatial.checks import prepare
from fastpose.ops.spatial.plan import Plan, crop, make_plan
from fastpose.runtime.backend import has_memory
from fastpose.runtime.operators import Pass, define, define_passes, is_exporting


def in_standard_ops(heatmaps: Tensor, weight: Tensor, bias: Tensor, beta: float, eps: float) -> Tensor:
    """The reference in real arithmetic, for maps of this height and width."""
    (height, width), (kh, kw) = map(int, heatmaps.shape[2:]), map(int, weight.shape[2:])
    plan = Plan(crop(height, kh), crop(width, kw), beta, eps)
    return reference.log_energies(plan, heatmaps, weight, bias, reference.by_matrices)


def _exported(heatmaps: Tensor, weight: Tensor, bias: Tensor, beta: float, eps: float) -> Tensor:
    """An exported program runs our kernels. Lowered further, as for ONNX, it holds standard operators."""
    inputs = prepare(heatmaps, weight, bias, beta, eps)
    return (function.run if has_memory(heatmaps) else in_standard_ops)(*inputs, beta, eps)


def _forward(
    heatmaps: Tensor, weight: Tensor, bias: Tensor, beta: float, eps: float
) -> tuple[Tensor, Tensor]:
    heatmaps, weight, bias = prepare(heatmaps, weight, bias, beta, eps)
    plan = make_plan(heatmaps, weight, beta, eps)
    if kernels := function.choose(plan, heatmaps, weight, bias):
        return kernels.forward(plan, heatmaps, weight, bias)
    out = reference.log_energies(plan, heatmaps, weight, bias)
    return out, out.new_ones(out.shape[:2], dtype=torch.uint8)


def _forward_shapes(heatmaps: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    out = heatmaps.new_empty(heatmaps.shape[0], weight.shape[0], *heatmaps.shape[2:])
    return out, out.new_empty(out.shape[:2], dtype=torch.uint8)


def _backward(
    heatmaps: Tensor,
    weight: Tensor,
    bias: Tensor,
    redone: Tensor,
    dout: Tensor,
    beta: float,
    eps: float,
    needed: list[bool],
) -> list[Tensor]:
    inputs = prepare(heatmaps, weight, bias, beta, eps)
    out, flags = _forward_shapes(*inputs)
    for name, given, expected in (("dout", dout, out), ("redone", redone, flags)):
        if (given.shape, given.dtype, given.device) != (expected.shape, expected.dtype, expected.device):
            raise ValueError(f"{name} must have the shape, dtype and device of the forward pass's result")
    plan = make_plan(heatmaps, weight, beta, eps)
    if kernels := function.choose(plan, *inputs):
        found = function.native_gradients(kernels, plan, [*inputs, redone], dout, needed)
        return [x for x in found if x is not None]
    # Autograd is off inside an operator, but torch.func is not.
    gradients = torch.func.vjp(partial(reference.log_energies, plan), *inputs)[1](dout)
    return [x.contiguous() for x in compress(gradients, needed)]


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in compress(arguments, arguments[-1])]


define("spatial_messages", "CompositeImplicitAutograd", _exported)
define_passes(
    "spatial", "CompositeExplicitAutograd", Pass(_forward, _forward_shapes), Pass(_backward, _backward_shapes)
)


def record(heatmaps: Tensor, weight: Tensor, bias: Tensor, beta: float, eps: float) -> Tensor:
    """Record the call, on prepared tensors, in the form that the active tracer can use."""
    if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or heatmaps.shape[0] == 0:
        return in_standard_ops(heatmaps, weight, bias, beta, eps)
    if is_exporting():
        return torch.ops.fastpose.spatial_messages(heatmaps, weight, bias, beta, eps)
    return torch.ops.fastpose.spatial_forward(heatmaps, weight, bias, beta, eps)[0]
