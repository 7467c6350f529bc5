"""ITOP (Haque et al., ECCV 2016). The format is taken from public loaders, not checked against the real files."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fastpose.data.camera import Camera
from fastpose.data.errors import DataError
from fastpose.data.readers.hdf5 import arrays, takes
from fastpose.data.recording import DataSet, Frames, Recording, checked_joints
from fastpose.data.room import Region, Room
from fastpose.data.settings import Settings
from fastpose.data.skeleton import ITOP

CAMERA = Camera(320, 240, 1 / 0.0035, 1 / 0.0035, 160, 120, axes="right up forward")
FPS = 30.0


def recognises(root: Path) -> bool:
    return any(root.glob("ITOP_*.h5*"))


def frames_in(path: Path, first: int = 0, count: int | None = None) -> Frames:
    def read(start: int, stop: int) -> np.ndarray:
        with arrays(path, "data") as (depth,):
            return depth[first + start : first + stop]

    if count is None:
        with arrays(path, "data") as (depth,):
            count = len(depth)
    return Frames(path, count, read)


def _recordings(depth_file: Path, room: Room) -> list[Recording]:
    label_file = depth_file.with_name(depth_file.name.replace("depth_map", "labels"))
    with arrays(depth_file, "data", "id") as (depth, ids):
        count, depth_ids = len(depth), ids[:]
    with arrays(label_file, "id", "is_valid", "real_world_coordinates") as (ids, valid, coordinates):
        if coordinates.shape[1:] != (len(ITOP), 3):
            raise DataError(
                f"{label_file}: wrong skeleton: the joints are {coordinates.shape}, not (frames, 15, 3)"
            )
        if len(coordinates) != count:
            raise DataError(
                f"{label_file}: labels for {len(coordinates)} frames, but {depth_file.name} has {count}"
            )
        if not np.array_equal(ids[:], depth_ids):
            raise DataError(f"{label_file}: its frame ids are not those of {depth_file.name}")
        joints = np.where(valid[:].reshape(count, 1, 1) != 0, coordinates[:].astype(np.float32), np.nan)
        people, numbers = np.array([name.split(b"_") for name in depth_ids], np.int64).reshape(count, 2).T
    joints = checked_joints(joints, room.camera, label_file)
    return [
        Recording(
            f"{people[start]:02}_{numbers[start]:05}",
            str(people[start]),
            "all",
            frames_in(depth_file, start, stop - start),
            joints[start:stop],
            room,
        )
        for start, stop in takes(people, numbers)
    ]


def read(root: Path, settings: Settings) -> DataSet:
    view = settings.table.get("view", "side" if any(root.glob("ITOP_side_*")) else "top")
    room, parts = Room(settings.camera(CAMERA)), {}
    for part in ("train", "test"):
        path = root / f"ITOP_{view}_{part}_depth_map.h5"
        if not path.exists() and (packed := path.with_suffix(".h5.gz")).exists():
            raise DataError(f"{packed}: unpack it first, with gunzip")
        parts[part] = _recordings(path, room) if path.exists() else []
    if not (recordings := parts["train"] + parts["test"]):
        raise DataError(
            f"{root}: no ITOP_{view}_train_depth_map.h5 or ITOP_{view}_test_depth_map.h5 with frames"
        )
    # The frames show the room. Only the training labels may say where people can be.
    if parts["train"] and np.isfinite(seen := np.concatenate([take.joints for take in parts["train"]])).any():
        room = Room(room.camera, Region.around(seen, room.camera))
    held_out = tuple(dict.fromkeys(recording.subject for recording in parts["test"]))
    return DataSet("ITOP", root, ITOP, FPS, tuple(replace(take, room=room) for take in recordings), held_out)
