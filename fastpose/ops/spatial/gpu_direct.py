"""Launches the kernels that sum small priors directly (csrc/cuda/spatial/direct.h)."""

from functools import cached_property

import torch
from torch import Tensor

from fastpose.ops.spatial.gpu_plan import Direct, Sizes, direct_variants
from fastpose.ops.spatial.plan import LEAST_BIAS, Gradients, Plan, Saved
from fastpose.runtime.cuda import Card, Kernel, ceil_div


class Launcher:
    """One shape on one card."""

    trusted = False  # once its kernels have matched the reference

    def __init__(self, card: Card, plan: Plan, sizes: Sizes, direct: Direct) -> None:
        self.card, self.plan, self.sizes, self.direct = card, plan, sizes, direct
        self.variants = direct_variants(plan.rows, plan.columns, direct)
        samples, _, sources = sizes
        self._strip_blocks = ceil_div(samples * direct.strips, direct.threads)
        # The backward pass keeps partial sums per block, so it has no more blocks than run at once.
        slices = min(self._strip_blocks, max(1, direct.blocks * card.limits.multiprocessors // sources))
        self._slices = ceil_div(self._strip_blocks, ceil_div(self._strip_blocks, slices))
        self._numbers = *sizes, self._slices, plan.beta, plan.eps, LEAST_BIAS

    @cached_property
    def kernels(self) -> list[Kernel]:
        return self.card.kernels(self.variants)

    def describe(self) -> str:
        return f"CUDA direct sums, as the kernel is only {self.plan.rows.taps} x {self.plan.columns.taps}"

    def spectra(self, weight: Tensor) -> Tensor:
        return weight.new_empty(0)

    def forward(
        self, heatmaps: Tensor, weight: Tensor, bias: Tensor, spectra: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        samples, joints, _ = self.sizes
        out = heatmaps.new_empty((samples, joints, self.plan.rows.size, self.plan.columns.size))
        redone = heatmaps.new_empty((samples, joints), dtype=torch.uint8)
        grid = self._strip_blocks * ceil_div(joints, self.direct.joints), 1, 1
        self.kernels[0].launch(grid, heatmaps, weight, bias, *self._numbers, out=out, redone=redone)
        return out, redone

    def backward(self, saved: Saved, dout: Tensor, gradients: Gradients) -> None:
        heatmaps, weight, bias, _ = saved
        (samples, joints, sources), direct = self.sizes, self.direct
        gathered = gradients.heatmaps is not None
        patches = heatmaps.new_empty(samples * sources * direct.strips * direct.patch) if gathered else None
        partials = heatmaps.new_empty(sources * self._slices * direct.threads // 32 * joints * direct.slots)
        arguments = heatmaps, weight, bias, *self._numbers, dout, *gradients, patches, partials
        self.kernels[1].launch((sources * self._slices, 1, 1), *arguments)
        blocks = joints * sources + gathered * ceil_div(heatmaps.numel(), direct.threads)
        self.kernels[2].launch((blocks, 1, 1), *arguments)
