"""Taking the room out of a frame, so that only the person is left."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastpose.data.camera import Camera, is_number
from fastpose.data.depth import FARTHEST, to_millimetres
from fastpose.data.errors import DataError


@dataclass(frozen=True)
class Region:
    """Where the person can be: `box` is (left, top, right, bottom) in pixels, `near` and `far` are metres."""

    box: tuple[int, ...] | None = None
    near: float = 0.0
    far: float = 65.0

    def __post_init__(self) -> None:
        if not (is_number(self.near) and is_number(self.far) and 0 <= self.near < self.far <= 100):
            raise DataError(
                f"region needs 0 <= near < far <= 100, in metres, got {self.near!r} and {self.far!r}"
            )
        if (box := self.box) is None:
            return
        if np.shape(box) != (4,) or not all(map(is_number, box)) or box[0] >= box[2] or box[1] >= box[3]:
            raise DataError(f"region box must be left, top, right, bottom in pixels, got {box!r}")
        object.__setattr__(self, "box", tuple(max(0, round(edge)) for edge in box))

    @classmethod
    def parse(cls, region: "RegionLike") -> "Region":
        """From a dict of the fields, or `near, far`, `left, top, right, bottom` or all six, as numbers or text."""
        if isinstance(region, Region):
            return region
        if isinstance(region, Mapping):
            if unknown := set(region) - {"box", "near", "far"}:
                raise DataError(f"region has no setting {min(unknown)!r}; it takes box, near and far")
            return cls(**region)
        try:
            values = [float(value) for value in (region.split(",") if isinstance(region, str) else region)]
        except (TypeError, ValueError):
            values = []
        if len(values) not in (2, 4, 6):
            raise DataError(f"region must be NEAR,FAR or LEFT,TOP,RIGHT,BOTTOM[,NEAR,FAR], got {region!r}")
        parts: list[Any] = [None, *values] if len(values) == 2 else [tuple(values[:4]), *values[4:]]
        return cls(*parts)

    @classmethod
    def around(cls, joints: np.ndarray, camera: Camera) -> "Region":
        """The box and depth range that hold (..., 3) joints and the flesh on them."""
        points = joints.reshape(-1, 3)
        depths = (points @ camera.basis)[:, 2]
        ahead = depths >= 0.2  # neither unlabelled nor a stray behind the camera
        (near, far), pixels = np.quantile(depths[ahead], (0, 0.9995)), camera.project(points[ahead])
        margin = 0.25 * camera.fx / near
        box = *(pixels.min(0) - margin), *np.minimum(pixels.max(0) + margin, (camera.width, camera.height))
        return cls(box, round(max(0, float(near) - 0.3), 2), round(float(far) + 0.2, 2))

    def __str__(self) -> str:
        return ",".join(f"{value:g}" for value in (*(self.box or ()), self.near, self.far))

    def to_dict(self) -> dict[str, Any]:
        return {**({"box": list(self.box)} if self.box else {}), "near": self.near, "far": self.far}


RegionLike = Region | Mapping[str, Any] | Sequence[float] | str


class Room:
    """Turns one camera's raw frames into millimetres that show only the person.

    `background` is one frame of the empty scene, or several (their median is used), as the sensor gives them.
    """

    def __init__(
        self, camera: Camera, region: RegionLike | None = None, background: np.ndarray | None = None
    ):
        self.camera = camera
        self.region = None if region is None else Region.parse(region)
        self.background = background
        self._nearest = max(1, round(1000 * self.region.near)) if self.region else 1
        self._farthest: np.ndarray | None = None
        if region is None and background is None:
            return
        farthest = np.full((camera.height, camera.width), FARTHEST, np.uint16)
        if background is not None:
            farthest = _in_front_of(self._millimetres(np.asarray(background), "the background is"))
        if self.region:
            left, top, right, bottom = self.region.box or (0, 0, camera.width, camera.height)
            if left >= camera.width or top >= camera.height or not right or not bottom:
                raise DataError(
                    f"region box {self.region.box} is outside the {camera.width} x {camera.height} frame"
                )
            inside = np.zeros_like(farthest)
            inside[top:bottom, left:right] = min(FARTHEST, round(1000 * self.region.far))
            farthest = np.minimum(farthest, inside)
        self._farthest = farthest

    def seen_by(self, camera: Camera) -> "Room":
        """This room if `camera` differs at most in its depth unit. Any other camera's has nothing removed."""
        if camera == self.camera:
            return self
        if replace(camera, depth_unit=self.camera.depth_unit) != self.camera:
            return Room(camera)
        if self.background is None:
            return Room(camera, self.region)
        return Room(
            camera, self.region, to_millimetres(self.background, self.camera.depth_unit) / np.float32(1000)
        )

    def _millimetres(self, frames: np.ndarray, subject: str) -> np.ndarray:
        height, width = self.camera.height, self.camera.width
        if frames.ndim not in (2, 3) or frames.shape[-2:] != (height, width):
            raise DataError(
                f"{subject} of shape {frames.shape}, but the camera has {height} rows of {width} pixels:"
                " give the camera that recorded it"
            )
        return to_millimetres(frames, self.camera.depth_unit)

    def remove(self, frames: np.ndarray) -> np.ndarray:
        """(H, W) or (T, H, W) raw depth to uint16 millimetres, 0 outside the person. `frames` is not changed."""
        depth = self._millimetres(np.asarray(frames), "the depth is")
        if self._farthest is None:
            return depth
        keep = (depth >= self._nearest) & (depth <= self._farthest)
        if self.background is not None:
            keep = _without_specks(keep)
        return depth * keep


def _in_front_of(background: np.ndarray) -> np.ndarray:
    """For each pixel, the farthest depth that is clearly nearer than the empty scene."""
    from scipy import ndimage

    frames = np.sort(background.reshape(-1, *background.shape[-2:]), axis=0)
    seen = np.count_nonzero(frames, axis=0)
    scene = np.take_along_axis(frames, (len(frames) - 1 - seen // 2)[None], axis=0)[0].astype(np.float32)
    scene[scene == 0] = np.inf
    # A hole in the empty scene may be seen in later frames, and edges flicker by a pixel: both take the nearest
    # depth around them. Only a wide hole, such as a window or a wall out of range, hides nothing.
    scene = np.where(np.isinf(scene), ndimage.minimum_filter(scene, 9), scene)
    jump = ndimage.minimum_filter(scene, 3)
    scene = np.minimum(np.where(jump < 0.95 * scene, jump, scene), 1e5)
    # Sensor noise grows with the square of depth.
    margin = np.minimum(20 + 5e-6 * scene**2, 0.05 * scene + 20)
    return np.clip(scene - margin, 0, FARTHEST).astype(np.uint16)


def _without_specks(keep: np.ndarray) -> np.ndarray:
    """Drop the pixels that are part of no full 2 x 2 square."""
    pairs = keep[..., 1:, :] & keep[..., :-1, :]
    squares = pairs[..., 1:] & pairs[..., :-1]
    pairs[..., -1] = False
    pairs[..., :-1] = squares
    pairs[..., 1:] |= squares
    keep[..., -1, :] = False
    keep[..., :-1, :] = pairs
    keep[..., 1:, :] |= pairs
    return keep
