"""Records a call once, to repeat it without its Python: as a CUDA graph on a GPU, and as a tape on the CPU."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastpose.runtime import backend, cpu
from fastpose.runtime.graph import Graph
from fastpose.runtime.tape import Tape

# A replay runs the same kernels, but some of a vendor's add in an order that varies.
_TOLERANCE = 1e-3


class Recording(NamedTuple):
    play: Callable[[], bool]  # False if this time the function itself must be called
    results: Any  # what the function returned; each play overwrites it
    weights: Any  # held so that their addresses stay valid


class _Thread(threading.local):
    recording = False


_thread, _one_at_a_time = _Thread(), threading.RLock()


@contextmanager
def _recording() -> Iterator[None]:
    with _one_at_a_time, torch.inference_mode(False), torch.no_grad():
        outer, _thread.recording = _thread.recording, True
        try:
            yield
        finally:
            _thread.recording = outer


def in_progress(device: torch.device) -> bool:
    """Whether this thread's work goes into a recording, ours or the user's. Recordings do not nest."""
    return _thread.recording or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def warn(reason: object) -> None:
    warnings.warn(
        f"fastpose cannot replay this call, and runs it op by op: {reason}", RuntimeWarning, stacklevel=3
    )


def settings(device: torch.device) -> Hashable:
    """What a recording fixes besides shapes. When this changes, another one is needed."""
    if device.type != "cuda":
        return backend.current(), torch.get_num_threads(), cpu.refusal() or cpu.instruction_set()
    flags = torch.backends.cudnn.rnn, torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return backend.current(), *[flag.fp32_precision for flag in flags]


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


RECORDERS: dict[str, Callable[[torch.device], Tape | Graph]] = {"cpu": lambda _: Tape(), "cuda": Graph}


def _values(results: Any, buffers: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    wait(device)
    leaves = tree_leaves((results, list(buffers)))
    return [leaf.to("cpu", torch.float64, copy=True) for leaf in leaves if isinstance(leaf, Tensor)]


def _agree(found: Tensor, expected: Tensor) -> bool:
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0.0
    return torch.allclose(found, expected, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)


def _refill(buffers: Sequence[Tensor], values: Sequence[Tensor], device: torch.device) -> None:
    wait(device)  # The GPU may still be using a pinned buffer.
    for buffer, value in zip(buffers, values, strict=True):
        buffer.copy_(value)


def record(
    function: Callable[[], Any], buffers: Sequence[Tensor], model: nn.Module, device: torch.device
) -> Recording | None:
    """A recording of `function`, which may read and write `buffers`, and otherwise only read `model`'s weights.

    It is made on zeros and checked on the buffers' present values, which they have again afterwards. If it cannot be
    made or gives other results than the function, this warns and returns None.
    """
    if device.type not in RECORDERS:
        return None
    with _recording():
        trial = [buffer.clone() for buffer in buffers]
        try:
            expected = _values(function(), buffers, device)  # The first call also packs weights and compiles.
            try:
                _refill(buffers, [torch.zeros_like(buffer) for buffer in buffers], device)
                recorder = RECORDERS[device.type](device)
                play, results = recorder.play, recorder.record(function)
                _refill(buffers, trial, device)
                if not (play() and all(map(_agree, _values(results, buffers, device), expected))):
                    raise RuntimeError("the replay gave other results")
            except RuntimeError as error:
                warn(error)
                return None
        finally:
            _refill(buffers, trial, device)
    # A module keeps its weights, and what is packed from them, in dictionaries.
    tables = [
        value for module in model.modules() for value in vars(module).values() if isinstance(value, dict)
    ]
    return Recording(play, results, (model.state_dict(), [list(table.values()) for table in tables]))
