"""UTD-MHAD (Chen, Jafari and Kehtarnavaz, ICIP 2015): Kinect depth with the Kinect tracker's joints."""

import re
from pathlib import Path

import numpy as np

from fastpose.data.camera import KINECT_CAMERA
from fastpose.data.errors import DataError
from fastpose.data.files import listing, mat_depth, read_mat
from fastpose.data.recording import DataSet, Frames, Recording
from fastpose.data.room import Room
from fastpose.data.settings import Settings
from fastpose.data.skeleton import KINECT

NAME = "UTD-MHAD"
FPS = 30.0
LAG = 2  # skeleton[t] fits depth[t + 2] best, for every subject
_FILE = re.compile(r"(a(\d+)_s(\d+)_t\d+)_(?:depth|skeleton)\.mat")
ACTIONS = (  # noqa: SIM905
    "swipe_left swipe_right wave clap throw arm_cross basketball_shoot draw_x draw_circle_clockwise"
    " draw_circle_anticlockwise draw_triangle bowling boxing baseball_swing tennis_swing arm_curl tennis_serve"
    " push knock catch pick_up_and_throw jog walk sit_to_stand stand_to_sit lunge squat"
).split()


def recognises(root: Path) -> bool:
    return any(root.glob("Depth/*_depth.mat")) or any(root.glob("Skeleton/*_skeleton.mat"))


def _labels(path: Path) -> np.ndarray:
    labels = np.atleast_3d(read_mat(path, "d_skel"))
    if labels.shape[:2] != (len(KINECT), 3):
        raise DataError(f"{path}: wrong skeleton: d_skel is {labels.shape}, not ({len(KINECT)}, 3, frames)")
    joints = np.full((labels.shape[2], len(KINECT), 3), np.nan, np.float32)
    joints[LAG:] = labels.transpose(2, 0, 1)[:-LAG]
    joints[~(joints[..., 2] > 0)] = np.nan  # the tracker writes zeros for a joint that it lost
    return joints


def _frames(path: Path, label_file: Path, count: int) -> Frames:
    # The count is checked on reading: SciPy inflates a whole file even to learn its shape, at 10 ms each.
    def read(start: int, stop: int) -> np.ndarray:
        if len(depth := mat_depth(path)) != count:
            raise DataError(f"{label_file}: labels for {count} frames, but {path.name} has {len(depth)}")
        return depth[start:stop].copy()

    return Frames(path, count, read)


def read(root: Path, settings: Settings) -> DataSet:
    room, recordings = Room(settings.camera(KINECT_CAMERA)), []
    folders = filter(Path.is_dir, (root / "Depth", root / "Skeleton"))
    matches = (_FILE.fullmatch(file.name) for folder in folders for file in listing(folder))
    for name, action, subject in dict.fromkeys(match.groups() for match in matches if match):
        depth_file, label_file = (
            root / "Depth" / f"{name}_depth.mat",
            root / "Skeleton" / f"{name}_skeleton.mat",
        )
        if not depth_file.exists():
            raise DataError(f"{depth_file}: no such file, though there is {label_file.name}")
        joints = _labels(label_file)
        title = ACTIONS[int(action) - 1] if 1 <= int(action) <= len(ACTIONS) else f"a{action}"
        recordings.append(
            Recording(name, subject, title, _frames(depth_file, label_file, len(joints)), joints, room)
        )
    if not recordings:
        raise DataError(f"{root / 'Depth'}: no files named like a1_s1_t1_depth.mat")
    return DataSet(NAME, root, KINECT, FPS, tuple(recordings))
