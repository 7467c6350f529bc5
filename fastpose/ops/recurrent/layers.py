"""Runs a stack layer by layer on a back end, outside autograd."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import cast

import torch
from torch import Tensor

from fastpose.ops.recurrent import cpu
from fastpose.ops.recurrent.scan import Kernels, Outputs, Scan, Stack, State, Weights

_BACK_ENDS = {"cpu": "fastpose.ops.recurrent.cpu", "cuda": "fastpose.ops.recurrent.gpu"}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@cache
def kernels_for(device: torch.device) -> Kernels:
    return cast(Kernels, import_module(_BACK_ENDS[device.type]))


def computes_wide(x: Tensor) -> bool:
    """Whether x's back end takes 16-bit tensors as float32, which they then stay from layer to layer."""
    return x.is_cpu


def type_refusal(x: Tensor) -> str | None:
    if not (x.is_cpu or x.is_cuda):
        return f"there is no kernel for {x.device.type} tensors"
    return None if x.dtype in _DTYPES else f"there is no kernel for {x.dtype}"


def refusal(scan: Scan, stack: Stack) -> str | None:
    """Why no kernel can run this stack of plain tensors, or None."""
    return type_refusal(stack.x) or kernels_for(stack.x.device).refusal(scan, stack.x, stack.weights)


def empty_outputs(scan: Scan, stack: Stack, keep_cells: bool) -> tuple[State, Tensor | None]:
    x, entries = stack.x, len(stack.weights)
    h = x.new_empty(entries, scan.batch, scan.outputs)
    c = x.new_empty(entries, scan.batch, scan.hidden) if scan.cell == "lstm" else None
    return State(h, c), x.new_empty(x.shape[0], scan.directions * scan.hidden) if keep_cells else None


def forward(
    kernels: Kernels, scan: Scan, stack: Stack, keep_cells: bool, train: bool
) -> tuple[Outputs, list[Tensor]]:
    """The outputs and, if `train`, the inputs of the later layers followed by what each layer saved."""
    x, initial, weights, masks = stack
    final, cells = empty_outputs(scan, stack, keep_cells)
    if kernels is cpu and not (train or masks):  # Saves the host time of a call per layer.
        y, _ = cpu.forward(scan, 0, x, weights, initial, final, cells, False)
        return Outputs(y, final.h, final.c, cells), []  # type: ignore[arg-type]
    directions = scan.directions
    last = len(weights) // directions - 1
    inputs: list[Tensor] = []
    saved: list[Tensor] = []
    for layer in range(last + 1):
        own = weights[layer * directions : (layer + 1) * directions]
        x, kept = kernels.forward(
            scan, layer, x, own, initial, final, cells if layer == last else None, train
        )
        if layer < last and masks:
            x.mul_(masks[layer])
        if train:
            saved += kept
            inputs += [x] * (layer < last)
    return Outputs(x, cast(Tensor, final.h), final.c, cells), inputs + saved


def backward(
    kernels: Kernels,
    scan: Scan,
    stack: Stack,
    saved: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Gradients in the order of `stack.flatten()`, from one cotangent for each field of `Outputs`."""
    x, initial, weights, masks = stack
    directions, fields = scan.directions, len(Weights._fields)
    layers = len(weights) // directions
    # Hooks that offload saved tensors need not keep their strides.
    saved = [tensor.contiguous() for tensor in saved]
    inputs, saved = [x, *saved[: layers - 1]], saved[layers - 1 :]
    per_layer = len(saved) // layers

    dy, dh, dc, dcells = (None if tensor is None else tensor.contiguous() for tensor in cotangents)
    dinitial = State(
        *(
            torch.empty_like(s) if s is not None and need else None
            for s, need in zip(initial, needed[1:3], strict=True)
        )
    )
    gradients: list[Tensor | None] = [None, *dinitial, *[None] * (len(needed) - 3)]
    for layer in reversed(range(layers)):
        start = 3 + layer * directions * fields
        end = start + directions * fields
        dy, dweights = kernels.backward(
            scan,
            layer,
            inputs[layer],
            weights[layer * directions : (layer + 1) * directions],
            initial,
            saved[layer * per_layer : (layer + 1) * per_layer],
            dy,
            dcells if layer == layers - 1 else None,
            State(dh, dc),
            dinitial,
            any(needed[:start]) if layer else needed[0],
            any(needed[start:end]),
        )
        if dweights:
            gradients[start:end] = [tensor for direction in dweights for tensor in direction]
        if dy is None:
            break
        if layer and masks:
            dy.mul_(masks[layer - 1])
    gradients[0] = dy
    return [gradient if need else None for gradient, need in zip(gradients, needed, strict=True)]
