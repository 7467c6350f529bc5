"""One call as a CUDA graph, captured on a stream that nothing else uses while the graph lives.

`torch.cuda.Stream()` hands out the same 32 streams in turn. A capture on one of those would swallow the work of any
other thread that has it. Graphs captured on the same stream would also share its cuBLAS workspace, which torch frees
with the first of them to go.
"""

import ctypes
import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fastpose.runtime.cuda import torch_libraries
from fastpose.runtime.tape import ValuesUnread

_NON_BLOCKING = 1  # or work on the default stream, in any thread, would break the capture
# Never destroyed, since torch's allocators remember every stream that they have served.
_idle: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def _new_stream() -> torch.cuda.Stream:
    handle = ctypes.c_void_p()
    if status := torch_libraries().cudaStreamCreateWithFlags(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"cudaStreamCreateWithFlags failed with status {status}")
    return torch.cuda.ExternalStream(handle.value)


@contextmanager
def without_collection() -> Iterator[None]:
    """The collector may find a dead graph, and destroying one aborts any capture in that thread."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class Graph:
    """`record` captures a function that has run before. `play` queues its work again, on the current stream."""

    _side: torch.cuda.Stream | None = None

    def __init__(self, device: torch.device) -> None:
        self._device = torch.empty(0, device=device).device  # with its index
        self._graph, self._idle = torch.cuda.CUDAGraph(), _idle[self._device]

    def record(self, function: Callable[[], Any]) -> Any:
        # Waiting for a value would abort the capture, which leaves torch's allocator and generator unusable.
        with ValuesUnread():
            function()
        with torch.cuda.device(self._device), without_collection():
            side = self._idle.pop() if self._idle else _new_stream()
            # The first gives the caller its stream back even after a failed capture, which the second does not.
            with (
                torch.cuda.stream(side),
                torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"),
            ):
                results = function()
        self._side = side
        return results

    def play(self) -> bool:
        self._graph.replay()
        return True

    def __del__(self) -> None:
        if self._side is not None:
            del self._graph  # It takes the stream's workspace with it.
            self._idle.append(self._side)
