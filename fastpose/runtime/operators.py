"""Registers kernels as torch operators, so that torch.compile keeps them within one graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_library = torch.library.Library("fastpose", "FRAGMENT")


class Pass(NamedTuple):
    body: Callable[..., Any]  # whose annotations give the operator's schema
    shapes: Callable[..., Any]  # gives uninitialised results like the body's


def define(name: str, dispatch_key: str, body: Callable[..., Any]) -> None:
    """Makes `torch.ops.fastpose.<name>`."""
    _library.define(torch.library.infer_schema(body, mutates_args=(), op_name=name))
    _library.impl(name, body, dispatch_key)


def define_passes(name: str, dispatch_key: str, forward: Pass, backward: Pass) -> None:
    """Makes two operators, of which the second differentiates the first:

    <name>_forward(input, weight, bias, *constants) -> out, flags
    <name>_backward(input, weight, bias, flags, dout, *constants, needed) -> the gradients that are needed
    """
    for full_name, (body, shapes) in ((f"{name}_forward", forward), (f"{name}_backward", backward)):
        define(full_name, dispatch_key, body)
        torch.library.register_fake(f"fastpose::{full_name}", shapes, lib=_library)
    pull_back = getattr(torch.ops.fastpose, f"{name}_backward")

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.constants = inputs[3:]
        ctx.save_for_backward(*inputs[:3], output[1])

    def differentiate(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[:3]
        gradients = iter(pull_back(*ctx.saved_tensors, dout, *ctx.constants, needed))
        return *(next(gradients) if need else None for need in needed), *[None] * len(ctx.constants)

    torch.library.register_autograd(
        f"fastpose::{name}_forward", differentiate, setup_context=save, lib=_library
    )


def is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Dynamo of torch 2.11 takes that call to be true under torch.compile too, unless it runs it rather than trace it.
# This is `torch.compiler.assume_constant_result`, without importing all of Dynamo.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]
