"""Sub-pixel peaks in plain torch: the specification that the Triton decoder is tested against."""

import torch
from torch import Tensor


def _refine(maps: Tensor, peak: Tensor, position: Tensor, size: int, step: int, log: bool) -> Tensor:
    """The vertex of a parabola through three pixels along one axis, within half a pixel of the peak."""
    if size < 3:
        return position.to(maps.dtype)
    middle = position.clamp(1, size - 2)
    index = peak + (middle - position) * step
    samples = maps.gather(1, torch.stack([index - step, index, index + step], 1))
    if not log:
        # A Gaussian is a parabola in its log. Maps that touch zero here are fitted as they are.
        samples = torch.where((samples > 0).all(1, keepdim=True), samples.log(), samples)
    before, centre, after = samples.unbind(1)
    curvature = 2 * centre - before - after
    shift = (middle - position) + (after - before) / (2 * curvature)
    return position + torch.where((curvature > 0) & shift.isfinite(), shift.clamp(-0.5, 0.5), 0)


def peaks(heatmaps: Tensor, log: bool) -> tuple[Tensor, Tensor]:
    """Maps (M, H, W) -> x, y (M, 2) in map pixels, and the values (M,) of the highest pixels.

    The first of equal pixels wins. A map that holds a NaN gives NaN for all three.
    Results are at least float32.
    """
    height, width = heatmaps.shape[1:]
    maps = heatmaps.flatten(1).to(torch.promote_types(heatmaps.dtype, torch.float32))
    values, peak = maps.max(1)
    x = _refine(maps, peak, peak % width, width, 1, log)
    y = _refine(maps, peak, peak // width, height, width, log)
    return torch.where(values.isnan()[:, None], torch.nan, torch.stack([x, y], 1)), values
