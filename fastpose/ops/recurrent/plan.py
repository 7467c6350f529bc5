"""How the CPU scan divides a layer among threads: a pure function of the shape."""

from math import ceil
from typing import NamedTuple

SLICE_GRANULE = 16  # hidden units; csrc/cpu/recurrent/worker.h cuts at the same multiples

# Costs in core cycles, per 16 weights, measured on Zen 5. Only their ratios matter.
_MULTIPLY = 0.5  # for each row
_READ_FROM_L2, _READ_FROM_L3 = 1.0, 2.5  # at each step, however few the rows
_PACK, _ADD_GRADIENT = 6.0, 8.0  # once per call; weights that are out of the cache cost as much unpacked
_ROWS_UNPACKED = 4  # as in csrc/cpu/gemm.cpp
_L2_WEIGHTS = 200_000
_MEET, _EXCHANGE = 700, 25  # a team's barrier, and 16 numbers of h that cross between cores
_WAKE_THREADS, _WAKE_AGAIN = 36_000, 12_000
_WAKE_FOR_GRADIENTS = 150_000  # which also have to leave the other core's cache


class Split(NamedTuple):
    """Each direction's batch is cut into `groups`, and each group's hidden units into `slices`."""

    threads: int
    groups: int
    slices: int


class Work(NamedTuple):
    gates: int
    inputs: int  # 0 without weight_ih
    hidden: int
    outputs: int  # 0 without weight_hh
    projected: bool
    directions: int
    steps: int
    batch: int
    backward: bool
    stacked: bool = False  # it follows another layer, which woke the threads and took the cache


def _cycles(work: Work, split: Split) -> float:
    rows = ceil(work.batch / split.groups)
    width = ceil(ceil(work.hidden / SLICE_GRANULE) / split.slices)
    recurrent, projection = work.gates * width * work.outputs, work.gates * width * work.inputs
    read = _READ_FROM_L2 if recurrent * SLICE_GRANULE <= _L2_WEIGHTS else _READ_FROM_L3
    step = (
        recurrent * max(rows * _MULTIPLY, read)
        + projection * rows * _MULTIPLY
        + 16 * work.gates * width * rows
    )
    packs = work.backward or rows * work.steps > _ROWS_UNPACKED
    cached = not work.stacked and (recurrent + projection) * SLICE_GRANULE * split.slices <= _L2_WEIGHTS
    setup = (recurrent + projection) * (_READ_FROM_L2 if cached and not packs else _PACK)
    if split.slices > 1:
        step += _MEET + _EXCHANGE * rows * work.outputs / SLICE_GRANULE
    if work.backward:
        step += (recurrent + projection) * rows * _MULTIPLY
        setup += (recurrent + projection) * _ADD_GRADIENT * (split.groups > 1)
    turns = ceil(work.directions * split.groups * split.slices / split.threads)
    wake = _WAKE_FOR_GRADIENTS if work.backward else _WAKE_AGAIN if work.stacked else _WAKE_THREADS
    return turns * (setup + work.steps * step) + wake * (split.threads > 1)


def split_work(work: Work, threads: int) -> Split:
    """The quickest split. Slices share the weights out but meet at every step; groups never meet."""
    per_direction = threads // work.directions
    most_slices = 1 if work.projected else ceil(work.hidden / SLICE_GRANULE)
    splits = [Split(1, 1, 1)]
    for slices in range(1, min(per_direction, most_slices) + 1):
        for groups in range(1, min(per_direction // slices, work.batch) + 1):
            splits.append(Split(work.directions * groups * slices, groups, slices))
    return min(splits, key=lambda split: _cycles(work, split))
