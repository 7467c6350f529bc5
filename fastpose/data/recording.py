"""Depth recordings, read from disk piece by piece, and the data sets that they make up."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fastpose.data.camera import Camera
from fastpose.data.errors import DataError, naming
from fastpose.data.room import Room
from fastpose.data.skeleton import Skeleton

CHUNK = 128


def natural_order(name: object) -> list[str | int]:
    """A sort key that puts "frame2" before "frame10"."""
    return [int(part) if at % 2 else part.lower() for at, part in enumerate(re.split(r"(\d+)", str(name)))]


@dataclass(frozen=True, eq=False)
class Frames:
    """Raw depth frames on disk. `read(start, stop)` gives (stop - start, H, W) as the sensor gave them."""

    path: Path
    count: int
    read: Callable[[int, int], np.ndarray]

    def __len__(self) -> int:
        return self.count

    def chunks(self, size: int = CHUNK) -> Iterator[np.ndarray]:
        for start in range(0, self.count, size):
            yield self.read(start, min(start + size, self.count))


@dataclass(frozen=True, eq=False)
class Recording:
    """One unbroken take. `joints` is float32 (T, J, 3), metres in the camera's axes, NaN where unlabelled."""

    name: str
    subject: str
    action: str
    frames: Frames
    joints: np.ndarray
    room: Room

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def camera(self) -> Camera:
        return self.room.camera

    @property
    def labelled(self) -> np.ndarray:
        """(T,) true where any joint has a label."""
        return np.isfinite(self.joints).all(2).any(1)

    def depth(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """(T, H, W) uint16 millimetres with the room removed."""
        raw = self.frames.read(*slice(start, stop).indices(len(self))[:2])
        with naming(self.frames.path):
            return self.room.remove(raw)

    def chunks(self, size: int | None = None) -> Iterator[np.ndarray]:
        """All of `depth()`, `size` frames at a time; by default about 10 million pixels."""
        size = size or max(1, min(CHUNK, 10**7 // (self.camera.height * self.camera.width)))
        for start in range(0, len(self), size):
            yield self.depth(start, start + size)


def checked_joints(joints: np.ndarray, camera: Camera, path: Path) -> np.ndarray:
    """(T, J, 3) labels as float32, with incomplete and all-zero joints masked. Wrong units or axes raise."""
    labelled = np.isfinite(joints).all(-1) & joints.any(-1)
    if labelled.any() and not 0.2 <= (distance := np.median((joints[labelled] @ camera.basis)[:, 2])) <= 20:
        raise DataError(
            f"{path}: the joints lie {distance:.3g} m in front of the camera: check joint_unit, and the camera's"
            f" axes ({camera.axes})"
        )
    return np.where(labelled[..., None], joints, np.nan).astype(np.float32)


def _subject_key(subject: object) -> str:
    """6, "06" and "S6" are one subject."""
    return re.sub(r"^s?0*(?=\d+$)", "", str(subject).strip().lower())


@dataclass(frozen=True, eq=False)
class DataSet:
    """`test_subjects` are the ones that the data's makers hold out, if they say."""

    format: str
    root: Path
    skeleton: Skeleton
    fps: float
    recordings: tuple[Recording, ...]
    test_subjects: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.recordings)

    def __iter__(self) -> Iterator[Recording]:
        return iter(self.recordings)

    @property
    def camera(self) -> Camera:
        return self.recordings[0].camera

    @property
    def frame_count(self) -> int:
        return sum(map(len, self.recordings))

    @property
    def subjects(self) -> list[str]:
        return sorted({recording.subject for recording in self}, key=natural_order)

    def where(self, keep: Callable[[Recording], bool]) -> "DataSet":
        kept = tuple(filter(keep, self.recordings))
        gone = {recording.subject for recording in self} - {recording.subject for recording in kept}
        return replace(
            self, recordings=kept, test_subjects=tuple(s for s in self.test_subjects if s not in gone)
        )

    def subjects_named(self, subject: str | int) -> list[str]:
        exact = [name for name in self.subjects if name == str(subject)]
        return exact or [name for name in self.subjects if _subject_key(name) == _subject_key(subject)]

    def split(self, subjects: Iterable[str | int]) -> tuple["DataSet", "DataSet"]:
        """The other subjects' recordings, then those of `subjects`."""
        chosen: set[str] = set()
        for subject in subjects:
            if not (named := self.subjects_named(subject)):
                raise DataError(f"{self.root}: no subject {subject}; there are {', '.join(self.subjects)}")
            chosen.update(named)
        return self.where(lambda r: r.subject not in chosen), self.where(lambda r: r.subject in chosen)

    def with_skeleton(self, skeleton: Skeleton) -> "DataSet":
        """The labels of `skeleton`'s joints, in its order."""
        with naming(self.root):
            joints = self.skeleton.indices(skeleton.names)
        recordings = tuple(replace(recording, joints=recording.joints[:, joints]) for recording in self)
        return replace(self, skeleton=skeleton, recordings=recordings)
