"""The thesis's baseline: Girshick et al.'s (2011) offset regression forest.

Pixels descend the trees by depth differences, each leaf votes for every joint, and mean shift finds the mode.
The trees are plain tensors, so a trained forest needs neither scikit-learn nor pickle.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fastpose.data import Crop
from fastpose.models.depth import DepthModel
from fastpose.models.heads import Estimate

MAX_DEPTH = 15
VOTES_PER_LEAF = 2
_VOTING_PIXELS = 192
_KEPT_VOTES = 128
_BANDWIDTHS = (
    0.3,
    0.2,
    0.15,
    0.1,
    0.1,
    0.1,
)  # metres: wide steps first, so that one start finds the main mode
_VOTE_REACH = 0.3  # metres; longer votes are less sure, and weigh less
TABLES = ("probes", "roots", "feature", "threshold", "branches", "leaf", "votes", "weights")


def spread_pixels(crops: Tensor, count: int, phase: Tensor | float = 0.5) -> Tensor:
    """(N, count) flat indices, evenly spaced among each crop's pixels that show the person."""
    seen = (crops.flatten(1) > 0).cumsum(1)
    ranks = (torch.arange(count, device=crops.device) + phase) / count * seen[:, -1:]
    if torch.compiler.is_exporting():  # ONNX has no sorted search.
        return (seen[:, None] <= ranks.long()[..., None]).sum(-1).clamp(max=seen.shape[1] - 1)
    return torch.searchsorted(seen, ranks.long() + 1).clamp(max=seen.shape[1] - 1)


def pixel_offsets(crops: Tensor, pixels: Tensor, crop: Crop) -> Tensor:
    """Where (N, P) pixels lie, (N, P, 3) in the joints' coordinates."""
    (rows, columns), (height, width) = crop.shape, crop.size
    right, down = (pixels % columns + 0.5) / columns - 0.5, (pixels // columns + 0.5) / rows - 0.5
    return torch.stack(
        [right * width, down * height, (1 - crops.flatten(1).gather(1, pixels)) * crop.reach], -1
    )


def depth_differences(crops: Tensor, pixels: Tensor, probes: Tensor) -> Tensor:
    """(N, P) pixels and (..., P, F, 2, 2) pairs of row and column steps to (N, P, F) features.

    The crop has a fixed size in metres, so the steps need no division by depth.
    """
    rows, columns = crops.shape[1:]
    padded = torch.nn.functional.pad(crops, (1, 1, 1, 1))
    row = ((pixels // columns + 1)[..., None, None] + probes[..., 0]).clamp_(0, rows + 1)
    column = ((pixels % columns + 1)[..., None, None] + probes[..., 1]).clamp_(0, columns + 1)
    depths = padded.flatten(1).gather(1, row.mul_(columns + 2).add_(column).flatten(1)).view_as(row)
    return depths[..., 0] - depths[..., 1]


def mean_shift(
    points: Tensor, weights: Tensor, modes: Tensor, bandwidths: tuple[float, ...]
) -> tuple[Tensor, Tensor]:
    """Climb from (..., K, 3) `modes` on (..., P, 3) points of (..., P) weights. Also gives each mode's mass."""
    for bandwidth in bandwidths:
        kernel = (
            weights[..., None, :]
            * (torch.cdist(modes, points) / bandwidth).square().clamp(max=40).neg().exp()
        )
        mass = kernel.sum(-1)
        modes = kernel @ points / mass[..., None].clamp(min=1e-30)
    return modes, mass


class Forest(DepthModel):
    probes: Tensor  # (features, 2, 2)
    roots: Tensor  # (trees,)
    feature: Tensor  # (nodes,)
    threshold: Tensor  # (nodes,)
    branches: Tensor  # (nodes, 2); a leaf leads to itself
    leaf: Tensor  # (nodes,) a leaf's row of `votes`
    votes: Tensor  # (leaves, J, VOTES_PER_LEAF, 3) from pixel to joint
    weights: Tensor  # (leaves, J, VOTES_PER_LEAF)

    def __init__(self, tables: Mapping[str, Tensor], crop: Crop):
        super().__init__()
        self.crop = crop
        for name in TABLES:
            self.register_buffer(name, tables[name])

    def features(self, crops: Tensor) -> Tensor:
        pixels = spread_pixels(crops, _VOTING_PIXELS)
        nodes = self.roots.expand(*pixels.shape, -1)
        for _ in range(MAX_DEPTH):
            differences = depth_differences(crops, pixels, self.probes[self.feature[nodes]])
            nodes = self.branches[nodes, (differences > self.threshold[nodes]).long()]
        leaves = self.leaf[nodes]
        votes = self.votes[leaves].float()
        weights = self.weights[leaves] * (votes.norm(dim=-1) / -_VOTE_REACH).exp()
        votes += pixel_offsets(crops, pixels, self.crop)[:, :, None, None, None]
        weights = weights.movedim(3, 1).flatten(2)
        # The pixels of one leaf tie, and each device and run time would keep others of them.
        order = torch.arange(weights.shape[2], dtype=torch.float64, device=crops.device)
        kept = (weights * (1 - 1e-6 * order)).topk(_KEPT_VOTES).indices
        weights = weights.gather(2, kept)
        votes = votes.movedim(3, 1).flatten(2, 4).take_along_dim(kept[..., None], 2)
        start = weights[..., None, :] @ votes / weights.sum(-1).clamp(min=1e-30)[..., None, None]
        return mean_shift(votes, weights, start, _BANDWIDTHS)[0].flatten(1)

    def estimate(self, features: Tensor, state: Tensor | None = None) -> tuple[Estimate, Tensor | None]:
        return Estimate(features.unflatten(-1, (-1, 3)), None), None
