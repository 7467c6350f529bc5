"""Chooses a back end for the spatial model and connects it to autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.spatial import cpu, gpu, reference
from fastpose.ops.spatial.plan import Gradients, Kernels, Plan, Saved, make_plan
from fastpose.runtime import backend
from fastpose.runtime.cpu import empty as pooled_empty
from fastpose.runtime.derivatives import (
    check_unchanged,
    needs_gradient,
    needs_reference,
    reference_gradients,
    signature,
)

KERNELS: dict[str, Kernels] = {"cpu": cpu, "cuda": gpu}
_KEPT_SIZES = 8


def _refusal(plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor) -> str | None:
    if reason := backend.refusal(heatmaps, weight, bias):
        return reason
    if (kernels := KERNELS.get(heatmaps.device.type)) is None:
        return f"there is no kernel for {heatmaps.device.type} tensors"
    return kernels.refusal(plan, heatmaps, weight)


def choose(plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor) -> Kernels | None:
    """The back end that runs this call, or None for the reference."""
    native = backend.use_native(_refusal(plan, heatmaps, weight, bias))
    return KERNELS[heatmaps.device.type] if native else None


def describe(plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor) -> str:
    if heatmaps.shape[0] == 0:
        return "nothing: the batch is empty"
    if reason := _refusal(plan, heatmaps, weight, bias):
        return f"reference: torch.fft in float64, because {reason}"
    return f"native: {KERNELS[heatmaps.device.type].describe(plan, heatmaps, weight)}"


def _empty_like(tensor: Tensor) -> Tensor:
    return pooled_empty(tensor.shape, tensor) if tensor.is_cpu else torch.empty_like(tensor)


def native_gradients(
    kernels: Kernels, plan: Plan, saved: Sequence[Tensor], dout: Tensor, needed: Sequence[bool]
) -> Gradients:
    dense = Saved._make(tensor.contiguous() for tensor in saved)
    gradients = Gradients._make(
        _empty_like(x) if need else None for x, need in zip(dense[:3], needed, strict=True)
    )
    kernels.backward(plan, dense, dout.contiguous(), gradients)
    return gradients


class SpatialMessages(torch.autograd.Function):
    """Saves only its inputs and one flag per (sample, joint): the backward pass recomputes the messages."""

    @staticmethod
    def forward(
        ctx: Any, heatmaps: Tensor, weight: Tensor, bias: Tensor, kernels: Kernels, plan: Plan
    ) -> Tensor:
        out, redone = kernels.forward(plan, heatmaps, weight, bias)
        saved = heatmaps, weight, bias, redone
        ctx.kernels, ctx.plan, ctx.signature = kernels, plan, signature(saved)
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        saved, plan, needed = ctx.saved_tensors, ctx.plan, ctx.needs_input_grad[:3]
        check_unchanged(saved, ctx.signature)
        if not needs_reference([dout]):
            return *native_gradients(ctx.kernels, plan, saved, dout, needed), None, None
        exact = reference_gradients(lambda *x: [reference.log_energies(plan, *x)], saved[:3], needed, [dout])
        return *exact, None, None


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
    if needs_gradient(heatmaps, weight, bias):
        return SpatialMessages.apply(heatmaps, weight, bias, kernels, plan)
    return kernels.forward(plan, heatmaps, weight, bias, _spectra(kernels, plan, weight, kept))[0]
