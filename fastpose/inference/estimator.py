"""From depth frames to poses with a trained run."""

import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastpose import data
from fastpose.data.opening import BackgroundLike, CameraLike
from fastpose.data.room import RegionLike
from fastpose.inference.poses import Poses
from fastpose.inference.run import Run
from fastpose.inference.sequence import FRAMES_AT_ONCE, estimates
from fastpose.inference.step import DepthStep, LookaheadStep, fold_norms, named_outputs
from fastpose.inference.stream import MAX_CAMERAS, MAX_LOOKAHEAD, Stream, checked_count
from fastpose.models.depth import DepthModel
from fastpose.models.mirrored import Mirrored
from fastpose.nn.freeze import freeze
from fastpose.runtime.devices import choose_device, choose_precision

DEFAULT_LOOKAHEAD = 5  # frames


def folded_model(run: Run) -> DepthModel:
    """The run's model on the CPU, with its batch norms moved into the weights."""
    model = run.model().requires_grad_(False)
    model.fold()
    fold_norms(model)
    return Mirrored(model, run.skeleton.mirror).eval() if run.architecture.flip else model


def depth_step(model: DepthModel, dtype: torch.dtype, window: int, lookahead: int | None) -> DepthStep:
    if lookahead is not None:
        lookahead = checked_count("lookahead", lookahead, 0, MAX_LOOKAHEAD)
    if model.bidirectional:
        return LookaheadStep(model, dtype, window, DEFAULT_LOOKAHEAD if lookahead is None else lookahead)
    if lookahead:
        raise ValueError(f"lookahead is {lookahead}, but only bidirectional models look ahead: leave it out")
    return DepthStep(model, dtype)


def _check_depth(shape: tuple[int, ...], expected: str, hints: Mapping[int, str]) -> bool:
    """Whether the shape ends in an axis of one channel, which `expected` leaves out."""
    axes = expected.count(",") + 1
    channel = len(shape) == axes + 1 and shape[-1] == 1
    if len(shape) != axes + channel:
        colour = len(shape) > 2 and shape[-1] in (3, 4)
        hint = ": this model does not take colour" if colour else hints.get(len(shape), "")
        raise ValueError(f"expected {expected} depth, got the shape {tuple(shape)}{hint}")
    return channel


def _as_array(frames: Any) -> np.ndarray:
    return frames.numpy(force=True) if isinstance(frames, Tensor) else np.asarray(frames)


