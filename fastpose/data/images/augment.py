"""Random views and colours of training pictures."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastpose.data.images.crop import View

_STRETCH = 0.4  # of `scale`, on each axis separately
_SHIFT = 0.3  # of `scale`, as a part of the crop
_COVER_SIDES = 0.1, 0.35  # parts of the crop


@dataclass(frozen=True)
class Augmentation:
    mirror: float  # a chance
    scale: float  # the largest relative change
    rotation: float  # the largest usual turn, in degrees
    colour: float  # the strength of changes in brightness, saturation and hue
    occlusion: float  # the chance that a piece of another picture covers part of this one
    any_turn: float = 0.1  # the chance of any angle at all, for the divers and gymnasts

    def view(self, view: View, rng: np.random.Generator) -> tuple[View, bool]:
        """Also whether it is a mirror image, whose left and right labels must be exchanged."""
        largest = 180 if self.rotation and rng.random() < self.any_turn else self.rotation
        angle, mirrored = math.radians(rng.uniform(-largest, largest)), rng.random() < self.mirror
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        sizes = np.exp(self.scale * (rng.uniform(-1, 1) + _STRETCH * rng.uniform(-1, 1, 2)))
        shift = view.axes @ (_SHIFT * self.scale * rng.uniform(-1, 1, 2) * view.shape[::-1])
        axes = view.axes @ np.diag(sizes) @ turn * [-1 if mirrored else 1, 1]
        return View(view.centre + shift, axes, view.shape), mirrored

    def recolour(self, crops: Tensor, rng: np.random.Generator) -> Tensor:
        """(N, 3, H, W) through a random colour matrix each."""
        saturation, gain = (
            1 + self.colour * rng.uniform(*span, (len(crops), 1, 1)) for span in ((-0.9, 0.5), (-0.3, 0.3))
        )
        hue = rng.normal(0, 0.08 * self.colour, (len(crops), 3, 3))
        matrices = torch.from_numpy(gain * (saturation * np.eye(3) + (1 - saturation) / 3 + hue)).float()
        return (matrices @ crops.flatten(2)).view_as(crops).clamp_(0, 1)

    def occlude(self, crops: Tensor, rng: np.random.Generator) -> Tensor:
        """In place. Pieces of other people teach the detector to keep to its own, and to guess at hidden joints."""
        shape = np.array(crops.shape[2:])
        for at in np.flatnonzero(rng.random(len(crops)) < self.occlusion):
            height, width = size = (shape * rng.uniform(*_COVER_SIDES, 2)).astype(int)
            (top, left), (row, column) = (rng.triangular(0, 0.5, 1, (2, 2)) * (shape - size)).astype(int)
            piece = crops[at - 1, :, row : row + height, column : column + width].clone()
            crops[at, :, top : top + height, left : left + width] = piece
        return crops
