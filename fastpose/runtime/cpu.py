"""Loads the build of the CPU kernels that suits this processor."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

_POOLED_ELEMENTS = 1 << 16
_EXCHANGE = Tensor.__dlpack_c_exchange_api__

_forced: str | None = None


@cache
def instruction_sets() -> tuple[str, ...]:
    """The builds that can run here, fastest first. Like torch's own choice, it obeys ATEN_CPU_CAPABILITY."""
    wider = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}.get(torch.backends.cpu.get_cpu_capability(), ())
    return tuple(isa for isa in (*wider, "portable") if find_spec(f"fastpose._cpu_{isa}"))


def refusal() -> str | None:
    if instruction_sets():
        return None
    return "the CPU extension is not built: run pip install . in the fastpose checkout"


def instruction_set() -> str:
    return _forced or instruction_sets()[0]


@contextmanager
def force_instruction_set(isa: str) -> Iterator[None]:
    """Run a narrower build in every thread, for tests and benchmarks."""
    global _forced
    if isa not in instruction_sets():
        raise ValueError(f"isa must be one of {instruction_sets()} on this machine, got {isa!r}")
    outer, _forced = _forced, isa
    try:
        yield
    finally:
        _forced = outer


@cache
def _load(isa: str) -> ModuleType:
    return import_module(f"fastpose._cpu_{isa}")


def kernels() -> ModuleType:
    return _load(instruction_set())


class _Notes(threading.local):
    launches: list[Callable[[], Any]] | None = None
    blocks: list[Any] | None = None


_notes = _Notes()


@contextmanager
def noting(launches: list[Callable[[], Any]], blocks: list[Any]) -> Iterator[None]:
    """Appends this thread's launches and workspaces to the lists, for a `Tape`."""
    _notes.launches, _notes.blocks = launches, blocks
    try:
        yield
    finally:
        _notes.launches = _notes.blocks = None


def launch(kernel: Callable[..., Any], *arguments: Any) -> Any:
    """How a forward pass calls native code, so that a `Tape` can repeat it."""
    if _notes.launches is not None:
        _notes.launches.append(partial(kernel, *arguments))
    return kernel(*arguments)


def workspace(elements: int, dtype: torch.dtype) -> Tensor:
    """An uninitialised 1-D tensor whose pages return to a pool when it dies, which spares the page faults."""
    block = kernels().Workspace(max(elements, 1) * dtype.itemsize)
    if _notes.blocks is not None:
        _notes.blocks.append(block)
    return torch.frombuffer(block, dtype=dtype)


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised result. A large one is pooled, since malloc would hand its pages back to the system."""
    elements = math.prod(shape)
    return (
        like.new_empty(shape)
        if elements < _POOLED_ELEMENTS
        else workspace(elements, like.dtype).resize_(shape)
    )


def empty_like(like: Tensor) -> Tensor:
    """As `empty`, for a contiguous tensor's own shape."""
    return torch.empty_like(like) if like.numel() < _POOLED_ELEMENTS else empty(like.shape, like)


def channels_last(shape: Sequence[int]) -> tuple[int, int, int, int]:
    """The strides of that layout."""
    _, channels, height, width = shape
    return height * width * channels, 1, width * channels, channels


def empty_maps(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Channels-last, and no view, so that autograd lets it be changed in place."""
    return empty(shape, torch.empty(0, dtype=dtype, device="cpu")).as_strided_(shape, channels_last(shape))


def activations(tensor: Tensor) -> tuple[int, bool]:
    """A float32 or bfloat16 tensor as csrc/cpu/storage.h takes it."""
    return tensor.data_ptr(), tensor.dtype == torch.bfloat16


def survey(tensors: tuple[Any, ...]) -> tuple[bytes, list[int], bool] | None:
    """A key to their dtypes and shapes, their addresses, and whether any requires a gradient.

    None unless the kernels are built and each is None or an ordinary, contiguous CPU tensor with memory.
    """
    return kernels().survey(_EXCHANGE, Tensor, Parameter, tensors) if instruction_sets() else None


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
