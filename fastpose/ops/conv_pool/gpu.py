"""Launches the Triton kernels."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from math import prod
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpose.ops.conv_pool import reference
from fastpose.ops.conv_pool.plan import Gradients, Packed, Plan
from fastpose.runtime import self_check, triton, tuning
from fastpose.runtime.cuda import ceil_div
from fastpose.runtime.derivatives import needs_gradient

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Up to here the unpooled activation's traffic, which the fusion removes, outweighs the arithmetic.
_MOST_CHANNELS, _MOST_TAPS = 3, 128
_SMALLEST_BLOCK = 16  # that tl.dot takes


class Tuning(NamedTuple):
    """The largest block along each axis, and the programs that share the weight gradient's sum."""

    pixels: int = 64
    filters: int = 64
    # The forward pass holds three blocks in registers, and spills with more taps or fewer warps.
    forward_taps: int = 16
    forward_warps: int = 8
    backward_taps: int = 32
    backward_warps: int = 4
    stages: int = 2
    summing_programs: int = 1024


SWEEP = (
    Tuning(pixels=32, forward_warps=4),
    Tuning(pixels=128),
    Tuning(forward_warps=4),
    Tuning(forward_taps=32),
    Tuning(backward_warps=8),
    Tuning(backward_taps=128, backward_warps=8),
    Tuning(stages=1),
    Tuning(stages=3),
    Tuning(summing_programs=256),
    Tuning(summing_programs=4096),
)


@cache
def _kernels() -> ModuleType:
    return import_module("fastpose.ops.conv_pool.gpu_kernels")


def _precision(plan: Plan) -> str:
    allowed = torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"  # type: ignore[attr-defined]
    return "tf32" if allowed and plan.dtype == torch.float32 else "ieee"


def _blocks(size: int, largest: int) -> tuple[int, int]:
    """A block's size, and how many cover `size`."""
    block = max(_SMALLEST_BLOCK, min(largest, 1 << (size - 1).bit_length()))
    return block, ceil_div(size, block)


def _launch(
    kernel: Any, grid: tuple[int, ...], plan: Plan, tensors: Sequence[Any], pixels: int, *blocks: int
) -> None:
    shape, choices = plan.shape, tuning.current(Tuning)
    sizes = pixels, shape.height, shape.width, *shape.output[2:]
    layer = shape.channels, shape.filters, *shape.weight[2:], *shape.padding, _precision(plan)
    warps = choices.forward_warps if kernel is _kernels().forward else choices.backward_warps
    arguments = *tensors, plan.scale, *sizes, *layer, *blocks
    triton.launch(kernel, grid, tensors[0].device, *arguments, num_warps=warps, num_stages=choices.stages)


