"""Repeats a short CPU inference call whose tensors look exactly like those of one that passed every check.

A streamed step takes a few microseconds in the kernel, and the general path twenty around it.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpose.ops.recurrent import cpu
from fastpose.ops.recurrent.scan import FrozenWeights, Scan, Stack, Weights
from fastpose.runtime import backend
from fastpose.runtime.cpu import kernels, launch, refusal

_MOST_ROWS, _MOST_KEPT = 256, 1024
_ORDINARY = (Tensor, torch.nn.Parameter)


class Call(NamedTuple):
    key: tuple[Any, ...]
    addresses: list[int]  # of x, h and c, then of the weights unless they are frozen


class _Known(NamedTuple):
    arguments: tuple[Any, ...]
    y: torch.Size
    h: torch.Size | None  # None for a cell, whose h is y
    c: torch.Size | None


_known: dict[tuple[Any, ...], _Known] = {}


def identify(settings: tuple[Any, ...], x: Any, h: Any, c: Any, weights: Sequence[Weights]) -> Call | None:
    """None unless this is plain eager inference on contiguous CPU tensors."""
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
    differentiating = torch.is_grad_enabled()
    frozen = weights.signature if type(weights) is FrozenWeights else None
    key: list[Any] = [settings, frozen, torch.get_num_threads()]
    addresses = []
    for tensor in (x, h, c) if frozen else chain((x, h, c), *weights):
        address = 0
        if tensor is not None:
            if type(tensor) not in _ORDINARY or (differentiating and tensor.requires_grad):
                return None
            if (
                not (tensor.is_cpu and tensor.is_contiguous() and (address := tensor.data_ptr()))
                or tensor.is_neg()
            ):
                return None
        key.append(None if tensor is None else (tensor.shape, tensor.dtype))
        addresses.append(address)
    return Call(tuple(key), addresses)


def remember(call: Call, scan: Scan, stack: Stack, y: Tensor, h: Tensor | None, c: Tensor | None) -> None:
    """Note that the call was valid and gave these results."""
    if refusal() or scan.dtype not in (torch.float32, torch.float64) or stack.x.shape[0] > _MOST_ROWS:
        return
    if len(_known) >= _MOST_KEPT:
        _known.clear()
    arguments = cpu.shape(scan, stack.x), *cpu.splits(scan, stack.x, stack.weights[0])
    _known[call.key] = _Known(
        arguments, y.shape, None if h is None else h.shape, None if c is None else c.shape
    )


def repeat(call: Call, x: Tensor, weights: Sequence[Weights]) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """y and the final h and c, or None if no such call is remembered."""
    key, addresses = call
    known = _known.get(key)
    if known is None:
        return None
    arguments, y_size, h_size, c_size = known
    y = x.new_empty(*y_size)
    h = y if h_size is None else x.new_empty(*h_size)
    c = None if c_size is None else x.new_empty(*c_size)
    module = kernels()
    if type(weights) is FrozenWeights:
        rows, packed = cpu.addresses_and_packing(module, weights)
    else:
        rows, packed = [addresses[start : start + 6] for start in range(3, len(addresses), 6)], None
    io = *addresses[:3], y.data_ptr(), 0, h.data_ptr(), 0 if c is None else c.data_ptr(), 0, 0
    launch(module.recurrent_forward, *arguments, rows, packed, io)
    return y, h, c
