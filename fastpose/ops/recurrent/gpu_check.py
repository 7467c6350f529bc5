"""Compares a program's kernels with the reference before their first use."""

from collections.abc import Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor

from fastpose.ops.recurrent import layers, reference
from fastpose.ops.recurrent.gpu_program import Program
from fastpose.ops.recurrent.scan import GATES, Kernels, Scan, Stack, State, Weights
from fastpose.runtime import self_check

# Four steps use each of a team's buffers twice.
_STEPS, _INPUTS = 4, 40


def refusal(program: Program, device: torch.device) -> str | None:
    """Why the program must not run. The kernels that serve every size are checked once, at a small one."""
    card, layer, tuning = program.card, program.layer, program.tuning
    tolerance = (
        5e-2 if layer.dtype is torch.bfloat16 else 1e-2 if layer.tf32 or layer.dtype.itemsize == 2 else 1e-4
    )

    def general(generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        program.compile()
        small = layer._replace(hidden=24, outputs=16 if layer.projects else 24)
        for products, side in (("own", 32), ("own", 64), ("cublas", 0)):
            choices = tuning._replace(scan="stepwise", products=products, side=side)
            yield from _compare(Program(card, small, choices), 5, device, generator)

    reason = self_check.refusal("recurrent cell", (card, program.general_variants), general, tolerance)
    if reason or not program.plan:
        return reason
    # Two tiles, each as full as it can be.
    capacity = max(program.plan.forward.capacity, program.plan.backward.capacity)
    resident = Program(card, layer, tuning._replace(scan="resident", tile_rows=capacity))
    compare = partial(_compare, resident, 2 * capacity, device)
    return self_check.refusal("resident scan", (card, program.resident_variants), compare, tolerance)


def _random_stack(program: Program, batch: int, generator: torch.Generator) -> tuple[Scan, Stack]:
    cell, hidden, outputs, dtype, weight_dtype, peepholes, projects, _ = program.layer
    width = GATES[cell] * hidden

    def draw(*shape: int, scale: float = 1.0, dtype: torch.dtype = weight_dtype) -> Tensor:
        uniform = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return uniform.sub_(0.5).mul_(2 * scale).to(dtype)

    def direction() -> Weights:
        # Rounding must not move a ReLU across its kink, where the gradient jumps.
        bias, gain = (draw(width).sign() * 4, 0.1) if cell == "rnn_relu" else (draw(width), 1.0)
        return Weights(
            draw(width, _INPUTS, scale=_INPUTS**-0.5),
            draw(width, outputs, scale=gain * outputs**-0.5),
            bias,
            draw(width),
            draw(outputs, hidden, scale=2 * hidden**-0.5) if projects else None,
            draw(3, hidden) if peepholes else None,
        )

    lengths = torch.full((batch,), _STEPS, device="cpu")
    reset = torch.zeros(_STEPS * batch, dtype=torch.bool, device="cpu")
    lengths[-1], reset[2 * batch] = _STEPS - 1, True
    initial = State(draw(2, batch, outputs), draw(2, batch, hidden) if cell == "lstm" else None)
    scan = Scan(cell, hidden, outputs, 2, _STEPS, batch, dtype, lengths, None, reset)
    return scan, Stack(draw(_STEPS * batch, _INPUTS, dtype=dtype), initial, [direction(), direction()])


def _compare(
    program: Program, batch: int, device: torch.device, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    program.compile()
    scan, stack = _random_stack(program, batch, generator)
    keep_cells, flat = scan.cell == "lstm", stack.flatten()
    exact = [None if tensor is None else tensor.detach().double().requires_grad_() for tensor in flat]
    expected = reference.run(scan._replace(dtype=torch.float64), Stack.unflatten(exact, 2), keep_cells)
    # An output is as good a cotangent as any, and this way the sums over the batch do not cancel.
    cotangents = [None if output is None else output.detach().to(scan.dtype) for output in expected]
    given = [(output, dy.double()) for output, dy in zip(expected, cotangents, strict=True) if dy is not None]
    torch.autograd.backward(*zip(*given, strict=True))  # type: ignore[arg-type]

    def moved(tensors: list[Tensor | None]) -> list[Tensor | None]:
        return [None if tensor is None else tensor.to(device) for tensor in tensors]

    lengths, reset = moved([scan.lengths, scan.reset])
    scan, stack = scan._replace(lengths=lengths, reset=reset), Stack.unflatten(moved(flat), 2)
    kernels = cast(Kernels, program)
    outputs, saved = layers.forward(kernels, scan, stack, keep_cells, train=True)
    gradients = layers.backward(kernels, scan, stack, saved, moved(cotangents), [x is not None for x in flat])
    dexact = [None if tensor is None else tensor.grad for tensor in exact]
    for ours, wanted in zip((*outputs, *gradients), (*expected, *dexact), strict=True):
        if ours is not None and wanted is not None:
            yield ours, wanted
