"""Launches the SIMD kernels of csrc/cpu/conv_pool."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from fastpose.ops.conv_pool.plan import Gradients, NotFiniteError, Packed, Plan
from fastpose.runtime import cpu

_DTYPES = (torch.float32, torch.bfloat16)
# The backward pass keeps offsets into filters and lists in 32 bits.
_MOST_FILTERS, _MOST_TAPS = 1 << 16, 1 << 14
_MANY_WEIGHTS, _FEW_PIXELS = 1 << 20, 64


def unsupported(plan: Plan, input: Tensor) -> str | None:
    for dtype in (plan.dtype, input.dtype):
        if dtype not in _DTYPES:
            return f"the CPU kernels take float32 and bfloat16, not {dtype}"
    if plan.shape.filters > _MOST_FILTERS or plan.shape.kernel_height * plan.shape.kernel_width > _MOST_TAPS:
        return f"the CPU kernels take up to {_MOST_FILTERS} filters of {_MOST_TAPS} taps"
    return None


def refusal(plan: Plan, input: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    return unsupported(plan, input) or cpu.refusal()


def disadvantage(plan: Plan, input: Tensor) -> str | None:
    shape = plan.shape
    if shape.kernel_height * shape.kernel_width == 1 and not (plan.dropout or torch.is_grad_enabled()):
        return "oneDNN is faster at 1 x 1 kernels, where Winograd's transforms save nothing"
    if prod(shape.weight) >= _MANY_WEIGHTS and prod(shape.output) < _FEW_PIXELS * shape.filters:
        return "oneDNN is faster where so few pixels must repay the transform of so many weights"
    return None


def describe(plan: Plan) -> str:
    products = "bfloat16" if _paired(plan) else "float32"
    return f"{cpu.instruction_set()} Winograd forward with {products} products, sparse backward"


def _paired(plan: Plan) -> bool:
    return plan.dtype == torch.bfloat16 and cpu.kernels().conv_pool.can_pair(plan.shape)


def _dense(tensor: Tensor, last: bool) -> Tensor:
    layout = torch.channels_last if last else torch.contiguous_format
    return tensor.contiguous(memory_format=layout)


def _dense_input(plan: Plan, input: Tensor) -> Tensor:
    return _dense(input, plan.shape.channels >= cpu.kernels().conv_pool.planar_below)


def _dense_weight(weight: Tensor) -> Tensor:
    return _dense(weight.float(), weight.is_contiguous(memory_format=torch.channels_last))


def _weight(tensor: Tensor | None) -> tuple[int, bool]:
    return cpu.address(tensor), tensor is not None and not tensor.is_contiguous()


def _pack(plan: Plan, weight: Tensor, paired: bool) -> Tensor:
    native, weight = cpu.kernels().conv_pool, _dense_weight(weight)
    filters = cpu.workspace(native.packed_size(plan.shape, paired), torch.float32)
    native.pack(plan.shape, _weight(weight), paired, filters.data_ptr(), torch.get_num_threads())
    return filters


def forward(
    plan: Plan,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    training: bool,
    packed: Packed | None = None,
) -> tuple[Tensor, Tensor | None]:
    packed, paired = {} if packed is None else packed, _paired(plan)
    key = cpu.instruction_set(), paired, weight.shape
    filters = packed.get(key)
    if filters is None:
        filters = packed[key] = _pack(plan, weight, paired)
    input = _dense_input(plan, input)
    bias = None if bias is None else _dense(bias.float(), False)
    seed = int(torch.randint(1 << 62, (), device="cpu")) if plan.dropout else 0
    out = cpu.empty_maps(plan.shape.output, plan.dtype)
    winners = cpu.empty_maps(plan.shape.output, torch.uint8) if training else None
    finite = cpu.launch(
        cpu.kernels().conv_pool.forward,
        plan.shape,
        cpu.activations(input),
        filters.data_ptr(),
        paired,
        cpu.address(bias),
        plan.dropout,
        plan.scale,
        seed,
        cpu.activations(out),
        cpu.address(winners),
        torch.get_num_threads(),
    )
    if not finite:
        raise NotFiniteError
    return out, winners


def backward(
    plan: Plan, input: Tensor, weight: Tensor, winners: Tensor, dout: Tensor, needed: Sequence[bool]
) -> Gradients:
    native, shape, threads = cpu.kernels().conv_pool, plan.shape, torch.get_num_threads()
    weight, winners, dout = _dense_weight(weight), _dense(winners, True), _dense(dout, True)
    cotangent = cpu.activations(dout), winners.data_ptr(), plan.scale
    dinput = cpu.empty_maps(shape.input, input.dtype) if needed[0] else None
    dweight = torch.empty_like(weight) if needed[1] else None
    dbias = weight.new_empty(shape.filters) if needed[2] else None
    if dweight is not None or dbias is not None:
        input = _dense_input(plan, input)
        native.weight_gradient(
            shape, cpu.activations(input), *cotangent, _weight(dweight), cpu.address(dbias), threads
        )
    if dinput is not None:
        native.input_gradient(
            shape, _weight(weight), _paired(plan), *cotangent, cpu.activations(dinput), threads
        )
    return dinput, dweight, dbias
