"""From a person in a picture to the network's input, and from its pixels back."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fastpose.data.errors import DataError, naming
from fastpose.data.images.people import Box
from fastpose.data.images.pictures import Size, picture_size, read_picture

Shape = tuple[int, int]  # height, width

_MARGIN = 1.2  # around a tight box, which frames its person as LSP's pictures do
_DETAIL = 1.5  # a patch's pixels per crop pixel at most: bilinear sampling of more would alias


class View(NamedTuple):
    """Where a crop of `shape` lies in a picture. Whole coordinates are pixel centres in both."""

    centre: np.ndarray  # x, y in the picture
    axes: np.ndarray  # (2, 2): its columns are the steps in the picture for one crop pixel right and down
    shape: Shape

    @classmethod
    def of(cls, box: Box | None, size: Size, shape: Shape) -> "View":
        """The smallest upright view that holds `box` with a margin, or else the whole picture."""
        x, y, width, height = box or (0, 0, *size)
        if x >= size[0] or y >= size[1] or x + width <= 0 or y + height <= 0:
            raise DataError(
                f"the box {x:g},{y:g},{width:g},{height:g} lies outside its {size[0]} x {size[1]} picture"
            )
        step = max(width / shape[1], height / shape[0]) * (_MARGIN if box else 1)
        return cls(np.array([x + (width - 1) / 2, y + (height - 1) / 2]), step * np.eye(2), shape)

    @property
    def middle(self) -> np.ndarray:
        return (np.array(self.shape[::-1]) - 1) / 2

    @property
    def turn(self) -> float:
        """The angle by which the picture's downward direction leans to the right in the crop, in radians."""
        return math.atan2(*np.linalg.solve(self.axes, [0, 1]))

    def to_picture(self, xy: np.ndarray) -> np.ndarray:
        return (xy - self.middle) @ self.axes.T + self.centre

    def to_crop(self, xy: np.ndarray) -> np.ndarray:
        return (xy - self.centre) @ np.linalg.inv(self.axes).T + self.middle


class Patch(NamedTuple):
    """The part of a picture around `view`, no finer than its crops need."""

    pixels: Tensor  # (h, w, 3) uint8
    bounds: np.ndarray  # (2, 2): the top left and bottom right corners in the picture
    view: View

    @classmethod
    def of(cls, picture: Image.Image, view: View, size: Size | None = None, reach: float = 1.1) -> "Patch":
        """`size` is the picture's before it was shrunk in decoding. The patch spans `reach` times the view."""
        shrunk, step = np.divide(size or picture.size, picture.size), view.axes[0, 0]
        radius = reach * step * max(view.shape) / 2
        low = np.floor((view.centre - radius) / shrunk).clip(0, np.subtract(picture.size, 1)).astype(int)
        high = np.ceil((view.centre + radius + 1) / shrunk).clip(low + 1, picture.size).astype(int)
        width, height = (math.ceil(side) for side in (high - low) * np.minimum(1, shrunk * _DETAIL / step))
        corners = (int(low[0]), int(low[1]), int(high[0]), int(high[1]))
        part = picture.resize((width, height), Image.Resampling.BILINEAR, corners, reducing_gap=3)
        return cls(torch.from_numpy(np.array(part)), np.array([low, high]) * shrunk - 0.5, view)

    def crop(self, view: View | None = None) -> Tensor:
        """(3, H, W) in [0, 1]. The edge's pixels repeat outside: a visible frame would give a turn away."""
        view = view or self.view
        centre, half = self.bounds.mean(0), (self.bounds[1] - self.bounds[0]) / 2
        start, right, down = torch.from_numpy(
            np.array([view.to_picture(np.zeros(2)) - centre, *view.axes.T]) / half
        ).float()
        rows, columns = (torch.arange(side)[:, None] for side in view.shape)
        grid = (start + rows * down)[:, None] + columns * right
        pixels = self.pixels.permute(2, 0, 1)[None].float()
        return F.grid_sample(pixels, grid[None], padding_mode="border", align_corners=False)[0].div_(255)


def read_patches(
    path: Path, boxes: list[Box | None], shape: Shape, stated: Size | None = None, reach: float = 1.1
) -> list[Patch]:
    """One per box. Labels that were made for the `stated` size may belong to the picture as stored, not upright."""
    size = picture_size(path)
    with naming(path):
        views = [View.of(box, stated or size, shape) for box in boxes]
    upright = stated in (None, size)
    # Decoding rounds the shrunk size up, so twice the needed detail keeps that error far below a crop pixel.
    shrink = min(view.axes[0, 0] for view in views) / (2 * _DETAIL) if upright else 1
    picture = read_picture(path, shrink, upright)
    if stated and not upright and picture.size != stated:
        raise DataError(f"{path}: is {size[0]} x {size[1]}, but was labelled at {stated[0]} x {stated[1]}")
    return [Patch.of(picture, view, stated or size, reach) for view in views]
