"""The spatial model in plain torch: the specification that the kernels are tested against."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastpose.ops.spatial.plan import LEAST_BIAS, Axis, Plan, smooth_length

# Maps (N, S, H, W) and cropped priors (J, S, h, w) -> each joint's messages (N, S, H, W).
Convolution = Callable[[Plan, Tensor, Tensor], Iterator[Tensor]]

_TAU_HEAD = 6.2831854820251465  # the nearest float32


def softplus(z: Tensor, beta: float) -> Tensor:
    """Spelt out, because ONNX Runtime has no Softplus for float64. Past 40 it is z to the last bit."""
    return torch.where(z * beta > 40, z, (z * beta).clamp(max=40).exp().log1p() / beta)


def by_fft(plan: Plan, maps: Tensor, priors: Tensor) -> Iterator[Tensor]:
    lengths = smooth_length(plan.rows.length), smooth_length(plan.columns.length)
    spectra = torch.fft.rfft2(maps, lengths)
    for prior in priors:
        messages = torch.fft.irfft2(spectra * torch.fft.rfft2(prior, lengths), lengths)
        yield messages[..., plan.rows.kept, plan.columns.kept]


def _waves(axis: Axis, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines (position, frequency) of a Fourier transform along `axis`."""
    positions = torch.arange(axis.length, dtype=frequencies.dtype, device=frequencies.device)
    turns = positions[:, None] * frequencies / axis.length
    # 2 pi in two parts, since the ONNX exporter rounds Python numbers to float32.
    angles = turns * _TAU_HEAD + turns * (math.tau - _TAU_HEAD)
    return angles.cos(), angles.sin()


def by_matrices(plan: Plan, maps: Tensor, priors: Tensor) -> Iterator[Tensor]:
    """`by_fft` with its transforms as real matrix products, which every exporter and compiler knows."""
    rows, columns = plan.rows, plan.columns
    ky = torch.arange(rows.length, dtype=maps.dtype, device=maps.device)
    kx = torch.arange(columns.length // 2 + 1, dtype=maps.dtype, device=maps.device)
    (cos_y, sin_y), (cos_x, sin_x) = _waves(rows, ky), _waves(columns, kx)

    def transform(planes: Tensor) -> tuple[Tensor, Tensor]:
        height, width = planes.shape[-2:]
        re, im = planes @ cos_x[:width], planes @ sin_x[:width]
        cos, sin = cos_y[:height].T, sin_y[:height].T
        return cos @ re - sin @ im, sin @ re + cos @ im

    # All but the first and the Nyquist column stand for their mirror images too.
    scale = (1 + ((kx > 0) & (2 * kx < columns.length)).to(kx.dtype)) / (rows.length * columns.length)
    back_cos, back_sin = (cos_x[columns.kept] * scale).T, (sin_x[columns.kept] * scale).T
    cos, sin = cos_y[rows.kept], sin_y[rows.kept]
    map_re, map_im = transform(maps)
    for prior_re, prior_im in zip(*transform(priors), strict=True):
        re, im = map_re * prior_re - map_im * prior_im, map_re * prior_im + map_im * prior_re
        yield (cos @ re + sin @ im) @ back_cos + (cos @ im - sin @ re) @ back_sin


def log_energies(
    plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor, convolve: Convolution = by_fft
) -> Tensor:
    """out[n, a] = sum_v log(softplus(weight[a, v]) * max(heatmaps[n, v], eps) + softplus(bias[a, v])).

    It works in float64, since the log magnifies a float32 transform's round-off past all use.
    """
    if heatmaps.device.type == "mps":  # which has no float64
        return log_energies(plan, heatmaps.cpu(), weight.cpu(), bias.cpu(), convolve).to(heatmaps.device)
    # Not `clamp`, whose gradient at the bound itself differs between torch's releases.
    maps = heatmaps.double()
    maps = torch.where(maps < plan.eps, plan.eps, maps)
    priors = softplus(weight[..., plan.rows.used, plan.columns.used].double(), plan.beta)
    backgrounds = softplus(bias.double(), plan.beta).clamp(min=LEAST_BIAS)
    energies = []
    for messages, background in zip(convolve(plan, maps, priors), backgrounds, strict=True):
        # Round-off can take a message below zero. Lifting it back leaves its gradient as it was.
        messages = messages - messages.detach().clamp(max=0)
        energies.append((messages + background[:, None, None]).log().sum(1))
    return torch.stack(energies, 1).to(heatmaps.dtype)
