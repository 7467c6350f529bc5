"""A data set made ready for the depth models. Several runs can share it, and with it the stored features."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpose import data
from fastpose.inference.sequence import estimates, frame_features
from fastpose.models.depth import DepthModel, DepthNetwork
from fastpose.models.lifting import LiftingTrunk
from fastpose.training.split import Split

_VALIDATION_FRAMES = 1500
_LONGEST_TAKE = 2000  # frames; longer recordings are stored in pieces
_FEATURE_TIME = 0.5  # the most of a stage's time that goes into storing features


class Windows(NamedTuple):
    """Like `data.Batch`, with (B, T, F) features in place of the crops."""

    features: Tensor
    targets: Tensor
    mask: Tensor
    lengths: Tensor
    first: Tensor


class StoredFeatures:
    """A frozen trunk's features for takes of the training data, each under an augmentation of its own.

    They lie in an unnamed file, so they may be larger than memory.
    """

    def __init__(
        self, takes: Iterable[tuple[Tensor, Tensor, Tensor]], width: int, joints: int, scratch: Path
    ):
        """Each take is (T, F) features, (T, J, 3) targets and a (T, J) mask."""
        columns = [("features", "f4", (width,)), ("targets", "f4", (joints, 3)), ("mask", "?", (joints,))]
        row = np.dtype(columns, align=True)
        self.lengths: list[int] = []
        with tempfile.TemporaryFile(dir=scratch) as file:
            for take in takes:
                file.write(np.rec.fromarrays([column.numpy() for column in take], row).tobytes())
                self.lengths.append(len(take[0]))
            file.flush()
            self._rows = np.asarray(np.memmap(file, row, "r"))
        self._starts = np.cumsum([0, *self.lengths])

    def batch(self, windows: np.ndarray) -> Windows:
        rows = np.zeros((len(windows), windows["length"].max()), self._rows.dtype)
        for row, (take, start, length, _) in zip(rows, windows.tolist(), strict=True):
            row[:length] = self._rows[self._starts[take] + start :][:length]
        fields = (
            *(rows[name] for name in ("features", "targets", "mask")),
            windows["length"],
            windows["start"] == 0,
        )
        return Windows(*(torch.from_numpy(field.copy()) for field in fields))


class Examples:
    """`scratch` is a folder with room for the decoded frames."""

    def __init__(self, split: Split, crop: data.Crop, scratch: Path):
        self.split, self.crop, self.scratch = split, crop, scratch
        self._stored: tuple[object, StoredFeatures] | None = None

    def decode(self) -> tuple[int, int]:
        """Read every frame now, so that a bad file stops a run before it begins. Gives the frames of each split."""
        return len(self.frames), sum(len(stretch[0]) for stretch in self._validation)

    @cached_property
    def cropped(self) -> data.CroppedSet:
        return data.CroppedSet(self.split.training, self.crop, self.scratch)

    @cached_property
    def frames(self) -> np.ndarray:
        """Windows of one frame: those with both a person and a label."""
        pairs = zip(self.split.training, self.cropped.centres, strict=True)
        usable = np.concatenate([recording.labelled & (centres[:, 2] > 0) for recording, centres in pairs])
        if not usable.any():
            raise data.DataError(f"{self.split.training.root}: no frame has both a person and labels")
        return data.windows(self.cropped.lengths, 1)[usable]

    def start(self, network: DepthNetwork) -> None:
        """Give a network what it takes from the labels before any training."""
        batch = self.cropped.batch(self.frames[:: -(-len(self.frames) // 1000)])
        poses, known = batch.targets[:, 0], batch.mask[:, 0]
        network.head.mean_pose.copy_(poses.sum(0) / known.sum(0).clamp(min=1)[:, None])
        if isinstance(network.trunk, LiftingTrunk):
            box = torch.tensor([*self.crop.size[::-1], self.crop.reach])
            network.trunk.start_from(box, network.head.mean_pose, poses, known)

    def shuffled_frames(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """`size` usable frames, each with its own augmentation; none comes twice before all have come once."""
        passes = [rng.permutation(len(self.frames)) for _ in range(-(-size // len(self.frames)))]
        frames = self.frames[np.concatenate(passes)[:size]]
        frames["draws"] = rng.random(frames["draws"].shape, np.float32)
        return frames

    @cached_property
    def _validation(self) -> list[tuple[Tensor, np.ndarray, np.ndarray, data.Camera]]:
        """Crops, centres, labels and camera of a stretch of each of some recordings, from their first label on."""
        recordings = self.split.validation.recordings
        recordings = recordings[:: max(1, -(-len(recordings) // 30))]
        stretches = []
        for recording in recordings:
            start = int(recording.labelled.argmax())
            stop = start + _VALIDATION_FRAMES // len(recordings)
            pieces = range(start, min(stop, len(recording)), 64)
            cut = [self.crop(recording.depth(at, min(at + 64, stop)), recording.camera) for at in pieces]
            crops, centres = map(np.concatenate, zip(*cut, strict=True))
            if (present := centres[:, 2] > 0).any():
                labels = recording.joints[start:stop][present]
                stretches.append(
                    (torch.from_numpy(crops[present]), centres[present], labels, recording.camera)
                )
        return stretches

    def validate(self, model: DepthModel, window: int, device: torch.device) -> float | None:
        """Mean joint error in millimetres, by the same route as `predict`."""
        errors = [np.empty(0)]
        for crops, centres, labels, camera in self._validation:
            found = estimates(model, [frame_features(model, crops.to(device))], window)
            offsets = torch.cat([estimate.offsets[0] for estimate in found]).cpu().numpy()
            distances = np.linalg.norm(self.crop.decode(offsets, centres, camera) - labels, axis=-1)
            errors.append(distances[np.isfinite(labels).all(-1)])
        return 1000 * float(np.concatenate(errors).mean()) if sum(map(len, errors)) else None

    def features(
        self,
        network: DepthNetwork,
        frames: int,
        augmentation: data.Augmentation,
        seed: tuple[int, ...],
        spent: Callable[[], float],
    ) -> StoredFeatures:
        """About `frames` frames' features, or as many as time allows."""
        digest = hashlib.sha256()
        for tensor in network.trunk.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        key = digest.digest(), frames, augmentation, seed
        if self._stored and self._stored[0] == key:
            return self._stored[1]
        rng, device = np.random.default_rng(seed), network.head.mean_pose.device

        def takes() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
            done, passes = (
                0,
                (data.shuffled_batches(self.cropped.lengths, _LONGEST_TAKE, 1, rng) for _ in count()),
            )
            for window in chain.from_iterable(passes):
                take = self.cropped.batch(window, augmentation)
                if take.mask.any():
                    features = frame_features(network, take.images[0].to(device))
                    yield features.float().cpu(), take.targets[0], take.mask[0]
                    done += len(features)
                    if done >= frames or spent() >= _FEATURE_TIME:
                        return

        with torch.no_grad():
            self._stored = (
                key,
                StoredFeatures(takes(), network.trunk.width, len(self.split.training.skeleton), self.scratch),
            )
        return self._stored[1]
