"""Opening a data set, or frames to estimate poses on, by looking at what a path holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fastpose.data.camera import KINECT_CAMERA, Camera
from fastpose.data.errors import DataError, naming
from fastpose.data.files import listing, open_frames
from fastpose.data.readers import human36m, itop, own, patient_mocap, utd_mhad
from fastpose.data.recording import DataSet, Frames
from fastpose.data.room import Region, RegionLike, Room
from fastpose.data.settings import FILE_NAME, Settings, read_table
from fastpose.data.skeleton import THESIS, Skeleton

CameraLike = Camera | Mapping[str, Any] | str | PathLike[str]
BackgroundLike = np.ndarray | str | PathLike[str]

_PUBLIC = (utd_mhad, itop, human36m, patient_mocap)  # each has recognises(root) and read(root, settings)


def as_camera(camera: CameraLike, like: Camera | None = None) -> Camera:
    """From a camera, a dict of its fields, a TOML or JSON file of them, or a data set's folder.

    A dict, or a file that holds only a camera, takes `axes` and `mirrored` from `like` unless it gives them.
    """
    if isinstance(camera, Camera):
        return camera
    if isinstance(camera, Mapping):
        return Camera.from_dict(camera, like)
    if not isinstance(camera, str | PathLike):
        raise DataError(
            f"camera must be a Camera, a dict of width, height, fx, fy, cx and cy, or a file; got {camera!r}"
        )
    if (path := Path(camera)).is_dir():
        settings = Settings.find(path)
        public = any(reader.recognises(path) for reader in _PUBLIC)
        return settings.camera() if settings.path.exists() and not public else _read(path)[0].camera
    table = read_table(path)
    with naming(path):
        fields = table["camera"] if isinstance(table.get("camera"), dict) else table
        return Camera.from_dict(fields, None if path.name == FILE_NAME else like)


def as_background(background: BackgroundLike | None) -> np.ndarray | None:
    """An array as it is, or the first frames of a file or folder."""
    if isinstance(background, str | PathLike):
        return next(open_frames(Path(background)).chunks(31))
    return background


def holds_depth(root: Path) -> bool:
    return Settings.find(root).path.exists() or any(reader.recognises(root) for reader in _PUBLIC)


def _read(path: Path) -> tuple[DataSet, Settings]:
    if not path.exists():
        raise DataError(f"{path}: no such folder")
    if path.is_file() and path.suffix.lower() != ".toml":
        raise DataError(f"{path}: a data set is a folder, or the .toml file that describes one")
    settings = Settings.read(path) if path.is_file() else Settings.find(path)
    root = settings.root if path.is_file() or settings.path.parent == path else path
    if not root.is_dir():
        raise DataError(f"{settings.path}: no folder {root}")
    if not listing(root):
        raise DataError(f"{root}: the folder is empty")
    if reader := next((reader for reader in _PUBLIC if reader.recognises(root)), None):
        if root.resolve() != settings.root.resolve():  # those above it describe other recordings
            settings = Settings(root / FILE_NAME)
        return reader.read(root, settings), settings
    if not settings.path.exists():
        raise DataError(f"{root}: no {FILE_NAME}, and not UTD-MHAD, ITOP, Human3.6M or Patient MoCap")
    return own.read(root, settings), settings


def open_data_set(
    path: str | PathLike[str],
    *,
    skeleton: Skeleton | None = None,
    region: RegionLike | None = None,
    background: BackgroundLike | None = None,
) -> DataSet:
    """Read the labels of the data set at `path`; its frames stay on disk. Arguments override its settings."""
    data, settings = _read(Path(path))
    if skeleton := skeleton or settings.skeleton or (THESIS if data.format == utd_mhad.NAME else None):
        data = data.with_skeleton(skeleton)
    room = data.recordings[0].room
    region = settings.region if region is None else region
    background = settings.background if background is None else background
    if region is not None or background is not None:
        empty = room.background if background is None else as_background(background)
        with naming(Path(background) if isinstance(background, str | PathLike) else data.root):
            room = Room(room.camera, room.region if region is None else region, empty)
    # A part of a data set may lack them. In the whole, an unknown name stays, so that splitting by it fails.
    whole = "test_subjects" in settings.table and data.root.resolve() == settings.root.resolve()
    held_out = tuple(
        name
        for subject in settings.table.get("test_subjects", data.test_subjects)
        for name in data.subjects_named(subject) or [str(subject)] * whole
    )
    recordings = tuple(replace(recording, room=room) for recording in data)
    return replace(
        data, recordings=recordings, fps=settings.table.get("fps", data.fps), test_subjects=held_out
    )


def as_data_set(
    data: DataSet | str | PathLike[str],
    region: RegionLike | None,
    background: BackgroundLike | None,
    skeleton: Skeleton | None = None,
) -> DataSet:
    if not isinstance(data, DataSet):
        return open_data_set(data, skeleton=skeleton, region=region, background=background)
    if region is not None or background is not None:
        raise DataError("an open data set has its room already: give region and background to data.open")
    return data.with_skeleton(skeleton) if skeleton else data


@dataclass(frozen=True, eq=False)
class Footage:
    """Unlabelled frames, with whatever the files around them say of how they were recorded."""

    frames: Frames
    camera: Camera | None = None
    region: Region | None = None
    background: np.ndarray | None = None
    fps: float | None = None


def open_footage(path: str | PathLike[str]) -> Footage:
    """A recording's folder, a folder of frames, a .npy, one image, or a depth file of a public data set."""
    path = Path(path)
    suffix, settings = path.suffix.lower(), Settings.find(path)
    if suffix == ".h5":
        frames, camera, fps = itop.frames_in(path), itop.CAMERA, itop.FPS
    elif suffix == ".cdf":
        frames, camera, fps = human36m.frames_in(path), human36m.CAMERA, human36m.FPS
    else:
        frames = open_frames(own.depth_in(path) if path.is_dir() else path)
        camera, fps = (KINECT_CAMERA, utd_mhad.FPS) if suffix == ".mat" else (None, None)  # type: ignore[assignment]
    known = settings.camera(camera) if camera or "camera" in settings.table else None
    return Footage(
        frames, known, settings.region, as_background(settings.background), settings.table.get("fps", fps)
    )
