"""Mirror, scale and shift augmentation."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastpose.data.skeleton import Skeleton

DRAWS = 9  # uniform numbers that one window's augmentation takes


class Changes(NamedTuple):
    """What is done to each of B windows."""

    mirror: np.ndarray  # (B,) flags
    scale: np.ndarray  # (B, 3) factors on right, down and depth
    shift: np.ndarray  # (B, 3) metres
    tilt: np.ndarray  # (B, 2) depth added per metre right and down


@dataclass(frozen=True)
class Augmentation:
    """`mirror` is a chance; the others are the largest changes, each drawn uniformly.

    `scale` changes the person's size, `stretch` their width and height on top of it, both relatively. `shift` moves
    the crop, in metres. `tilt` adds depth per metre to the right (and 0.4 of it downwards), much as a turn would.
    `warp` is the strength of a smooth distortion of the body, which at 1 moves its parts by about 3 cm.
    """

    mirror: float = 0.5
    scale: float = 0.1
    shift: float = 0.05
    stretch: float = 0.0
    tilt: float = 0.0
    warp: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= (limit := {"mirror": 1, "warp": 2}.get(name, 0.5)):
                raise ValueError(f"augmentation's {name} must be from 0 to {limit}, got {value}")

    def choose(self, draws: np.ndarray) -> Changes:
        """From (B, DRAWS) numbers in [0, 1)."""
        signed = 2 * draws - 1
        scale = np.repeat(1 + self.scale * signed[:, 1:2], 3, axis=1)
        scale[:, :2] *= 1 + self.stretch * signed[:, 5:7]
        tilt = self.tilt * signed[:, 7:] * np.array([1, 0.4], np.float32)
        return Changes(draws[:, 0] < self.mirror, scale, self.shift * signed[:, 2:5], tilt)


def mirror_points(points: np.ndarray, skeleton: Skeleton) -> np.ndarray:
    """(..., J, 2 or 3) points reflected in x = 0, with left and right joints exchanged."""
    mirrored = points[..., skeleton.mirror, :]
    mirrored[..., 0] *= -1
    return mirrored
