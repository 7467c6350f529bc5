"""The relation between image pixels and heat-map pixels.

Whole coordinates are pixel centres, and a map pixel lies at the centre of the `stride` image pixels that it
covers. Mirroring an image therefore mirrors its maps exactly.
"""

import math

from torch import Tensor


def check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")


def check_maps(name: str, maps: Tensor) -> None:
    if not isinstance(maps, Tensor) or not maps.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {getattr(maps, 'dtype', type(maps))}")
    if maps.dim() < 2 or maps.shape[-1] == 0 or maps.shape[-2] == 0:
        raise ValueError(
            f"{name} must be (..., height, width) with at least one pixel, got {tuple(maps.shape)}"
        )


def to_map(xy: Tensor, stride: float) -> Tensor:
    return (xy - (stride - 1) / 2) / stride


def to_image(xy: Tensor, stride: float) -> Tensor:
    return xy * stride + (stride - 1) / 2
