"""Opening a data set, or frames to estimate poses on, by looking at what a path holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fastpose.data.camera import KINECT_CAMERA, Camera
from fastpose.data.errors import DataError
from fastpose.data.files import open_frames
from fastpose.data.readers import utd_mhad
from fastpose.data.recording import DataSet, Frames
from fastpose.data.room import Region, RegionLike, Room
from fastpose.data.skeleton import THESIS, Skeleton

CameraLike = Camera | Mapping[str, Any] | str | PathLike[str]
BackgroundLike = np.ndarray | str | PathLike[str]


def as_camera(camera: CameraLike, like: Camera | None = None) -> Camera:
    return camera if isinstance(camera, Camera) else Camera.from_dict(camera, like)


def as_background(background: BackgroundLike | None) -> np.ndarray | None:
    """An array as it is, or the first frames of a file or folder."""
    if isinstance(background, str | PathLike):
        return next(open_frames(Path(background)).chunks(31))
    return background


def open_data_set(
    path: str | PathLike[str],
    *,
    skeleton: Skeleton | None = None,
    region: RegionLike | None = None,
    background: BackgroundLike | None = None,
) -> DataSet:
    root = Path(path)
    if not utd_mhad.recognises(root):
        raise DataError(f"{root}: not a data set")
    data = utd_mhad.read(root).with_skeleton(skeleton or THESIS)
    if region is not None or background is not None:
        room = Room(data.camera, region, as_background(background))
        data = replace(data, recordings=tuple(replace(recording, room=room) for recording in data))
    return data


@dataclass(frozen=True, eq=False)
class Footage:
    """Unlabelled frames, with whatever the files around them say of how they were recorded."""

    frames: Frames
    camera: Camera | None = None
    region: Region | None = None
    background: np.ndarray | None = None
    fps: float | None = None


def open_footage(path: str | PathLike[str]) -> Footage:
    frames = open_frames(Path(path))
    if frames.path.suffix == ".mat":
        return Footage(frames, KINECT_CAMERA, fps=utd_mhad.FPS)
    return Footage(frames)
