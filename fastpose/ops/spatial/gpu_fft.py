"""Launches the transform kernels (csrc/cuda/spatial/forward.h and backward.h)."""

from functools import cached_property

import torch
from torch import Tensor

from fastpose.ops.spatial import gpu_contraction, gpu_plan
from fastpose.ops.spatial.gpu_plan import Sizes, Transform, Tuning
from fastpose.ops.spatial.plan import (
    LEAST_BIAS,
    LEAST_SHARE,
    NORM_FACTOR,
    PEAK_FACTOR,
    TOLERANCE,
    UNIT_ROUNDOFF,
    Gradients,
    Plan,
    Saved,
)
from fastpose.runtime.cuda import Card, Kernel
from fastpose.runtime.nvrtc import Variant

_EXACT_ERROR = NORM_FACTOR * 2.0**-53 / TOLERANCE
_BOUNDS = NORM_FACTOR * UNIT_ROUNDOFF, PEAK_FACTOR * UNIT_ROUNDOFF, TOLERANCE, LEAST_SHARE, _EXACT_ERROR


class Launcher:
    """One shape on one card, with all that can be worked out before the tensors come.

    Launches pass their arguments in order, which is quicker than by name. Float64 tensors have no
    `fast` transform, and are all flagged for the redo.
    """

    trusted = False  # once its kernels have matched the reference

    def __init__(
        self,
        card: Card,
        plan: Plan,
        sizes: Sizes,
        fast: Transform | None,
        exact: Transform,
        tuning: Tuning,
    ) -> None:
        self.card, self.plan, self.sizes, self.tuning = card, plan, sizes, tuning
        self.fast, self.exact = fast, exact
        self.constants = plan.beta, plan.eps, LEAST_BIAS
        self.out_shape = *sizes[:2], plan.rows.size, plan.columns.size
        self.variants: tuple[Variant, ...] = gpu_plan.transform_variants(plan.rows, plan.columns, fast, exact)
        self._forward, self._frozen = (
            gpu_plan.plan_forward(plan, sizes, frozen, fast, exact, card.limits, tuning)
            for frozen in (False, True)
        )
        self._backward = gpu_plan.plan_backward(sizes, fast, exact, card.limits, tuning)

    @cached_property
    def kernels(self) -> dict[str, Kernel]:
        names = (variant.function.removeprefix("spatial::") for variant in self.variants)
        return dict(zip(names, self.card.kernels(self.variants), strict=True))

    def describe(self) -> str:
        transform = self.fast or self.exact
        where = "in shared memory" if transform.resident else "in tiles, as it exceeds shared memory"
        precision = "float32, redone in float64 where round-off requires" if self.fast else "float64"
        return f"CUDA fused FFT of {transform.height} x {2 * transform.width} {where}; {precision}"

    def spectra(self, weight: Tensor) -> Tensor:
        if self.fast is None:
            return weight.new_empty(0)
        pairs = self.sizes[1] * self.sizes[2]
        blocks, scratch = self.fast.grid(pairs, self.card.limits), pairs * self.fast.record_bytes
        workspace = weight.new_empty((scratch + blocks * self.fast.scratch_bytes(0)) // 4)
        self.kernels["spectra"].launch(
            (blocks, 1, 1), None, weight, workspace, scratch, 0, pairs, 0, 0, *self.constants
        )
        return workspace if self.fast.resident else workspace[: scratch // 4].clone()

    def forward(
        self, heatmaps: Tensor, weight: Tensor, bias: Tensor, spectra: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        kernels, constants, (samples, joints, sources) = self.kernels, self.constants, self.sizes
        run = self._forward if spectra is None else self._frozen
        workspace = heatmaps.new_empty(run.elements)
        if self.fast:
            if spectra is not None:
                self._check_spectra(spectra, heatmaps)
            counts = run.priors, samples * sources, samples * joints
            kernels["spectra"].launch(
                run.spectra_grid, heatmaps, weight, workspace, run.scratch, run.arrivals, *counts, *constants
            )
        # These are allocated while the first kernel runs.
        out = heatmaps.new_empty(self.out_shape)
        redone = heatmaps.new_empty((samples, joints), dtype=torch.uint8)
        tensors = heatmaps, weight, bias, workspace if spectra is None else spectra, out, redone, workspace
        offsets = run.arrivals, run.map_spectra, run.partials
        numbers = *offsets, samples, joints, sources, run.groups, *constants, *_BOUNDS
        if self.fast:
            kernels["messages"].launch(run.messages_grid, *tensors, run.scratch, *numbers)
        else:
            redone.fill_(1)
            workspace[run.arrivals // 8 :].zero_()
        kernels["redo_messages"].launch(run.redo_grid, *tensors, 0, *numbers)
        return out, redone

    def _check_spectra(self, spectra: Tensor, heatmaps: Tensor) -> None:
        assert self.fast
        size = self.sizes[1] * self.sizes[2] * 2 * self.fast.record
        if (spectra.shape, spectra.dtype, spectra.device) != ((size,), heatmaps.dtype, heatmaps.device):
            raise ValueError("spectra were made for another shape, dtype or device: freeze the layer again")

    def backward(self, saved: Saved, dout: Tensor, gradients: Gradients) -> None:
        kernels, constants, run, sizes = self.kernels, self.constants, self._backward, self.sizes
        (heatmaps, weight, bias, redone), (samples, joints, sources) = saved, sizes
        workspace = heatmaps.new_empty(run.elements)
        tensors = heatmaps, weight, bias, dout, *gradients, redone, workspace
        if self.fast:
            counts = joints * sources, samples * sources, 0
            kernels["spectra"].launch(
                run.grid, heatmaps, weight, workspace, run.scratch, 0, *counts, *constants
            )
            offsets = run.scratch, run.map_spectra, run.adjoint_spectra
            contract = gpu_contraction.choose(heatmaps.device, self.tuning)
            for grid, piece in run.pieces:
                kernels["adjoints"].launch(
                    grid, bias, dout, redone, workspace, *offsets, joints, sources, *piece, *constants
                )
                contract(workspace, self.fast.record, sizes, piece, self.tuning)
            kernels["gradients"].launch(
                run.grid, *tensors, run.scratch, run.gradient_spectra, *sizes, *constants
            )
        else:
            for gradient in gradients:
                if gradient is not None:
                    gradient.zero_()
        kernels["redo_gradients"].launch(run.redo_grid, *tensors, 0, 0, *sizes, *constants, _EXACT_ERROR)
