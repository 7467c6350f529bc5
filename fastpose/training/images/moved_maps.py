"""Heat maps and their labels, moved together on their way into the spatial model."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fastpose.models.detector import STRIDE

_KEPT_TURN = math.radians(10)


def straightening(turns: Tensor) -> Tensor:
    """(N, 2, 2) rotations that undo all but a little of the crops' (N,) `View.turn`.

    A detector learns best from freely turned crops, but priors that learn from those forget which way is up.
    """
    angles = turns - turns.clamp(-_KEPT_TURN, _KEPT_TURN)
    return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(-1, 2, 2)


def moved_points(points: Tensor, matrices: Tensor, crop: Sequence[int]) -> Tensor:
    """(N, P, 2) x, y through (N, 2, 2) matrices, about the middle of a crop of (height, width) pixels."""
    middle = (points.new_tensor(crop[::-1]) - 1) / 2
    return ((points - middle)[:, :, None] * matrices[:, None]).sum(3) + middle


def moved(heat: Tensor, points: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Maps (N, J, H, W), which keep their mass, and points in their crops' pixels, as `moved_points` moves those."""
    sides = points.new_tensor(heat.shape[:1:-1])
    with torch.autocast(heat.device.type, enabled=False):
        sources = matrices.inverse() * sides / sides[:, None]
        grid = F.affine_grid(F.pad(sources, (0, 1)), list(heat.shape), align_corners=False)
        heat = F.grid_sample(heat, grid, align_corners=False) / matrices.det().abs()[:, None, None, None]
    return heat, moved_points(points, matrices, [STRIDE * side for side in heat.shape[2:]])


def flipped_and_scaled(
    heat: Tensor, points: Tensor, turns: Tensor, mirror: Sequence[int], mirrored: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Maps and their points (N, J + 1, 2), straightened too. `mirror` is the order of the points in a mirror image."""
    factors = torch.stack([torch.where(mirrored, -scales, scales), scales], 1).to(points)
    order = torch.where(mirrored[:, None], torch.tensor(mirror), torch.arange(len(mirror))).to(points.device)
    rows = torch.arange(len(heat), device=points.device)[:, None]
    return moved(heat[rows, order[:, :-1]], points[rows, order], factors[:, :, None] * straightening(turns))
