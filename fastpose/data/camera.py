"""The pinhole camera, and the axes in which joints are given."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from fastpose.data.errors import DataError

MAX_SIDE = 16384
_DIRECTIONS = {"right": (1, 0, 0), "down": (0, 1, 0), "forward": (0, 0, 1)}
_DIRECTIONS |= {"left": (-1, 0, 0), "up": (0, -1, 0), "back": (0, 0, -1)}
UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001}


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def metres_per_unit(unit: Any, name: str) -> float:
    """`unit` is "m", "cm", "mm" or a number of metres."""
    if isinstance(unit, str) and unit.strip().lower() in UNITS:
        return UNITS[unit.strip().lower()]
    if not is_number(unit) or not 0 < unit <= 1:
        raise DataError(
            f'{name} must be "m", "cm", "mm" or the metres in one unit (0.001 for mm), got {unit!r}'
        )
    return float(unit)


@dataclass(frozen=True)
class Camera:
    """Intrinsics in pixels, with pixel centres at whole numbers.

    `axes` says where x, y and z point as seen in the picture. `mirrored` says that the picture is a mirror
    image, as a Kinect's is. `depth_unit` is the metres in one step of depth; None means millimetres or metres,
    whichever the values fit.
    """

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    axes: str = "right down forward"
    mirrored: bool = False
    depth_unit: float | None = None

    def __post_init__(self) -> None:
        for name in ("width", "height", "fx", "fy", "cx", "cy"):
            value, whole = getattr(self, name), name in ("width", "height")
            if not is_number(value) or (name[0] == "f" and value <= 0):
                raise DataError(
                    f"camera {name} must be a{' positive' * (name[0] != 'c')} number, got {value!r}"
                )
            if whole and not (value == int(value) and 1 <= value <= MAX_SIDE):
                raise DataError(f"camera {name} must be a whole number from 1 to {MAX_SIDE}, got {value!r}")
            object.__setattr__(self, name, int(value) if whole else float(value))
        words = str(self.axes).lower().replace(",", " ").split()
        if len(words) != 3 or not np.abs([_DIRECTIONS.get(word, (0, 0, 0)) for word in words]).sum(0).all():
            raise DataError(
                f'camera axes must say where x, y and z point, as "right down forward", got {self.axes!r}'
            )
        object.__setattr__(self, "axes", " ".join(words))
        if not isinstance(self.mirrored, bool):
            raise DataError(f"camera mirrored must be true or false, got {self.mirrored!r}")
        if self.depth_unit is not None:
            object.__setattr__(self, "depth_unit", metres_per_unit(self.depth_unit, "camera depth_unit"))

    @cached_property
    def basis(self) -> np.ndarray:
        """(3, 3): `points @ basis` has the axes right, down, forward; `@ basis.T` goes back."""
        return np.array([_DIRECTIONS[word] for word in self.axes.split()], dtype=np.float32)

    def project(self, points: np.ndarray) -> np.ndarray:
        """(..., 3) metres to (..., 2) pixels, column first. Points behind the camera give NaN."""
        optical = points @ self.basis
        depth = np.where(optical[..., 2:] > 0, optical[..., 2:], np.nan)
        return optical[..., :2] / depth * (self.fx, self.fy) + (self.cx, self.cy)

    def lift(self, pixels: np.ndarray, depth: np.ndarray) -> np.ndarray:
        """(..., 2) pixels at (...) metres of depth to (..., 3) metres."""
        depth = np.asarray(depth)[..., None]
        plane = (np.asarray(pixels) - (self.cx, self.cy)) / (self.fx, self.fy) * depth
        return np.concatenate([plane, depth], axis=-1) @ self.basis.T

    def resized(self, width: int, height: int) -> "Camera":
        """The same view at another resolution."""
        x, y = width / self.width, height / self.height
        centre = (self.cx + 0.5) * x - 0.5, (self.cy + 0.5) * y - 0.5
        return replace(
            self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=centre[0], cy=centre[1]
        )

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @classmethod
    def from_dict(cls, given: Mapping[str, Any], like: "Camera | None" = None) -> "Camera":
        """`fy` defaults to `fx`, the principal point to the middle, and `axes` and `mirrored` to `like`'s."""
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise DataError(f"camera has no setting {unknown[0]!r}; it takes {', '.join(known)}")
        needed = ("width", "height", "fx")
        if like and not any(name in given for name in needed):
            return replace(like, **given)
        if missing := [name for name in needed if name not in given]:
            raise DataError(f"camera needs {' and '.join(missing)}")
        inherited: dict[str, Any] = {"axes": like.axes, "mirrored": like.mirrored} if like else {}
        camera = cls(**{"fy": given["fx"], "cx": 0, "cy": 0, **inherited, **given})
        return replace(
            camera, cx=given.get("cx", (camera.width - 1) / 2), cy=given.get("cy", (camera.height - 1) / 2)
        )


KINECT_CAMERA = Camera(320, 240, 285.63, 285.63, 160, 120, axes="right up forward", mirrored=True)
