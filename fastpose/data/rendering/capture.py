"""Motion from BVH files, whatever their joint names, units and rotation orders."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.spatial.transform import Rotation

from fastpose.data.errors import DataError, reading
from fastpose.data.rendering.motion import JOINT, PARENT, SIDES, Motion, unit
from fastpose.data.skeleton import side_and_part
from fastpose.runtime.extras import require

# What riggers call the joint at the top of each limb bone, best first: "shoulder" is often the collar bone.
_ALIASES = {
    "shoulder": ("upperarm", "uparm", "arm", "armupper", "shldr", "shldrbend", "humerus", "shoulder"),
    "elbow": ("elbow", "forearm", "lowerarm", "lowarm", "armlower", "forearmbend", "radius"),
    "wrist": ("wrist", "hand"),
    "hip": ("upleg", "upperleg", "legupper", "thigh", "thighbend", "femur", "hip"),
    "knee": ("knee", "shin", "calf", "lowerleg", "lowleg", "leglower", "tibia", "leg"),
    "ankle": ("ankle", "foot"),
}
_HEADER_END = re.compile(r"\}\s+MOTION\s+Frames:.*\s+Frame\s+Time:.*")
_Z_UP = Rotation.from_euler("x", -90, degrees=True).as_matrix()


def _parse(path: Path) -> tuple[list[tuple[Any, int]], np.ndarray, float]:
    """Each joint with its parent's index, the (T, channels) table, and the seconds per frame."""
    bvhio = require("bvhio", "bvh")
    with reading(path, "a BVH file"):
        text = path.read_text("latin-1")
        # bvhio reads for ever if the file ends before the table.
        if not (text.lstrip().startswith("HIERARCHY") and (header := _HEADER_END.search(text))):
            raise DataError(
                f"{path}: truncated, or not a BVH file: it needs HIERARCHY, MOTION, Frames and Frame Time"
            )
        # bvhio makes an object of every joint in every frame, which is far slower than reading the table.
        parsed = bvhio.readAsBvh(str(path), loadKeyFrames=False)
        rows = text[header.end() :].splitlines()
        table = np.loadtxt(rows, ndmin=2) if any(map(str.strip, rows)) else np.empty((0, 0))
    joints, pending = [], [(parsed.Root, -1)]
    while pending:
        joints.append(pending.pop())
        pending += [(child, len(joints) - 1) for child in reversed(joints[-1][0].Children)]
    expected = parsed.FrameCount, sum(len(joint.Channels) for joint, _ in joints)
    if table.shape != expected or not len(table):
        raise DataError(
            f"{path}: truncated or altered: it declares {expected[0]} frames of {expected[1]} numbers,"
            f" but holds {table.shape[0]} of {table.shape[1]}"
        )
    if not (np.isfinite(table).all() and 0 < parsed.FrameTime <= 1):
        raise DataError(f"{path}: needs finite numbers, and a Frame Time above 0 and at most 1 second")
    return joints, table, parsed.FrameTime


