"""From depth frames to poses with a trained run."""

from collections.abc import Iterable, Iterator
from os import PathLike

import numpy as np
import torch
from torch import Tensor

from fastpose import data
from fastpose.data.opening import BackgroundLike, CameraLike
from fastpose.data.room import RegionLike
from fastpose.inference.poses import Poses
from fastpose.inference.run import Run
from fastpose.inference.sequence import FRAMES_AT_ONCE, estimates
from fastpose.models.heads import Estimate

PRECISIONS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
}
SCORE_RADIUS = 0.1  # metres


def choose_device(device: torch.device | str | None) -> torch.device:
    """By default the GPU, if there is one."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"device must be like cpu, cuda or cuda:1, got {device!r}") from None
    accelerator = (
        torch.accelerator.current_accelerator(check_available=True) if chosen.type != "cpu" else None
    )
    found = (
        accelerator
        and accelerator.type == chosen.type
        and (chosen.index or 0) < torch.accelerator.device_count()
    )
    if chosen.type != "cpu" and not found:
        raise ValueError(f"this machine has no device {chosen}")
    return chosen


def choose_precision(precision: str | torch.dtype | None) -> torch.dtype:
    dtype = precision if isinstance(precision, torch.dtype) else PRECISIONS.get(precision or "float32")
    if dtype is None or dtype not in PRECISIONS.values():
        raise ValueError(f'precision must be "float32" or "bfloat16", got {precision!r}')
    return dtype


class Estimator:
    """A run's model with the camera and room that it is used in. `fastpose.load` makes one."""

    def __init__(self, run: Run, room: data.Room, device: torch.device, dtype: torch.dtype = torch.float32):
        self.run, self.room, self.device, self.dtype = run, room, device, dtype
        self.names = run.skeleton.names
        self.model = run.model().requires_grad_(False)
        self.model.fold()
        self.model.to(device)

    @property
    def camera(self) -> data.Camera:
        return self.room.camera

    def predict(self, frames: np.ndarray) -> Poses:
        """Poses for one recording: (T, H, W) depth as the sensor gives it. A memory map is read piece by piece."""
        frames = np.asarray(frames.cpu() if isinstance(frames, Tensor) else frames)
        if frames.ndim == 4 and frames.shape[-1] == 1:
            frames = frames[..., 0]
        if frames.ndim != 3:
            hint = {2: ": use frame[None] for one frame", 4: ": this model does not take colour"}.get(
                frames.ndim, ""
            )
            raise ValueError(f"frames must be (T, H, W) depth, got the shape {frames.shape}{hint}")
        pieces = (frames[start : start + FRAMES_AT_ONCE] for start in range(0, len(frames), FRAMES_AT_ONCE))
        return self._track(pieces, self.room, "frames")

    def track(self, frames: data.Frames, room: data.Room | None = None) -> Poses:
        """Like `predict`, for frames on disk, which may come from another `room` and its camera."""
        return self._track(frames.chunks(FRAMES_AT_ONCE), room or self.room, str(frames.path))

    def _track(self, pieces: Iterable[np.ndarray], room: data.Room, source: str) -> Poses:
        """Frames with nobody in them never reach the model, so they leave its state as it was."""
        centres = [np.empty((0, 3), np.float32)]

        def features() -> Iterator[Tensor]:
            for piece in pieces:
                try:
                    crops, found = self.run.crop(room.remove(piece), room.camera)
                except data.DataError as error:
                    raise data.DataError(f"{source}: {error}") from None
                centres.append(found)
                if (present := found[:, 2] > 0).any():
                    yield self.model.features(torch.from_numpy(crops[present]).to(self.device))

        lower = self.dtype != torch.float32 and self.run.architecture.name != "forest"
        with torch.inference_mode(), torch.autocast(self.device.type, torch.bfloat16, enabled=lower):
            found = list(estimates(self.model, features(), self.run.window))
        return self._poses(found, np.concatenate(centres), room.camera)

    def _poses(self, found: list[Estimate], centres: np.ndarray, camera: data.Camera) -> Poses:
        present, shape = centres[:, 2] > 0, (len(centres), len(self.names))
        offsets, spread = np.full((*shape, 3), np.nan, np.float32), np.full(shape, np.nan, np.float32)
        scores = np.zeros(shape, np.float32)
        if found:
            offsets[present] = torch.cat([estimate.offsets[0] for estimate in found]).cpu().numpy()
            scores[present] = 1
        if spreads := [estimate.spread[0] for estimate in found if estimate.spread is not None]:
            spread[present] = expected = torch.cat(spreads).cpu().numpy()
            # The chance that an isotropic Gaussian error of that size lies within the radius.
            bound = torch.from_numpy(1.5 * (SCORE_RADIUS / expected) ** 2)
            scores[present] = torch.special.gammainc(torch.tensor(1.5), bound).numpy()
        joints = self.run.crop.decode(offsets, centres, camera)
        return Poses(
            joints, self.names, scores, spread if self.run.architecture.mixtures else None, camera.axes
        )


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
    if seen_by == trained.camera and region is None and background is None:
        region, background = trained.region, trained.background
    room = data.Room(seen_by, region, data.as_background(background))
    return Estimator(trained, room, choose_device(device), dtype)
