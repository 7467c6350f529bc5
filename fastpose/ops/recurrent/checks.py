"""Checks every tensor of a call before a pointer to it can reach native code. Exception types are torch's."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fastpose.ops.recurrent.scan import GATES, FrozenWeights, Scan, Stack, State, Weights
from fastpose.runtime.backend import has_memory

_AUTOCASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks for, if it applies to x."""
    if not torch._C._is_any_autocast_enabled() or x.dtype not in _AUTOCASTABLE or x.is_meta:
        return None
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")


def _examine(tensor: Tensor, name: str, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"expected {name} of size {shape}, got {tuple(tensor.shape)}")
    if tensor.device != x.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but the input is on {x.device}")
    if tensor.dtype not in _AUTOCASTABLE or autocast_dtype(x) is None:
        raise RuntimeError(f"{name} has dtype {tensor.dtype}, but the input has {x.dtype}")


@lru_cache(maxsize=256)
def _cached_shapes(*sizes: Any) -> list[tuple[tuple[int, ...], ...]]:
    return _shapes(*sizes)


def _shapes(
    cell: str, hidden: int, outputs: int, directions: int, inputs: int, entries: int
) -> list[tuple[tuple[int, ...], ...]]:
    gates = GATES[cell] * hidden
    rest = (gates, outputs), (gates,), (gates,), (outputs, hidden), (3, hidden)
    return [
        ((gates, inputs if entry < directions else directions * outputs), *rest) for entry in range(entries)
    ]


def checked(
    scan: Scan, x: Tensor, initial: State, weights: Sequence[Weights], names: Sequence[Sequence[str]]
) -> tuple[Stack, bool]:
    """The call with contiguous tensors, and whether a pointer reaches all of them.

    `names` holds, for error messages, what the caller calls the two states and then each entry of `weights`.
    """
    device, dtype = x.device, x.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"the input must have a floating-point dtype, got {dtype}")
    plain = (
        not (torch.compiler.is_compiling() or torch._C._get_tracing_state())
        and has_memory(x)
        and (scan.reset is None or has_memory(scan.reset))
    )
    entries = len(weights)
    shapes = [
        ((entries, scan.batch, scan.outputs), (entries, scan.batch, scan.hidden)),
        # Dynamo warns about every cache that it traces through.
        *(_cached_shapes if plain else _shapes)(*scan[:4], x.shape[1], entries),
    ]
    # Frozen weights were checked against each other once, so one of them stands for all.
    frozen = type(weights) is FrozenWeights
    groups: list[Any] = [initial, weights[0][:1]] if frozen else [initial, *weights]
    for index, group in enumerate(groups):
        for field, tensor in enumerate(group):
            if tensor is None:
                continue
            if type(tensor) is not Parameter:
                require_tensor(tensor, names[index][field])
                plain = plain and has_memory(tensor)
            if tensor.shape != shapes[index][field] or tensor.dtype is not dtype or tensor.device != device:
                _examine(tensor, names[index][field], shapes[index][field], x)
            if not tensor.is_contiguous():
                group = groups[index] = group._make(
                    [*group[:field], tensor.contiguous(), *group[field + 1 :]]
                )
    return Stack(x.contiguous(), groups[0], weights if frozen else groups[1:]), plain
