"""The choice between our kernels and plain torch code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd import forward_ad

BACKENDS = ("auto", "native", "reference")


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose what the calling thread's layers run.

    "auto" takes our kernels wherever they apply, "native" raises rather than fall back, and "reference" runs
    the plain torch code that the kernels are tested against.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, got {name!r}")
    outer, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = outer


def current() -> str:
    return _choice.name


def use_native(refusal: str | None) -> bool:
    """Whether to run our kernel, given the reason why it cannot run (None if it can)."""
    name = _choice.name
    if refusal is not None and name == "native":
        raise RuntimeError(f"backend 'native' cannot run this call: {refusal}")
    return refusal is None and name != "reference"


def transform_refusal() -> str | None:
    """Why no kernel can run under the active transform, which must see every torch op."""
    if torch._C._are_functorch_transforms_active():
        return "torch.func transforms need torch's own ops"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation needs torch's own ops"
    return None


def has_memory(tensor: Tensor) -> bool:
    """False for batched, fake, sparse and wrapper tensors, whose values no pointer reaches."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor._is_zerotensor() or tensor.is_neg())
    )


def refusal(*tensors: Tensor | None) -> str | None:
    """Why no op's kernels may run on these tensors now, whatever their shapes and device."""
    if _choice.name == "reference":
        return "the back end is 'reference'"
    if reason := transform_refusal():
        return reason
    for tensor in tensors:
        if tensor is not None and not has_memory(tensor):
            return "a tensor subclass needs torch's own ops"
    return None
