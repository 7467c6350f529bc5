"""The kernels of one kind of layer on one card, and a layer's two passes through them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.recurrent.gpu_plan import Layer, Tuning, plan_resident, product_variants, stepwise_variants
from fastpose.ops.recurrent.gpu_products import Products, ScanGradients
from fastpose.ops.recurrent.gpu_scans import ResidentScan, StepwiseScan
from fastpose.ops.recurrent.gpu_schedule import Schedule, schedule
from fastpose.ops.recurrent.scan import GATES, Scan, State, Weights, saved_width
from fastpose.runtime.cuda import Card


def _in_words(tensor: Tensor | None) -> Tensor | None:
    """The resident kernels prefetch 16-bit values in aligned pairs."""
    return tensor.clone() if tensor is not None and tensor.data_ptr() % 4 else tensor


class Program:
    """`forward` and `backward` are those of the `Kernels` protocol. Nothing is compiled until one is called."""

    def __init__(self, card: Card, layer: Layer, tuning: Tuning) -> None:
        self.card, self.layer, self.tuning = card, layer, tuning
        self.plan = None if tuning.scan == "stepwise" else plan_resident(layer, card.limits, tuning)
        self.general_variants = stepwise_variants(layer) + product_variants(layer, card.limits)
        self.resident_variants = (self.plan.forward.variant, self.plan.backward.variant) if self.plan else ()
        self._schedules: dict[tuple[int, int], Schedule] = {}
        self._saved_width = saved_width(layer.cell, layer.hidden, layer.outputs, layer.projects)
        self._width = GATES[layer.cell] * layer.hidden
        # As in csrc/cuda/recurrent/backward.h.
        self._separate_projections = layer.cell == "gru"
        self._partial_width = (
            self._width * (1 + self._separate_projections) + 3 * layer.hidden * layer.peepholes
        )
        # The resident kernels load a matrix as widely as its rows are aligned.
        size = layer.weight_dtype.itemsize
        self._hh_alignment, self._hr_alignment = (
            math.gcd(16, row * size) for row in (layer.outputs, layer.hidden)
        )

    def compile(self) -> None:
        self.card.kernels(self.resident_variants + self.general_variants)

    @cached_property
    def products(self) -> Products:
        return Products(self.card, self.layer, self.tuning)

    @cached_property
    def _resident(self) -> ResidentScan:
        assert self.plan
        return ResidentScan(self.card, self.plan)

    @cached_property
    def _stepwise(self) -> StepwiseScan:
        return StepwiseScan(self.card, self.layer)

    def schedule(self, scan: Scan) -> Schedule:
        key = scan.batch, scan.directions
        found = self._schedules.get(key)
        if found is None:
            found = self._schedules[key] = schedule(
                self.layer, self.plan, *key, self.card.limits, self.tuning
            )
        return found

    def _readable(self, own: Weights) -> Weights:
        """Copies the rare weights that autocast lets have a third dtype, or that lie unaligned in a flat buffer."""
        dtype = self.layer.weight_dtype
        if self.layer.dtype.itemsize == 2:
            for tensor in own:
                if tensor is not None and tensor.dtype is not dtype:
                    own = Weights._make(None if tensor is None else tensor.to(dtype) for tensor in own)
                    break
        if own.hh is not None and own.hh.data_ptr() % self._hh_alignment:
            own = own._replace(hh=own.hh.clone())
        if own.hr is not None and own.hr.data_ptr() % self._hr_alignment:
            own = own._replace(hr=own.hr.clone())
        return own

    def _state_dtype(self, states: State) -> torch.dtype:
        """The kernels take both initial states in the layer's dtype, or both in that of its sums."""
        dtype, (h, c) = self.layer.dtype, states
        return dtype if (h is None or h.dtype is dtype) and (c is None or c.dtype is dtype) else torch.float32

    def _arguments(
        self,
        scan: Scan,
        layer: int,
        weights: Sequence[Weights],
        saved: Tensor | None,
        initial: State,
        dtype: torch.dtype,
    ) -> tuple[Any, ...]:
        """`ScanArguments` up to the initial states."""
        return (
            *scan[1:6],
            layer * scan.directions,
            scan.lengths,
            scan.offsets,
            scan.reset,
            saved,
            *weights[0][1:],
            *weights[-1][1:],
            dtype is not self.layer.dtype,
            *initial,
        )

    def forward(
        self,
        scan: Scan,
        layer: int,
        x: Tensor,
        weights: Sequence[Weights],
        initial: State,
        final: State,
        cells: Tensor | None,
        train: bool,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        weights = [self._readable(own) for own in weights]
        # The projection goes first, so that the card works while the rest is prepared.
        projected = _in_words(x) if weights[0].ih is None else self.products.project(x, weights)
        rows, directions = x.shape[0], scan.directions
        y = x.new_empty(rows, directions * scan.outputs)
        saved = x.new_empty(rows, directions * self._saved_width) if train else None
        state_dtype = self._state_dtype(initial)
        if state_dtype is not scan.dtype:
            initial = State._make(None if state is None else state.float() for state in initial)
        arguments = (
            *self._arguments(scan, layer, weights, saved, initial, state_dtype),
            *final,
            y,
            cells,
            projected,
        )
        plan = self.schedule(scan)
        if plan.forward and plan.is_resident(scan.steps):
            self._resident.run(False, plan.forward, x.device, arguments)
        else:
            own = slice(layer * directions, (layer + 1) * directions)
            assert final.h is not None
            self._stepwise.forward(
                scan, weights, None if initial.h is None else initial.h[own], final.h[own], arguments
            )
        return y, () if saved is None else (saved,)

    def backward(
        self,
        scan: Scan,
        layer: int,
        x: Tensor,
        weights: Sequence[Weights],
        initial: State,
        saved: Sequence[Tensor],
        dy: Tensor | None,
        dcells: Tensor | None,
        dfinal: State,
        dinitial: State,
        need_dx: bool,
        need_dweights: bool,
    ) -> tuple[Tensor | None, list[Weights]]:
        weights = [self._readable(own) for own in weights]
        rows, directions, first = x.shape[0], scan.directions, weights[0]
        plan = self.schedule(scan)
        tiles = plan.backward if plan.is_resident(scan.steps) else None
        dprojected = x.new_empty(rows, directions * self._width)
        drecurrent = torch.empty_like(dprojected) if self._separate_projections else dprojected
        doutput = x.new_empty(rows, directions * scan.outputs) if self.layer.projects else None
        sums = dead = None
        if need_dweights and not (first.bias_ih is first.bias_hh is first.ch is None):
            count = (
                self._resident.partial_rows(tiles, directions) if tiles else self._stepwise.partial_rows(scan)
            )
            sums = x.new_empty(count, directions, self._partial_width, dtype=self.layer.real)
        # Later layers' inputs are zero past the lengths, but the user's may be NaN, and 0 * NaN is NaN.
        if need_dweights and layer == 0 and scan.lengths is not None and scan.offsets is None:
            dead = x.new_empty(rows, 1, dtype=torch.bool)

        state_dtype, written = self._state_dtype(dinitial), dinitial
        if state_dtype is not scan.dtype:
            written = State._make(None if state is None else state.float() for state in dinitial)
        arguments = (
            *self._arguments(scan, layer, weights, _in_words(saved[0]), written, state_dtype),
            *dfinal,
            *map(_in_words, (dy, dcells)),
            dprojected,
        )
        extra = drecurrent, doutput, sums, dead
        if tiles:
            self._resident.run(True, tiles, x.device, arguments, extra)
        else:
            self._stepwise.backward(scan, weights, saved[0], dinitial.h is not None, arguments, extra)
        for state, copy in zip(dinitial, written, strict=True):
            if state is not None and copy is not None and copy is not state:
                state.copy_(copy)

        dx = torch.empty_like(x) if need_dx and first.ih is not None else None
        dweights = [
            Weights._make([None if tensor is None else torch.empty_like(tensor) for tensor in own])
            for own in (weights if need_dweights else ())
        ]
        if dead is not None and first.ih is not None:
            x = x.masked_fill(dead, 0)
        scanned = ScanGradients(dprojected, drecurrent, doutput, sums)
        self.products.differentiate(x, weights, saved[0], scanned, dx, dweights)
        return dprojected if need_dx and first.ih is None else dx, dweights
