"""The spatial model as registered operators, for torch.compile and the exporters."""

from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.spatial import function, reference
from fastpose.ops.spatial.arguments import prepare
from fastpose.ops.spatial.plan import Plan, crop, make_plan
from fastpose.runtime.backend import has_memory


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
    wanted: list[bool],
) -> list[Tensor]:
    inputs = prepare(heatmaps, weight, bias, beta, eps)
    out, flags = _forward_shapes(*inputs)
    for name, given, expected in (("dout", dout, out), ("redone", redone, flags)):
        if (given.shape, given.dtype, given.device) != (expected.shape, expected.dtype, expected.device):
            raise ValueError(f"{name} must have the shape, dtype and device of the forward pass's result")
    plan = make_plan(heatmaps, weight, beta, eps)
    if kernels := function.choose(plan, *inputs):
        return [
            x for x in function.native_gradients(kernels, plan, inputs, redone, dout, wanted) if x is not None
        ]
    # Autograd is off inside an operator, but torch.func is not.
    gradients = torch.func.vjp(partial(reference.log_energies, plan), *inputs)[1](dout)
    return [x.contiguous() for x in compress(gradients, wanted)]


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in compress(arguments, arguments[-1])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.constants = inputs[3:]
    ctx.save_for_backward(*inputs[:3], output[1])


def _differentiate(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad
    gradients = iter(
        torch.ops.fastpose.spatial_backward(*ctx.saved_tensors, dout, *ctx.constants, wanted[:3])
    )
    return tuple(next(gradients) if want else None for want in wanted)


_library = torch.library.Library("fastpose", "FRAGMENT")
for _name, _key, _body in (
    ("spatial_messages", "CompositeImplicitAutograd", _exported),
    ("spatial_forward", "CompositeExplicitAutograd", _forward),
    ("spatial_backward", "CompositeExplicitAutograd", _backward),
):
    _library.define(torch.library.infer_schema(_body, mutates_args=(), op_name=_name))
    _library.impl(_name, _body, _key)
torch.library.register_fake("fastpose::spatial_forward", _forward_shapes, lib=_library)
torch.library.register_fake("fastpose::spatial_backward", _backward_shapes, lib=_library)
torch.library.register_autograd(
    "fastpose::spatial_forward", _differentiate, setup_context=_save, lib=_library
)


def trace(heatmaps: Tensor, weight: Tensor, bias: Tensor, beta: float, eps: float) -> Tensor:
    """Record the call, on prepared tensors, in the form that the active tracer can use."""
    if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or heatmaps.shape[0] == 0:
        return in_standard_ops(heatmaps, weight, bias, beta, eps)
    if torch.compiler.is_exporting():
        return torch.ops.fastpose.spatial_messages(heatmaps, weight, bias, beta, eps)
    return torch.ops.fastpose.spatial_forward(heatmaps, weight, bias, beta, eps)[0]
