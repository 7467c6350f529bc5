"""Chooses between our product and torch's for a fully connected layer, and connects ours to autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastpose.ops.dense import cpu
from fastpose.runtime import backend
from fastpose.runtime.cpu import refusal as build_refusal
from fastpose.runtime.derivatives import check_unchanged, needs_gradient, needs_reference, signature

# Below these, the cost of a call through Python outweighs the gain.
_LEAST_WEIGHTS, _LEAST_PRODUCTS, _LEAST_INPUTS = 1 << 18, 1 << 20, 32


def _dtype(input: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype


def refusal(input: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Why torch's product runs. It is as good in most of these cases, so back end "native" does not raise."""
    tensors = (input, weight) if bias is None else (input, weight, bias)
    if not all(isinstance(x, Tensor) and x.is_cpu for x in tensors):
        return "only CPU tensors gain from our product"
    if reason := backend.refusal(*tensors):
        return reason
    dtypes = {x.dtype for x in tensors}
    if not dtypes | {_dtype(input)} <= {torch.float32, torch.bfloat16}:
        return "our product takes float32 and bfloat16"
    if not torch.is_autocast_enabled("cpu") and dtypes != {torch.float32}:
        return "outside autocast our product takes only float32"
    if weight.dim() != 2 or input.shape[-1:] != weight.shape[1:]:
        return "the input does not fit the weight"
    if bias is not None and bias.shape != weight.shape[:1]:
        return "the bias does not fit the weight"
    outputs, inputs = weight.shape
    if (
        outputs * inputs < _LEAST_WEIGHTS
        or outputs * input.numel() < _LEAST_PRODUCTS
        or inputs < _LEAST_INPUTS
    ):
        return "the layer is small"
    return build_refusal()


class Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Each is needed only for the other's gradient. Like torch, leave the caller free to overwrite it otherwise.
        saved = input if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None
        ctx.dtype, ctx.signature = _dtype(input), signature(saved)
        ctx.save_for_backward(*saved)
        return cpu.forward(input, weight, bias, ctx.dtype, None)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = saved = ctx.saved_tensors
        check_unchanged(saved, ctx.signature)
        dout = dout.float()

        def product(a: Tensor, b: Tensor) -> Tensor:
            return a @ b.float() if needs_reference([a, b]) else cpu.multiply(a, b, None, ctx.dtype)

        return (
            product(dout, weight) if ctx.needs_input_grad[0] else None,
            product(dout.t(), input) if ctx.needs_input_grad[1] else None,
            dout.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _cast_once(weight: Tensor, packed: cpu.Packed) -> Tensor:
    """A GPU's autocast would cast a frozen weight on every call, which moves three times what the product reads."""
    if not (weight.is_cuda and weight.dtype == torch.float32 and torch.is_autocast_enabled("cuda")):
        return weight
    key = "cast", torch.get_autocast_dtype("cuda")
    if (cast := packed.get(key)) is not None or torch.cuda.is_current_stream_capturing():
        return weight if cast is None else cast
    with torch.inference_mode(False):
        cast = weight.to(key[1])
    torch.cuda.current_stream(weight.device).synchronize()  # Later calls may come on other streams.
    packed.setdefault(key, cast)
    return cast


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, packed: cpu.Packed | None = None) -> Tensor:
    """`torch.nn.functional.linear`, which also reports any bad argument."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return F.linear(input, weight, bias)
    if refusal(input, weight, bias):
        return F.linear(input, weight if packed is None else _cast_once(weight, packed), bias)
    if input.dim() != 2:
        return linear(input.reshape(-1, input.shape[-1]), weight, bias, packed).view(*input.shape[:-1], -1)
    if needs_gradient(input, weight, bias):
        return Dense.apply(input, weight, bias)
    return cpu.forward(input, weight, bias, _dtype(input), packed)
