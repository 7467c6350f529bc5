"""Runs a short CPU call whose tensors look exactly like those of one that passed every check.

A cell or a streamed step takes a few microseconds in the kernel, and the general path twenty around it, or seventy
in training. This path hands the caller's tensors to the kernel as they are, with no views and no planning.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.recurrent import cpu, reference
from fastpose.ops.recurrent.scan import FrozenWeights, Scan, Stack, State, Weights
from fastpose.runtime import backend
from fastpose.runtime.cpu import address, empty, empty_like, kernels, launch, survey
from fastpose.runtime.derivatives import check_unchanged, needs_reference, reference_gradients, signature

_MOST_ROWS, _MOST_KEPT = 256, 1024


@dataclass(slots=True)
class Call:
    key: tuple[Any, ...]
    tensors: tuple[Any, ...]  # as in Stack.flatten(), short of any frozen weights
    addresses: list[int]
    train: bool


@dataclass(slots=True)
class Known:
    scan: Scan
    shape: tuple[Any, ...]
    splits: tuple[Any, ...]
    backward_split: Any
    saved_size: int
    signature: list[Any]
    y: tuple[int, ...]
    h: tuple[int, ...] | None  # None for a cell, whose h is y
    c: tuple[int, ...] | None


known: dict[tuple[Any, ...], Known] = {}


def identify(settings: tuple[Any, ...], x: Any, h: Any, c: Any, weights: Sequence[Weights]) -> Call | None:
    """None unless this is a plain eager call on contiguous CPU tensors, which trains one layer at most."""
    if (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or not x.is_cpu
        or torch._C._is_any_autocast_enabled()
        or torch._C._get_tracing_state()
        or backend.current() == "reference"
        or backend.transform_refusal()
    ):
        return None
    frozen = weights.signature if type(weights) is FrozenWeights else None
    tensors: tuple[Any, ...] = (x, h, c) if frozen else sum(weights, (x, h, c))
    if not (found := survey(tensors)):
        return None
    layout, addresses, learns = found
    train, directions = learns and torch.is_grad_enabled(), settings[0]
    if train and (frozen or len(weights) > directions):
        return None
    return Call((layout, settings, frozen, torch.get_num_threads()), tensors, addresses, train)


def learn(call: Call, scan: Scan, stack: Stack, states: tuple[int, ...] | None) -> Known | None:
    """Note that the call is valid. `states` is the final states' shape less its last axis, or None for a cell."""
    if scan.dtype not in (torch.float32, torch.float64) or stack.x.shape[0] > _MOST_ROWS:
        return None
    if len(known) >= _MOST_KEPT:
        known.clear()
    x, first, leading = stack.x, stack.weights[0], call.tensors[0].shape[:-1]
    known[call.key] = learned = Known(
        scan,
        cpu.shape(scan, x),
        cpu.splits(scan, x, first),
        cpu.splits(scan, x, first, backward=True)[0],
        cpu.saved_size(scan, x, first),
        signature(call.tensors),
        (*leading, scan.directions * scan.outputs),
        None if states is None else (*states, scan.outputs),
        (*(leading if states is None else states), scan.hidden) if scan.cell == "lstm" else None,
    )
    return learned


def _forward(call: Call, plan: Known, weights: Any, saved: Tensor | None) -> tuple[Any, ...]:
    x, module = call.tensors[0], kernels()
    y = x.new_empty(*plan.y)
    h = None if plan.h is None else x.new_empty(*plan.h)
    c = None if plan.c is None else x.new_empty(*plan.c)
    if type(weights) is FrozenWeights:
        rows, packed = cpu.addresses_and_packing(module, weights)
    else:
        rows, packed = call.addresses[3:], None
    start = y.data_ptr()
    io = *call.addresses[:3], start, 0, address(h) or start, address(c), address(saved), plan.saved_size
    launch(module.recurrent_forward, plan.shape, *plan.splits, rows, packed, io)
    return y, h, c


def _by_reference(plan: Known, x: Tensor, *rest: Any) -> list[Tensor | None]:
    scan = plan.scan
    _, initial, weights, _ = Stack.unflatten([x, *rest], scan.directions)
    initial = State._make(None if s is None else s.reshape(scan.directions, scan.batch, -1) for s in initial)
    results = reference.run(scan, Stack(x.reshape(-1, x.shape[-1]), initial, weights), False)[:3]
    sizes = plan.y, plan.h, plan.c
    return [
        None if y is None or size is None else y.view(size) for y, size in zip(results, sizes, strict=True)
    ]


class ShortRecurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, plan: Known, *tensors: Tensor) -> Any:
        saved = empty((plan.saved_size,), tensors[0])
        ctx.plan, ctx.layout = plan, call.key[0]
        ctx.save_for_backward(*tensors, saved)
        ctx.set_materialize_grads(False)
        return _forward(call, plan, None, saved)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, needed = ctx.plan, ctx.needs_input_grad[2:]
        held = ctx.saved_tensors
        tensors, saved = held[:-1], held[-1].contiguous()
        if (found := survey(tensors)) and found[0] == ctx.layout:
            inputs = found[1]
        else:
            check_unchanged(tensors, plan.signature)
            # A hook may have handed them back in another layout.
            tensors = [None if x is None else x.contiguous() for x in tensors]
            inputs = list(map(address, tensors))
        if needs_reference(cotangents):
            return (
                None,
                None,
                *reference_gradients(lambda *x: _by_reference(plan, *x), tensors, needed, cotangents),
            )
        # The kernel fills the gradients of all weights or of none.
        learns = any(needed[3:])
        gradients = [
            empty_like(x) if x is not None and wanted else None
            for x, wanted in zip(tensors, needed[:3] + (learns,) * (len(needed) - 3), strict=True)
        ]
        dense = [None if x is None else x.contiguous() for x in cotangents]
        dy, dh, dc, *outputs = map(address, dense + gradients)
        io = inputs[0], saved.data_ptr(), plan.saved_size, dy, 0, dh, dc, *outputs[:3]
        kernels().recurrent_backward(plan.shape, plan.backward_split, inputs[3:], outputs[3:] * learns, io)
        return None, None, *gradients


def run(call: Call, plan: Known, weights: Sequence[Weights]) -> tuple[Any, ...]:
    """y, the final h unless it is y, and the final c if there is one."""
    return (
        ShortRecurrence.apply(call, plan, *call.tensors)
        if call.train
        else _forward(call, plan, weights, None)
    )
