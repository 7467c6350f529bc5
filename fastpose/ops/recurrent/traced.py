"""The stack as one registered op, so that torch.compile and torch.export do not unroll it.

Eager calls keep away from it: dispatching a registered op costs more than a short scan.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.recurrent import layers, reference
from fastpose.ops.recurrent.scan import Outputs, Scan, Stack
from fastpose.runtime import backend
from fastpose.runtime.operators import is_exporting

# Lists of tensors cannot hold None, so `present` says which entries of Stack.flatten() they are.
_CALL = (
    "bool[] present, Tensor? lengths, Tensor? offsets, Tensor? reset, str cell, int hidden, int outputs, "
    "int directions, SymInt steps, SymInt batch, "
    "ScalarType dtype, bool lone, int entries, bool keep_cells, str backend"
)


class _Call:
    def __init__(self, tensors: Sequence[Tensor], present: Sequence[bool], *description: Any) -> None:
        lengths, offsets, reset, *sizes, lone, self.entries, self.keep_cells, self.backend = description
        self.present = present
        self.scan = Scan(*sizes, lengths, offsets, reset, lone)  # type: ignore[call-arg, misc]
        self.stack = self.stack_of([tensor.contiguous() for tensor in tensors])
        self.outputs_present = _outputs_present(self.scan, self.keep_cells)
        self.kernels = layers.kernels_for(tensors[0].device)

    def stack_of(self, tensors: Sequence[Tensor]) -> Stack:
        return Stack.unflatten(_spread(tensors, self.present), self.entries)

    def is_native(self) -> bool:
        with backend.backend(self.backend):
            return self.scan.batch > 0 and backend.use_native(layers.refusal(self.scan, self.stack))

    def reference(self, *tensors: Tensor) -> list[Tensor]:
        return _given(
            reference.run(self.scan._replace(dtype=tensors[0].dtype), self.stack_of(tensors), self.keep_cells)
        )

    def empty_results(self, train: bool) -> list[Tensor]:
        scan, (x, _, weights, _), directions = self.scan, self.stack, self.scan.directions
        ys = [x.new_empty(x.shape[0], directions * scan.outputs) for _ in range(self.entries // directions)]
        final, cells = layers.empty_outputs(scan, self.stack, self.keep_cells)
        results = _given([ys.pop(), *final, cells])
        if train:
            results += ys
            for layer, own in enumerate([x, *ys]):
                results += self.kernels.saved_like(
                    scan, own, weights[layer * directions : (layer + 1) * directions]
                )
        return results


def _outputs_present(scan: Scan, keep_cells: bool) -> list[bool]:
    return [True, True, scan.cell == "lstm", keep_cells]


def _given(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _spread(tensors: Sequence[Any], present: Sequence[bool]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if flag else None for flag in present]


@torch.library.custom_op(
    "fastpose::recurrent", mutates_args=(), schema=f"(Tensor[] tensors, bool train, {_CALL}) -> Tensor[]"
)
def _forward(tensors: Sequence[Tensor], train: bool, *description: Any) -> list[Tensor]:
    call = _Call(tensors, *description)
    if call.is_native():
        outputs, saved = layers.forward(call.kernels, call.scan, call.stack, call.keep_cells, train)
        return _given(outputs) + saved
    results = call.empty_results(train)
    for result, value in zip(results, call.reference(*tensors), strict=False):
        result.copy_(value)
    return results


@_forward.register_fake
def _(tensors: Sequence[Tensor], train: bool, *description: Any) -> list[Tensor]:
    return _Call(tensors, *description).empty_results(train)


@torch.library.custom_op(
    "fastpose::recurrent_backward",
    mutates_args=(),
    schema=f"(Tensor[] tensors, bool[] needed, Tensor[] saved, Tensor?[] cotangents, {_CALL}) -> Tensor[]",
)
def _backward(
    tensors: Sequence[Tensor],
    needed: Sequence[bool],
    saved: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    *description: Any,
) -> list[Tensor]:
    call = _Call(tensors, *description)
    if not call.is_native():
        # An op's body runs below autograd, which torch.func does not need.
        outputs, pull_back = torch.func.vjp(call.reference, *tensors)[:2]
        full = [torch.zeros_like(y) if dy is None else dy for y, dy in zip(outputs, cotangents, strict=True)]
        return [
            dx.clone(memory_format=torch.contiguous_format)
            for dx, need in zip(pull_back(full), needed, strict=True)
            if need
        ]
    # An exported program saves nothing, since it is mostly run for inference.
    saved = saved or layers.forward(call.kernels, call.scan, call.stack, call.keep_cells, train=True)[1]
    wanted = [bool(need) for need in _spread(needed, call.present)]
    gradients = layers.backward(
        call.kernels, call.scan, call.stack, saved, _spread(cotangents, call.outputs_present), wanted
    )
    inputs = [tensor for tensor, need in zip(tensors, needed, strict=True) if need]
    # The gradients of a GPU layer are views of one buffer, and an op's results may not share memory.
    return [
        dx.to(x.dtype, copy=dx._base is not None) for dx, x in zip(_given(gradients), inputs, strict=True)
    ]


@_backward.register_fake
def _(tensors: Sequence[Tensor], needed: Sequence[bool], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(tensors, needed, strict=True) if need]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, _, ctx.present, lengths, offsets, reset, *ctx.sizes = inputs
    ctx.outputs = sum(_Call(tensors, *inputs[2:]).outputs_present)
    ctx.needed = [tensor.requires_grad for tensor in tensors]
    ctx.mark_non_differentiable(*output[ctx.outputs :])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(lengths, offsets, reset, *tensors, *output[ctx.outputs :])


def _differentiate(ctx: Any, cotangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
    lengths, offsets, reset, *rest = ctx.saved_tensors
    tensors, saved = rest[: len(ctx.needed)], rest[len(ctx.needed) :]
    description = ctx.present, lengths, offsets, reset, *ctx.sizes
    gradients = _backward(tensors, ctx.needed, saved, cotangents[: ctx.outputs], *description)
    return _spread(gradients, ctx.needed), None, *[None] * len(description)


_forward.register_autograd(_differentiate, setup_context=_save)


def run(scan: Scan, stack: Stack, keep_cells: bool) -> Outputs:
    flat = stack.flatten()
    tensors = _given(flat)
    differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    results = _forward(
        tensors,
        differentiated and not is_exporting(),
        [tensor is not None for tensor in flat],
        scan.lengths,
        scan.offsets,
        scan.reset,
        *scan[:7],
        scan.lone,
        len(stack.weights),
        keep_cells,
        backend.current(),
    )
    return Outputs(*_spread(results, _outputs_present(scan, keep_cells)))
