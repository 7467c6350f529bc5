"""Mirror, scale and shift augmentation."""

from dataclasses import dataclass

import numpy as np

from fastpose.data.skeleton import Skeleton

DRAWS = 5  # uniform numbers that one window's augmentation takes


@dataclass(frozen=True)
class Augmentation:
    """The chance of a mirror image, the largest relative change of size, and the largest shift in metres."""

    mirror: float = 0.5
    scale: float = 0.1
    shift: float = 0.05

    def __post_init__(self) -> None:
        if not (0 <= self.mirror <= 1 and 0 <= self.scale <= 0.5 and 0 <= self.shift <= 0.5):
            raise ValueError(
                f"augmentation needs mirror in [0, 1], and scale and shift in [0, 0.5], got {self}"
            )

    def choose(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(B, DRAWS) numbers in [0, 1) to mirror flags (B,), scales (B,) and shifts (B, 3)."""
        signed = 2 * draws - 1
        return draws[:, 0] < self.mirror, 1 + self.scale * signed[:, 1], self.shift * signed[:, 2:]


def mirror_points(points: np.ndarray, skeleton: Skeleton, about: float = 0.0) -> np.ndarray:
    """(..., J, 2 or 3) points reflected in x = `about`, with left and right joints exchanged."""
    mirrored = points[..., skeleton.mirror, :]
    mirrored[..., 0] = 2 * about - mirrored[..., 0]
    return mirrored


def mirror_image(image: np.ndarray, pixels: np.ndarray, skeleton: Skeleton) -> tuple[np.ndarray, np.ndarray]:
    """An (H, W) or (H, W, C) image and its (J, 2) joints, seen in a mirror."""
    return image[:, ::-1], mirror_points(pixels, skeleton, (image.shape[1] - 1) / 2)
