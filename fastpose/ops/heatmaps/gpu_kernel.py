"""reference.peaks as one Triton kernel, with a program per map."""

# Triton reads annotations as the types of a kernel's arguments.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _refine(pixels, peak, position, size, step, log, WIDE: tl.constexpr):
    """The vertex of a parabola through three pixels along one axis, within half a pixel of the peak."""
    room = size >= 3
    middle = tl.minimum(tl.maximum(position, 1), size - 2)
    index = peak + (middle - position) * step
    before = tl.load(pixels + index - step, room, other=0.0).to(WIDE)
    centre = tl.load(pixels + index, room, other=0.0).to(WIDE)
    after = tl.load(pixels + index + step, room, other=0.0).to(WIDE)
    gaussian = (log == 0) & (before > 0) & (centre > 0) & (after > 0)
    before = tl.where(gaussian, tl.log(tl.where(gaussian, before, 1.0)), before)
    centre = tl.where(gaussian, tl.log(tl.where(gaussian, centre, 1.0)), centre)
    after = tl.where(gaussian, tl.log(tl.where(gaussian, after, 1.0)), after)
    curvature = 2 * centre - before - after
    shift = (middle - position) + (after - before) / tl.where(curvature > 0, 2 * curvature, 1.0)
    usable = (curvature > 0) & (tl.abs(shift) < float("inf"))
    return position + tl.where(usable, tl.minimum(tl.maximum(shift, -0.5), 0.5), 0.0)


@triton.jit(do_not_specialize=["height", "width", "log"], do_not_specialize_on_alignment=["heatmaps"])
def peaks(heatmaps, xy, values, height, width, log, BLOCK: tl.constexpr):
    WIDE: tl.constexpr = values.dtype.element_ty
    index, count = tl.program_id(0).to(tl.int64), height * width
    pixels = heatmaps + index * count
    # Each lane keeps the first of its highest pixels, or a NaN once it has met one.
    best, where = tl.full((BLOCK,), float("-inf"), WIDE), tl.arange(0, BLOCK)
    for first in range(0, count, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        seen = tl.load(pixels + offsets, offsets < count, other=float("-inf")).to(WIDE)
        better = (seen > best) | (seen != seen)
        best, where = tl.where(better, seen, best), tl.where(better, offsets, where)
    spoilt = tl.max((best != best).to(tl.int32), 0) > 0
    value = tl.max(tl.where(best != best, float("-inf"), best), 0)
    peak = tl.min(tl.where((best == value) & (where < count), where, count - 1), 0)
    x = _refine(pixels, peak, peak % width, width, 1, log, WIDE)
    y = _refine(pixels, peak, peak // width, height, width, log, WIDE)
    tl.store(xy + 2 * index, tl.where(spoilt, float("nan"), x))
    tl.store(xy + 2 * index + 1, tl.where(spoilt, float("nan"), y))
    tl.store(values + index, tl.where(spoilt, float("nan"), value))
