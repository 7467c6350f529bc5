"""Human3.6M's time-of-flight frames (Ionescu et al., TPAMI 2014). The format is taken from public loaders, not
checked against the real files."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastpose.data.camera import Camera, is_number
from fastpose.data.crop import Crop
from fastpose.data.errors import DataError, reading
from fastpose.data.files import keeping_last, listing
from fastpose.data.recording import DataSet, Frames, Recording, checked_joints
from fastpose.data.room import Room
from fastpose.data.settings import Settings
from fastpose.data.skeleton import HUMAN36M
from fastpose.runtime.extras import require

CAMERA = Camera(176, 144, 250, 250, 87.5, 71.5)  # the SR4000's nominal 10 mm lens on 40 µm pixels
FPS = 25.0
TEST_SUBJECTS = ("S9", "S11")
_JOINTS = [0, 1, 2, 3, 6, 7, 8, 12, 13, 14, 15, 17, 18, 19, 25, 26, 27]
_SKIN = 0.07  # metres by which the visible surface is nearer than the joints


def recognises(root: Path) -> bool:
    return any(root.glob("S*/TOF")) or any(root.glob("S*/MyPoseFeatures"))


def _variable(path: Path, name: str) -> np.ndarray:
    cdflib = require("cdflib", "datasets")
    with reading(path, f"a CDF file with the variable {name}"):
        return np.asarray(cdflib.CDF(path).varget(name))


@keeping_last
def _ranges(path: Path) -> np.ndarray:
    """(F, H, W). Time is the file's last axis, so a take can only be read whole."""
    ranges = _variable(path, "RangeFrames")
    return np.moveaxis(ranges.reshape(ranges.shape[-3:]), -1, 0)


def frames_in(path: Path) -> Frames:
    cdflib = require("cdflib", "datasets")
    with reading(path, "a CDF file with the variable RangeFrames"):
        count = int(cdflib.CDF(path).varinq("RangeFrames").Dim_Sizes[-1])
    return Frames(path, count, lambda start, stop: _ranges(path)[start:stop].copy())


def _world_joints(pose_file: Path, frames: Frames) -> np.ndarray:
    """Metres; each depth frame takes the first pose that names it."""
    poses, index = _variable(pose_file, "Pose"), _variable(frames.path, "Index").ravel().astype(np.int64) - 1
    if poses.shape[-1] != 96:
        raise DataError(f"{pose_file}: wrong skeleton: Pose is {poses.shape}, not (1, frames, 96)")
    poses = poses.reshape(-1, 32, 3)
    # The two systems were stopped a moment apart; a larger gap means different takes.
    if abs(len(poses) - len(index)) > max(2, len(index) // 100):
        raise DataError(f"{pose_file}: {len(poses)} poses, but {frames.path} has an index of {len(index)}")
    if index.size and not (index.min() >= 0 and index.max() < len(frames)):
        raise DataError(
            f"{frames.path}: Index runs from {index.min() + 1} to {index.max() + 1}, but there are {len(frames)} frames"
        )
    joints = np.full((len(frames), len(_JOINTS), 3), np.nan, np.float32)
    labelled, first = np.unique(index[: len(poses)], return_index=True)
    joints[labelled] = poses[first][:, _JOINTS] / 1000
    return joints


def _samples(recordings: list[Recording]) -> tuple[np.ndarray, np.ndarray]:
    """A few hundred raw frames from across the takes, and their joints."""
    picks = [
        (take, at)
        for take in recordings[:: -(-len(recordings) // 8)]
        for at in range(0, len(take), len(take) // 40 + 1)
    ]
    frames = np.concatenate([take.frames.read(at, at + 1) for take, at in picks])
    return frames, np.array([take.joints[at] for take, at in picks])


def _calibrate(frames: np.ndarray, joints: np.ndarray, room: Room, settings: Settings) -> np.ndarray:
    """The rigid motion (3, 4) that best carries the joints' centroids onto the person's centroids in the depth."""
    from scipy.spatial.transform import Rotation

    seen, world = (
        np.array([Crop().locate(frame, room.camera) for frame in room.remove(frames)]),
        joints.mean(1),
    )
    seen = (seen * (1 + _SKIN / np.linalg.norm(seen, axis=1, keepdims=True))) @ room.camera.basis.T
    usable = np.isfinite(seen + world).all(1)
    seen, world, errors = seen[usable], world[usable], np.zeros(usable.sum())
    # The actors must have walked about, or the rotation is not determined.
    if (
        len(world) >= 20
        and np.linalg.svd(world - world.mean(0), compute_uv=False)[1] > 0.15 * len(world) ** 0.5
    ):
        for _ in range(3):
            close = errors <= np.quantile(errors, 0.8)
            target, source = seen[close].mean(0), world[close].mean(0)
            rotation = Rotation.align_vectors(seen[close] - target, world[close] - source)[0].as_matrix()
            errors = np.linalg.norm((world - source) @ rotation.T + target - seen, axis=1)
        if np.median(errors) < 0.15:
            return np.column_stack([rotation, target - rotation @ source])
    raise DataError(
        f"{settings.path}: Human3.6M has no calibration for its depth camera, and none fits these frames;"
        " set world_to_camera, a 3 x 4 matrix in metres"
    )


def _given_calibration(settings: Settings) -> np.ndarray:
    matrix = np.array(settings.table["world_to_camera"], object)
    if matrix.shape != (3, 4) or not all(map(is_number, matrix.flat)):
        raise DataError(
            f"{settings.path}: world_to_camera must be 3 rows of 4 numbers: a rotation, then metres"
        )
    return matrix.astype(np.float64)


def read(root: Path, settings: Settings) -> DataSet:
    room, recordings = Room(settings.camera(CAMERA)), []
    for subject in listing(root):
        for path in listing(subject / "TOF") if (subject / "TOF").is_dir() else ():
            if path.suffix == ".cdf":
                frames = frames_in(path)
                joints = _world_joints(subject / "MyPoseFeatures" / "D3_Positions" / path.name, frames)
                action = re.sub(r" \d+$", "", path.stem)
                recordings.append(
                    Recording(f"{subject.name}/{path.stem}", subject.name, action, frames, joints, room)
                )
    if not recordings:
        raise DataError(f"{root}: no depth files such as S1/TOF/Walking.cdf")
    calibrated = "world_to_camera" in settings.table
    if not (calibrated and (settings.region or settings.background)):
        sampled, poses = _samples(
            [take for take in recordings if take.subject not in TEST_SUBJECTS] or recordings
        )
        # The camera is fixed and the actors move, so what a pixel sees at its farthest is the room.
        empty = np.quantile(np.nan_to_num(sampled, posinf=0), 0.95, axis=0, method="higher")
        room = Room(room.camera, settings.region, empty)
    matrix = _given_calibration(settings) if calibrated else _calibrate(sampled, poses, room, settings)
    placed = tuple(
        replace(
            take,
            joints=checked_joints(
                take.joints @ matrix[:, :3].T + matrix[:, 3], room.camera, take.frames.path
            ),
            room=room,
        )
        for take in recordings
    )
    held_out = tuple(subject for subject in TEST_SUBJECTS if any(take.subject == subject for take in placed))
    return DataSet("Human3.6M", root, HUMAN36M, FPS, placed, held_out)
