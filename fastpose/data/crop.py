"""The person-centred crop that networks see, and the coordinates in which they answer.

A crop is a box of fixed size in metres around the centroid of the person's pixels, so it does not depend on the
camera's resolution or focal length, and it is never a mirror image. An *offset* is a joint's place in it, in
metres: right and down as the joint appears on the plane through the centre, then depth behind that plane. So the
first two offsets are an affine function of the crop's pixels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fastpose.data.camera import Camera
from fastpose.data.depth import check_millimetres, resample
from fastpose.data.errors import DataError
from fastpose.data.recording import DataSet
from fastpose.data.room import Region
from fastpose.runtime import cpu

Centre = tuple[float, float, float]
NOBODY: Centre = (float("nan"),) * 3  # type: ignore[assignment]
ROOM_AREA = 4.0  # square metres in view: a person shows under 1, and a bed with its blanket under 3
_MIRROR = np.array([-1, 1, 1], np.float32)
_LEAST_COVER = 0.24  # a cell needs a quarter of its area measured; less would fatten limbs and specks


@dataclass(frozen=True)
class Crop:
    """`shape` is (rows, columns), `size` is (height, width) in metres, and depth is kept within ±`reach` metres.

    A pixel is 0 where there is no person, 1 at the centre's depth and 2 at `reach` in front of it. Less than
    `min_area` square metres in view is nobody; more than `max_area` is a room that should have been removed.
    """

    shape: tuple[int, int] = (120, 60)
    size: tuple[float, float] = (2.4, 1.6)
    reach: float = 1.0
    min_area: float = 0.04
    max_area: float | None = None

    def measure(self, frame: np.ndarray, camera: Camera) -> tuple[Centre, float]:
        """The centre of (H, W) millimetres, and the square metres of surface around it."""
        check_millimetres(frame)
        column, row, depth, squares = cpu.kernels().locate_person(
            frame.ctypes.data, *frame.shape, round(1000 * self.reach)
        )
        area, z = squares / (1e6 * camera.fx * camera.fy), depth / 1000
        if area < self.min_area or not z:
            return NOBODY, area
        return ((column - camera.cx) / camera.fx * z, (row - camera.cy) / camera.fy * z, z), area

    def locate(self, frame: np.ndarray, camera: Camera) -> Centre:
        """The person's centre in metres right, down and forward of the camera; NaN if there is nobody."""
        centre, area = self.measure(frame, camera)
        if self.max_area and area > self.max_area:
            raise DataError(
                f"the frame shows {area:.1f} square metres of surface, far more than the training frames:"
                " remove the room with a region or a background, and check the camera and its depth unit"
            )
        return centre

    def cut(
        self,
        frame: np.ndarray,
        camera: Camera,
        centre: Centre,
        out: np.ndarray,
        scale: Sequence[float] = (1.0, 1.0, 1.0),
        mirror: bool = False,
        corner: tuple[int, int] = (0, 0),
    ) -> None:
        """Write the crop around `centre` to float32 `out`. `frame` may be the part from (left, top) `corner` on.

        For augmentation, `scale` enlarges the person along right, down and depth, and `mirror` flips them.
        """
        if out.dtype != np.float32 or out.shape != self.shape or not out.flags.carray:
            raise ValueError(
                f"out must be a contiguous float32 {self.shape} array, got {out.dtype} {out.shape}"
            )
        x, y, z = centre
        if not z > 0:
            out[:] = 0
            return
        height, width = self.size[0] * camera.fy / (z * scale[1]), self.size[1] * camera.fx / (z * scale[0])
        if mirror != camera.mirrored:
            width = -width
        left = camera.cx + 0.5 + camera.fx * x / z - width / 2 - corner[0]
        top = camera.cy + 0.5 + camera.fy * y / z - height / 2 - corner[1]
        reach = 1000 * self.reach / scale[2]
        near, far = 1000 * z - reach, 1000 * z + reach
        grid = left, top, width / self.shape[1], height / self.shape[0]
        resample(frame, grid, out, near, far, least_cover=_LEAST_COVER, origin=far, gain=1 / reach)

    def cut_person(self, frame: np.ndarray, camera: Camera, out: np.ndarray) -> np.ndarray:
        """`locate`, then `cut` around the centre, which it returns in float32."""
        centre = np.array(self.locate(frame, camera), np.float32)
        self.cut(frame, camera, centre.tolist(), out)
        return centre

    def __call__(
        self, frames: np.ndarray, camera: Camera, out: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(T, H, W) millimetres to (T, rows, columns) crops and (T, 3) centres; zeros and NaN for an empty frame."""
        images = np.empty((len(frames), *self.shape), np.float32) if out is None else out
        centres = np.empty((len(frames), 3), np.float32)
        for at, frame in enumerate(frames):
            centres[at] = self.cut_person(frame, camera, images[at])
        return images, centres

    @staticmethod
    def encode(joints: np.ndarray, centres: np.ndarray, camera: Camera) -> np.ndarray:
        """(..., J, 3) joints in the camera's axes to offsets from (..., 3) centres."""
        offsets, centres = joints @ camera.basis, centres[..., None, :]
        offsets[..., :2] *= centres[..., 2:] / np.where(offsets[..., 2:] > 0, offsets[..., 2:], np.nan)
        offsets -= centres
        if camera.mirrored:
            offsets[..., 0] *= -1
        return offsets

    @staticmethod
    def decode(offsets: np.ndarray, centres: np.ndarray, camera: Camera) -> np.ndarray:
        """The inverse of `encode`."""
        centres = centres[..., None, :]
        joints = (offsets * _MIRROR if camera.mirrored else offsets) + centres
        joints[..., :2] *= joints[..., 2:] / centres[..., 2:]
        return joints @ camera.basis.T

    def pixels(self, offsets: np.ndarray) -> np.ndarray:
        """(..., 3) offsets to (..., 2) pixels of the crop, column first."""
        return (offsets[..., :2] / self.size[::-1] + 0.5) * self.shape[::-1] - 0.5

    def tilt(self, images: np.ndarray, offsets: np.ndarray, slopes: np.ndarray) -> None:
        """Add (B, 2) `slopes` of depth per metre right and down to (B, T, ...) crops and their offsets, in place."""
        down, right = (
            ((np.arange(count) + 0.5 - count / 2) * metres / count / self.reach).astype(np.float32)
            for count, metres in zip(self.shape, self.size, strict=True)
        )
        for window, joints, slope in zip(images, offsets, slopes, strict=True):
            person = window > 0
            window -= slope[0] * right + slope[1] * down[:, None]
            np.maximum(window, 1e-3, out=window)
            window *= person
            joints[..., 2] += joints[..., :2] @ slope

    def fit(self, data: DataSet) -> "Crop":
        """This crop's shape, with a box that holds the joints of `data`, which must be training data."""
        wide = replace(self, reach=1.5)
        offsets, areas = [], []
        for recording in data.recordings[:: -(-len(data) // 40)]:
            labelled = np.flatnonzero(recording.labelled)
            for at in labelled[:: max(1, len(labelled) // 16)].tolist():
                centre, area = wide.measure(recording.depth(at, at + 1)[0], recording.camera)
                offsets.append(self.encode(recording.joints[at], np.array(centre), recording.camera))
                areas.append(area)
        seen = np.abs(np.reshape(offsets, (-1, 3)))
        seen = seen[np.isfinite(seen).all(1)]
        if not len(seen):
            raise DataError(
                f"{data.root}: no frame has both a person and labels; check the region and depth unit"
            )
        room = data.recordings[0].room
        if np.median(areas) > ROOM_AREA and room.region is None and room.background is None:
            region = Region.around(np.concatenate([recording.joints for recording in data]), data.camera)
            raise DataError(
                f"{data.root}: the frames show {np.median(areas):.1f} square metres of surface, so the room is still"
                f" in them: give an empty-scene frame as background, or a region such as {region}"
            )
        # The margin is for hands and feet beyond their joints, and for taller people than those seen.
        across, down, deep = (1.12 * np.quantile(seen, 0.999, axis=0) + 0.12).tolist()
        if max(across, down, deep) > 3:
            raise DataError(
                f"{data.root}: joints lie {max(across, down, deep):.1f} m from the person in the frames:"
                " check the units and axes, and that the room is removed (fastpose inspect shows both)"
            )
        size = round(2 * max(down, 0.5), 2), round(2 * max(across, 0.5), 2)
        return replace(
            self, size=size, reach=round(max(deep, 0.75), 2), max_area=round(max(3 * max(areas), 3), 2)
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Crop":
        return cls(**{**fields, "shape": tuple(fields["shape"]), "size": tuple(fields["size"])})
