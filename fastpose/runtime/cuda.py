"""Loads compiled kernels onto a card, and launches them on torch's current stream."""

import ctypes
import struct
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from fastpose.runtime import backend, nvrtc
from fastpose.runtime.nvrtc import Field, Variant

_FORMATS = {"int": "i", "long long": "q", "float": "f", "double": "d"}
_MAX_DYNAMIC_SHARED_SIZE_BYTES, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14  # of CUfunction_attribute
PORTABLE_CLUSTER = 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@cache
def torch_libraries() -> ctypes.CDLL:
    """Finds a symbol in the very copy of the CUDA runtime or of cuBLAS that torch's handles belong to."""
    return ctypes.CDLL(torch._C.__file__)


class Limits(NamedTuple):
    """All that a plan may know about a card."""

    arch: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int  # the most that one block can have

    @property
    def cluster(self) -> int:
        """The most blocks that every card of this kind can run as one cluster."""
        return PORTABLE_CLUSTER if self.arch >= 90 else 1


class _Parameters(threading.local):
    """Where a thread packs its arguments: the launch releases the GIL before the driver has copied them."""

    def __init__(self) -> None:
        self.buffer = (ctypes.c_uint64 * 512)()
        self.table = ctypes.c_void_p(ctypes.addressof(self.buffer))
        self.address = ctypes.addressof(self.table)


_parameters = _Parameters()


def _packer(name: str, fields: tuple[Field, ...]) -> Callable[..., None]:
    """A function with one parameter per field, generated so that a launch runs no Python loop."""
    layout = struct.Struct("".join("P" if field.pointer else _FORMATS[field.type] for field in fields))
    signature = ", ".join(f"{field.name}={field.default}" for field in fields)
    values = ", ".join(
        f"0 if {field.name} is None else {field.name}.data_ptr()" if field.pointer else field.name
        for field in fields
    )
    scope: dict[str, Any] = {"_pack": layout.pack_into}
    exec(f"def {name}(_buffer, {signature}): _pack(_buffer, 0, {values})", scope)
    return scope[name]


class Kernel:
    """A variant loaded on one card."""

    def __init__(self, card: "Card", variant: Variant) -> None:
        self.card, self.variant = card, variant
        self._pack = _packer(variant.name, nvrtc.arguments(variant.header, variant.function)[1])
        self._shape = (variant.threads, 1, 1, variant.shared_bytes)
        # The cooperative launch lacks the last parameter, which is for another way to pass arguments.
        self._launch = (
            card.driver.launchCooperativeKernel if variant.cooperative else card.driver.launchKernel
        )
        self._extra = [] if variant.cooperative else [0]
        self._function = card.in_context(self._load, card.image(variant))

    def _load(self, image: bytes) -> int:
        driver, variant = self.card.driver, self.variant
        function = driver.moduleGetFunction(driver.moduleLoadData(image), variant.name)
        driver.funcSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, variant.shared_bytes)
        if variant.cluster > PORTABLE_CLUSTER:
            driver.funcSetAttribute(function, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        return function

    def launch(self, grid: tuple[int, int, int], /, *args: Any, **kwargs: Any) -> None:
        """Queue `grid` blocks, with the members of the kernel's argument struct given by name or in order.

        A pointer takes a tensor on this card, or None (the default). A number may be left out only if
        the struct gives it a default; one of the wrong type or range raises.
        """
        card, parameters = self.card, _parameters
        self._pack(parameters.buffer, *args, **kwargs)
        card.in_context(
            self._launch, self._function, *grid, *self._shape, card.stream(), parameters.address, *self._extra
        )


class Card:
    """One CUDA device, and the kernels loaded on it."""

    def __init__(self, limits: Limits, driver: Any, context: int, stream: Callable[[], int]) -> None:
        self.limits, self.driver, self.context, self.stream = limits, driver, context, stream
        self._kernels: dict[Variant, Kernel] = {}

    def kernel(self, variant: Variant) -> Kernel:
        """Compile and load on first use. Hashing a variant takes a microsecond, so keep the result."""
        kernel = self._kernels.get(variant)
        if kernel is None:
            kernel = self._kernels[variant] = self.load(variant)
        return kernel

    def kernels(self, variants: Sequence[Variant]) -> list[Kernel]:
        """Several at once, compiled side by side."""
        # Pools take no more work once the main thread has returned.
        if self._kernels.keys() >= set(variants) or not threading.main_thread().is_alive():
            return list(map(self.kernel, variants))
        with ThreadPoolExecutor() as pool:
            return list(pool.map(self.kernel, variants))

    def load(self, variant: Variant) -> Kernel:
        return Kernel(self, variant)

    def image(self, variant: Variant) -> bytes:
        return nvrtc.compile_variant(variant, self.limits.arch).cubin

    def in_context(self, call: Callable[..., Any], *args: Any) -> Any:
        """Call the driver for this card. The thread may be on another one or, if it is new, on none."""
        outer = self.driver.ctxGetCurrent()
        if outer == self.context:
            return call(*args)
        self.driver.ctxSetCurrent(self.context)
        try:
            return call(*args)
        finally:
            self.driver.ctxSetCurrent(outer)  # Even none, or this card would become the thread's "cuda".


def _open(index: int) -> Card:
    cupy = nvrtc.cupy_cuda()
    properties: Any = torch.cuda.get_device_properties(index)
    limits = Limits(
        arch=10 * properties.major + properties.minor,
        multiprocessors=properties.multi_processor_count,
        shared_bytes=properties.shared_memory_per_block_optin,
    )
    outer = cupy.driver.ctxGetCurrent()
    cupy.runtime.setDevice(index)  # Binds the primary context, which is torch's too.
    context = cupy.driver.ctxGetCurrent()
    cupy.driver.ctxSetCurrent(outer)
    stream = partial(torch._C._cuda_getCurrentRawStream, index)
    return Card(limits, cupy.driver, context, stream)


_cards: dict[torch.device, Card | str] = {}


def _find(device: torch.device) -> Card | str:
    if device.type != "cuda" or torch.version.hip:
        return "the GPU kernels need an NVIDIA card"
    try:
        found = _open(device.index)
    except (ImportError, RuntimeError, OSError) as error:
        reason = f"the GPU kernels need CuPy: {error}"
        if backend.current() == "auto":
            warnings.warn(f"torch's own ops run instead, as {reason}", RuntimeWarning, stacklevel=2)
        return reason
    return found if found.limits.arch >= 75 else "the GPU kernels need compute capability 7.5 or later"


def lookup(device: torch.device) -> Card | str:
    """The card behind a tensor's device, or the reason why no kernel can run there."""
    found = _cards.get(device)
    if found is None:
        found = _cards[device] = _find(device)
    return found


def refusal(device: torch.device) -> str | None:
    found = lookup(device)
    return found if isinstance(found, str) else None


def card(device: torch.device) -> Card:
    found = lookup(device)
    if isinstance(found, str):
        raise RuntimeError(found)
    return found
