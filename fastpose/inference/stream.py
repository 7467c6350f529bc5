"""Poses frame by frame, from one camera or from several at once."""

import math
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor

from fastpose.inference.poses import Poses
from fastpose.inference.step import Step
from fastpose.runtime import replay

MAX_CAMERAS, MAX_LOOKAHEAD = 256, 1000


def checked_count(name: str, value: Any, least: int, most: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, got {value!r}")
    return int(value)


def _ramp(*shape: int) -> Tensor:
    return torch.linspace(0, 1, math.prod(shape), dtype=torch.float32, device="cpu").view(shape)


class Feed(Protocol):
    """The host's work for one camera: from its frame to a crop, and from the model's outputs to its coordinates."""

    shapes: Mapping[str, tuple[int, ...]]  # of the step's inputs, for one camera

    def cut(self, frame: Any, out: Mapping[str, np.ndarray]) -> Any:
        """Write the inputs to `out`, and give the crop's place in the frame, or None if nobody is there."""

    def poses(self, outputs: Mapping[str, np.ndarray], place: Any) -> Poses:
        """They share no memory with `outputs`."""

    def nobody(self, *leading: int) -> Poses: ...


class _Delay:
    """One camera's frames whose poses are not yet due, and the model's latest word on them."""

    def __init__(self, view: Feed, lookahead: int):
        self.view, self.lookahead = view, lookahead
        self.places: deque[Any] = deque()
        self.outputs: Mapping[str, np.ndarray] = {}
        self.shown = 0  # how many of `places` hold a person; the model saw only those

    def push(self, place: Any, outputs: Mapping[str, np.ndarray], camera: int) -> Poses:
        if place is not None and not self.lookahead:
            return self.view.poses({name: values[camera, 0] for name, values in outputs.items()}, place)
        self.places.append(place)
        if place is not None:
            self.outputs = {name: values[camera].copy() for name, values in outputs.items()}
            self.shown += 1
        return self.pop() if len(self.places) > self.lookahead else self.view.nobody()

    def pop(self) -> Poses:
        if (place := self.places.popleft()) is None:
            return self.view.nobody()
        outputs = {name: values[-self.shown] for name, values in self.outputs.items()}
        self.shown -= 1
        return self.view.poses(outputs, place)

    def rest(self) -> Poses:
        """The next `lookahead` poses that `push` would give, without a look at any further frame."""
        early = [self.view.nobody() for _ in range(self.lookahead - len(self.places))]
        poses = early + [self.pop() for _ in range(len(self.places))]
        return Poses.stack(poses) if poses else self.view.nobody(0)


class Stream:
    """`Estimator.stream` makes one. It belongs to one thread at a time; other threads may have their own.

    `step` returns the poses of the frame given `lookahead` steps earlier. Until there is one, the scores are zero.
    """

    def __init__(self, step: Step, views: Sequence[Feed], device: torch.device):
        self.cameras, self.lookahead = len(views), step.lookahead
        self._step, self._views, self._device = step, views, device
        self._delays = [_Delay(view, self.lookahead) for view in views]
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            # Values that vary, for the check of the recording.
            inputs = {name: _ramp(self.cameras, *shape) for name, shape in views[0].shapes.items()}
            on_device = {name: values.to(device) for name, values in inputs.items()}
            self._memory = step.memory(on_device)
            outputs, _ = step(on_device, self._memory)
            self._inputs = {name: self._on_host(values) for name, values in inputs.items()}
            self._outputs = {name: self._on_host(values) for name, values in outputs.items()}
            self._present = self._on_host(torch.ones((self.cameras, 1), dtype=torch.bool, device="cpu"))
        self._input_arrays = [
            {name: values[camera].numpy() for name, values in self._inputs.items()}
            for camera in range(self.cameras)
        ]
        self._output_arrays = {
            name: (values if step.timed else values[:, None]).numpy()
            for name, values in self._outputs.items()
        }
        self._present_array = self._present[:, 0].numpy()
        self._settings: Hashable = None
        self._recording: replay.Recording | None = None
        self._advance()  # Records now, so that the first frame is as quick as any.
        self.reset()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a stream is bound to its buffers' addresses, so it cannot be copied: make another one"
        )

    def _on_host(self, tensor: Tensor) -> Tensor:
        pinned = self._device.type == "cuda"
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned).copy_(tensor)

    def _compute(self) -> None:
        """All that happens between the host's buffers, the copies included."""
        device, queued = self._device, self._device.type == "cuda"
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            inputs = {name: values.to(device, non_blocking=queued) for name, values in self._inputs.items()}
            outputs, memory = self._step(inputs, self._memory)
            for name, values in outputs.items():
                self._outputs[name].copy_(values, non_blocking=queued)
            present = self._present.to(device, non_blocking=queued)
            for name, kept in self._memory.items():
                torch.where(present, memory[name], kept, out=kept)

    def _advance(self) -> None:
        if (settings := replay.settings(self._device)) != self._settings:
            buffers = [self._present, *self._inputs.values(), *self._memory.values(), *self._outputs.values()]
            self._recording = replay.record(self._compute, buffers, self._step, self._device)
            self._settings = settings
        if self._recording is None or not self._recording.play():
            self._compute()
        replay.wait(self._device)

    def _per_camera(self, frame: Any) -> tuple[Sequence[Any], bool]:
        """The frames, and whether they came without an axis of cameras."""
        if ((len(frame),) if isinstance(frame, list | tuple) else np.shape(frame)[:1]) == (self.cameras,):
            return frame, False
        if self.cameras == 1:
            return [frame], True
        given = (
            f"{len(frame)} frames"
            if isinstance(frame, list | tuple)
            else f"the shape {tuple(np.shape(frame))}"
        )
        raise ValueError(f"the stream has {self.cameras} cameras, and takes one frame of each; got {given}")

    def step(self, frame: Any) -> Poses:
        """One frame as the sensor gives it to (J, ...) poses; or one frame per camera to (cameras, J, ...).

        Several frames come as one array or as a list, where None stands for a frame that did not arrive. A frame
        with nobody in it gives scores of zero and leaves the camera's state as it was. So does one that raises.
        """
        return self._step_cameras(*self._per_camera(frame))

    def _step_cameras(self, frames: Sequence[Any], single: bool) -> Poses:
        places, anybody = [], False
        for camera, view in enumerate(self._views):
            try:
                place = (
                    None if frames[camera] is None else view.cut(frames[camera], self._input_arrays[camera])
                )
            except ValueError as error:
                if not single:
                    error.args = (f"camera {camera}: {error}",)
                raise
            self._present_array[camera] = present = place is not None
            anybody |= present
            places.append(place)
        if anybody:
            self._advance()
        poses = [self._delays[at].push(place, self._output_arrays, at) for at, place in enumerate(places)]
        return poses[0] if single else Poses.stack(poses)

    def _chosen(self, camera: int | None) -> Sequence[int]:
        return (
            range(self.cameras) if camera is None else [checked_count("camera", camera, 0, self.cameras - 1)]
        )

    def reset(self, camera: int | None = None) -> None:
        """Forget the past of one camera, or of all: its next frame starts a new recording."""
        for index in self._chosen(camera):
            self._delays[index] = _Delay(self._views[index], self.lookahead)
            for kept in self._memory.values():
                kept[..., index, :].zero_()
        replay.wait(self._device)

    def flush(self, camera: int | None = None) -> Poses:
        """End a recording: the (lookahead, J, ...) poses still due, and then `reset`.

        For all of several cameras they are (lookahead, cameras, J, ...).
        """
        poses = [self._delays[index].rest() for index in self._chosen(camera)]
        self.reset(camera)
        return poses[0] if len(poses) == 1 else Poses.stack(poses, axis=1)