def _kinematics(
    joints: list[tuple[Any, int]], table: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """(T, 3) for each joint: its position, and the middle of what hangs on it."""
    columns, positions, rotations = iter(table.T), list[np.ndarray](), list[np.ndarray]()
    for joint, parent in joints:
        offset, rotation = np.tile(tuple(joint.Offset), (len(table), 1)), np.eye(3)[None]
        for channel, values in zip(map(str.lower, joint.Channels), columns, strict=False):
            if channel[1:] == "position":
                offset[:, "xyz".index(channel[0])] = values
            elif channel[1:] == "rotation":
                rotation = (
                    rotation @ Rotation.from_euler(channel[0], values[:, None], degrees=True).as_matrix()
                )
        if parent >= 0:
            offset = positions[parent] + (rotations[parent] @ offset[..., None])[..., 0]
            rotation = rotations[parent] @ rotation
        positions.append(offset)
        rotations.append(rotation)
    tips = []
    for index, (joint, _) in enumerate(joints):
        children = [positions[child] for child, (_, parent) in enumerate(joints) if parent == index]
        tips.append(
            np.mean(children, 0) if children else positions[index] + rotations[index] @ tuple(joint.EndSite)
        )
    return positions, tips


def _landmarks(path: Path, joints: list[tuple[Any, int]], table: np.ndarray) -> np.ndarray:
    """(T, 20, 3) Kinect joints in the file's units and axes."""
    named: dict[tuple[str, str], int] = {}
    for index, (joint, _) in enumerate(joints):
        side, part = side_and_part(
            re.sub(r"(?i)^(.*:|mixamorig_?|bip\d*_|cc_base_|character\d*_)", "", joint.Name)
        )
        named.setdefault((side[:1], re.sub("[^a-z]", "", part.lower())), index)

    def find(side: str, *aliases: str) -> int:
        for alias in aliases:
            if (side[:1], alias) in named:
                return named[side[:1], alias]
        names = ", ".join(joint.Name for joint, _ in joints[:30])
        raise DataError(
            f"{path}: wrong skeleton: no {side} joint called {' or '.join(aliases)} among {names}"
        )

    positions, tips = _kinematics(joints, table)
    at: dict[str, np.ndarray] = {}
    for side in SIDES:
        found = {part: find(side, *aliases) for part, aliases in _ALIASES.items()}
        at |= {f"{side}_{part}": positions[index] for part, index in found.items()}
        at[f"{side}_hand"] = tips[found["wrist"]] + 0.05 * (at[f"{side}_wrist"] - at[f"{side}_elbow"])
        at[f"{side}_foot"] = tips[found["ankle"]] + 0.01 * (at[f"{side}_ankle"] - at[f"{side}_knee"])
    # Rigs put their root and neck anywhere; hips and shoulders are where the anatomy has them.
    hips, shoulders = ((at[f"left_{part}"] + at[f"right_{part}"]) / 2 for part in ("hip", "shoulder"))
    at["pelvis"], at["neck"] = hips + 0.05 * (shoulders - hips), shoulders + 0.09 * (shoulders - hips)
    head = index = find("", "head")
    waist, backbone = hips + 0.5 * (shoulders - hips), []
    while (index := joints[index][1]) >= 0:
        backbone.append(positions[index])
    nearest = min(backbone, key=lambda point: np.abs(point - waist).sum(), default=waist)
    along = unit(shoulders - hips)
    sideways = nearest - waist - along * ((nearest - waist) * along).sum(1, keepdims=True)
    at["spine"], at["head"] = waist + 0.5 * sideways, tips[head] + 0.2 * (shoulders - hips)
    return np.stack([at[name] for name in JOINT], axis=1)


def _is_z_up(points: np.ndarray) -> bool:
    """The trunk stands along z and the feet are at z = 0; someone lying along z would rest on y = 0."""
    trunk = np.median(unit(points[:, JOINT["neck"]] - points[:, JOINT["pelvis"]]), axis=0)
    clearance = np.median(np.abs(points.min(1)), axis=0)
    return bool(trunk[2] > 0.7 and clearance[2] < clearance[1])


def read_bvh(path: Path, fps: float, up: str | None = None) -> Motion:
    """The motion at `fps`. `up` is "y" or "z"; by default the figure's stance decides."""
    joints, table, frame_time = _parse(path)
    points = _landmarks(path, joints, table)
    thigh, shin = (
        points[0, JOINT[joint]] - points[0, JOINT[PARENT[joint]]] for joint in ("left_knee", "left_ankle")
    )
    if not (leg := np.linalg.norm(thigh) + np.linalg.norm(shin)) > 0:
        raise DataError(f"{path}: wrong skeleton: its legs have no length")
    points /= leg
    # Converters often put a T-pose before the motion, and some ease out of it over a few frames.
    steps = np.linalg.norm(np.diff(points[:13], axis=0), axis=-1).max(-1)
    if len(steps) > 6:
        points = points[np.argmin(steps > max(0.15, 2 * steps[6:].max())) :]
    if up == "z" or (up is None and _is_z_up(points)):
        points = points @ _Z_UP.T
    if len(points) > 1:
        times = np.arange(len(points)) * frame_time
        points = make_interp_spline(times, points, k=1)(np.arange(0, times[-1] + 0.1 / fps, 1 / fps))
    parents = [JOINT[PARENT.get(name, name)] for name in JOINT]
    return Motion(unit(points - points[:, parents]), points[:, JOINT["pelvis"]])
