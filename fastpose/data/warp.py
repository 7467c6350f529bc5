"""Smooth random distortions of depth crops and their labels, which turn a few bodies into many."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastpose.data.crop import Crop

_KNOTS = 5, 3  # down and across the crop
# At strength 1: each knot's deviation in metres, and the largest turn in radians.
_SWAY, _ROLL = 0.03, 0.12
_GIRTH = 0.3  # the most by which the share of a cell that makes it part of the person departs from a half
_INVERSION_STEPS = 4


def _plane(rows: Tensor, columns: Tensor) -> Tensor:
    """(rows, columns, 2) x, y."""
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)


@torch.autocast("cpu", enabled=False)
def warp(
    images: Tensor, offsets: Tensor, crop: Crop, strength: float, draws: np.ndarray
) -> tuple[Tensor, Tensor]:
    """(B, T, rows, columns) crops and their finite (B, T, J, 3) offsets. `draws` has a seed for each window."""
    generators = [np.random.default_rng(np.frombuffer(row.tobytes(), np.uint32)) for row in draws]
    knots = torch.from_numpy(np.stack([rng.standard_normal((*_KNOTS, 3), np.float32) for rng in generators]))
    evens = torch.from_numpy(
        np.stack([2 * rng.random((2, 1, 1, 1), np.float32) - 1 for rng in generators], 1)
    )
    roll, least_cover = strength * _ROLL * evens[0], 0.5 + min(strength * _GIRTH, 0.45) * evens[1]

    # Places run from -1 to 1 across the crop. The field says where each takes its depth from, and how much to add.
    half = torch.tensor(crop.size[::-1]) / 2
    x, y = (_plane(*(torch.linspace(-1, 1, count) for count in _KNOTS)) * half).split(1, -1)
    turned = torch.cat([roll.cos() * x - roll.sin() * y - x, roll.sin() * x + roll.cos() * y - y], -1)
    field = (strength * _SWAY * knots + F.pad(turned, (0, 1))) / F.pad(half, (0, 1), value=1)

    def field_at(places: Tensor) -> Tensor:
        found = F.grid_sample(field.permute(0, 3, 1, 2), places, padding_mode="border", align_corners=True)
        return found.permute(0, 2, 3, 1)

    cells = _plane(*((2 * torch.arange(count) + 1) / count - 1 for count in crop.shape)).expand(
        len(images), -1, -1, -1
    )
    moves = field_at(cells)
    both = F.grid_sample(torch.cat([images.sign(), images], 1), cells + moves[..., :2], align_corners=False)
    cover, depth = both.chunk(2, 1)
    depth = (depth / cover.clamp(min=1e-3) - moves[:, None, :, :, 2] / crop.reach).clamp(min=1e-3)

    sources = places = offsets[..., :2] / half
    for _ in range(_INVERSION_STEPS):
        places = sources - field_at(places)[..., :2]
    moved = torch.cat([places * half, offsets[..., 2:] + field_at(places)[..., 2:]], -1)
    return depth * (cover > least_cover), moved
