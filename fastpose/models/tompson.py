"""The image models: a part detector, alone or followed by the spatial model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastpose.functional import decode_heatmaps, heatmap_targets, spatial_softmax
from fastpose.models.backbone import BackboneDetector
from fastpose.models.detector import STRIDE, narrow_detector, published_detector
from fastpose.models.names import IMAGE_MODELS
from fastpose.nn import SpatialModel
from fastpose.ops.heatmaps.grid import to_map

_DETECTORS = {"narrow": narrow_detector, "paper": published_detector}
_LARGEST_PRIOR = 128  # the paper's
# Thirteen messages that trust each other fully outvote a joint's own map, so training starts them off doubtful.
_OWN_BIAS, _OTHER_BIAS = 1e-5, 0.03
_FLAT = 0.5 / 255
_SCORE_RADIUS = 2.5  # in widths of the target


@dataclass(frozen=True)
class ImageArchitecture:
    """`shape` is the crop's height and width. `sigma` is the targets' width in heat-map pixels."""

    name: str
    joints: int
    size: str = "narrow"
    shape: tuple[int, int] = (128, 128)
    loss: str = "softmax"
    sigma: float = 1.0
    torso: bool = False
    flip: bool = True  # average each crop's maps with its mirror image's
    backbone: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if self.name not in IMAGE_MODELS:
            raise ValueError(f"model must be one of {', '.join(IMAGE_MODELS)}, got {self.name!r}")

    @property
    def map_shape(self) -> tuple[int, int]:
        return self.shape[0] // STRIDE, self.shape[1] // STRIDE


class PoseNetwork(nn.Module):
    """Crops are (N, 3, H, W) in [0, 1], and points are x, y in their pixels. `mirror` is the skeleton's."""

    mirror: Tensor
    has_priors: Tensor
    """False until the spatial model's stage begins."""

    def __init__(self, architecture: ImageArchitecture, mirror: Sequence[int], pretrained: bool = False):
        super().__init__()
        self.architecture, joints = architecture, architecture.joints
        self.detector: nn.Module = (
            BackboneDetector(architecture.backbone, joints, pretrained)
            if architecture.backbone
            else _DETECTORS[architecture.size](joints)
        )
        self.detector.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.spatial: SpatialModel | None = None
        if architecture.name == "tompson":
            reach = [min(2 * side - 1, _LARGEST_PRIOR) for side in architecture.map_shape]
            self.spatial = SpatialModel(joints, reach, sources=joints + architecture.torso)
            self.register_buffer("has_priors", torch.tensor(False))
        self.register_buffer("mirror", torch.tensor(mirror), persistent=False)

    @torch.no_grad()
    def init_priors(self, points: Tensor) -> None:
        """From the histograms of (N, sources, 2) points."""
        assert self.spatial is not None
        self.spatial.init_from_keypoints(to_map(points, STRIDE))
        self.spatial.bias.fill_(math.log(_OTHER_BIAS)).diagonal().fill_(math.log(_OWN_BIAS))
        self.has_priors.fill_(True)

    def targets(self, points: Tensor) -> Tensor:
        return heatmap_targets(
            points, self.architecture.map_shape, stride=STRIDE, sigma=self.architecture.sigma
        )

    def detect(self, crops: Tensor) -> Tensor:
        """The detector's maps as inference uses them: logits, or under the paper's loss, the heat itself."""
        if not self.architecture.flip:
            return self.detector(crops).float()
        plain, mirrored = self.detector(torch.cat([crops, crops.flip(3)])).float().unflatten(0, (2, -1))
        return (plain + mirrored.flip(3).index_select(1, self.mirror)) / 2

    def heat(self, detected: Tensor) -> Tensor:
        """Non-negative maps that sum to about 1, from the detector's."""
        if self.architecture.loss == "softmax":
            return spatial_softmax(detected)
        return detected.float().relu() / (2 * math.pi * self.architecture.sigma**2)

    def refine(self, heat: Tensor, torso: Tensor | None = None) -> Tensor:
        """The spatial model's log-energies. A torso (N, 2) that is absent or NaN may be anywhere."""
        assert self.spatial is not None
        if self.architecture.torso:
            hint = torch.ones_like(heat[:, :1]) * 1e-9
            if torso is not None:
                hint = hint + self.targets(torso[:, None])
            heat = torch.cat([heat, hint / hint.sum((2, 3), keepdim=True)], 1)
        return self.spatial(heat)

    def peaks(self, maps: Tensor, log: bool = True) -> tuple[Tensor, Tensor]:
        """Points (N, J, 2) and scores (N, J): the part of each map's heat that lies close to its peak."""
        points, _ = decode_heatmaps(maps, stride=STRIDE, log=log)
        rows, columns = (torch.arange(side, device=maps.device) for side in self.architecture.map_shape)
        x, y = to_map(points, STRIDE)[..., None, None].unbind(2)
        close = (rows[:, None] - y).square() + (columns - x).square() <= (
            _SCORE_RADIUS * self.architecture.sigma
        ) ** 2
        heat = spatial_softmax(maps) if log else self.heat(maps)
        return points, (heat * close).sum((2, 3)).clamp(max=1)

    def detector_peaks(self, detected: Tensor) -> tuple[Tensor, Tensor]:
        return self.peaks(detected, log=self.architecture.loss == "softmax")

    def locate(self, crops: Tensor, torso: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Points (N, J, 2) and scores (N, J) from the whole network. A crop of one flat colour scores 0."""
        detected = self.detect(crops)
        if self.spatial is None:
            points, scores = self.detector_peaks(detected)
        else:
            points, scores = self.peaks(self.refine(self.heat(detected), torso))
        contrast = (crops.amax((2, 3)) - crops.amin((2, 3))).amax(1, keepdim=True)
        return points, scores * (contrast > _FLAT)

    forward = locate
