"""Gaussian targets, and the loss against them."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fastpose.ops.heatmaps.grid import check_maps, check_positive, to_map

# Each axis's Gaussian ends at exp(-30), before their product turns subnormal and slows all arithmetic on it.
_TAIL = 30


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _restrict(mask: Tensor, visible: Tensor | ArrayLike | None) -> Tensor:
    if visible is None:
        return mask
    flags = torch.as_tensor(visible, device=mask.device)
    if flags.shape != mask.shape:
        raise ValueError(f"visible must be {tuple(mask.shape)}, one flag per joint, got {tuple(flags.shape)}")
    return mask & (flags > 0)


def labelled(xy: Tensor, visible: Tensor | ArrayLike | None) -> Tensor:
    """Which of the points (..., 2) are finite and visible."""
    return _restrict(xy.isfinite().all(-1), visible)


def spatial_softmax(logits: Tensor) -> Tensor:
    """Maps (..., H, W) that sum to 1, in at least float32, from logits or log-energies."""
    check_maps("logits", logits)
    return _widen(logits).flatten(-2).softmax(-1).view(logits.shape)


def heatmap_targets(
    xy: Tensor | ArrayLike,
    size: Sequence[int],
    *,
    stride: float = 1,
    sigma: float = 1.5,
    visible: Tensor | ArrayLike | None = None,
) -> Tensor:
    """Gaussians (..., H, W) of peak 1 at the points `xy` (..., 2): x, y in image pixels.

    `size` is (H, W) and `sigma` is in map pixels, each of which covers `stride` image pixels. A point that is
    off the map, not finite, or not `visible` (...) gets a map of zeros, which `heatmap_loss` leaves out.
    """
    check_positive("stride", stride)
    check_positive("sigma", sigma)
    if not isinstance(size, Sequence) or len(size) != 2 or size[0] < 1 or size[1] < 1:
        raise ValueError(f"size must be the maps' (height, width), got {size!r}")
    points = torch.as_tensor(xy)
    if points.shape[-1:] != (2,):
        raise ValueError(f"xy must be (..., 2), got {tuple(points.shape)}")
    points = to_map(_widen(points), stride)
    known = labelled(points, visible)[..., None]

    def gaussian(centre: Tensor, pixels: int) -> Tensor:
        drawn = known & (centre >= -0.5) & (centre <= pixels - 0.5)
        offsets = torch.arange(pixels, device=centre.device) - torch.where(drawn, centre, 0)
        exponent = 0.5 * (offsets / sigma).square()
        return torch.where(drawn & (exponent < _TAIL), torch.exp(-exponent.clamp(max=_TAIL)), 0)

    return gaussian(points[..., 1:], size[0])[..., None] * gaussian(points[..., :1], size[1])[..., None, :]


def heatmap_loss(
    predicted: Tensor, targets: Tensor, visible: Tensor | ArrayLike | None = None, *, kind: str = "softmax"
) -> Tensor:
    """The mean loss of maps (..., H, W) over joints that are `visible` (...) and have a target; 0 if none.

    "softmax" takes logits or log-energies, and gives the Kullback-Leibler divergence of their spatial softmax
    from the normalised target. "mse" is Tompson's mean squared error per pixel.
    """
    check_maps("predicted", predicted)
    check_maps("targets", targets)
    if targets.shape != predicted.shape:
        raise ValueError(
            f"targets must be {tuple(predicted.shape)} like predicted, got {tuple(targets.shape)}"
        )
    if kind not in ("softmax", "mse"):
        raise ValueError(f"kind must be 'softmax' or 'mse', got {kind!r}")
    targets = _widen(targets).flatten(-2)
    mass = targets.sum(-1, keepdim=True)
    counted = _restrict(mass[..., 0] != 0, visible)[..., None]
    # Masks select and never multiply, so that a NaN under them reaches neither the loss nor a gradient.
    predicted = torch.where(counted, _widen(predicted).flatten(-2), 0)
    targets = torch.where(counted, targets, 0)
    if kind == "mse":
        total = (predicted - targets).square().mean(-1).sum()
    else:
        targets = targets / torch.where(counted, mass, 1)
        drawn = targets != 0
        surprise = torch.where(drawn, targets, 1).log() - torch.where(drawn, predicted.log_softmax(-1), 0)
        total = (targets * surprise).sum()
    return total / counted.sum().clamp(min=1)
