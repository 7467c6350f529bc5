"""Lays a layer's recurrent weights out over a card: a pure function of the layer, the card and the tuning.

Nothing here depends on the batch or the number of steps, so changing those compiles nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fastpose.ops.recurrent.scan import GATES
from fastpose.runtime.cuda import Limits, ceil_div, round_up
from fastpose.runtime.nvrtc import Constant, Variant


class Tuning(NamedTuple):
    """The choices that only a real card can settle. Zero or "" leaves one to the plan."""

    scan: str = ""  # "resident" or "stepwise"
    exchange: str = ""  # "block", "cluster" or "grid"
    team: int = 0  # blocks that share one direction's weights
    warps: int = 8  # per resident block
    capacity: int = 0  # the most batch rows that a team can take
    tile_rows: int = 0  # the batch rows that it does take
    tensor_cores: bool = True  # False multiplies by FMA in the resident scan
    products: str = ""  # "own" or "cublas", for the projection and the gradients
    side: int = 0  # of the projection's tiles, 32 or 64


SWEEP = (
    *(Tuning(team=team) for team in (1, 2, 4, 8, 16)),
    *(Tuning(warps=warps) for warps in (4, 16)),
    *(Tuning(tile_rows=rows) for rows in (1, 2, 4, 8)),
    Tuning(capacity=8),
    Tuning(tensor_cores=False),
    Tuning(exchange="grid"),
    Tuning(scan="resident"),
    Tuning(scan="stepwise"),
    Tuning(products="cublas"),
    *(Tuning(products="own", side=side) for side in (32, 64)),
)


class Layer(NamedTuple):
    """What kernels are compiled for."""

    cell: str
    hidden: int
    outputs: int
    dtype: torch.dtype
    weight_dtype: torch.dtype  # `dtype`, or float32 under autocast
    peepholes: bool = False
    projects: bool = False
    tf32: bool = False

    @property
    def real(self) -> torch.dtype:
        """Of sums and states."""
        return torch.float64 if self.dtype is torch.float64 else torch.float32

    def has_tensor_cores(self, limits: Limits) -> bool:
        return limits.arch >= 80 and (self.tf32 or self.dtype.itemsize == 2)

    def constants(self) -> tuple[tuple[str, Constant], ...]:
        lstm = f"Lstm<{str(self.peepholes).lower()}>"
        cell = {"lstm": lstm, "gru": "Gru", "rnn_tanh": "Rnn<false>", "rnn_relu": "Rnn<true>"}[self.cell]
        return ("Cell", cell), ("T", self.dtype), ("W", self.weight_dtype), ("projects", self.projects)


class Tiling(NamedTuple):
    """How a block's warps share one matrix, in fragments of 16 rows by 64 bytes."""

    tiles: int  # of 16 rows, per warp
    chunks: int  # of the summed axis, per warp
    splits: int  # groups of warps that share the summed axis
    held: int = 0  # of a warp's tiles * chunks fragments, those in registers
    spill_at: int = 0  # the byte in shared memory where the others start
    operand_at: int = 0  # likewise the vectors, (buffers, capacity, operand_stride)
    buffers: int = 1
    operand_stride: int = 0
    sum_stride: int = 0  # of the results, (splits, capacity, sum_stride)


class Team(NamedTuple):
    exchange: str
    size: int
    units: int  # hidden units per block
    warps: int
    tensor_cores: bool
    operand_bytes: int

    @property
    def lanes(self) -> int:
        """Batch rows whose cells a block computes side by side."""
        return 32 * self.warps // self.units


class Pass(NamedTuple):
    """The resident kernel of the forward or the backward pass."""

    variant: Variant
    capacity: int
    fragments: int  # per block
    spilled: int  # of those, in shared memory
    exchange_bytes: int  # of one of a grid team's two buffers


class Resident(NamedTuple):
    team: Team
    forward: Pass
    backward: Pass


FRAGMENT_BYTES = 16 * 64
_FRAGMENT_REGISTERS = 8
# A slice of the first size is multiplied in about the time that a cluster's exchange takes, so splitting it gains
# nothing. One of the second size still fits in the registers.
_QUICK_SLICE, _EASY_SLICE = 64 << 10, 128 << 10
_MOST_ITEMS = 4


def is_data_centre(limits: Limits) -> bool:
    """Such a card has fast float64, and tensor cores at their full rate."""
    return limits.arch in (80, 90, 100, 103)


