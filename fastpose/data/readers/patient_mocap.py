"""Patient MoCap (Achilles et al., MICCAI 2016). The format is taken from public loaders, not checked against the
real files, and they do not say what their numbers mean: the settings must."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastpose.data import labels
from fastpose.data.errors import DataError
from fastpose.data.files import listing
from fastpose.data.readers.hdf5 import arrays, takes
from fastpose.data.recording import DataSet, Frames, Recording, checked_joints
from fastpose.data.room import Room
from fastpose.data.settings import Settings
from fastpose.data.skeleton import Skeleton

_ORDERS = ("xyzxyz", "xxyyzz")


def _files(root: Path) -> list[Path]:
    def is_hdf5(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(10).startswith((b"\x89HDF", b"MATLAB 7.3"))

    return [
        file for file in listing(root) if file.suffix.lower() in (".h5", ".hdf5", ".mat") and is_hdf5(file)
    ]


def recognises(root: Path) -> bool:
    return bool(_files(root)) and not any(root.rglob(labels.FILE_NAME))


def _column(array: Any) -> np.ndarray:
    values = array[()].ravel()
    if values.dtype == object:  # MATLAB stores a struct array's field as references
        values = np.array([array.file[reference][()].item() for reference in values])
    return values.astype(np.int64)


def _frame_axis(path: Path, name: str, shape: tuple[int, ...], count: int) -> int:
    """MATLAB's files have it first, and others' may have it last."""
    if count not in (shape[0], shape[-1]):
        raise DataError(f"{path}: imdb/meta/info lists {count} frames, but {name} has the shape {shape}")
    return 0 if shape[0] == count else len(shape) - 1


def _read(path: Path, axis: int, shape: tuple[int, int], first: int, start: int, stop: int) -> np.ndarray:
    with arrays(path, "imdb/images/data") as (depth,):
        frames = np.moveaxis(depth[(slice(None),) * axis + (slice(first + start, first + stop),)], axis, 0)
        frames = frames.reshape(len(frames), *(size for size in frames.shape[1:] if size > 1))
    return frames.swapaxes(1, 2) if frames.shape[1:] == shape[::-1] != shape else frames


def _recordings(path: Path, settings: Settings, skeleton: Skeleton, room: Room) -> list[Recording]:
    names = "imdb/images/data", "imdb/images/labels", "imdb/meta/info/actor", "imdb/meta/info/frame"
    with arrays(path, *names) as (depth, table, *info):
        actors, numbers = map(_column, info)
        count, axis = len(actors), _frame_axis(path, names[0], depth.shape, len(actors))
        joints = np.moveaxis(table[()], _frame_axis(path, names[1], table.shape, count), 0).reshape(count, -1)
        spans = takes(actors, numbers)
    if joints.shape[1] != 3 * len(skeleton):
        raise DataError(
            f"{path}: wrong skeleton: {joints.shape[1]} numbers a frame, for {len(skeleton)} joints"
        )
    by_joint = settings.table["label_order"] == _ORDERS[0]
    joints = joints.reshape(count, -1, 3) if by_joint else joints.reshape(count, 3, -1).swapaxes(1, 2)
    joints = checked_joints(joints * settings.joint_unit, room.camera, path)
    shape = room.camera.height, room.camera.width
    return [
        Recording(
            f"{path.stem}/{start}",
            str(actors[start]),
            "all",
            Frames(path, stop - start, partial(_read, path, axis, shape, start)),
            joints[start:stop],
            room,
        )
        for start, stop in spans
    ]


def read(root: Path, settings: Settings) -> DataSet:
    files, camera = _files(root), settings.table.get("camera", {})
    with arrays(files[0], "imdb/images/data"):
        pass
    answered = {
        'label_order ("xyzxyz" or "xxyyzz")': settings.table.get("label_order") in _ORDERS,
        "joint_unit": "joint_unit" in settings.table,
        "skeleton (the order of the joints)": settings.skeleton is not None,
        "[camera] with the crops' intrinsics, axes and depth_unit": "axes" in camera
        and "depth_unit" in camera,
    }
    if not all(answered.values()) or not (skeleton := settings.skeleton):
        missing = ", ".join(question for question, given in answered.items() if not given)
        raise DataError(
            f"{files[0]}: Patient MoCap files do not state their conventions; in {settings.path} set {missing}"
        )
    room = Room(settings.camera())
    recordings = tuple(take for path in files for take in _recordings(path, settings, skeleton, room))
    return DataSet("Patient MoCap", root, skeleton, 30.0, recordings)
