"""The definition as a direct sum that shares no code with the package, and inputs to put through it."""

import math

import torch
from torch.nn.functional import conv2d, pad, softplus

from fastpose.functional import heatmap_targets


def by_definition(heatmaps, weight, bias, beta=1.0, eps=1e-6):
    joints, sources, kh, kw = weight.shape
    maps = pad(heatmaps.clamp(min=eps), ((kw - 1) // 2, kw // 2, (kh - 1) // 2, kh // 2))
    priors = softplus(weight, beta, 40).flip(2, 3).transpose(0, 1).reshape(-1, 1, kh, kw)
    messages = conv2d(maps, priors, groups=sources).unflatten(1, (sources, joints))
    return (messages + softplus(bias, beta, 40).T[..., None, None]).log().sum(1)


def results(function, inputs, dtype=None, **options):
    """The output, then each input's gradient for a fixed random cotangent."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out = function(*leaves, **options)
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, cotangent)]


def assert_within_promise(ours, exact):
    """Log-energies within 1e-2, and gradients within 1e-2 of their largest entry."""
    assert (ours[0] - exact[0]).abs().max() <= 1e-2
    for name, gradient, expected in zip(("heatmaps", "weight", "bias"), ours[1:], exact[1:], strict=True):
        assert (gradient - expected).abs().max() <= 1e-2 * expected.abs().max(), name


def random_inputs(batch, joints, sources, size, kernel, dtype=torch.float32):
    """Benign values, with some pixels below the clamp."""
    return [
        torch.rand(batch, sources, *size, dtype=dtype) - 0.05,
        torch.randn(joints, sources, *kernel, dtype=dtype) * 2 - 1,
        torch.randn(joints, sources, dtype=dtype),
    ]


def sharp_inputs(batch, joints, size, kernel, peak, bias, sigma=1.5):
    """Gaussian maps and Gaussian priors, whose messages span many orders of magnitude."""
    maps = peak * heatmap_targets(
        torch.rand(batch, joints, 2) * (torch.tensor(size[::-1]) - 1), size, sigma=sigma
    )
    centres = (0.25 + 0.5 * torch.rand(joints, joints, 2)) * (torch.tensor(kernel[::-1]) - 1)
    priors = heatmap_targets(centres.double(), kernel, sigma=sigma)
    priors = (priors / priors.sum((2, 3), keepdim=True)).clamp(min=1e-12)
    return [maps, priors.expm1().log().float(), torch.full((joints, joints), math.log(math.expm1(bias)))]
