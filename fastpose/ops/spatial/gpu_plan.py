"""How the GPU runs a shape. All of it is a pure function of the shape, the card's limits and the tuning."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch

from fastpose.ops.spatial.plan import Axis, Plan
from fastpose.runtime.cuda import Limits, ceil_div, round_up
from fastpose.runtime.nvrtc import Constant, Variant


class Tuning(NamedTuple):
    """The choices that only a real card can settle. Zero leaves one to the plan."""

    threads: int = 0  # per block of the float32 transforms
    largest_radix: int = 16
    tile_bytes: int = 0  # sends planes through tiles of this size, even those that would fit whole
    groups: int = 0  # into which a (sample, joint)'s sources are split
    piece_bytes: int = 96 << 20  # of message gradients that exist at once
    contraction_warps: int = 1  # per Triton program, each with 32 bins
    contraction_joints: int = 8  # that it holds in registers
    direct_taps: int = 25  # the largest kernel that is summed directly


SWEEP = (
    *(Tuning(threads=threads) for threads in (128, 256, 320, 512)),
    *(Tuning(largest_radix=radix) for radix in (8, 12)),
    *(Tuning(tile_bytes=kib << 10) for kib in (32, 64)),
    *(Tuning(groups=groups) for groups in (1, 2, 7, 14)),
    *(Tuning(piece_bytes=mib << 20) for mib in (20, 40, 320)),
    Tuning(contraction_warps=4),
    Tuning(contraction_joints=16),
    Tuning(direct_taps=0),
)


# Instructions per point of one stage: its butterfly, about 9 for moving the point and its twiddle, and a
# surcharge on the radices that need many registers.
_STAGE_COSTS = {1: 9, 2: 11, 3: 13, 4: 13, 5: 15.5, 6: 15, 7: 18.5, 8: 15.5, 9: 18, 10: 17.5, 12: 17}
_STAGE_COSTS |= {14: 22, 15: 21, 16: 19.5}
_REGISTERS = 65536  # per multiprocessor
_RESERVED_BYTES = 1024  # of shared memory, that the driver takes for each block
_RECORD_ALIGNMENT = 16  # entries, which makes a cache line
_STRIP, _LARGEST_PATCH = 4, 40
_REDO_BYTES = 96 << 20  # of scratch, beyond which fewer blocks share the redo

Grid = tuple[int, int, int]
Sizes = tuple[int, int, int]  # samples, joints, sources


def _factorings(length: int, largest: int) -> Iterator[tuple[int, ...]]:
    for radix in _STAGE_COSTS:
        if radix == length <= largest:
            yield (radix,)
        elif 1 < radix <= largest and length % radix == 0:
            yield from ((radix, *rest) for rest in _factorings(length // radix, radix))


@cache
def radices(least: int, largest: int) -> tuple[int, ...]:
    """The stages of the cheapest transform of `least` points or more, largest first."""
    options = (stages for length in range(least, 2 * least) for stages in _factorings(length, largest))
    # The constant is a point's share of the work outside this axis.
    return min(
        options, key=lambda stages: math.prod(stages) * (40 + sum(map(_STAGE_COSTS.__getitem__, stages)))
    )


class Transform(NamedTuple):
    """One block's transform in one precision (csrc/cuda/spatial/transform.h)."""

    dtype: torch.dtype
    down: tuple[int, ...]
    across: tuple[int, ...]  # of complex points, each of which holds two pixels
    tile_rows: int
    tile_columns: int
    resident: bool
    threads: int
    shared_bytes: int
    blocks: int  # per multiprocessor

    @property
    def height(self) -> int:
        return math.prod(self.down)

    @property
    def width(self) -> int:
        return math.prod(self.across)

    @property
    def record(self) -> int:
        """The entries of a stored spectrum (csrc/cuda/spatial/pairs.h)."""
        return round_up(self.height * self.width + 2, _RECORD_ALIGNMENT)

    @property
    def record_bytes(self) -> int:
        return self.record * 2 * self.dtype.itemsize

    def scratch_bytes(self, kept: int) -> int:
        """The global memory of a block that keeps so many spectra to itself."""
        return (kept + (not self.resident)) * self.record_bytes

    def grid(self, tasks: int, limits: Limits) -> int:
        """Blocks loop over the tasks, so there are no more than run at once."""
        return min(tasks, self.blocks * limits.multiprocessors)


