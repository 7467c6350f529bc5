"""Tompson's part detector: images (N, 3, H, W) in [0, 1] to heat-map logits (N, joints, H / 4, W / 4)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastpose.nn import ConvReluPool

STRIDE = 4
_CONTRAST_SIGMA = 2.0  # pixels; the Gaussian of a 9 x 9 window
_LEAST_CONTRAST = 0.02  # keeps the noise of a blank picture from being amplified


def blur_matrix(size: int, sigma: float, like: Tensor) -> Tensor:
    """Rows sum to 1, so the edges do not darken. Two such products are several times faster than a convolution."""
    at = torch.arange(size, device=like.device, dtype=like.dtype)
    distance = (at[:, None] - at).abs() / sigma
    weights = torch.exp(-0.5 * distance.clamp(max=2).square()) * (distance <= 2)
    return weights / weights.sum(1, keepdim=True)


def normalise_contrast(images: Tensor) -> Tensor:
    """Local contrast normalisation (Jarrett et al. 2009). Mean and deviation span the channels, so hue remains."""
    with torch.autocast(images.device.type, enabled=False):
        down, across = (blur_matrix(size, _CONTRAST_SIGMA, images) for size in images.shape[2:])
        centred = images - down @ images.mean(1, keepdim=True) @ across.T
        deviation = (down @ centred.square().mean(1, keepdim=True) @ across.T).sqrt()
        return centred / deviation.maximum(deviation.mean((2, 3), keepdim=True)).clamp(min=_LEAST_CONTRAST)


def convolution(inputs: int, outputs: int, size: int = 3, dilation: int = 1) -> nn.Sequential:
    """With batch normalisation and ReLU; the maps keep their size."""
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2 * dilation, dilation=dilation, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def published_bank() -> nn.Sequential:
    return nn.Sequential(
        ConvReluPool(3, 128, 5, padding=2),
        ConvReluPool(128, 128, 5, padding=2),
        nn.Conv2d(128, 128, 5, padding=2),
        nn.ReLU(inplace=True),
        nn.Conv2d(128, 512, 9, padding=4),
    )


def narrow_bank(
    channels: int, widths: tuple[int, int, int], dilations: Sequence[int], outputs: int
) -> nn.Sequential:
    """Two pooled stages, then one residual 3 x 3 layer per dilation in place of the paper's 9 x 9."""
    first, second, third = widths
    return nn.Sequential(
        ConvReluPool(channels, first, 5, padding=2),
        nn.BatchNorm2d(first),
        ConvReluPool(first, second, 3, padding=1),
        nn.BatchNorm2d(second),
        convolution(second, third) if second != third else nn.Identity(),
        *(Residual(*convolution(third, third, 3, dilation)) for dilation in dilations),
        nn.Conv2d(third, outputs, 1) if third != outputs else nn.Identity(),
    )


class TwoBanks(nn.Module):
    """One bank sees the image and one sees it at half size. Their features are added at the first one's stride."""

    def __init__(self, full: nn.Module, half: nn.Module, head: nn.Module):
        super().__init__()
        self.full_bank, self.half_bank, self.head = full, half, head

    def forward(self, images: Tensor) -> Tensor:
        fine = self.full_bank(normalise_contrast(images))
        coarse = self.half_bank(normalise_contrast(F.avg_pool2d(images, 2)))
        return self.head(fine + F.interpolate(coarse, scale_factor=2.0))


def published_detector(joints: int) -> TwoBanks:
    head = nn.Sequential(nn.ReLU(), nn.Conv2d(512, 512, 1), nn.ReLU(inplace=True), nn.Conv2d(512, joints, 1))
    return TwoBanks(published_bank(), published_bank(), head)


def narrow_detector(joints: int) -> TwoBanks:
    """Most of its depth is in the half bank, where a layer costs a quarter as much."""
    full = narrow_bank(3, (16, 48, 48), (1, 2), 48)
    half = narrow_bank(3, (32, 64, 96), (1, 2, 1, 3, 1, 2), 48)
    head = nn.Sequential(
        nn.BatchNorm2d(48), nn.ReLU(inplace=True), convolution(48, 48), nn.Conv2d(48, joints, 1)
    )
    return TwoBanks(full, half, head)
