"""Runs Triton kernels where their tensors are. Importing this module does not import Triton."""

import os
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

# Triton reads this when a kernel is defined, and then runs it with NumPy on CPU tensors.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@cache
def refusal(device: torch.device) -> str | None:
    """Why no Triton kernel can run on `device`."""
    if find_spec("triton") is None:
        return "Triton is not installed: install the Linux CUDA build of torch, which brings it"
    if INTERPRETED and device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"the Triton kernels need an NVIDIA GPU, not {device}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs a GPU of compute capability 8.0 or later"
    return None


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **constants: Any) -> None:
    """`kernel[grid](*args, **constants)` on `device` and its current stream. An empty grid does nothing."""
    if 0 in grid:
        return
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        kernel.run(*args, grid=grid, warmup=False, **constants)
    else:
        with torch.cuda.device(device):
            kernel.run(*args, grid=grid, warmup=False, **constants)
