"""Both papers in one trunk: depth crops to heat maps, through the spatial model, lifted to 3D."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastpose.functional import heatmap_targets, spatial_softmax
from fastpose.models.cnn import CROP_SHAPE
from fastpose.models.detector import STRIDE, Residual, convolution
from fastpose.models.heads import POSE_SCALE
from fastpose.nn import ConvReluPool, Linear, SpatialModel

MAP_SHAPE = CROP_SHAPE[0] // STRIDE, CROP_SHAPE[1] // STRIDE
_STEM, _FINE, _COARSE, _SUMMARY, _CONTEXT = 32, 48, 96, 32, 192  # channels
_TARGET_SIGMA = 0.7  # map pixels, each about 9 cm
# Thirteen messages that trust each other fully would outvote a joint's own map.
_FIRST_BIAS, _TRUST = 0.01, 0.3
_LEAST_COVER = 1e-3


class Analysis(NamedTuple):
    features: Tensor  # (N, width)
    detected: Tensor  # (N, J, *MAP_SHAPE) the detector's logits
    refined: Tensor  # the same, after the spatial model


class _Body(nn.Module):
    """Crops (N, 1, 120, 60) to maps at stride 4, and a vector that describes the whole pose."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            ConvReluPool(1, _STEM, 5, padding=2),
            nn.BatchNorm2d(_STEM),
            ConvReluPool(_STEM, _FINE, 3, padding=1),
            nn.BatchNorm2d(_FINE),
        )
        # Crops are centred on the person, so where a pixel lies says much about what it is.
        self.places = nn.Parameter(torch.zeros(*MAP_SHAPE, _FINE))
        self.coarse = nn.Sequential(
            ConvReluPool(_FINE, _COARSE, 3, padding=1),
            nn.BatchNorm2d(_COARSE),
            Residual(*convolution(_COARSE, _COARSE)),
        )
        self.summary = nn.Sequential(ConvReluPool(_COARSE, _SUMMARY, 3, padding=1), nn.BatchNorm2d(_SUMMARY))
        self.context = Linear(_SUMMARY * (MAP_SHAPE[0] // 4) * (MAP_SHAPE[1] // 4), _CONTEXT)
        self.broadcast = nn.Linear(_CONTEXT, _COARSE)
        self.informed = nn.Sequential(Residual(*convolution(_COARSE, _COARSE)), nn.Conv2d(_COARSE, _FINE, 1))
        self.merge = convolution(_FINE, _FINE)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.fine(crops) + self.places.permute(2, 0, 1)
        coarse = self.coarse(fine)
        context = self.context(self.summary(coarse).permute(0, 2, 3, 1).flatten(1)).relu()
        coarse = self.informed(coarse + self.broadcast(context)[..., None, None])
        return self.merge(fine + F.interpolate(coarse, MAP_SHAPE)), context


class LiftingTrunk(nn.Module):
    """(N, 120, 60) crops to (N, `width`) features, of which the first 3 * J are the pose as a `PointHead` reads it.

    Each map pixel lifts itself onto the surface that it sees and votes for every joint from there. A joint is the
    mean of its votes under its heat map. The other features are how far those votes scatter, and the body's context.
    """

    box: Tensor  # the crop's width and height, and its reach, in metres
    mean_pose: Tensor

    def __init__(self, joints: int):
        super().__init__()
        self.width = 6 * joints + _CONTEXT
        self.body = _Body()
        self.maps = nn.Conv2d(_FINE, 4 * joints, 1)
        nn.init.normal_(self.maps.weight, std=0.01)
        self.spatial = SpatialModel(joints, [2 * side - 1 for side in MAP_SHAPE])
        self.register_buffer("box", torch.ones(3))
        self.register_buffer("mean_pose", torch.zeros(joints, 3))

    @torch.no_grad()
    def start_from(self, box: Tensor, mean_pose: Tensor, poses: Tensor, known: Tensor) -> None:
        """Take the priors from (N, J, 3) offsets, of which (N, J) are known."""
        self.box.copy_(box)
        self.mean_pose.copy_(mean_pose)
        self.spatial.init_from_keypoints(self._map_points(poses), known)
        self.spatial.bias.fill_(math.log(_FIRST_BIAS))

    def _map_points(self, offsets: Tensor) -> Tensor:
        return (offsets[..., :2] / self.box[:2] + 0.5) * offsets.new_tensor(MAP_SHAPE[::-1]) - 0.5

    def targets(self, offsets: Tensor, known: Tensor) -> Tensor:
        return heatmap_targets(self._map_points(offsets), MAP_SHAPE, sigma=_TARGET_SIGMA, visible=known)

    def _surface(self, crops: Tensor) -> Tensor:
        """(N, 3, *MAP_SHAPE): each map pixel's offset in metres. Empty ones lie at the centre's depth."""
        cover, mean = F.avg_pool2d(crops.sign(), STRIDE), F.avg_pool2d(crops, STRIDE)
        behind = (cover - mean) / cover.clamp(min=_LEAST_COVER)
        down, right = ((torch.arange(side, device=crops.device) + 0.5) / side - 0.5 for side in MAP_SHAPE)
        return (
            torch.cat([right.expand_as(behind), down[:, None].expand_as(behind), behind], 1)
            * self.box[:, None, None]
        )

    def analyse(self, crops: Tensor) -> Analysis:
        crops = crops[:, None]
        features, context = self.body(crops)
        maps = self.maps(features).float().contiguous().unflatten(1, (-1, 4))
        detected = maps[:, :, 0]
        refined = detected + _TRUST * self.spatial(spatial_softmax(detected))
        votes = maps[:, :, 1:] + self._surface(crops)[:, None] / POSE_SCALE
        weighted = spatial_softmax(refined)[:, :, None] * votes
        pose = weighted.sum((3, 4))
        with torch.no_grad():
            scatter = ((weighted * votes).sum((3, 4)) - pose.square()).clamp(min=0).sqrt()
        pose = pose - self.mean_pose / POSE_SCALE
        return Analysis(
            torch.cat([pose.flatten(1), scatter.flatten(1), context.float()], 1), detected, refined
        )

    def forward(self, crops: Tensor) -> Tensor:
        return self.analyse(crops).features

    def fold(self) -> None:
        """Nothing of its own: normalisation before a padded layer cannot move into that layer."""
