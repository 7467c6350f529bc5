"""Launches the kernels of csrc/cpu/standardise on (N, C, H, W) maps."""

import torch
from torch import Tensor

from fastpose.runtime import cpu


def _sizes(maps: Tensor, statistics: Tensor, eps: float) -> tuple[float, ...]:
    channels = maps.shape[1]
    mean, variance = map(cpu.address, statistics)
    return mean, variance, eps, maps.numel() // channels, channels, torch.get_num_threads()


def _dense(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


def forward(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The standardised maps, and (2, C) the channels' means and biased variances."""
    input, out = _dense(input), cpu.empty_maps(input.shape, input.dtype)
    statistics = input.new_empty(2, input.shape[1], dtype=torch.float32)
    cpu.launch(
        cpu.kernels().standardise_forward,
        *map(cpu.activations, (input, out)),
        *_sizes(input, statistics, eps),
    )
    return out, statistics


def backward(input: Tensor, statistics: Tensor, dout: Tensor, eps: float) -> Tensor:
    maps = _dense(input), _dense(dout), cpu.empty_maps(input.shape, input.dtype)
    statistics = statistics.contiguous()
    cpu.kernels().standardise_backward(*map(cpu.activations, maps), *_sizes(input, statistics, eps))
    return maps[2]
