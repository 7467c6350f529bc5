"""The checks that stand between a caller's arguments and the kernels' pointers."""

import math

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_constants(beta: float, eps: float) -> None:
    if isinstance(beta, Tensor) or isinstance(eps, Tensor):
        raise TypeError("beta and eps must be numbers, not tensors: they get no gradient")
    if not 0 < beta < math.inf:
        raise ValueError(f"beta must be positive and finite, got {beta}")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be zero or more, and finite, got {eps}")


def _check_tensors(heatmaps: Tensor, weight: Tensor, bias: Tensor) -> None:
    for name, tensor in (("heatmaps", heatmaps), ("weight", weight), ("bias", bias)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, got {tensor.dtype}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if (tensor.dtype == torch.float64) != (heatmaps.dtype == torch.float64):
            raise TypeError(f"heatmaps is {heatmaps.dtype} but {name} is {tensor.dtype}: convert one of them")
        if tensor.device != heatmaps.device:
            raise ValueError(f"heatmaps is on {heatmaps.device} but {name} is on {tensor.device}")

    maps, priors = heatmaps.shape, weight.shape
    if len(priors) != 4 or 0 in priors:
        raise ValueError(f"weight must be (joints, sources, kh, kw), none of them 0, got {tuple(priors)}")
    if bias.shape != priors[:2]:
        raise ValueError(f"bias must be (joints, sources) = {tuple(priors[:2])}, got {tuple(bias.shape)}")
    if len(maps) != 4 or maps[1] != priors[1]:
        raise ValueError(
            f"heatmaps must be (batch, {priors[1]}, height, width), one map per source, got {tuple(maps)}"
        )
    if maps[2] == 0 or maps[3] == 0:
        raise ValueError(f"heatmaps must have at least one pixel, got {tuple(maps)}")


def _dense(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype.itemsize > 2 else tensor.float()).contiguous()


def prepare(
    heatmaps: Tensor, weight: Tensor, bias: Tensor, beta: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Check the arguments, and make the tensors contiguous and all float32 or all float64."""
    check_constants(beta, eps)
    _check_tensors(heatmaps, weight, bias)
    return _dense(heatmaps), _dense(weight), _dense(bias)