def _tile(height: int, depth: int, team: Team) -> Tiling:
    tiles, chunks = ceil_div(height, 16), ceil_div(depth * team.operand_bytes, 64)
    splits = [count for count in (1, 2, 4, 8, 16) if count <= team.warps]
    options = [
        Tiling(ceil_div(tiles, team.warps // count), ceil_div(chunks, count), count) for count in splits
    ]
    # Multiplying a fragment takes about twice as long as loading a chunk of the vectors or adding a split.
    # A chunk is loaded once for every four tiles.
    return min(options, key=lambda way: (2 * way.tiles + ceil_div(way.tiles, 4)) * way.chunks + way.splits)


def _free_registers(layer: Layer, team: Team, backward: bool, items: int) -> int:
    """What the rest of the kernel leaves for weights, fitted to the assembler's reports."""
    fixed, per_item = (66 + 4 * team.tensor_cores, 13) if backward else (60, 16)
    fixed += 8 * layer.projects + 4 * (layer.dtype.itemsize == 2)
    rest = (fixed + per_item * items) * (1.75 if layer.dtype is torch.float64 else 1)
    return int(min(256, 2048 // team.warps) - rest)


def _lay_out(layer: Layer, team: Team, backward: bool, capacity: int) -> Pass | None:
    items = ceil_div(capacity, team.lanes)
    free = _free_registers(layer, team, backward, items) // _FRAGMENT_REGISTERS
    if items > _MOST_ITEMS or free < 0:
        return None
    shapes = [(GATES[layer.cell] * team.units, layer.outputs), *[(team.units, layer.hidden)] * layer.projects]
    gathered, real = team.size * team.units, layer.real.itemsize
    if team.exchange == "cluster" and gathered * real > 16 * 32 * team.warps:
        return None  # Each thread sends one piece of a row.
    # With a projection the two vectors take turns, so each is its own second buffer.
    buffers = 2 if team.exchange == "cluster" and not backward and not layer.projects else 1

    tilings, end, sums_bytes = [], 16, 0  # The mailboxes come first.
    for sliced, whole in shapes:
        tiling = _tile(whole, sliced, team) if backward else _tile(sliced, whole, team)
        row_bytes = max(tiling.splits * tiling.chunks * 64, 0 if backward else gathered * team.operand_bytes)
        # Both strides keep the lanes that go to shared memory together on different banks.
        row_bytes = round_up(row_bytes - 64, 128) + 64
        sum_stride = team.warps // tiling.splits * tiling.tiles * 16 + 4
        held = min(free, tiling.tiles * tiling.chunks)
        strides = row_bytes // team.operand_bytes, sum_stride
        tilings.append(Tiling(*tiling[:3], held, 0, end, buffers, *strides))
        free -= held
        end += buffers * capacity * row_bytes
        sums_bytes = max(sums_bytes, tiling.splits * capacity * sum_stride * real)

    # A grid's inbox is filled only after the sums have been sent, so it takes their place.
    inbox_bytes = capacity * (team.size | 1) * team.units * real * (backward and team.size > 1)
    sums_at, inbox_at = end, end + sums_bytes * (team.exchange == "cluster")
    end = max(sums_at + sums_bytes, inbox_at + inbox_bytes * (2 if team.exchange == "cluster" else 1))
    input_slots = 8 if backward else 1 + GATES[layer.cell]
    slots_at, end = end, end + (32 * team.warps + input_slots * capacity * team.units) * real
    spills_at = end
    for index, tiling in enumerate(tilings):
        tilings[index] = tiling._replace(spill_at=end)
        end += (tiling.tiles * tiling.chunks - tiling.held) * team.warps * FRAGMENT_BYTES

    exchange_bytes = capacity * gathered * (team.size * real if backward else team.operand_bytes)
    constants: dict[str, Constant] = {
        "hidden": layer.hidden,
        "outputs": layer.outputs,
        "backward": backward,
        "tensor_cores": team.tensor_cores,
        "team": team.size,
        "units": team.units,
        "capacity": capacity,
        "items": items,
        "Recurrent": tilings[0],
        "Projection": tilings[-1],
        "operands_at": 16,
        "operands_bytes": sums_at - 16,
        "sums_at": sums_at,
        "inbox_at": inbox_at,
        "slots_at": slots_at,
        "input_slots": input_slots,
        "exchange_bytes": exchange_bytes,
    }
    variant = Variant(
        "cuda/recurrent/resident.h",
        f"recurrent::resident_{'backward' if backward else 'forward'}",
        (*layer.constants(), *constants.items()),
        threads=32 * team.warps,
        shared_bytes=end,
        cluster=team.size if team.exchange == "cluster" else 1,
        cooperative=team.exchange == "grid",
    )
    fragments = sum(tiling.tiles * tiling.chunks for tiling in tilings) * team.warps
    return Pass(variant, capacity, fragments, (end - spills_at) // FRAGMENT_BYTES, exchange_bytes)


def _plan_pass(layer: Layer, team: Team, limits: Limits, tuning: Tuning, backward: bool) -> Pass | None:
    """The most batch rows that fit, unless their registers would push many weights into shared memory."""
    capacities = [tuning.capacity] if tuning.capacity else [32, 16, 8, 4, 2, 1]
    options = [_lay_out(layer, team, backward, capacity) for capacity in capacities]
    fitting = [option for option in options if option and option.variant.shared_bytes <= limits.shared_bytes]
    for option in fitting:
        # Tensor cores take eight rows in the time of one, which is worth some spilling.
        worthwhile = option.capacity <= max(team.lanes, 8 * team.tensor_cores)
        if worthwhile or 4 * option.spilled <= option.fragments:
            return option
    return fitting[-1] if fitting else None


def _team_sizes(layer: Layer, weight_bytes: int, limits: Limits) -> Iterator[tuple[str, int]]:
    """Ways to hold one direction's weights, the likely fastest first."""
    # Every H100 and H200 with all 132 multiprocessors can place a cluster of 16.
    largest = 16 if limits.arch == 90 and limits.multiprocessors >= 132 else limits.cluster
    clusters = [size for size in (2, 4, 8, 16) if size <= largest]
    if weight_bytes <= _QUICK_SLICE:
        yield "block", 1
    if clusters:
        wanted = 4 if weight_bytes <= 4 * _QUICK_SLICE else 8 if weight_bytes <= 8 * _EASY_SLICE else largest
        yield from (("cluster", size) for size in sorted(clusters, key=lambda size: (size < wanted, size)))
    yield "block", 1

    # A smaller grid team exchanges less. Start where the slices are easy, or where two teams just fill the card.
    widths = range(round_up(layer.hidden, 8) - 8, 0, -8)
    sizes = sorted({ceil_div(layer.hidden, units) for units in widths})
    halves = [size for size in sizes if size <= limits.multiprocessors // 2]
    first = min([size for size in halves if weight_bytes <= size * _EASY_SLICE] + halves[-1:], default=0)
    yield from (("grid", size) for size in sizes if first <= size <= limits.multiprocessors)
    yield from (("grid", size) for size in reversed(sizes) if size < first)


def plan_resident(layer: Layer, limits: Limits, tuning: Tuning) -> Resident | None:
    """None if the weights do not fit on the chip."""
    # Outside the data-centre cards TF32 is no faster than FMA, which needs no padding to eight rows.
    quick = layer.dtype.itemsize == 2 or is_data_centre(limits)
    tensor_cores = tuning.tensor_cores and quick and layer.has_tensor_cores(limits)
    operand_bytes = (layer.dtype if tensor_cores else layer.real).itemsize
    weights = (GATES[layer.cell] + layer.projects) * layer.hidden * layer.outputs
    for exchange, size in _team_sizes(layer, weights * operand_bytes, limits):
        units = round_up(ceil_div(layer.hidden, size), 8)
        if tuning.exchange in ("", exchange) and tuning.team in (0, size) and units <= 32 * tuning.warps:
            team = Team(exchange, size, units, tuning.warps, tensor_cores, operand_bytes)
            forward, backward = (
                _plan_pass(layer, team, limits, tuning, backward) for backward in (False, True)
            )
            if forward and backward:
                return Resident(team, forward, backward)
    return None


def stepwise_variants(layer: Layer) -> tuple[Variant, ...]:
    """The forward and the backward cell, which serve every size."""
    header = "cuda/recurrent/stepwise.h"
    return tuple(
        Variant(header, f"recurrent::step_{name}", layer.constants(), 256) for name in ("forward", "backward")
    )


def product_variants(layer: Layer, limits: Limits) -> tuple[Variant, ...]:
    """The projection in tiles of 32 and of 64, and the gradients. They serve every cell and size."""
    # Two blocks share a multiprocessor where its shared memory allows.
    shared_bytes = min(limits.shared_bytes, 96 << 10 if limits.shared_bytes > 200 << 10 else 80 << 10)
    blocks = 1 if layer.dtype is torch.float64 or 2 * shared_bytes > limits.shared_bytes else 2
    types = ("T", layer.dtype), ("W", layer.weight_dtype), ("tensor_cores", layer.has_tensor_cores(limits))
    return tuple(
        Variant(
            "cuda/recurrent/products.h",
            f"recurrent::{name}",
            (*types, ("side", side)),
            4 * side,
            shared_bytes,
            resident_blocks=blocks,
        )
        for name, side in (("project", 32), ("project", 64), ("gradients", 64))
    )
