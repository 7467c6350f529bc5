"""The CPU back end: the `Kernels` protocol over the SIMD scan, whose tensors are all float32 or all float64."""

from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.recurrent.plan import Split, Work, split_work
from fastpose.ops.recurrent.scan import GATES, FrozenWeights, Scan, State, Weights, each, saved_width
from fastpose.runtime import cpu
from fastpose.runtime.cpu import address


def _weight_addresses(weights: Sequence[Weights]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for direction in weights for tensor in direction]


def _state_addresses(scan: Scan, layer: int, state: State) -> tuple[int, int]:
    """Where this layer's entries start."""
    h, c = state
    start = layer * scan.directions * scan.batch * (8 if scan.dtype is torch.float64 else 4)
    return (
        0 if h is None else h.data_ptr() + start * scan.outputs,
        0 if c is None else c.data_ptr() + start * scan.hidden,
    )


@lru_cache(maxsize=4096)
def _splits(
    sizes: tuple[Any, ...], inputs: int, absent: tuple[bool, ...], backward: bool, threads: int
) -> tuple[Split, ...]:
    (cell, hidden, outputs, directions, steps, batch), (no_ih, no_hh, no_hr) = sizes, absent
    return tuple(
        split_work(
            Work(
                GATES[cell],
                width,
                hidden,
                0 if no_hh else outputs,
                not no_hr,
                directions,
                steps,
                batch,
                backward,
                stacked,
            ),
            threads,
        )
        for width, stacked in ((0 if no_ih else inputs, False), (directions * outputs, True))
    )


def splits(scan: Scan, x: Tensor, weights: Weights, backward: bool = False) -> tuple[Split, ...]:
    """How threads share the layer that reads x, and any layer above it."""
    absent = weights.ih is None, weights.hh is None, weights.hr is None
    return _splits(scan[:6], x.shape[1], absent, backward, torch.get_num_threads())


def addresses_and_packing(kernels: ModuleType, weights: Sequence[Weights]) -> tuple[list[int], Any]:
    if type(weights) is not FrozenWeights:
        return _weight_addresses(weights), None
    if kernels not in weights.derived:
        # Addresses are kept, so they must be of memory that nobody else can move, as sharing it between processes does.
        own = [each(entry, Tensor.clone) for entry in weights]
        weights.derived.setdefault(kernels, (_weight_addresses(own), kernels.PackedWeights(), own))
    return weights.derived[kernels][:2]


def shape(scan: Scan, x: Tensor) -> tuple[Any, ...]:
    cell, hidden, outputs, directions, steps, batch, dtype, lengths, offsets, reset, _ = scan
    rows, inputs = x.shape
    sizes = inputs, hidden, outputs, directions, steps, batch, rows
    return (
        cell,
        dtype is torch.float64,
        dtype is torch.bfloat16,
        *sizes,
        address(lengths),
        address(offsets),
        address(reset),
    )


def saved_size(scan: Scan, x: Tensor, weights: Weights) -> int:
    """Layer::saved_width in csrc/cpu/recurrent/worker.h lays these numbers out, and the kernel checks their count."""
    per_row = saved_width(scan.cell, scan.hidden, scan.outputs, weights.hr is not None)
    return scan.directions * x.shape[0] * per_row


def refusal(scan: Scan, x: Tensor, weights: Sequence[Weights]) -> str | None:
    return cpu.refusal()


def disadvantage(scan: Scan, x: Tensor, weights: Sequence[Weights]) -> str | None:
    return None


def describe(scan: Scan, x: Tensor, weights: Sequence[Weights]) -> str:
    split = splits(scan, x, weights[0])[0]
    narrow = scan.dtype is torch.bfloat16 and cpu.kernels().has_bfloat16_products()
    return (
        f"CPU SIMD scan ({cpu.instruction_set()}, {x.dtype}{', large products in bfloat16' * narrow}); "
        f"the first layer takes {split.threads} thread(s): {scan.directions} direction(s) "
        f"x {split.groups} batch group(s) x {split.slices} hidden slice(s)"
    )


def saved_like(scan: Scan, x: Tensor, weights: Sequence[Weights]) -> tuple[Tensor, ...]:
    return (x.new_empty(saved_size(scan, x, weights[0])),)


def forward(
    scan: Scan,
    layer: int,
    x: Tensor,
    weights: Sequence[Weights],
    initial: State,
    final: State,
    cells: Tensor | None,
    train: bool,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Unless `train`, `weights` may hold any number of layers."""
    y = cpu.empty((x.shape[0], scan.directions * scan.outputs), x)
    size = saved_size(scan, x, weights[0]) if train else 0
    saved = cpu.workspace(size, x.dtype) if train else None
    kernels = cpu.kernels()
    cpu.launch(
        kernels.recurrent_forward,
        shape(scan, x),
        *splits(scan, x, weights[0]),
        *addresses_and_packing(kernels, weights),
        (
            x.data_ptr(),
            *_state_addresses(scan, layer, initial),
            y.data_ptr(),
            address(cells),
            *_state_addresses(scan, layer, final),
            address(saved),
            size,
        ),
    )
    return y, () if saved is None else (saved,)


def backward(
    scan: Scan,
    layer: int,
    x: Tensor,
    weights: Sequence[Weights],
    initial: State,
    saved: Sequence[Tensor],
    dy: Tensor | None,
    dcells: Tensor | None,
    dfinal: State,
    dinitial: State,
    need_dx: bool,
    need_dweights: bool,
) -> tuple[Tensor | None, list[Weights]]:
    dx = cpu.empty_like(x) if need_dx else None
    dweights = [each(direction, cpu.empty_like) for direction in (weights if need_dweights else ())]
    cpu.kernels().recurrent_backward(
        shape(scan, x),
        splits(scan, x, weights[0], backward=True)[0],
        _weight_addresses(weights),
        _weight_addresses(dweights),
        (
            x.data_ptr(),
            saved[0].data_ptr(),
            saved[0].numel(),
            address(dy),
            address(dcells),
            *_state_addresses(scan, layer, dfinal),
            address(dx),
            *_state_addresses(scan, layer, dinitial),
        ),
    )
    return dx, dweights
