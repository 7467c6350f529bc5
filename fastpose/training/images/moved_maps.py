"""Heat maps and their labels, moved together on their way into the spatial model."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fastpose.models.detector import STRIDE

# Degrees. A detector learns best from freely turned crops, but priors would forget which way is up.
UPRIGHT = 10


def straightening(turns: Tensor) -> Tensor:
    """(N, 2, 2) rotations that undo all but `UPRIGHT` of the crops' (N,) `View.turn`."""
    angles = turns - turns.clamp(-math.radians(UPRIGHT), math.radians(UPRIGHT))
    return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(-1, 2, 2)


def moved(heat: Tensor, points: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Maps (N, J, H, W), which keep their mass, and (N, P, 2) crop pixels, through (N, 2, 2) about the middle."""
    sides = points.new_tensor(heat.shape[:1:-1])
    with torch.autocast(heat.device.type, enabled=False):
        sources = matrices.inverse() * sides / sides[:, None]
        grid = F.affine_grid(F.pad(sources, (0, 1)), list(heat.shape), align_corners=False)
        heat = F.grid_sample(heat, grid, align_corners=False) / matrices.det().abs()[:, None, None, None]
        middle = (STRIDE * sides - 1) / 2
        return heat, (points - middle) @ matrices.mT + middle


def flipped_and_scaled(
    heat: Tensor, points: Tensor, mirror: Sequence[int], mirrored: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Maps and their points (N, J + 1, 2). `mirror` is the order of the points in a mirror image."""
    factors = torch.stack([torch.where(mirrored, -scales, scales), scales], 1).to(points)
    order = torch.where(mirrored[:, None], torch.tensor(mirror), torch.arange(len(mirror))).to(points.device)
    rows = torch.arange(len(heat), device=points.device)[:, None]
    return moved(heat[rows, order[:, :-1]], points[rows, order], factors.diag_embed())