def _even_tiles(lines: int, most: int) -> int:
    """The size of tiles that split `lines` evenly, in half warps where there is room."""
    step = 16 if most >= 16 else 1
    return min(lines, round_up(ceil_div(lines, ceil_div(lines, most // step * step)), step))


def plan_transform(
    rows: Axis, columns: Axis, dtype: torch.dtype, limits: Limits, tuning: Tuning
) -> Transform | None:
    """None if not even one line fits in shared memory."""
    entry = 2 * dtype.itemsize
    if (rows.length + columns.length) * entry > limits.shared_bytes:
        return None
    # In float64 the larger butterflies take too many registers, and twice as long to compile.
    largest = tuning.largest_radix if dtype == torch.float32 else min(tuning.largest_radix, 12)
    down, across = radices(rows.length, largest), radices(ceil_div(columns.length, 2), largest)
    height, width = math.prod(down), math.prod(across)
    pitch = width | 1
    twiddles = sum(math.prod(stages[i:]) for stages in (down, across) for i in range(len(stages) - 1))
    tables = width + twiddles + 48  # The last are for sums over the warps.

    def room(blocks: int) -> int:
        return ((limits.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES) // entry - tables

    resident = not tuning.tile_bytes and height * pitch <= room(1)
    if resident:
        tile_rows, tile_columns, tile = height, width, height * pitch
    else:
        # A second block hides the first one's barriers, which is worth more than tiles wider than a half warp.
        most = room(2) if dtype == torch.float32 and room(2) >= 16 * max(height, pitch) else room(1)
        most = min(most, max(tuning.tile_bytes // entry, height, pitch)) if tuning.tile_bytes else most
        if most < max(height, pitch):
            return None
        tile_rows, tile_columns = _even_tiles(rows.size, most // pitch), _even_tiles(width, most // height)
        tile = max(tile_rows * pitch, height * tile_columns)

    fit = max(blocks for blocks in range(1, 9) if tile <= room(blocks))
    # As the compiler reports them, with some to spare.
    registers = (80 if resident else 128) if dtype == torch.float32 else (168 if resident else 255)
    # About 30 points a thread where a second block can run beside it, and otherwise half that.
    wanted = round(tile / 3600) if fit > 1 else round(tile / 1800)
    warpgroups = max(1, min(wanted, 4, _REGISTERS // (min(fit, 2) * registers * 128)))
    threads = tuning.threads if tuning.threads and dtype == torch.float32 else 128 * warpgroups
    blocks = max(1, min(fit, _REGISTERS // (threads * registers)))
    return Transform(
        dtype, down, across, tile_rows, tile_columns, resident, threads, (tile + tables) * entry, blocks
    )


def _layout(rows: Axis, columns: Axis) -> tuple[tuple[str, Constant], ...]:
    return (
        *zip(("height", "kernel_rows", "start_row", "tap_rows", "centre_row"), rows, strict=True),
        *zip(
            ("width", "kernel_columns", "start_column", "tap_columns", "centre_column"), columns, strict=True
        ),
    )


def _partial_entries(rows: Axis, columns: Axis) -> int:
    """The size of a group's partial sum and the 16 bytes of its verdict, in whole cache lines."""
    return round_up(rows.size * columns.size + 4, 32)


def transform_variants(
    rows: Axis, columns: Axis, fast: Transform | None, exact: Transform
) -> tuple[Variant, ...]:
    """Every kernel that a shape needs, the slowest to compile first."""

    def variant(header: str, name: str, transform: Transform) -> Variant:
        constants = (
            *_layout(rows, columns),
            ("T", transform.dtype),
            ("Storage", (fast or exact).dtype),
            ("Down", f"spatial::Radices<{', '.join(map(str, transform.down))}>"),
            ("Across", f"spatial::Radices<{', '.join(map(str, transform.across))}>"),
            ("tile_rows", transform.tile_rows),
            ("tile_columns", transform.tile_columns),
            ("resident", transform.resident),
            ("record", transform.record),
            ("partial", _partial_entries(rows, columns)),
        )
        launch = transform.threads, transform.shared_bytes, 1, transform.blocks
        return Variant(f"cuda/spatial/{header}.h", f"spatial::{name}", constants, *launch)

    kernels = (
        ("backward", "redo_gradients", exact),
        ("forward", "redo_messages", exact),
        ("forward", "spectra", fast),
        ("forward", "messages", fast),
        ("backward", "adjoints", fast),
        ("backward", "gradients", fast),
    )
    return tuple(variant(header, name, transform) for header, name, transform in kernels if transform)


def _source_groups(outputs: int, sources: int, blocks: int, limits: Limits, tuning: Tuning) -> int:
    """Into how many tasks to split each of `outputs` sums, for the busiest multiprocessor to finish soonest."""
    if tuning.groups:
        return min(tuning.groups, sources)
    slots = blocks * limits.multiprocessors

    def time(groups: int) -> float:
        tasks = outputs * groups
        # A block with no neighbours cannot keep a multiprocessor busy.
        turns = max(ceil_div(tasks, limits.multiprocessors), 0.7 * blocks * ceil_div(tasks, slots))
        return turns * (ceil_div(sources, groups) + 0.2 * (groups > 1))

    return min(range(1, min(sources, max(1, 8 * slots // outputs)) + 1), key=time)


def _piece_shape(
    samples: int, joints: int, sources: int, fast: Transform, limits: Limits, tuning: Tuning
) -> tuple[int, int]:
    """The samples and sources whose message gradients exist at once.

    Splitting the sources costs nothing, whereas each piece of samples adds to the priors' gradients in memory.
    But the contraction is parallel only over sources and bins, so it keeps enough of those to fill the card.
    """
    fit = max(1, tuning.piece_bytes // (joints * fast.record_bytes))
    filling = ceil_div(8 * limits.multiprocessors * 32, fast.record)
    most_sources = min(sources, fit, max(filling, fit // samples))
    piece_sources = ceil_div(sources, ceil_div(sources, most_sources))
    return ceil_div(samples, ceil_div(samples, fit // piece_sources)), piece_sources


def _redo_blocks(tasks: int, kept: int, spare_bytes: int, exact: Transform, limits: Limits) -> int:
    """The redo's scratch overlays the float32 workspace, which it may outgrow only up to a bound."""
    return exact.grid(min(tasks, max(1, max(spare_bytes, _REDO_BYTES) // exact.scratch_bytes(kept))), limits)


class Forward(NamedTuple):
    """A forward call. Its workspace holds the priors' spectra, and then these parts at offsets in bytes."""

    map_spectra: int
    scratch: int
    partials: int
    arrivals: int
    elements: int  # of the whole workspace, in the tensors' dtype
    priors: int  # to transform
    groups: int
    spectra_grid: Grid
    messages_grid: Grid
    redo_grid: Grid


def plan_forward(
    plan: Plan,
    sizes: Sizes,
    frozen: bool,
    fast: Transform | None,
    exact: Transform,
    limits: Limits,
    tuning: Tuning,
) -> Forward:
    samples, joints, sources = sizes
    first, outputs, priors = fast or exact, samples * joints, 0 if frozen else joints * sources
    groups = _source_groups(outputs, sources, first.blocks, limits, tuning)
    spectra, messages = first.grid(priors + samples * sources, limits), first.grid(outputs * groups, limits)
    map_spectra = scratch = end = 0
    if fast:
        map_spectra = priors * fast.record_bytes
        scratch = map_spectra + samples * sources * fast.record_bytes
        end = scratch + max(spectra, messages) * fast.scratch_bytes(0)
    redo = _redo_blocks(outputs * groups, 1, end, exact, limits)
    partials = max(end, redo * exact.scratch_bytes(1))
    itemsize = first.dtype.itemsize
    arrivals = (
        partials + (groups > 1) * outputs * groups * _partial_entries(plan.rows, plan.columns) * itemsize
    )
    elements = ceil_div(arrivals + 4 * outputs, itemsize)
    grids = (spectra, 1, 1), (messages, 1, 1), (redo, 1, 1)
    return Forward(map_spectra, scratch, partials, arrivals, elements, priors, groups, *grids)


class Piece(NamedTuple):
    first_sample: int
    piece_samples: int
    first_source: int
    piece_sources: int


class Backward(NamedTuple):
    """A backward call, with its workspace given as in Forward. The gradients' spectra mirror the first two parts."""

    map_spectra: int
    gradient_spectra: int
    adjoint_spectra: int
    scratch: int
    elements: int
    pieces: tuple[tuple[Grid, Piece], ...]
    grid: Grid
    redo_grid: Grid


def plan_backward(
    sizes: Sizes, fast: Transform | None, exact: Transform, limits: Limits, tuning: Tuning
) -> Backward:
    samples, joints, sources = sizes
    planes = (joints + samples) * sources
    if fast is None:
        redo = _redo_blocks(planes, 3, 0, exact, limits)
        return Backward(0, 0, 0, 0, redo * exact.scratch_bytes(3) // 8, (), (0, 1, 1), (redo, 1, 1))
    some_samples, some_sources = _piece_shape(samples, joints, sources, fast, limits, tuning)
    pieces = [
        Piece(sample, min(some_samples, samples - sample), source, min(some_sources, sources - source))
        for source in range(0, sources, some_sources)
        for sample in range(0, samples, some_samples)
    ]
    grids = [
        (fast.grid(piece.piece_samples * joints * piece.piece_sources, limits), 1, 1) for piece in pieces
    ]
    blocks, record = fast.grid(planes, limits), fast.record_bytes
    scratch = (2 * planes + some_samples * joints * some_sources) * record
    end = scratch + max(blocks, grids[0][0]) * fast.scratch_bytes(0)
    redo = _redo_blocks(planes, 3, end, exact, limits)
    offsets = joints * sources * record, planes * record, 2 * planes * record, scratch
    elements = max(end, redo * exact.scratch_bytes(3)) // 4
    return Backward(*offsets, elements, tuple(zip(grids, pieces, strict=True)), (blocks, 1, 1), (redo, 1, 1))


class Direct(NamedTuple):
    """The sizes of csrc/cuda/spatial/direct.h."""

    strips: int  # per map
    patch: int
    slots: int
    threads: int = 128
    blocks: int = 3  # per multiprocessor
    joints: int = 4  # per block of the forward pass


def plan_direct(rows: Axis, columns: Axis, dtype: torch.dtype, tuning: Tuning) -> Direct | None:
    """None if the kernel is too large for a thread's registers, which is also about where the transform wins."""
    taps, patch = rows.taps * columns.taps, (_STRIP + rows.taps - 1) * columns.taps
    if dtype != torch.float32 or taps > min(tuning.direct_taps, 31) or patch > _LARGEST_PATCH:
        return None
    return Direct(ceil_div(rows.size, _STRIP) * columns.size, patch, max(4, 1 << taps.bit_length()))


def direct_variants(rows: Axis, columns: Axis, direct: Direct) -> tuple[Variant, ...]:
    constants = (
        *_layout(rows, columns),
        ("strip", _STRIP),
        ("slots", direct.slots),
        ("block_joints", direct.joints),
    )
    launch = direct.threads, 64 * 4 * direct.slots, 1, direct.blocks  # Shared memory holds 64 pairs.
    names = "messages", "adjoints", "gradients"
    return tuple(
        Variant("cuda/spatial/direct.h", f"spatial::direct_{name}", constants, *launch) for name in names
    )
