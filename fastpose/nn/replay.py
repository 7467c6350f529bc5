"""Replays the calls of a frozen layer or model that come again and again with the same shapes."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastpose.runtime import backend, replay

RECORD_AT = 3  # the call of a shape at which it is recorded; shapes that keep changing never are
MOST_RECORDINGS, _MOST_COUNTED = 8, 1024
_CONSTANTS = (type(None), bool, int, float, str)
_OPAQUE = object()


def _outline(value: Any, tensors: list[Any]) -> Any:
    """All of `value` but its tensors' contents. They go to `tensors`, as does anything that cannot be outlined."""
    kind = type(value)
    if kind is Tensor and backend.has_memory(value):
        tensors.append(value)
        return value.shape, value.dtype
    if kind in (tuple, list):
        return kind, *[_outline(entry, tensors) for entry in value]
    if kind is dict:
        return kind, *[(name, _outline(entry, tensors)) for name, entry in value.items()]
    if kind not in _CONSTANTS:
        tensors.append(_OPAQUE)
        return None
    return kind, value


class Replays:
    """Recordings for calls whose tensors lie on one device of a type in `devices`, and hold at most `numbers`.

    Copies and pickles start empty.
    """

    def __init__(self, devices: tuple[str, ...], numbers: float):
        self.devices, self.numbers = devices, numbers
        self._lock = threading.Lock()
        self._seen: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, tuple[list[Tensor], replay.Recording | None]] = {}

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Replays, (self.devices, self.numbers)

    def _device(self, tensors: list[Any]) -> torch.device | None:
        """Where a replay would run; None if this call must not be one."""
        if not tensors or any(tensor is _OPAQUE for tensor in tensors):
            return None
        device, differentiating = tensors[0].device, torch.is_grad_enabled()
        if (
            device.type not in self.devices
            or any(
                tensor.device != device or (differentiating and tensor.requires_grad) for tensor in tensors
            )
            or not 0 < sum(tensor.numel() for tensor in tensors) <= self.numbers
            or torch.jit.is_tracing()
            or backend.transform_refusal()
            or replay.in_progress(device)
        ):
            return None
        return device

    def call(self, model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What `function` returns, in new tensors; or None, and then the caller must do the work itself."""
        tensors: list[Any] = []
        outline = _outline((args, kwargs), tensors)
        if (device := self._device(tensors)) is None:
            return None
        # Buffers serve one CUDA stream, in whose order they are filled and read.
        queue = torch.cuda.current_stream(device) if device.type == "cuda" else None
        mixed = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        key = outline, device, queue, mixed, replay.settings(device)
        with self._lock:
            if key not in self._recordings:
                if not self._is_due(key):
                    return None
                self._recordings[key] = _record(model, function, args, kwargs, device)
            buffers, recording = self._recordings[key]
            if recording is None:
                return None
            torch._foreach_copy_(buffers, tensors)
            return tree_map_only(Tensor, Tensor.clone, recording.results) if recording.play() else None

    def _is_due(self, key: Hashable) -> bool:
        if len(self._seen) >= _MOST_COUNTED:
            self._seen.clear()
        self._seen[key] += 1
        return self._seen[key] >= RECORD_AT and len(self._recordings) < MOST_RECORDINGS


def _record(
    model: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any, device: torch.device
) -> tuple[list[Tensor], replay.Recording | None]:
    with torch.inference_mode(False), torch.no_grad():
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
    buffers: list[Any] = []
    _outline((args, kwargs), buffers)
    recording = replay.record(lambda: function(*args, **kwargs), buffers, model, device)
    # Tensors inside an object of another kind could not be copied out, so the next replay would overwrite them.
    if recording and not all(
        isinstance(leaf, (Tensor, *_CONSTANTS)) for leaf in tree_leaves(recording.results)
    ):
        replay.warn("it returns an object other than tensors, tuples, lists and dicts")
        recording = None
    return buffers if recording else [], recording