class DepthView:
    """One camera in its room: raw frames to crops, and the model's offsets to joints in that camera's frame."""

    def __init__(self, run: Run, room: data.Room):
        self.room, self.crop, self.names = room, run.crop, run.skeleton.names
        self._settled: dict[np.dtype, data.Room] = {}
        self.uncertain = bool(run.architecture.mixtures)
        self.shapes: Mapping[str, tuple[int, ...]] = {"crops": (1, *self.crop.shape)}

    def cut(self, frame: Any, out: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """The place is the person's (3,) centre in metres, as `Crop.locate` gives it."""
        frame = _as_array(frame)
        if frame.ndim != 2 and _check_depth(
            frame.shape, "(H, W)", {3: ": a step takes one frame per camera"}
        ):
            frame = frame[..., 0]
        room = self._settled.get(frame.dtype, self.room)
        centre = self.crop.cut_person(room.remove(frame), room.camera, out["crops"][0])
        if math.isnan(centre[2]):
            return None
        if room.camera.depth_unit is None and frame.dtype.kind != "f":
            # These integers have proved to be millimetres. Later ones are spared that test, and cannot fail it.
            room = self._settled[frame.dtype] = copy.copy(room)
            room.camera = replace(room.camera, depth_unit=0.001)
        return centre

    def poses(self, outputs: Mapping[str, np.ndarray], place: np.ndarray) -> Poses:
        """For one frame, or for T of them with (T, 3) places."""
        joints, axes = self.crop.decode(outputs["offsets"], place, self.room.camera), self.room.camera.axes
        if self.uncertain:
            return Poses(joints, self.names, outputs["scores"].copy(), outputs["uncertainty"].copy(), axes)
        scores = np.empty(joints.shape[:-1], np.float32)
        scores.fill(1)
        return Poses(joints, self.names, scores, None, axes)

    def nobody(self, *leading: int) -> Poses:
        shape = *leading, len(self.names)
        uncertainty = np.full(shape, np.nan, np.float32) if self.uncertain else None
        joints, scores = np.full((*shape, 3), np.nan, np.float32), np.zeros(shape, np.float32)
        return Poses(joints, self.names, scores, uncertainty, self.room.camera.axes)


class Estimator:
    """A frozen copy of a run's model, with the camera and room that it is used in. `fastpose.load` makes one."""

    def __init__(self, run: Run, room: data.Room, device: torch.device, dtype: torch.dtype = torch.float32):
        self.run, self.room, self.device = run, room, device
        # A forest has no products to speed up.
        self.dtype = torch.float32 if run.architecture.name == "forest" else dtype
        self.names = run.skeleton.names
        self.model = freeze(folded_model(run).to(device))

    @property
    def camera(self) -> data.Camera:
        return self.room.camera

    def predict(self, frames: np.ndarray | Sequence[np.ndarray]) -> Poses:
        """Poses for one recording: (T, H, W) depth as the sensor gives it.

        It is read piece by piece, so it may also be a memory map, an HDF5 data set or a list of frames.
        """
        if isinstance(frames, list | tuple):
            shape = (len(frames), *np.shape(frames[0])) if frames else (0, 0, 0)
        else:
            shape = np.shape(frames)
        channel = _check_depth(shape, "(T, H, W)", {2: ": use frame[None] for one frame"})
        pieces = (_as_array(frames[at : at + FRAMES_AT_ONCE]) for at in range(0, shape[0], FRAMES_AT_ONCE))
        return self._track(
            (piece[..., 0] if channel else piece for piece in pieces), shape[0], self.room, "frames"
        )

    def track(self, frames: data.Frames, room: data.Room | None = None) -> Poses:
        """Like `predict`, for frames on disk, which may come from another `room` and its camera."""
        return self._track(frames.chunks(FRAMES_AT_ONCE), len(frames), room or self.room, str(frames.path))

    def _track(self, pieces: Iterable[np.ndarray], count: int, room: data.Room, source: str) -> Poses:
        """Frames with nobody in them never reach the model, so they leave its state as it was."""
        view, step = DepthView(self.run, room), DepthStep(self.model, self.dtype)
        poses = view.nobody(count)
        waiting: deque[tuple[int, np.ndarray]] = deque()  # each frame's number and centre

        def features() -> Iterator[Tensor]:
            start = 0
            for piece in pieces:
                try:
                    crops, centres = self.run.crop(room.remove(piece), room.camera)
                except data.DataError as error:
                    raise data.DataError(f"{source}: {error}") from None
                if len(shown := np.flatnonzero(centres[:, 2] > 0)):
                    waiting.extend(zip((start + shown).tolist(), centres[shown], strict=True))
                    yield step.features(torch.from_numpy(crops[None, shown]).to(self.device))[0]
                start += len(piece)

        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            for estimate in estimates(self.model, features(), self.run.window):
                outputs = {
                    name: values[0].numpy(force=True) for name, values in named_outputs(estimate).items()
                }
                rows, centres = zip(*[waiting.popleft() for _ in outputs["offsets"]], strict=True)
                for name, values in vars(view.poses(outputs, np.array(centres))).items():
                    if isinstance(values, np.ndarray):
                        getattr(poses, name)[list(rows)] = values
        return poses

    def stream(
        self, cameras: int | Sequence[CameraLike | data.Room] = 1, lookahead: int | None = None
    ) -> Stream:
        """A `Stream`, which takes one frame of each camera at a time.

        `cameras` is a number of cameras like this estimator's, or a list of different ones, each a camera or a
        `data.Room`. A bidirectional model answers `lookahead` frames late, 5 by default; the others answer at once.
        """
        if isinstance(cameras, list | tuple):
            checked_count("the number of cameras", len(cameras), 1, MAX_CAMERAS)
            rooms = [self._room_of(camera) for camera in cameras]
        else:
            rooms = [self.room] * checked_count("cameras", cameras, 1, MAX_CAMERAS)
        if len(axes := {room.camera.axes for room in rooms}) > 1:
            raise ValueError(f"the cameras of one stream must have the same axes, got {sorted(axes)}")
        step = depth_step(self.model, self.dtype, self.run.window, lookahead)
        return Stream(step, [DepthView(self.run, room) for room in rooms], self.device)

    def _room_of(self, camera: CameraLike | data.Room) -> data.Room:
        if isinstance(camera, data.Room):
            return camera
        return self.room.seen_by(data.as_camera(camera, self.run.camera))


def load(
    run: str | PathLike[str],
    device: torch.device | str | None = None,
    *,
    camera: CameraLike | None = None,
    region: RegionLike | None = None,
    background: BackgroundLike | None = None,
    precision: str | torch.dtype | None = None,
) -> Estimator:
    """An estimator for the run in the folder `run`.

    `camera` defaults to the one trained on. `region` (a box and a depth range) and `background` (frames of the empty
    scene) remove the room; with neither, the run's own camera keeps the room that it was trained in.
    `precision` is "float32", the default, or "bfloat16".
    """
    dtype = choose_precision(precision)
    trained = Run.read(run)
    seen_by = trained.camera if camera is None else data.as_camera(camera, trained.camera)
    if region is None and background is None:
        room = data.Room(trained.camera, trained.region, trained.background).seen_by(seen_by)
    else:
        room = data.Room(seen_by, region, data.as_background(background))
    return Estimator(trained, room, choose_device(device), dtype)
