"""Joint positions from heat maps."""

import torch
from torch import Tensor

from fastpose.ops.heatmaps import gpu, reference
from fastpose.ops.heatmaps.grid import check_maps, check_positive, to_image
from fastpose.runtime import backend


def _peaks(maps: Tensor, log: bool) -> tuple[Tensor, Tensor]:
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    suited = not traced and maps.is_cuda and len(maps)
    if suited and backend.use_native(backend.refusal(maps) or gpu.refusal(maps)):
        return gpu.peaks(maps.contiguous(), log)
    return reference.peaks(maps, log)


def decode_heatmaps(heatmaps: Tensor, *, stride: float = 1, log: bool = False) -> tuple[Tensor, Tensor]:
    """Sub-pixel peaks of maps (..., H, W): x, y (..., 2) in image pixels, and the highest values (...).

    It inverts `heatmap_targets` at the same `stride`, and is exact for Gaussians. Pass `log=True` for logits
    or log-energies. A map that holds a NaN gives NaN. The results carry no gradient.
    """
    check_maps("heatmaps", heatmaps)
    check_positive("stride", stride)
    *leading, height, width = heatmaps.shape
    xy, scores = _peaks(heatmaps.detach().reshape(-1, height, width), log)
    return to_image(xy, stride).view(*leading, 2), scores.view(leading)
