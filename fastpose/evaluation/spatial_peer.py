"""The spatial model in stock torch, done as well as we know how. It has no cure for float32's round-off."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fastpose.nn import SpatialModel
from fastpose.ops.spatial.plan import Plan, make_plan, smooth_length

# Bytes of spectra in a piece; None does the whole batch at once. The fastest of these is the peer.
PIECES = {"whole": None, "pieces-1M": 1 << 20, "pieces-8M": 8 << 20}


class StockModel(nn.Module):
    """Shares the parameters of a SpatialModel."""

    def __init__(self, layer: SpatialModel) -> None:
        super().__init__()
        self.weight, self.bias, self.beta, self.eps = layer.weight, layer.bias, layer.beta, layer.eps

    def cropped(self, plan: Plan) -> Tensor:
        return self.weight[..., plan.rows.used, plan.columns.used]


class FFTModel(StockModel):
    """torch.fft with the kernel cropped, at the shortest exact length that is fast, whole or in pieces.

    With `cached`, the priors' spectra are computed on the first call only, as in a frozen layer.
    """

    def __init__(self, layer: SpatialModel, piece_bytes: int | None = None, cached: bool = False) -> None:
        super().__init__(layer)
        self.piece_bytes, self.cached = piece_bytes, cached
        self.spectra: list[Tensor] = []

    def _prior_spectra(self, plan: Plan, lengths: list[int], joints: int) -> Iterator[Tensor]:
        for weight in self.cropped(plan).split(joints):
            yield torch.fft.rfft2(softplus(weight, self.beta), lengths)

    def forward(self, heatmaps: Tensor) -> Tensor:
        plan = make_plan(heatmaps, self.weight, self.beta, self.eps)
        lengths = [smooth_length(axis.length) for axis in (plan.rows, plan.columns)]
        maps = torch.fft.rfft2(heatmaps.clamp(min=self.eps), lengths)[:, None]
        joints, samples = len(self.weight), len(maps)
        if self.piece_bytes:
            fit = max(1, self.piece_bytes // maps[0].nbytes)
            joints, samples = max(1, fit // samples), fit
        if self.cached and not self.spectra:
            self.spectra = [spectra.detach() for spectra in self._prior_spectra(plan, lengths, joints)]
        priors = self.spectra or self._prior_spectra(plan, lengths, joints)
        biases = softplus(self.bias, self.beta)[..., None, None].split(joints)
        pieces = maps.split(samples)

        def energies(spectra: Tensor, bias: Tensor) -> Tensor:
            # One axis at a time, so that the second transform skips the rows that are not kept.
            rows = torch.fft.ifft(spectra, dim=-2)[..., plan.rows.kept, :]
            messages = torch.fft.irfft(rows, lengths[1])[..., plan.columns.kept]
            return (messages + bias).log().sum(2)

        return torch.cat(
            [
                torch.cat([energies(piece * prior, bias) for piece in pieces])
                for prior, bias in zip(priors, biases, strict=True)
            ],
            1,
        )


def workload(
    joints: int,
    size: tuple[int, int],
    batch: int,
    kernel_size: tuple[int, int] | None = None,
    precise: bool = False,
) -> tuple[SpatialModel, Tensor]:
    """A layer with histogram priors (by default twice the map's size) and bias 1e-3, and softmax maps for it.

    With `precise`, sharp maps and a bias of 1e-8 send every joint down the float64 path.
    """
    generator = torch.Generator().manual_seed(0)
    layer = SpatialModel(joints, kernel_size or (2 * size[0], 2 * size[1]))
    extent = torch.tensor(size[::-1])
    mean_pose = torch.rand(joints, 2, generator=generator) * extent / 2
    layer.init_from_keypoints(mean_pose + torch.randn(1000, joints, 2, generator=generator) * extent / 12)
    logits = torch.randn(batch, joints, size[0] * size[1], generator=generator)
    if precise:
        nn.init.constant_(layer.bias, -18.42)
        return layer, 100 * (30 * logits).softmax(-1).unflatten(-1, size)
    return layer, (3 * logits).softmax(-1).unflatten(-1, size)
