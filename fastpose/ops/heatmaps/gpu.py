"""Finds the maps' peaks on a GPU in one launch."""

from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.heatmaps import reference
from fastpose.runtime import self_check, triton

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_BLOCK, _WARPS = 2048, 8


@cache
def _kernel() -> Any:
    return import_module("fastpose.ops.heatmaps.gpu_kernel").peaks


def peaks(heatmaps: Tensor, log: bool) -> tuple[Tensor, Tensor]:
    """`reference.peaks` for contiguous maps."""
    count, height, width = heatmaps.shape
    dtype = torch.float64 if heatmaps.dtype == torch.float64 else torch.float32
    xy, values = heatmaps.new_empty((count, 2), dtype=dtype), heatmaps.new_empty(count, dtype=dtype)
    arguments = heatmaps, xy, values, height, width, int(log), _BLOCK
    triton.launch(_kernel(), (count,), heatmaps.device, *arguments, num_warps=_WARPS)
    return xy, values


def _compare(like: Tensor, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    maps = torch.rand(3, 47, 53, generator=generator, dtype=torch.float32, device="cpu").to(like.dtype)
    for log in (False, True):
        yield from zip(peaks(maps.to(like.device), log), reference.peaks(maps, log), strict=True)


def refusal(heatmaps: Tensor) -> str | None:
    count, height, width = heatmaps.shape
    if heatmaps.dtype not in _DTYPES:
        return f"the decoder has no kernel for {heatmaps.dtype}"
    if max(count, height * width) > 2**30:
        return "the decoder takes at most 2^30 maps of 2^30 pixels"
    return triton.refusal(heatmaps.device) or self_check.refusal(
        "heat-map decoding", (heatmaps.device, heatmaps.dtype), partial(_compare, heatmaps), 1e-4
    )
