"""The public face of the spatial model's kernels."""

from typing import Any

import torch
from torch import Tensor

from fastpose.ops.spatial import function, traced
from fastpose.ops.spatial.checks import prepare


def spatial_messages(
    heatmaps: Tensor, weight: Tensor, bias: Tensor, *, beta: float = 1.0, eps: float = 1e-6
) -> Tensor:
    """Log-energies (N, J, H, W) from non-negative maps (N, S, H, W), weight (J, S, kh, kw) and bias (J, S).

        out[n, a] = sum_v log(softplus(weight[a, v]) * max(heatmaps[n, v], eps) + softplus(bias[a, v]))

    `*` is a true convolution about (kh // 2, kw // 2) with zeros outside the map. `beta` is the
    softplus's. The result is float64 for float64 arguments and otherwise float32, also under autocast.
    """
    return pass_messages(heatmaps, weight, bias, beta, eps, None)


def pass_messages(
    heatmaps: Tensor, weight: Tensor, bias: Tensor, beta: float, eps: float, kept: dict[object, Any] | None
) -> Tensor:
    """`kept` is where a frozen layer keeps its spectra."""
    inputs = prepare(heatmaps, weight, bias, beta, eps)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return traced.record(*inputs, beta, eps)
    return function.run(*inputs, beta, eps, kept)
