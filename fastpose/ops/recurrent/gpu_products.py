"""The matrix products around a scan: ours in one launch while they are small, and cuBLAS's beyond that."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastpose.ops.recurrent.gpu_plan import Layer, Tuning, product_variants
from fastpose.ops.recurrent.scan import GATES, Weights
from fastpose.runtime import cublas
from fastpose.runtime.cuda import Card, ceil_div

_ABSENT = Weights(None, None)
# Our kernel does not split a sum between blocks.
_LONGEST_SUM = 2048


class ScanGradients(NamedTuple):
    """What the backward scan leaves, as csrc/cuda/recurrent/layer.h describes it."""

    projected: Tensor
    recurrent: Tensor
    output: Tensor | None
    partial_sums: Tensor | None


class Products:
    def __init__(self, card: Card, layer: Layer, tuning: Tuning) -> None:
        self.layer, self.width = layer, GATES[layer.cell] * layer.hidden
        self._narrow, self._wide, self._gradients = map(card.kernel, product_variants(layer, card.limits))
        # Multiplications that should take our kernel no longer than a cuBLAS call takes the host.
        budget = 2**31 // layer.dtype.itemsize if layer.has_tensor_cores(card.limits) else 2**27
        self._budget, self._longest = {"own": (2**62, 2**31), "cublas": (0, 0), "": (budget, _LONGEST_SUM)}[
            tuning.products
        ]
        self._fewest_wide_tiles = {32: 2**31, 64: 0, 0: card.limits.multiprocessors // 2}[tuning.side]

    def is_small(self, height: int, breadth: int, length: int) -> bool:
        return length <= self._longest and height * breadth * length <= self._budget

    def project(self, x: Tensor, weights: Sequence[Weights]) -> Tensor:
        """(rows, D * G * H), without the biases."""
        (rows, inputs), width, directions = x.shape, self.width, len(weights)
        projected = x.new_empty(rows, directions * width)
        if self.is_small(rows, width, inputs):
            kernel, tiles = self._wide, ceil_div(rows, 64) * ceil_div(width, 64)
            if tiles * directions < self._fewest_wide_tiles:
                kernel, tiles = self._narrow, ceil_div(rows, 32) * ceil_div(width, 32)
            kernel.launch(
                (tiles, directions, 1), rows, inputs, width, x, weights[0].ih, weights[-1].ih, projected
            )
        else:
            for out, ih in zip(projected.split(width, 1), self._input_weights(weights), strict=True):
                cublas.bind(out, x, ih.t(), self.layer.tf32)()
        return projected

    def _input_weights(self, weights: Sequence[Weights]) -> list[Tensor]:
        return [own.ih.to(self.layer.dtype) for own in weights if own.ih is not None]

    def differentiate(
        self,
        x: Tensor,
        weights: Sequence[Weights],
        saved: Tensor,
        scanned: ScanGradients,
        dx: Tensor | None,
        dweights: Sequence[Weights],
    ) -> None:
        """Fill `dx` if given, and `dweights` unless it is empty."""
        (rows, inputs), width, directions = x.shape, self.width, len(weights)
        hidden, outputs, tf32 = self.layer.hidden, self.layer.outputs, self.layer.tf32
        saved_width = saved.shape[1] // directions
        blocks, own_dx = 0, None
        if dx is not None and self.is_small(rows, inputs, width):
            blocks, own_dx = ceil_div(rows, 64) * ceil_div(inputs, 64), dx
        elif dx is not None:
            parts = zip(scanned.projected.split(width, 1), self._input_weights(weights), strict=True)
            for direction, (dprojected, ih) in enumerate(parts):
                cublas.bind(dx, dprojected, ih, tf32, accumulate=direction > 0)()

        first, last = (dweights[0], dweights[-1]) if dweights else (_ABSENT, _ABSENT)
        # For each matrix: the gradient of its product, and where in a row of x or `saved` it was applied.
        for name, gradient, height, start, breadth in (
            ("ih", scanned.projected, width, None, inputs),
            ("hh", scanned.recurrent, width, saved_width - outputs, outputs),
            ("hr", scanned.output, outputs, saved_width - outputs - hidden, hidden),
        ):
            if gradient is None or getattr(first, name) is None:
                continue
            if self.is_small(height, breadth, rows):
                blocks += directions * ceil_div(height, 64) * ceil_div(breadth, 64)
                continue
            for direction, part in enumerate(gradient.split(height, 1)):
                applied = x if start is None else saved.narrow(1, direction * saved_width + start, breadth)
                cublas.bind(getattr(dweights[direction], name), part.t(), applied, tf32)()
            first = first._replace(**{name: None})

        sums = scanned.partial_sums
        partial_rows, _, partial_width = (0, 0, 0) if sums is None else sums.shape
        blocks += ceil_div(directions * partial_width, 32)
        if blocks:
            sizes = rows, inputs, hidden, outputs, width, directions, saved_width
            factors = x, saved, *scanned[:3], weights[0].ih, weights[-1].ih, sums, partial_rows, partial_width
            self._gradients.launch((blocks, 1, 1), *sizes, *factors, own_dx, *first, *last)