def _aligned(tensor: Tensor) -> Tensor:
    """For an address off a 16-byte boundary Triton would compile another variant, which no self-check has seen."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _dense(tensor: Tensor) -> Tensor:
    return _aligned(tensor.contiguous(memory_format=torch.channels_last))


def _empty(size: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    return torch.empty(size, dtype=dtype, device=like.device, memory_format=torch.channels_last)


def _forward(
    plan: Plan, input: Tensor, weight: Tensor, bias: Tensor | None, training: bool, seed: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    shape, choices = plan.shape, tuning.current(Tuning)
    out = _empty(shape.output, plan.dtype, input)
    winners = _empty(shape.output, torch.uint8, input) if training else None
    bias = None if bias is None else _aligned(bias.contiguous())
    arguments = _dense(input), _dense(weight), bias, seed, out, winners, round(plan.dropout * 2**24)
    pixels = out.numel() // shape.filters
    filters, filter_blocks = _blocks(shape.filters, choices.filters)
    taps, _ = _blocks(prod(shape.weight[1:]), choices.forward_taps)
    grid = ceil_div(pixels, choices.pixels), filter_blocks
    _launch(_kernels().forward, grid, plan, arguments, pixels, choices.pixels, filters, taps)
    return out, winners


def forward(
    plan: Plan,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    training: bool,
    packed: Packed | None = None,
) -> tuple[Tensor, Tensor | None]:
    # Drawn on the device, so that each replay of a captured graph drops other outputs.
    seed = torch.randint(1 << 62, (), device=input.device) if plan.dropout else None
    return _forward(plan, input, weight, bias, training, seed)


def _weight_gradient(plan: Plan, input: Tensor, winners: Tensor, dout: Tensor) -> tuple[Tensor, Tensor]:
    """Partial sums are added up by torch rather than by atomics, so that the result repeats exactly."""
    shape, choices = plan.shape, tuning.current(Tuning)
    pixels, columns = dout.numel() // shape.filters, prod(shape.weight[1:]) + 1
    filters, filter_blocks = _blocks(shape.filters, choices.filters)
    taps, tap_blocks = _blocks(columns, choices.backward_taps)
    # Pixels are this product's depth, which wants a shorter block than its rows do.
    depth, steps = max(_SMALLEST_BLOCK, choices.pixels // 2), ceil_div(pixels, choices.pixels)
    shares = max(1, min(steps, choices.summing_programs // (filter_blocks * tap_blocks)))
    sums = input.new_empty((shares, shape.filters, columns), dtype=torch.float32)
    grid, tensors = (shares, filter_blocks, tap_blocks), (_dense(input), dout, winners, sums)
    _launch(_kernels().weight_gradient, grid, plan, tensors, pixels, depth, filters, taps)
    total = sums.sum(0)
    dweight = total[:, :-1].unflatten(1, (shape.kernel_height, shape.kernel_width, shape.channels))
    return dweight.permute(0, 3, 1, 2), total[:, -1]


def _input_gradient(plan: Plan, input: Tensor, weight: Tensor, winners: Tensor, dout: Tensor) -> Tensor:
    shape, choices = plan.shape, tuning.current(Tuning)
    dinput = _empty(shape.input, input.dtype, input)
    pixels = dinput.numel() // shape.channels
    # Here the filters are the product's depth, and the channels its columns.
    filters, _ = _blocks(shape.filters, choices.backward_taps)
    channels, channel_blocks = _blocks(shape.channels, choices.filters)
    grid, tensors = (
        (ceil_div(pixels, choices.pixels), channel_blocks),
        (_dense(weight), dout, winners, dinput),
    )
    _launch(_kernels().input_gradient, grid, plan, tensors, pixels, choices.pixels, filters, channels)
    return dinput


def backward(
    plan: Plan, input: Tensor, weight: Tensor, winners: Tensor, dout: Tensor, needed: Sequence[bool]
) -> Gradients:
    winners, dout = _dense(winners), _dense(dout)
    dinput = _input_gradient(plan, input, weight, winners, dout) if needed[0] else None
    dweight, dbias = _weight_gradient(plan, input, winners, dout) if any(needed[1:]) else (None, None)
    return dinput, dweight if needed[1] else None, dbias if needed[2] else None


def _compare(
    plan: Plan, likes: Sequence[Tensor], needed: Sequence[bool], generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """On small integers, which every precision multiplies exactly, so that the winners must agree."""
    shape = plan.shape._replace(
        batch=2, height=plan.shape.kernel_height + 12, width=plan.shape.kernel_width + 15
    )
    # Dropout this rare drops nothing, but runs the same code.
    plan, device = Plan(shape, plan.dtype, 1e-12 if plan.dropout else 0.0), likes[0].device
    *exact, cotangent = (
        torch.randint(-1, 2, size, generator=generator, dtype=torch.float64, device="cpu")
        for size in (*(shape.input, shape.weight, (shape.filters,))[: len(likes)], shape.output)
    )
    input, weight, *bias = (x.to(device, like.dtype) for x, like in zip(exact, likes, strict=True))
    seed = torch.zeros((), dtype=torch.int64, device=device) if plan.dropout else None
    out, winners = _forward(plan, input, weight, bias[0] if bias else None, any(needed), seed)
    leaves = [x.requires_grad_() for x in exact]
    expected = reference.conv_relu_pool(leaves[0], leaves[1], leaves[2] if bias else None, shape.padding)
    yield out, expected
    if winners is not None:
        ours = backward(plan, input, weight, winners, cotangent.to(device, plan.dtype), needed)
        pairs = zip(ours, torch.autograd.grad(expected, leaves, cotangent), strict=False)
        yield from ((gradient, wanted) for gradient, wanted in pairs if gradient is not None)


def refusal(plan: Plan, input: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    shape = plan.shape
    if plan.dtype not in _DTYPES:
        return f"the GPU kernels take float32, float16 and bfloat16, not {plan.dtype}"
    padded = (shape.height + 2 * shape.padding_y) * (shape.width + 2 * shape.padding_x)
    if max(padded * max(shape.batch, shape.channels), weight.numel()) > 2**30:
        return "the GPU kernels take up to 2^30 pixels and weights"
    if (
        max(shape.filters, prod(shape.weight[1:])) > 2**19
    ):  # A grid's second and third axes end at 65,535 blocks.
        return "the GPU kernels take up to 2^19 filters, and as many weights in each"
    if reason := triton.refusal(input.device):
        return reason
    likes = (input, weight) if bias is None else (input, weight, bias)
    needed = needs_gradient(input), needs_gradient(weight), needs_gradient(bias)
    formats = input.device, plan.dtype, *(x.dtype for x in likes), _precision(plan)
    variant = shape.weight, shape.padding, formats, needed, bool(plan.dropout), tuning.current(Tuning)
    tolerance = 1e-5 if plan.dtype == torch.float32 else 1e-2
    return self_check.refusal("conv_relu_pool", variant, partial(_compare, plan, likes, needed), tolerance)


def disadvantage(plan: Plan, input: Tensor) -> str | None:
    if plan.shape.channels > _MOST_CHANNELS or prod(plan.shape.weight[1:]) > _MOST_TAPS:
        return "cuDNN should be faster where arithmetic outweighs the activation's traffic"
    if needs_gradient(input) and not plan.dropout:
        return "cuDNN should be faster at the gradient of an input with so few channels"
    return None


def describe(plan: Plan) -> str:
    products = "TF32" if _precision(plan) == "tf32" else str(plan.dtype).removeprefix("torch.")
    return f"Triton implicit matrix product ({products}) with the pool in its epilogue"
