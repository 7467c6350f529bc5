"""The spatial model of Tompson et al. (2014) as a layer."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fastpose.nn.frozen import Freezable
from fastpose.ops.heatmaps.targets import labelled, spatial_softmax
from fastpose.ops.spatial import function
from fastpose.ops.spatial.checks import check_constants, prepare
from fastpose.ops.spatial.interface import pass_messages
from fastpose.ops.spatial.plan import make_plan
from fastpose.ops.spatial.priors import displacement_histograms, inverse_softplus

# After softplus. Beside the bias, the flat prior is too faint to move a peak, yet Adam can raise it.
_FRESH_BIAS, _FRESH_FLAT_PRIOR = 1e-3, 1e-7

torch.fx.wrap("pass_messages")


def _count(name: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


class SpatialModel(Freezable):
    """One round of message passing: non-negative maps (N, sources, H, W) -> log-energies (N, joints, H, W).

    `weight[a, v]` at an offset from its centre scores joint `a` lying at that offset from source `v`. The
    first `joints` sources are the joints themselves. See `functional.spatial_messages` for the equation.
    """

    def __init__(
        self,
        joints: int,
        kernel_size: int | Sequence[int],
        *,
        sources: int | None = None,
        beta: float = 1.0,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.joints = _count("joints", joints)
        self.sources = self.joints if sources is None else _count("sources", sources)
        if self.sources < self.joints:
            raise ValueError(f"sources includes the {joints} joints, so it cannot be {sources}")
        sizes = kernel_size if isinstance(kernel_size, Sequence) else (kernel_size, kernel_size)
        if len(sizes) != 2:
            raise ValueError(f"kernel_size must be one size or (height, width), got {kernel_size!r}")
        self.kernel_size = _count("kernel_size", sizes[0]), _count("kernel_size", sizes[1])
        check_constants(beta, eps)
        self.beta, self.eps = float(beta), float(eps)
        pairs = self.joints, self.sources
        self.weight = nn.Parameter(torch.empty(*pairs, *self.kernel_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(pairs, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Let each joint hear only its own map, so that every peak stays where it is."""
        values = torch.tensor([1, _FRESH_FLAT_PRIOR, _FRESH_BIAS], dtype=torch.float64, device="cpu")
        spike, flat, bias = inverse_softplus(values, self.beta).tolist()
        kh, kw = self.kernel_size
        self.weight.fill_(flat)[:, :, kh // 2, kw // 2].diagonal().fill_(spike)
        self.bias.fill_(bias)

    @torch.no_grad()
    def init_from_keypoints(
        self, xy: Tensor | ArrayLike, visible: Tensor | ArrayLike | None = None, *, sigma: float = 1.0
    ) -> Self:
        """Set the priors to the histograms of displacements in `xy` (N, sources, 2): x, y in heat-map pixels.

        Points that are not finite, or where `visible` (N, sources) is zero, do not count. `sigma` is the
        width in pixels of the Gaussian that smooths the histograms. The biases stay as they are.
        """
        if not isinstance(self.weight, nn.Parameter):
            raise RuntimeError("call init_from_keypoints before pruning, parametrizing or freezing the layer")
        if not 0 <= sigma < math.inf:
            raise ValueError(f"sigma must be zero or more, and finite, got {sigma}")
        with torch.device("cpu"):
            points = torch.as_tensor(xy, dtype=torch.float64, device="cpu")
            if points.shape[1:] != (self.sources, 2):
                raise ValueError(f"xy must be (poses, {self.sources}, 2), got {tuple(points.shape)}")
            known = labelled(points, visible)
            if not known.any():
                raise ValueError("xy holds no point that is finite and visible")
            priors = displacement_histograms(points, known, self.joints, self.kernel_size, sigma)
        self.weight.copy_(inverse_softplus(priors, self.beta))
        return self

    def forward(self, heatmaps: Tensor) -> Tensor:
        weight = self.weight
        kept = self._kept_for(weight)
        if self._replays is not None and self._may_replay(heatmaps):
            replayed = self._replays.call(self, self.forward, heatmaps)
            if replayed is not None:
                return replayed
        return pass_messages(heatmaps, weight, self.bias, self.beta, self.eps, kept)

    def probabilities(self, heatmaps: Tensor) -> Tensor:
        """The energies normalised to sum to 1 over each map."""
        return spatial_softmax(self(heatmaps))

    def energies(self, heatmaps: Tensor) -> Tensor:
        """The paper's output, the exponential of ours. It is float64, as 14 joints exceed float32's range."""
        return self(heatmaps).double().exp()

    def priors(self) -> Tensor:
        """The convolution kernels, (joints, sources, kh, kw)."""
        return nn.functional.softplus(self.weight, self.beta)

    def _explain(self, input: Tensor) -> str:
        inputs = prepare(input, self.weight, self.bias, self.beta, self.eps)
        return function.describe(make_plan(input, self.weight, self.beta, self.eps), *inputs)

    def extra_repr(self) -> str:
        options = (f"{name}={getattr(self, name)}" for name in ("kernel_size", "sources", "beta", "eps"))
        return ", ".join([str(self.joints), *options])
