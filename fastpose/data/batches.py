"""Batches of crops, cut on demand from a data set that has been decoded once."""

import mmap
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from os import PathLike
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpose.data.augment import Augmentation, mirror_points
from fastpose.data.crop import Crop
from fastpose.data.errors import naming
from fastpose.data.recording import DataSet
from fastpose.data.warp import warp
from fastpose.data.workers import in_threads

_PATCH = np.dtype([("offset", np.int64), *((name, np.int32) for name in ("height", "width", "left", "top"))])


class Batch(NamedTuple):
    """B windows of T steps. Past a window's length, images and targets are 0 and the mask is false."""

    images: Tensor  # (B, T, rows, columns) float32
    targets: Tensor  # (B, T, J, 3) offsets in metres; 0 where masked
    mask: Tensor  # (B, T, J) true where the joint is labelled and the frame shows a person
    lengths: Tensor  # (B,) int64
    first: Tensor  # (B,) true where the window begins its recording


class CroppedSet:
    """Decodes `data` once into an unnamed file in the folder `scratch`, keeping each frame's occupied rectangle.

    Every crop, augmented or not, is then resampled once from the sensor's own pixels, as it is at inference, and
    the data may be larger than memory. `centres[r]` is (T, 3) for recording r, NaN where it shows nobody.
    """

    def __init__(self, data: DataSet, crop: Crop, scratch: str | PathLike[str] | None = None):
        self.data, self.crop = data, crop
        self.lengths = [len(recording) for recording in data]
        self.centres = [np.empty((length, 3), np.float32) for length in self.lengths]
        self._patches = [np.zeros(length, _PATCH) for length in self.lengths]
        with tempfile.TemporaryFile(dir=scratch) as file:
            file.write(bytes(2))  # an empty file cannot be mapped
            in_threads(partial(self._store, file, threading.Lock()), range(len(data)))
            file.flush()
            self._pixels = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint16)

    def _store(self, file: IO[bytes], lock: threading.Lock, index: int) -> Iterator[int]:
        recording, centres = self.data.recordings[index], self.centres[index]
        for at, frame in enumerate(frame for chunk in recording.chunks() for frame in chunk):
            with naming(recording.frames.path):
                centres[at] = self.crop.locate(frame, recording.camera)
            if centres[at, 2] > 0:
                rows, columns = np.flatnonzero(frame.max(1)), np.flatnonzero(frame.max(0))
                patch = frame[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
                with lock:
                    self._patches[index][at] = file.tell() // 2, *patch.shape, columns[0], rows[0]
                    file.write(patch.tobytes())
            yield 1

    def batch(
        self, windows: np.ndarray, augmentation: Augmentation | None = None, steps: int | None = None
    ) -> Batch:
        """The crops and targets of `windows`, padded to `steps` (by default the longest window)."""
        skeleton, crop = self.data.skeleton, self.crop
        steps = steps or int(windows["length"].max())
        changes = (augmentation or Augmentation(0, 0, 0)).choose(windows["draws"])
        images = np.empty((len(windows), steps, *crop.shape), np.float32)
        targets = np.full((len(windows), steps, len(skeleton), 3), np.nan, np.float32)
        for row, (index, start, length, _) in enumerate(windows.tolist()):
            recording, span = self.data.recordings[index], slice(start, start + length)
            centres = self.centres[index][span] + changes.shift[row]
            scale, mirror = changes.scale[row].tolist(), bool(changes.mirror[row]) and skeleton.symmetric
            patches = self._patches[index][span].tolist()
            for image, centre, patch in zip(images[row], centres.tolist(), patches, strict=False):
                offset, height, width, left, top = patch
                frame = self._pixels[offset : offset + height * width].reshape(height, width)
                crop.cut(frame, recording.camera, centre, image, scale, mirror, (left, top))
            images[row, length:] = 0
            offsets = changes.scale[row] * crop.encode(recording.joints[span], centres, recording.camera)
            targets[row, :length] = mirror_points(offsets, skeleton) if mirror else offsets
        if changes.tilt.any():
            crop.tilt(images, targets, changes.tilt)
        mask = np.isfinite(targets).all(-1)
        targets[~mask] = 0
        batch = Batch(
            *map(torch.from_numpy, (images, targets, mask, windows["length"].copy(), windows["start"] == 0))
        )
        if not (augmentation and augmentation.warp):
            return batch
        warped, moved = warp(batch.images, batch.targets, crop, augmentation.warp, windows["draws"])
        return batch._replace(images=warped, targets=moved * batch.mask[..., None])
