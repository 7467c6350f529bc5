"""Chooses how a checked stack runs, and connects the kernels to autograd with one node for all its layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.recurrent import layers, onnx, reference, stock, traced
from fastpose.ops.recurrent.scan import FrozenWeights, Kernels, Outputs, Scan, Stack, each
from fastpose.runtime import backend
from fastpose.runtime.derivatives import check_unchanged, needs_reference, reference_gradients, signature
from fastpose.runtime.operators import is_exporting


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, scan: Scan, stack: Stack, keep_cells: bool, *flat: Tensor) -> Any:
        outputs, saved = layers.forward(kernels, scan, stack, keep_cells, train=True)
        ctx.kernels, ctx.scan, ctx.entries, ctx.keep_cells = kernels, scan, len(stack.weights), keep_cells
        ctx.signature = signature(flat)
        # Saving lengths and reset makes autograd object if they are overwritten before the backward pass.
        ctx.save_for_backward(scan.lengths, scan.reset, *flat, *saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[4:]
        tensors = ctx.saved_tensors[2:]
        flat, saved = tensors[: len(needed)], tensors[len(needed) :]
        check_unchanged(flat, ctx.signature)
        if needs_reference(cotangents):
            gradients = reference_gradients(
                lambda *inputs: reference.run(
                    ctx.scan._replace(dtype=flat[0].dtype),
                    Stack.unflatten(inputs, ctx.entries),
                    ctx.keep_cells,
                ),
                flat,
                needed,
                cotangents,
            )
        else:
            stack = Stack.unflatten([None if x is None else x.contiguous() for x in flat], ctx.entries)
            gradients = layers.backward(ctx.kernels, ctx.scan, stack, saved, cotangents, needed)
        return None, None, None, None, *gradients


def _eager_refusal(scan: Scan, stack: Stack, plain: bool) -> str | None:
    if reason := backend.transform_refusal():
        return reason
    if not plain:
        return "torch.jit.trace and tensor subclasses need torch's own ops"
    return layers.refusal(scan, stack)


def _takes_stock_op(scan: Scan, stack: Stack, keep_cells: bool) -> bool:
    """Torch's fused op is the quicker fallback, but it has no rules for vmap or forward mode."""
    return (
        backend.current() == "auto"
        and not backend.transform_refusal()
        and stock.supports(scan, stack, keep_cells)
    )


def _disadvantage(scan: Scan, stack: Stack, keep_cells: bool) -> str | None:
    reason = layers.kernels_for(stack.x.device).disadvantage(scan, stack.x, stack.weights)
    return reason if reason and _takes_stock_op(scan, stack, keep_cells) else None


def with_masks(scan: Scan, stack: Stack, dropout: float) -> Stack:
    """Draws dropout as torch's CPU layers do, so that equal seeds give equal masks."""
    if not dropout:
        return stack
    ones = stack.x.new_ones(()).expand(stack.x.shape[0], scan.directions * scan.outputs)
    between = range(len(stack.weights) // scan.directions - 1)
    return stack._replace(masks=[torch.dropout(ones, dropout, True).contiguous() for _ in between])


def _widened(group: Any) -> Any:
    return each(group, lambda tensor: tensor.float())


def _working_stack(scan: Scan, stack: Stack) -> Stack:
    if scan.dtype.itemsize > 2:
        return stack
    if not layers.computes_wide(stack.x):
        return stack._replace(x=stack.x.to(scan.dtype))
    x, initial, weights, _ = stack
    if type(weights) is not FrozenWeights:
        weights = [_widened(direction) for direction in weights]
    else:
        if torch.float32 not in weights.derived:
            weights.derived[torch.float32] = FrozenWeights(map(_widened, weights))
        weights = weights.derived[torch.float32]
    return Stack(x.float(), _widened(initial), weights)


def _in_working_dtype(
    run: Callable[[Scan, Stack, bool], Outputs], scan: Scan, stack: Stack, dropout: float, keep_cells: bool
) -> Outputs:
    outputs = run(scan, with_masks(scan, _working_stack(scan, stack), dropout), keep_cells)
    if outputs.y.dtype == scan.dtype:
        return outputs
    return each(outputs, lambda tensor: tensor.to(scan.dtype))


def _run_kernels(scan: Scan, stack: Stack, keep_cells: bool) -> Outputs:
    kernels = layers.kernels_for(stack.x.device)
    if torch.is_grad_enabled():
        flat = stack.flatten()
        if any(tensor is not None and tensor.requires_grad for tensor in flat):
            return Outputs(*Recurrence.apply(kernels, scan, stack, keep_cells, *flat))
    return layers.forward(kernels, scan, stack, keep_cells, train=False)[0]


def _fall_back(scan: Scan, stack: Stack, dropout: float, keep_cells: bool) -> Outputs:
    if _takes_stock_op(scan, stack, keep_cells):
        return stock.run(scan, stack, dropout)
    return reference.run(scan, with_masks(scan, stack, dropout), keep_cells)


def _trace(scan: Scan, stack: Stack, dropout: float, keep_cells: bool) -> Outputs:
    if is_exporting():
        to_onnx = torch.onnx.is_in_onnx_export()
        if to_onnx and onnx.supports(scan, stack, keep_cells):
            return onnx.run(scan, with_masks(scan, stack, dropout))
        # A single step has no time axis to keep, and as plain ops it loads anywhere.
        if to_onnx or scan.steps == 1:
            return reference.run(scan, with_masks(scan, stack, dropout), keep_cells)
    if backend.use_native(backend.transform_refusal() or layers.type_refusal(stack.x)):
        return _in_working_dtype(traced.run, scan, stack, dropout, keep_cells)
    return _fall_back(scan, stack, dropout, keep_cells)


def run(scan: Scan, stack: Stack, plain: bool, dropout: float = 0.0, keep_cells: bool = False) -> Outputs:
    """Run a stack that has passed `checks.checked`, which also says whether its tensors are `plain`."""
    if torch.compiler.is_compiling():
        return _trace(scan, stack, dropout, keep_cells)
    if backend.current() == "reference" or scan.batch == 0:
        return reference.run(scan, with_masks(scan, stack, dropout), keep_cells)
    if not backend.use_native(_eager_refusal(scan, stack, plain) or _disadvantage(scan, stack, keep_cells)):
        return _fall_back(scan, stack, dropout, keep_cells)

    return _in_working_dtype(_run_kernels, scan, stack, dropout, keep_cells)


def explain(scan: Scan, stack: Stack, plain: bool) -> str:
    if backend.current() == "reference":
        return "reference: chosen by fastpose.backend"
    if scan.batch == 0:
        return "reference: the batch is empty"
    if reason := _eager_refusal(scan, stack, plain) or _disadvantage(scan, stack, False):
        if backend.current() == "native":
            return f"error: {reason}"
        return f"{'torch' if _takes_stock_op(scan, stack, False) else 'reference'}: {reason}"
    kernels = layers.kernels_for(stack.x.device)
    return f"native: {kernels.describe(scan, _working_stack(scan, stack).x, stack.weights)}"
