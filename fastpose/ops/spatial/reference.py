"""The spatial model in plain torch: the specification that the kernels are tested against."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastpose.ops.spatial.plan import Plan, smooth_length

# Maps (N, S, H, W) and cropped priors (J, S, h, w) -> messages (N, some joints, S, H, W), in order of joints.
Convolution = Callable[[Plan, Tensor, Tensor], Iterator[Tensor]]

# Past this, log1p(exp(z)) is z in float64.
_LINEAR = 40


def by_fft(plan: Plan, maps: Tensor, priors: Tensor) -> Iterator[Tensor]:
    lengths = smooth_length(plan.rows.length), smooth_length(plan.columns.length)
    spectra = torch.fft.rfft2(maps[:, None], lengths)
    for prior in priors:
        messages = torch.fft.irfft2(spectra * torch.fft.rfft2(prior, lengths), lengths)
        yield messages[..., plan.rows.kept, plan.columns.kept]


def log_energies(
    plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor, convolve: Convolution = by_fft
) -> Tensor:
    """out[n, a] = sum over v of log(softplus(weight[a, v]) * max(heatmaps[n, v], eps) + softplus(bias[a, v])).

    It works in float64, since the log magnifies a float32 transform's round-off past all use.
    """
    maps = heatmaps.double().clamp(min=plan.eps)
    priors = softplus(weight[..., plan.rows.used, plan.columns.used].double(), plan.beta, _LINEAR)
    background = softplus(bias.double(), plan.beta, _LINEAR).clamp(min=torch.finfo(torch.float64).tiny)
    energies, done = [], 0
    for messages in convolve(plan, maps, priors):
        joints = slice(done, done := done + messages.shape[1])
        # Round-off can take a message below zero. Lifting it back leaves its gradient as it was.
        messages = messages - messages.detach().clamp(max=0)
        energies.append((messages + background[joints, :, None, None]).log().sum(2))
    return torch.cat(energies, 1).to(heatmaps.dtype)
