"""Chooses a back end for the spatial model and connects it to autograd."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor

from fastpose.ops.spatial import reference
from fastpose.ops.spatial.plan import Gradients, Kernels, Plan, make_plan
from fastpose.runtime import cpu
from fastpose.runtime.backend import current, has_memory, transform_refusal, use_native
from fastpose.runtime.derivatives import check_unchanged, needs_reference, reference_gradients, signature

_MODULES = {"cpu": "fastpose.ops.spatial.cpu", "cuda": "fastpose.ops.spatial.gpu"}
_KEPT_SIZES = 8


@cache
def _kernels_for(device_type: str) -> Kernels | None:
    name = _MODULES.get(device_type)
    return cast(Kernels, import_module(name)) if name and find_spec(name) else None


def _refusal(
    kernels: Kernels | None, plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor
) -> str | None:
    if kernels is None:
        return f"there is no kernel for {heatmaps.device.type} tensors"
    if reason := transform_refusal():
        return reason
    if not (has_memory(heatmaps) and has_memory(weight) and has_memory(bias)):
        return "a tensor subclass needs torch's own ops"
    return kernels.refusal(plan, heatmaps, weight)


def choose(plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor) -> Kernels | None:
    """The back end that runs this call, or None for the reference."""
    if current() == "reference":
        return None
    kernels = _kernels_for(heatmaps.device.type)
    return kernels if use_native(_refusal(kernels, plan, heatmaps, weight, bias)) else None


def describe(plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor) -> str:
    if heatmaps.shape[0] == 0:
        return "nothing: the batch is empty"
    kernels = _kernels_for(heatmaps.device.type)
    chosen = "the back end is 'reference'" if current() == "reference" else None
    reason = chosen or _refusal(kernels, plan, heatmaps, weight, bias)
    if reason or kernels is None:
        return f"reference: torch.fft in float64, because {reason}"
    return f"native: {kernels.describe(plan, heatmaps, weight)}"


def _empty_like(tensor: Tensor) -> Tensor:
    return cpu.empty(tensor.shape, tensor) if tensor.is_cpu else torch.empty_like(tensor)


def native_gradients(
    kernels: Kernels,
    plan: Plan,
    inputs: Sequence[Tensor],
    redone: Tensor,
    dout: Tensor,
    wanted: Sequence[bool],
) -> Gradients:
    heatmaps, weight, bias = inputs = [tensor.contiguous() for tensor in inputs]
    gradients = Gradients(*(_empty_like(x) if want else None for x, want in zip(inputs, wanted, strict=True)))
    # Autograd may pass zeros that own no memory.
    dout = dout.clone() if dout._is_zerotensor() else dout
    kernels.backward(plan, heatmaps, weight, bias, redone.contiguous(), dout.contiguous(), gradients)
    return gradients


class SpatialMessages(torch.autograd.Function):
    """Saves only its inputs and one flag per (sample, joint): the backward pass recomputes the messages."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        out, redone = kernels.forward(plan, heatmaps, weight, bias)
        saved = heatmaps, weight, bias, redone
        ctx.kernels, ctx.plan, ctx.signature = kernels, plan, signature(saved)
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        *saved, redone = ctx.saved_tensors
        check_unchanged([*saved, redone], ctx.signature)
        plan, wanted = ctx.plan, ctx.needs_input_grad[2:]
        if needs_reference([dout]):
            return (
                None,
                None,
                *reference_gradients(lambda *x: [reference.log_energies(plan, *x)], saved, wanted, [dout]),
            )
        return None, None, *native_gradients(ctx.kernels, plan, saved, redone, dout, wanted)


def _spectra(kernels: Kernels, plan: Plan, weight: Tensor, kept: dict[object, Any] | None) -> Tensor | None:
    """A frozen layer's spectra. They are never evicted, since a captured graph may point to them."""
    if kept is None:
        return None
    key = plan, kernels.spectra_layout()
    if key not in kept and len(kept) < _KEPT_SIZES:
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        spectra = kernels.spectra(plan, weight)
        if weight.is_cuda:
            # Later calls may come on other streams.
            torch.cuda.current_stream(weight.device).synchronize()
        return kept.setdefault(key, spectra)
    return kept.get(key)


def run(
    heatmaps: Tensor,
    weight: Tensor,
    bias: Tensor,
    beta: float,
    eps: float,
    kept: dict[object, Any] | None = None,
) -> Tensor:
    """The eager call, on checked and contiguous tensors that are all float32 or all float64."""
    plan = make_plan(heatmaps, weight, beta, eps)
    if heatmaps.shape[0] == 0:  # which torch.fft refuses
        return reference.log_energies(plan, heatmaps, weight, bias, reference.by_matrices)
    kernels = choose(plan, heatmaps, weight, bias)
    if kernels is None:
        return reference.log_energies(plan, heatmaps, weight, bias)
    if torch.is_grad_enabled() and (heatmaps.requires_grad or weight.requires_grad or bias.requires_grad):
        return SpatialMessages.apply(kernels, plan, heatmaps, weight, bias)
    return kernels.forward(plan, heatmaps, weight, bias, _spectra(kernels, plan, weight, kept))[0]
