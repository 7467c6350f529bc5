"""Runs the CUDA sources on the host, behind the real launch code."""

import ctypes
import os
import subprocess
import threading
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from fastpose.runtime import cublas, cuda, nvrtc
from tests.emulator import blas
from tests.emulator.cards import CARDS

HERE = Path(__file__).parent
GUARD_BYTES = 16 << 10
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", f"-I{HERE}"]
KERNEL_FLAGS = [
    *("-Og", "-fno-exceptions", "-fvisibility=hidden", "-Wno-psabi"),
    *("-fsanitize=alignment,null,bounds,signed-integer-overflow",),
    *(
        "-nostdlib",
        "-include",
        HERE / "include" / "builtins.h",
        f"-I{HERE / 'include'}",
        f"-I{nvrtc.SOURCES}",
    ),
]
_one_grid_at_a_time = threading.RLock()


class EmulationError(AssertionError):
    """The kernel did something that a card would not forgive."""


@cache
def _own_sources():
    return [path.read_text() for path in sorted(HERE.rglob("*")) if path.suffix in (".h", ".cpp")]


def _build(source, flags, libraries, *dependencies):
    name = nvrtc.digest(source, FLAGS, flags, _own_sources(), dependencies)
    library = nvrtc.cache_folder().parent / "emulator" / f"{name}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        command = ["g++", *FLAGS, *flags, "-xc++", "-", "-xnone", *libraries, "-o", partial]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        if result.returncode:
            raise EmulationError(result.stderr[:6000])
        partial.replace(library)
    return library


@cache
def _machine():
    machine = ctypes.CDLL(str(_build((HERE / "machine.cpp").read_text(), ["-O2"], [])))
    machine.run_grid.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 7
    machine.run_grid.restype = ctypes.c_char_p
    return machine


@cache
def _library(variant, arch):
    fields = nvrtc.arguments(variant.header, variant.function)[1]
    sizes = "".join(
        f"sizeof(*fastpose::KernelArguments().{field.name}), " for field in fields if field.pointer
    )
    source = f"""{nvrtc.entry_point(variant)}
#pragma GCC visibility push(default)
extern "C" void enter(const fastpose::KernelArguments* args) {{ fastpose::{variant.name}(*args); }}
extern "C" const int element_sizes[] = {{{sizes}0}};
"""
    flags = [*KERNEL_FLAGS, f"-D__CUDA_ARCH__={arch}0"]
    with _one_grid_at_a_time:
        libraries = [_machine()._name, "-lm", "-lc", "-lgcc"]
    return ctypes.CDLL(str(_build(source, flags, libraries, nvrtc.sources(variant.header))))


class Driver:
    """The calls of `cupy.cuda.driver` that the run time makes, refusing what the real one refuses."""

    def __init__(self, limits, order):
        self.limits, self.order, self.attributes, self.launches = limits, order, {}, []

    def ctxGetCurrent(self):
        return 1

    def moduleLoadData(self, variant):
        return variant

    def moduleGetFunction(self, variant, name):
        assert name == variant.name
        return variant

    def funcSetAttribute(self, variant, attribute, value):
        self.attributes[variant, attribute] = value

    def launchCooperativeKernel(self, variant, x, y, z, *rest):
        assert (
            x * y * z <= self.limits.multiprocessors * variant.resident_blocks
            and variant.cluster == y == z == 1
        )
        self.launchKernel(variant, x, y, z, *rest, 0)

    def launchKernel(self, variant, x, y, z, threads, rows, layers, shared_bytes, stream, parameters, extra):
        assert all(
            0 < size <= most for size, most in zip((x, y, z), (2**31 - 1, 65535, 65535), strict=True)
        ), (x, y, z)
        assert x % variant.cluster == 0 and threads <= 1024 and rows == layers == 1
        assert shared_bytes <= self.attributes[variant, 8] <= self.limits.shared_bytes
        assert variant.cluster <= (16 if (variant, 14) in self.attributes else 8)
        assert variant.cluster == 1 or self.limits.arch >= 90
        self.launches.append(variant)
        enter = ctypes.cast(_library(variant, self.limits.arch).enter, ctypes.c_void_p)
        with _one_grid_at_a_time:
            shape = (x, y, z, threads, x if variant.cooperative else variant.cluster, shared_bytes)
            failure = _machine().run_grid(enter, parameters, *shape, self.order)
        if failure:
            raise EmulationError(f"{variant.function}: {failure.decode()}")


