"""Launches the two kinds of scan. Both take the leading members of `ScanArguments`, up to `projected`, in order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.recurrent.gpu_plan import Layer, Resident, stepwise_variants
from fastpose.ops.recurrent.gpu_schedule import Tiles
from fastpose.ops.recurrent.scan import GATES, Scan, Weights
from fastpose.runtime import cublas
from fastpose.runtime.cuda import Card, ceil_div


class ResidentScan:
    def __init__(self, card: Card, plan: Resident) -> None:
        self._team, self._passes = plan.team, (plan.forward, plan.backward)
        self._kernels = [card.kernel(kernel.variant) for kernel in self._passes]

    def partial_rows(self, tiles: Tiles, directions: int) -> int:
        return tiles.teams // directions * min(self._team.lanes, tiles.rows)

    def run(
        self,
        backward: bool,
        tiles: Tiles,
        device: torch.device,
        arguments: Sequence[Any],
        extra: Sequence[Any] = (),
    ) -> None:
        """`extra` holds the backward pass's members that follow `tile_rows`."""
        launch, size = self._kernels[backward].launch, self._team.size
        if self._team.exchange != "grid":
            launch((tiles.teams * size, 1, 1), *arguments, tiles.rows, *extra)
            return
        # Teams that wait in global memory must all be running, so a launch takes only those that fit.
        at_once = min(tiles.teams, tiles.at_once)
        counters = torch.zeros(32 * tiles.teams, dtype=torch.int32, device=device)
        exchange = counters.new_empty(2 * at_once * self._passes[backward].exchange_bytes, dtype=torch.uint8)
        for first in range(0, tiles.teams, at_once):
            grid = min(at_once, tiles.teams - first) * size, 1, 1
            launch(
                grid, *arguments, tiles.rows, *extra, first_team=first, counters=counters, exchange=exchange
            )


class StepwiseScan:
    def __init__(self, card: Card, layer: Layer) -> None:
        self._layer, self._width = layer, GATES[layer.cell] * layer.hidden
        self._forward, self._backward = map(card.kernel, stepwise_variants(layer))
        self._threads_at_once = 1024 * card.limits.multiprocessors

    def _tile_rows(self, scan: Scan) -> int:
        """Once the card is full, a thread that takes several rows spares the traffic of its partial sums."""
        return min(8, ceil_div(scan.batch * scan.directions * scan.hidden, self._threads_at_once))

    def partial_rows(self, scan: Scan) -> int:
        return ceil_div(scan.batch, self._tile_rows(scan))

    def _grid(self, scan: Scan) -> tuple[int, int, int]:
        return (
            ceil_div(self.partial_rows(scan) * scan.hidden, self._forward.variant.threads),
            scan.directions,
            1,
        )

    def _planes(self, scan: Scan, like: Tensor, width: int, dtype: torch.dtype, count: int = 1) -> Tensor:
        return like.new_empty(count * scan.directions, scan.batch, width, dtype=dtype)

    def _multiplier(
        self, products: Tensor, operands: Tensor, matrices: Sequence[Tensor]
    ) -> Callable[[], Tensor]:
        """A call that multiplies each direction's plane by its matrix."""
        calls = [
            cublas.bind(*factors, self._layer.tf32)
            for factors in zip(products, operands, matrices, strict=True)
        ]

        def multiply() -> Tensor:
            for call in calls:
                call()
            return products

        return multiply

    def _matrices(self, weights: Sequence[Weights], name: str, transposed: bool) -> list[Tensor]:
        matrices = [getattr(own, name).to(self._layer.dtype) for own in weights]
        return [matrix.t() for matrix in matrices] if transposed else matrices

    def forward(
        self,
        scan: Scan,
        weights: Sequence[Weights],
        initial_h: Tensor | None,
        final_h: Tensor,
        arguments: Sequence[Any],
    ) -> None:
        """The states are this layer's own. The kernel keeps `final_h` up to date at every step."""
        launch, grid, layer = self._forward.launch, self._grid(scan), self._layer
        arguments = (*arguments, self._tile_rows(scan))
        carried = operand = product = None
        if scan.steps > 1 or layer.projects:
            carried = self._planes(scan, final_h, scan.hidden, layer.real, 2)
        if layer.projects:
            operand = self._planes(scan, final_h, scan.hidden, layer.dtype)
            outputs = self._planes(scan, final_h, scan.outputs, layer.real)
            project = self._multiplier(outputs, operand, self._matrices(weights, "hr", True))
        if weights[0].hh is not None:
            gates = self._planes(scan, final_h, self._width, layer.real)
            recur = self._multiplier(gates, final_h, self._matrices(weights, "hh", True))
            if initial_h is not None:
                final_h.copy_(initial_h)
                product = recur()
        for step in range(scan.steps):
            product = recur() if step else product
            launch(grid, *arguments, step=step, carried=carried, operand=operand, product=product)
            if layer.projects:
                launch(grid, *arguments, step=step, second_half=1, carried=carried, product=project())

    def backward(
        self,
        scan: Scan,
        weights: Sequence[Weights],
        saved: Tensor,
        needs_dh: bool,
        arguments: Sequence[Any],
        extra: Sequence[Any],
    ) -> None:
        launch, grid, layer = self._backward.launch, self._grid(scan), self._layer
        arguments = (*arguments, self._tile_rows(scan), *extra)
        if weights[0].hh is None:
            launch(grid, *arguments)
            return
        carried = self._planes(scan, saved, scan.hidden, layer.real, 2)
        dgates = self._planes(scan, saved, self._width, layer.dtype)
        dh = self._planes(scan, saved, scan.outputs, layer.real)
        recur = self._multiplier(dh, dgates, self._matrices(weights, "hh", False))
        if layer.projects:
            doutput = self._planes(scan, saved, scan.outputs, layer.dtype)
            dunprojected = self._planes(scan, saved, scan.hidden, layer.real)
            project = self._multiplier(dunprojected, doutput, self._matrices(weights, "hr", False))
        for step in range(scan.steps):
            product = recur() if step else None
            if layer.projects:
                launch(grid, *arguments, step=step, carried=carried, operand=doutput, product=product)
                product = project()
            launch(
                grid,
                *arguments,
                step=step,
                second_half=layer.projects,
                carried=carried,
                operand=dgates,
                product=product,
            )
        if needs_dh:
            launch(grid, *arguments, step=scan.steps, carried=carried, product=recur())
