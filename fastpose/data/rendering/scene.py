"""Where the person is, what surrounds them, and where the camera stands."""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.spatial.transform import Rotation

from fastpose.data.camera import Camera, is_number
from fastpose.data.errors import DataError
from fastpose.data.rendering.body import Body
from fastpose.data.rendering.motion import JOINT, LIE_DOWN, PARENT, Motion, unit

# The mattress's top is y = 0, and its head end is at -z.
BED_HALF_WIDTH, BED_HALF_LENGTH, BED_HEIGHT = 0.5, 1.05, 0.55
_ROAM = 0.6  # metres from the middle within which a standing person stays, so as to stay in view
_WALL = -2.6
_TORSO = ["pelvis", "spine", "left_hip", "right_hip", "left_shoulder", "right_shoulder"]


@dataclass(frozen=True)
class Scene:
    """The camera looks at the person, or the middle of the bed, from `distance` metres, `elevation` degrees up.

    By default that is the thesis's 2 m and 70 degrees for the bed, and otherwise level and far enough to see a
    raised hand. `room` adds a floor and a wall.
    """

    bed: bool = False
    blanket: bool = False
    room: bool = False
    distance: float | None = None
    elevation: float | None = None

    def __post_init__(self) -> None:
        if self.blanket and not self.bed:
            raise DataError("a blanket needs the bed scene")
        if self.distance is not None and not (is_number(self.distance) and 0.5 <= self.distance <= 20):
            raise DataError(f"distance must be from 0.5 to 20 metres, got {self.distance}")
        if self.elevation is not None and not (is_number(self.elevation) and -15 <= self.elevation <= 90):
            raise DataError(f"elevation must be from -15 to 90 degrees, got {self.elevation}")

    def view(self, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
        """The camera's position, and the matrix whose columns are its picture's right, down and forward."""
        fitting = 2.5 * max(camera.fy / camera.height, 0.8 * camera.fx / camera.width) + 0.35
        distance = self.distance or (2.0 if self.bed else fitting)
        angle = np.radians((70 if self.bed else 0) if self.elevation is None else self.elevation)
        forward = -np.array([0, np.sin(angle), np.cos(angle)])
        down = np.cross(forward, (1, 0, 0))
        position = np.array([0, 0 if self.bed else 1.05, 0]) - distance * forward
        return position, np.column_stack([(-1 if camera.mirrored else 1, 0, 0), down, forward])

    def backdrop(self, camera: Camera, furnished: bool = True) -> np.ndarray:
        """(H, W) float32 metres to the room and, if `furnished`, the bed; infinite where there is neither."""
        floor = -BED_HEIGHT if self.bed else 0
        boxes: list[tuple[tuple[float, ...], ...]] = []
        boxes += [
            ((-6, floor - 1, _WALL), (6, floor, 6)),
            ((-6, floor, _WALL - 1), (6, 4, _WALL)),
        ] * self.room
        boxes += [((-BED_HALF_WIDTH, -0.2, -BED_HALF_LENGTH), (BED_HALF_WIDTH, 0, BED_HALF_LENGTH))] * (
            self.bed and furnished
        )
        position, axes = self.view(camera)
        rows, columns = np.mgrid[: camera.height, : camera.width]
        rays = camera.lift(np.stack([columns, rows], -1), np.ones(rows.shape)) @ camera.basis @ axes.T
        depth = np.full(rows.shape, np.inf, np.float32)
        for corners in boxes:
            with np.errstate(divide="ignore", invalid="ignore"):
                crossings = (np.array(corners)[:, None, None] - position) / rays
            enter, leave = crossings.min(0).max(-1), crossings.max(0).min(-1)
            np.minimum(depth, enter, out=depth, where=(enter > 0) & (enter <= leave))
        return depth

    def face(self, motion: Motion, rng: np.random.Generator) -> Motion:
        """Captured motion, turned to suit the scene: towards the camera, or along the bed and on its back."""
        if not self.bed:
            return motion.turned(motion.across, 90 + rng.uniform(-35, 35))
        if np.median(motion.trunk[:, 1]) > 0.7:
            return motion.turned(motion.across, 90).rotated(LIE_DOWN)
        return motion.turned(motion.trunk, 180)

    def place(self, body: Body, motion: Motion, fps: float, rng: np.random.Generator) -> np.ndarray:
        """(T, 20, 3) joints in the world."""
        times = np.arange(len(motion)) / fps
        keys = np.arange(0, times[-1] + 6, 3) - rng.uniform(0, 3)
        drift = PchipInterpolator(keys, rng.uniform(-1, 1, (len(keys), 3)))(times) * (1, 0, 1)
        if self.bed:
            joints = body.pose(motion.rotated(Rotation.from_euler("y", rng.uniform(-5, 5), degrees=True)))
            joints += (drift * (0.1, 0, 0.05) - (0, 0, 0.1))[:, None]
            joints[..., 1] -= body.lowest(joints, _TORSO)[:, None] + 0.015  # the mattress gives a little
            return _on_mattress(body, joints)
        joints = body.pose(motion)
        if motion.travel is None:
            joints += 0.25 * drift[:, None]
            joints[..., 1] -= body.lowest(joints, list(JOINT))[:, None]
            return joints
        path = motion.travel * (body.length("knee") + body.length("ankle"))
        path -= (path.max(0) + path.min(0)) / 2
        path[:, ::2] *= _ROAM / max(_ROAM, np.abs(path[:, ::2]).max())
        joints += path[:, None]
        # Someone who lies down towards the camera would leave the bottom of the picture.
        joints[..., 2] -= max(0, joints[..., 2].max() - 0.5)
        joints[..., 1] -= np.quantile(body.lowest(joints, list(JOINT)), 0.1)
        return joints


def _on_mattress(body: Body, joints: np.ndarray) -> np.ndarray:
    """Swing each bone that would enter the mattress up until its end rests on it."""
    rested = joints.copy()
    for joint, parent in PARENT.items():
        start, length = rested[:, JOINT[parent]], body.length(joint)
        bone = joints[:, JOINT[joint]] - joints[:, JOINT[parent]]
        if joint not in _TORSO:
            rise = np.clip(body.radius(joint) - 0.01 - start[:, 1], bone[:, 1], length)
            bone = (
                unit(bone * (1, 0, 1) + (0, 0, 1e-6)) * np.sqrt(np.maximum(length**2 - rise**2, 0))[:, None]
            )
            bone[:, 1] = rise
        rested[:, JOINT[joint]] = start + bone
    return rested