class GuardedKernel(cuda.Kernel):
    """Checks each tensor's element size, and runs on copies of the storages with NaN on both sides."""

    def launch(self, grid, /, *args, **kwargs):
        fields = nvrtc.arguments(self.variant.header, self.variant.function)[1]
        values = dict(zip((field.name for field in fields), args, strict=False)) | kwargs
        pointers = [field.name for field in fields if field.pointer]
        library = _library(self.variant, self.card.limits.arch)
        sizes = (ctypes.c_int * len(pointers)).in_dll(library, "element_sizes")
        copies = {}
        for name, size in zip(pointers, sizes, strict=True):
            if (tensor := values.get(name)) is not None:
                # A kernel may see pairs or packs of a tensor's elements, and may see any tensor as bytes.
                assert size == 1 or size % tensor.element_size() == 0, f"{name} is {tensor.dtype}"
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in copies:
                    copies[storage.data_ptr()] = _GuardedCopy(name, storage)
                values[name] = copies[storage.data_ptr()].at(tensor.data_ptr())
        super().launch(grid, **values)
        for copy in copies.values():
            copy.write_back(self.variant.function)


class _GuardedCopy:
    def __init__(self, name, storage):
        self.name, self.origin, self.size = name, storage.data_ptr(), storage.nbytes()
        self.start = GUARD_BYTES + self.origin % 64
        self.bytes = torch.full((self.start + self.size + GUARD_BYTES,), 255, dtype=torch.uint8)
        ctypes.memmove(self.bytes.data_ptr() + self.start, self.origin, self.size)

    def at(self, address):
        return self.bytes[self.start + address - self.origin :]

    def write_back(self, kernel):
        if self.bytes[: self.start].min() < 255 or self.bytes[self.start + self.size :].min() < 255:
            raise EmulationError(f"{kernel} wrote outside {self.name}")
        ctypes.memmove(self.origin, self.bytes.data_ptr() + self.start, self.size)


class EmulatedCard(cuda.Card):
    """`driver.launches` lists the variants launched; tests may set `driver.order` and `recording`."""

    def __init__(self, limits, order, guards):
        super().__init__(limits, Driver(limits, order), 1, lambda: 0)
        self.guards, self.recording = guards, False

    def load(self, variant):
        return (GuardedKernel if self.guards else cuda.Kernel)(self, variant)

    def image(self, variant):
        _library(variant, self.limits.arch)
        return variant


@contextmanager
def emulate(limits=CARDS["H100"], order=0, guards=True):
    """Make `cuda.card(torch.device("cpu"))` an emulated card, and yield it.

    Blocks, warps and lanes run first to last for order 0, last to first for 1, and shuffled for any other.
    With `guards`, `torch.empty` gives NaN, as do reads outside a tensor's storage, while writes there raise.
    """
    device, deterministic = torch.device("cpu"), torch.are_deterministic_algorithms_enabled()
    outer = cuda._cards.get(device)
    cuda._cards[device] = card = EmulatedCard(limits, order, guards)
    torch._C._set_deterministic_algorithms(guards)  # which fills uninitialised memory
    try:
        with mock.patch.object(cublas, "_call", blas.gemm_ex):
            yield card
    finally:
        torch._C._set_deterministic_algorithms(deterministic)
        cuda._cards[device] = outer
