"""Checks every tensor of a call before a pointer to it can reach native code. Exception types are torch's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastpose.ops.recurrent.scan import GATES, Scan, Stack, State, Weights
from fastpose.runtime.backend import has_memory

_ORDINARY = (Tensor, torch.nn.Parameter)
_AUTOCASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def result_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks for, if it applies to x."""
    if not torch._C._is_any_autocast_enabled() or x.dtype not in _AUTOCASTABLE or x.is_meta:
        return None
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")


def _reject(tensor: Tensor, name: str, shape: tuple[int, ...], x: Tensor) -> None:
    require_tensor(tensor, name)
    if tensor.shape != shape:
        raise RuntimeError(f"expected {name} of size {shape}, got {tuple(tensor.shape)}")
    if tensor.device != x.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but the input is on {x.device}")
    raise RuntimeError(f"{name} has dtype {tensor.dtype}, but the input has {x.dtype}")


def checked(
    scan: Scan, x: Tensor, initial: State, weights: Sequence[Weights], names: Sequence[Sequence[str]]
) -> tuple[Scan, Stack, bool]:
    """The call with contiguous tensors and autocast's dtype, and whether a pointer reaches all of them.

    `names` holds, for error messages, what the caller calls the two states and then each entry of `weights`.
    """
    device, dtypes = x.device, (x.dtype,)
    if not x.is_floating_point() and not x.is_complex():
        raise RuntimeError(f"the input must have a floating-point dtype, got {x.dtype}")
    if autocast := result_dtype(x):
        scan, dtypes = scan._replace(dtype=autocast), _AUTOCASTABLE  # type: ignore[assignment]
    tracing = torch.compiler.is_compiling() or bool(torch._C._get_tracing_state())
    plain = not tracing and has_memory(x) and (scan.reset is None or has_memory(scan.reset))

    hidden, outputs, directions = scan.hidden, scan.outputs, scan.directions
    gates, entries = GATES[scan.cell] * hidden, len(weights)
    rest = (gates, outputs), (gates,), (gates,), (outputs, hidden), (3, hidden)
    shapes = [
        ((entries, scan.batch, outputs), (entries, scan.batch, hidden)),
        *[((gates, x.shape[1]), *rest)] * directions,
        *[((gates, directions * outputs), *rest)] * (entries - directions),
    ]
    groups: list[Sequence[Tensor | None]] = [initial, *weights]
    for index, group in enumerate(groups):
        for field, tensor in enumerate(group):
            if tensor is None:
                continue
            shape = shapes[index][field]
            if type(tensor) not in _ORDINARY:
                require_tensor(tensor, names[index][field])
                plain = plain and has_memory(tensor)
            if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != device:
                _reject(tensor, names[index][field], shape, x)
            if not tensor.is_contiguous():
                group = groups[index] = type(group)(*group[:field], tensor.contiguous(), *group[field + 1 :])  # type: ignore[call-arg]
    return scan, Stack(x.contiguous(), groups[0], groups[1:]), plain  # type: ignore[arg-type]
