"""Shares a batch among teams, and estimates times well enough to choose between kernels.

The rates come from NVIDIA's data sheets and the latencies from instruction counts. No card has confirmed them.
"""

from typing import NamedTuple

import torch

from fastpose.ops.recurrent.gpu_plan import (
    FRAGMENT_BYTES,
    Layer,
    Pass,
    Resident,
    Team,
    Tuning,
    is_data_centre,
)
from fastpose.ops.recurrent.scan import GATES
from fastpose.runtime.cuda import Limits, ceil_div

_CLOCKS_PER_MICROSECOND = 1700
_L2_BYTES_PER_CLOCK = 32  # for each multiprocessor, when all are loading
_EXCHANGE_CLOCKS = {"block": 200, "cluster": 600, "grid": 2500}
_CELL_CLOCKS = 250
_LAUNCH_MICROSECONDS = 5  # from Python; a cuBLAS call takes about twice that
_CUDNN_STEP_MICROSECONDS = 6  # its two launches per step and direction


class Tiles(NamedTuple):
    """How a resident kernel covers a batch."""

    rows: int  # per team
    teams: int  # over all directions
    at_once: int


class Schedule(NamedTuple):
    """For one batch size. Times are in microseconds, and infinite for a kernel that cannot run."""

    forward: Tiles | None
    backward: Tiles | None
    resident_start: float
    resident_step: float
    stepwise_step: float
    cudnn_step: float

    def is_resident(self, steps: int) -> bool:
        return self.resident_start + steps * self.resident_step <= steps * self.stepwise_step

    def loses_to_cudnn(self, steps: int) -> bool:
        """Where the step is a large matrix product for both, a tie goes to cuDNN, after its slower start."""
        ours = min(self.resident_start + steps * self.resident_step, steps * self.stepwise_step)
        return ours > 60 + steps * 0.9 * self.cudnn_step


def _multiplies_per_clock(dtype: torch.dtype, tensor_cores: bool, limits: Limits) -> float:
    """Of one multiprocessor, through mma or FMA."""
    data_centre = is_data_centre(limits)
    if tensor_cores:
        return (
            (1280 if limits.arch >= 90 else 1024) * 2 / dtype.itemsize
            if data_centre
            else 768 / dtype.itemsize
        )
    if dtype is torch.float64:
        return 48 if data_centre else 2
    return 64 if limits.arch <= 80 else 128


def _tiles(kernel: Pass, team: Team, batch: int, directions: int, limits: Limits, tuning: Tuning) -> Tiles:
    # A cluster must lie within one of the card's groups of multiprocessors, which leaves some of them unused.
    usable = limits.multiprocessors * (0.9 if kernel.variant.cluster > 2 else 1)
    at_once = max(1, int(usable / team.size))
    # Fewer teams load fewer copies of the weights, and rows for one warp per scheduler take no longer than one.
    free = min(ceil_div(128, team.units), 8) if team.tensor_cores and team.exchange != "grid" else 1
    rows = tuning.tile_rows or max(free, ceil_div(batch, max(1, at_once // directions)))
    rows = ceil_div(batch, ceil_div(batch, min(rows, kernel.capacity)))
    return Tiles(rows, directions * ceil_div(batch, rows), at_once)


def _resident_times(layer: Layer, resident: Resident, tiles: Tiles, limits: Limits) -> tuple[float, float]:
    team, kernel, _ = resident
    weights = kernel.fragments * FRAGMENT_BYTES // team.operand_bytes
    at_once = 8 if team.tensor_cores else 1
    product = at_once * weights / _multiplies_per_clock(layer.dtype, team.tensor_cores, limits)
    step = ceil_div(tiles.rows, at_once) * max(product, kernel.spilled * FRAGMENT_BYTES / 128)
    step += (1 + layer.projects) * _EXCHANGE_CLOCKS[team.exchange] + ceil_div(
        tiles.rows, team.lanes
    ) * _CELL_CLOCKS
    step += (team.size > 1) * tiles.rows * layer.hidden * team.operand_bytes / _L2_BYTES_PER_CLOCK
    start = weights * layer.weight_dtype.itemsize / _L2_BYTES_PER_CLOCK
    waves = ceil_div(tiles.teams, tiles.at_once)
    launches = waves + 2 if team.exchange == "grid" else 1
    return (
        waves * start / _CLOCKS_PER_MICROSECOND + launches * _LAUNCH_MICROSECONDS,
        waves * step / _CLOCKS_PER_MICROSECOND,
    )


def _library_step(layer: Layer, entries: int, directions: int, limits: Limits) -> float:
    """The card's time for a step made of cuBLAS products and a cell kernel."""
    weights = (GATES[layer.cell] + layer.projects) * layer.hidden * layer.outputs
    rate = _multiplies_per_clock(layer.dtype, layer.has_tensor_cores(limits), limits)
    traffic = layer.dtype.itemsize * (directions * weights + entries * 4 * GATES[layer.cell] * layer.hidden)
    clocks = (entries * weights / (0.7 * rate) + traffic / _L2_BYTES_PER_CLOCK) / limits.multiprocessors
    return 4 + clocks / _CLOCKS_PER_MICROSECOND


def schedule(
    layer: Layer, resident: Resident | None, batch: int, directions: int, limits: Limits, tuning: Tuning
) -> Schedule:
    library, halves = _library_step(layer, batch * directions, directions, limits), 1 + layer.projects
    stepwise = max(library, halves * (1 + 2 * directions) * _LAUNCH_MICROSECONDS)
    cudnn = max(library, halves * directions * _CUDNN_STEP_MICROSECONDS)
    if resident is None or tuning.scan == "stepwise":
        return Schedule(None, None, float("inf"), float("inf"), stepwise, cudnn)
    forward, backward = (
        _tiles(kernel, resident.team, batch, directions, limits, tuning) for kernel in resident[1:]
    )
    times = _resident_times(layer, resident, forward, limits)
    return Schedule(forward, backward, *times, float("inf") if tuning.scan == "resident" else stepwise, cudnn)
