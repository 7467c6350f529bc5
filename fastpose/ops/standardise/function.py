"""Connects the kernels to autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastpose.ops.standardise import cpu
from fastpose.runtime import backend
from fastpose.runtime.cpu import refusal as build_refusal
from fastpose.runtime.derivatives import check_unchanged, needs_reference, reference_gradients, signature


def applies(input: Tensor, channels: int) -> bool:
    """Torch's op takes all other calls, and reports the bad ones."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and input.is_cpu
        and input.dtype in (torch.float32, torch.bfloat16)
        and not (backend.refusal(input) or build_refusal())
        and input.dim() == 4
        and input.shape[1] == channels < input.numel()
    )


class Standardise(torch.autograd.Function):
    """Returns what `cpu.forward` does."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, statistics = cpu.forward(input, eps)
        ctx.eps, ctx.signature = eps, signature((input, statistics))
        ctx.save_for_backward(input, statistics)
        ctx.mark_non_differentiable(statistics)
        return out, statistics

    @staticmethod
    def backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, None]:
        input, statistics = saved = ctx.saved_tensors
        check_unchanged(saved, ctx.signature)
        if not needs_reference([dout]):
            return cpu.backward(input, statistics, dout, ctx.eps), None

        def reference(maps: Tensor) -> list[Tensor]:
            return [F.batch_norm(maps, None, None, training=True, eps=ctx.eps)]

        return reference_gradients(reference, [input], [True], [dout])[0], None
