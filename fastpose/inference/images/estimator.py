"""From pictures to poses with a trained run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from fastpose.data.errors import DataError
from fastpose.data.images import inputs
from fastpose.data.images.crop import Patch, View, read_patches
from fastpose.data.images.people import Box
from fastpose.data.images.pictures import picture_size
from fastpose.data.images.video import video_frames
from fastpose.inference.images.poses import ImagePoses
from fastpose.inference.images.run import ImageRun
from fastpose.inference.images.stream import ImageStream
from fastpose.inference.run import WEIGHTS
from fastpose.inference.step import fold_norms
from fastpose.inference.stream import MAX_CAMERAS, checked_count
from fastpose.models.tompson import PoseNetwork
from fastpose.nn.freeze import freeze

_PIXELS_AT_ONCE = 8 * 128 * 128


def folded_network(run: ImageRun, weights: str = WEIGHTS) -> PoseNetwork:
    """The run's network on the CPU, with the batch norms that follow convolutions moved into them."""
    network = run.model(weights).requires_grad_(False)
    if network.spatial is not None and not network.has_priors:  # the run is still in its first stage
        network.spatial = None
    fold_norms(network)
    return network


class ImageEstimator:
    """A run's detector, and its spatial model if it has one. `fastpose.load` makes one."""

    def __init__(
        self, run: ImageRun, device: torch.device, dtype: torch.dtype = torch.float32, weights: str = WEIGHTS
    ):
        self.run, self.device, self.dtype, self.names = run, device, dtype, run.skeleton.names
        self.shape = run.architecture.shape
        self.model = freeze(folded_network(run, weights).to(device))

    def stream(self, cameras: int = 1, lookahead: int | None = None) -> ImageStream:
        """A stream that takes one frame of each of `cameras` cameras at a time."""
        if lookahead:
            raise ValueError(f"lookahead is {lookahead}, but this model takes each image alone: leave it out")
        return ImageStream(self, checked_count("cameras", cameras, 1, MAX_CAMERAS))

    def predict(
        self, frames: ArrayLike, boxes: ArrayLike | None = None, torso: ArrayLike | None = None
    ) -> ImagePoses:
        """One person's pose in each of (T, H, W, 3) uint8 RGB frames, or of a list of frames of any sizes.

        `boxes` is (4,) or (T, 4): x, y, width and height, tight around the person; by default the whole frame.
        `torso` is (2,) or (T, 2), for a run trained with it: where the middle of that person's torso is.
        """
        listed: Any = (
            frames
            if isinstance(frames, list | tuple)
            else np.asarray(frames.cpu() if isinstance(frames, Tensor) else frames)
        )
        if isinstance(listed, np.ndarray) and (listed.ndim != 4 or listed.shape[-1] != 3):
            hint = ": use frame[None] for one frame" * (listed.ndim == 3 and listed.shape[-1] == 3)
            raise ValueError(f"frames must be (T, H, W, 3) RGB, got the shape {listed.shape}{hint}")
        chosen = (
            [None] * len(listed)
            if boxes is None
            else [Box.of(box) for box in _each("boxes", boxes, len(listed), 4)]
        )
        covered: list[Box] = []

        def patches() -> Iterator[Patch]:
            for frame, box in zip(listed, chosen, strict=True):
                picture = _picture(frame)
                covered.append(box or Box(0, 0, *picture.size))
                yield self._patch(picture, box)

        found = self.locate(patches(), None if torso is None else _each("torso", torso, len(listed), 2))
        return self._poses(found, range(len(listed)), covered)

    def predict_files(
        self,
        path: str | PathLike[str],
        boxes: Sequence[ArrayLike] | str | PathLike[str] | None = None,
        torso: ArrayLike | None = None,
    ) -> ImagePoses:
        """Poses in a picture, a folder of pictures or a video, one for each box in each of them.

        `boxes` is a list that serves every picture or frame; or, for pictures, a CSV or COCO file with each one's own.
        """
        path, ids, covered = Path(path), [], []
        given: list[Box | None] | Path = (
            Path(boxes)
            if isinstance(boxes, str | PathLike)
            else [None]
            if boxes is None
            else [*map(Box.of, boxes)]
        )
        files: list[str] = []
        seconds: list[float] = []

        def in_files() -> Iterator[Patch]:
            for request in inputs.requests(path, given):
                yield from read_patches(request.path, request.boxes, self.shape)
                for box in request.boxes:
                    ids.append(request.image_id)
                    covered.append(box or Box(0, 0, *picture_size(request.path)))
                    files.append(request.path.name)

        def in_video() -> Iterator[Patch]:
            if isinstance(given, Path):
                raise DataError(
                    f"{given}: a file of boxes names pictures; a video takes boxes that serve every frame"
                )
            for number, (time, picture) in enumerate(video_frames(path)):
                for box in given:
                    yield self._patch(picture, box)
                    ids.append(number)
                    covered.append(box or Box(0, 0, *picture.size))
                    seconds.append(time)

        patches = in_video() if inputs.is_video(path) else in_files()
        poses = self._poses(
            self.locate(patches, None if torso is None else _each("torso", torso, 1, 2)), ids, covered
        )
        return replace(poses, seconds=np.array(seconds)) if seconds else replace(poses, files=files)

    def cut(self, frame: ArrayLike, box: ArrayLike | None = None) -> tuple[Tensor, View]:
        """The crop that `model.locate` takes, (3, H, W), and the view whose `to_picture` takes its points back."""
        patch = self._patch(_picture(frame), None if box is None else Box.of(box))
        return patch.crop(), patch.view

    def _patch(self, picture: Image.Image, box: Box | None) -> Patch:
        return Patch.of(picture, View.of(box, picture.size, self.shape))

    def batches(self, patches: Iterable[Patch]) -> Iterator[tuple[Tensor, list[View]]]:
        """Crops on the device, as many at a time as stay in cache, with their views."""
        patches, size = iter(patches), max(1, _PIXELS_AT_ONCE // (self.shape[0] * self.shape[1]))
        while batch := list(islice(patches, size if self.device.type == "cpu" else 8 * size)):
            yield (
                torch.stack([patch.crop() for patch in batch]).to(self.device),
                [patch.view for patch in batch],
            )

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype != torch.float32)

    def locate(self, patches: Iterable[Patch], torsos: np.ndarray | None = None) -> np.ndarray:
        """(N, J, 3): x, y in each patch's picture, and the score. One torso serves them all."""
        if torsos is not None and not self.run.architecture.torso:
            raise ValueError(f"{self.run.folder}: was not trained with --torso, so it has no use for one")
        found, done = [np.empty((0, len(self.names), 3), np.float32)], 0
        for crops, views in self.batches(patches):
            hints = None
            if torsos is not None:
                hints = in_crops(views, torsos.take(range(done, done + len(views)), 0, mode="clip")).to(
                    self.device
                )
            with torch.inference_mode(), self.autocast():
                points, scores = self.model.locate(crops, hints)
            found.append(np.dstack([in_pictures(views, points), scores.cpu().numpy()]))
            done += len(views)
        return np.concatenate(found)

    def _poses(self, found: np.ndarray, ids: Sequence[int], boxes: Sequence[Box]) -> ImagePoses:
        joints, scores, covered = (
            found[..., :2].copy(),
            found[..., 2].copy(),
            np.array(boxes, np.float32).reshape(-1, 4),
        )
        return ImagePoses(joints, self.names, scores, image_ids=np.array(ids, np.int64), boxes=covered)


def in_crops(views: Sequence[View], points: np.ndarray) -> Tensor:
    return torch.from_numpy(
        np.array([view.to_crop(xy) for view, xy in zip(views, points, strict=True)], np.float32)
    )


def in_pictures(views: Sequence[View], points: Tensor) -> np.ndarray:
    return np.array(
        [view.to_picture(xy) for view, xy in zip(views, points.cpu().numpy(), strict=True)], np.float32
    )


def _picture(frame: ArrayLike) -> Image.Image:
    pixels = np.asarray(frame)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise ValueError(f"a frame must be (H, W, 3) uint8 RGB, got {pixels.shape} {pixels.dtype}")
    return Image.fromarray(pixels)


def _each(name: str, values: ArrayLike, count: int, size: int) -> np.ndarray:
    array = np.asarray(values, np.float64)
    if array.shape not in ((size,), (count, size)):
        raise ValueError(f"{name} must have the shape ({size},) or ({count}, {size}), got {array.shape}")
    return np.broadcast_to(array, (count, size))
