"""Priors from labelled poses."""

import torch
from torch import Tensor

PRIOR_FLOOR = 1e-12


def inverse_softplus(value: Tensor, beta: float) -> Tensor:
    return value + torch.log(-torch.expm1(-beta * value)) / beta


def _blur(size: int, sigma: float) -> Tensor:
    """The matrix (size, size + 2) that smooths along one axis and drops its margins."""
    distance = (torch.arange(size)[:, None] - torch.arange(-1, size + 1)).double()
    if sigma == 0:
        return (distance == 0).double()
    return torch.exp(-0.5 * (distance / sigma) ** 2) * (distance.abs() <= 8 * sigma)


def displacement_histograms(
    xy: Tensor, known: Tensor, joints: int, kernel_size: tuple[int, int], sigma: float
) -> Tensor:
    """Where each joint lies as seen from each source: (joints, S, kh, kw) in float64, each summing to 1.

    `xy` (N, S, 2) is float64 on the CPU, and counts where `known` (N, S). Displacements that the kernel does
    not reach are left out, and a pair with none that it does reach gets a flat prior.
    """
    (kh, kw), sources = kernel_size, xy.shape[1]
    # A margin of one takes the share of a displacement that is split across the kernel's edge.
    counts = torch.zeros(joints, sources, kh + 2, kw + 2, dtype=torch.float64)
    centre, last = torch.tensor([kw // 2 + 1, kh // 2 + 1]), torch.tensor([kw + 1, kh + 1])
    for joint in range(joints):
        position = xy[:, joint, None] - xy + centre
        inside = known[:, joint, None] & known & ((position > 0) & (position < last)).all(-1)
        source, position = inside.nonzero()[:, 1], position[inside]
        for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):
            pixel = position.floor().long() + torch.tensor(corner)
            share = (1 - (position - pixel).abs()).prod(-1)
            counts[joint].index_put_((source, pixel[:, 1], pixel[:, 0]), share, accumulate=True)
    smooth = _blur(kh, sigma) @ counts @ _blur(kw, sigma).T
    total = smooth.sum((2, 3), keepdim=True)
    return torch.where(total > 0, smooth / total, 1 / (kh * kw)).clamp(min=PRIOR_FLOOR)
