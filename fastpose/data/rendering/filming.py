"""Depth frames of a posed body, as a sensor would give them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastpose.data.camera import Camera, is_number
from fastpose.data.errors import DataError
from fastpose.data.rendering.body import HEAD_CONES, Body
from fastpose.data.rendering.scene import BED_HALF_LENGTH, BED_HALF_WIDTH, Scene
from fastpose.runtime import cpu

_PIECE = 256  # frames whose cones are built at once


@dataclass(frozen=True)
class Sensor:
    """Factors on a Kinect-like sensor's faults; 0 turns one off.

    At 1, `noise` is 1.2 mm times the square of the distance in metres, and `holes` loses a quarter of the pixels at
    jumps in depth and three small patches a frame.
    """

    noise: float = 1.0
    holes: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (is_number(value) and 0 <= value <= 20):
                raise DataError(f"{name} must be from 0 to 20, got {value}")

    def sense(self, depth: np.ndarray, camera: Camera, rng: np.random.Generator) -> np.ndarray:
        """(H, W) metres, infinite for nothing, to uint16 millimetres."""
        depth = np.ascontiguousarray(depth, np.float32)
        frame = np.empty(depth.shape, np.uint16)
        faults = 0.0012 * self.noise, 0.25 * self.holes, int(rng.integers(2**32))
        cpu.kernels().sense_depth(depth.ctypes.data, *depth.shape, *faults, frame.ctypes.data)
        spots = rng.integers(frame.size, size=400)
        spots = spots[frame.ravel()[spots] > 0][: rng.poisson(3 * self.holes)]
        halves = np.rint(rng.uniform(0, 0.008, (len(spots), 2)) * (camera.fy, camera.fx)).astype(int)
        for spot, (down, across) in zip(spots.tolist(), halves.tolist(), strict=True):
            row, column = divmod(spot, depth.shape[-1])
            frame[max(0, row - down) : row + down + 1, max(0, column - across) : column + across + 1] = 0
        return frame


class Blanket:
    """A simulated cloth, dropped on (cones, 2, 4) so that it reaches from the foot of the bed to z = `top`."""

    _SPACING = 0.035

    def __init__(self, cones: np.ndarray, top: float, rng: np.random.Generator):
        x = np.arange(-BED_HALF_WIDTH - 0.2, BED_HALF_WIDTH + 0.21, self._SPACING)
        z = np.arange(min(top, 0), BED_HALF_LENGTH + 0.1, self._SPACING)
        self._state = np.zeros((3, len(z), len(x), 3), np.float32)
        self._state[::2, ..., 0], self._state[::2, ..., 2] = x, z[:, None]
        # Dropped in waves, it lands with folds.
        for waves, phase in zip(rng.normal(0, 9, (5, 2)), rng.uniform(0, 2 * np.pi, 5), strict=True):
            self._state[0, ..., 1] += 0.07 + 0.025 * np.sin(waves[0] * x + waves[1] * z[:, None] + phase)
        self._cones = np.ascontiguousarray(cones, np.float32)
        self.follow(cones, 1.0)

    @property
    def points(self) -> np.ndarray:
        """(rows, columns, 3) in the world."""
        return self._state[0]

    def follow(self, cones: np.ndarray, seconds: float) -> None:
        before, self._cones = self._cones, np.ascontiguousarray(cones, np.float32).reshape(self._cones.shape)
        body = before.ctypes.data, self._cones.ctypes.data, len(before)
        cpu.kernels().step_blanket(
            self._state.ctypes.data, *self.points.shape[:2], *body, BED_HALF_WIDTH, seconds
        )


class Studio:
    """A scene seen by one camera."""

    def __init__(self, scene: Scene, camera: Camera, sensor: Sensor, fps: float):
        self.scene, self.camera, self.sensor, self.fps = scene, camera, sensor, fps
        self._position, self._axes = (part.astype(np.float32) for part in scene.view(camera))
        self.backdrop = scene.backdrop(camera)

    def _seen(self, points: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray((points - self._position) @ self._axes, np.float32)

    def labels(self, joints: np.ndarray) -> np.ndarray:
        """(..., 3) in the world to the camera's axes."""
        return self._seen(joints) @ self.camera.basis.T

    def empty_room(self) -> np.ndarray:
        """(H, W) millimetres of the floor and wall alone: the bed stays in the frames, as it does without a room."""
        depth = self.scene.backdrop(self.camera, furnished=False)
        return Sensor(0, 0).sense(depth, self.camera, np.random.default_rng(0))

    def film(self, body: Body, joints: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """One (H, W) frame of uint16 millimetres for each of (T, 20, 3) joints in the world."""
        camera, kernels, depth = self.camera, cpu.kernels(), self.backdrop.copy()
        canvas = depth.ctypes.data, *depth.shape, (camera.fx, camera.fy, camera.cx, camera.cy)
        blanket = None
        if self.scene.blanket:
            top = rng.uniform(0.24, 0.3) * -body.height - 0.05
            blanket = Blanket(body.cones(joints[:1])[0, HEAD_CONES:], top, rng)
        for start in range(0, len(joints), _PIECE):
            cones = body.cones(joints[start : start + _PIECE])
            visible = np.concatenate([self._seen(cones[..., :3]), cones[..., 3:]], axis=-1)
            for in_world, in_view in zip(cones, visible, strict=True):
                depth[:] = self.backdrop
                kernels.draw_cones(*canvas, in_view.ctypes.data, len(in_view))
                if blanket:
                    blanket.follow(in_world[HEAD_CONES:], 1 / self.fps)
                    sheet = self._seen(blanket.points)
                    kernels.draw_sheet(*canvas, sheet.ctypes.data, *sheet.shape[:2])
                yield self.sensor.sense(depth, camera, rng)
