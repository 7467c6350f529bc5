"""Depth as sensors give it, turned into the one form used inside: uint16 millimetres, with 0 for a hole."""

import numpy as np

from fastpose.data.errors import DataError
from fastpose.runtime import cpu

FARTHEST = 65534  # millimetres; sensors write 65535 where they saw nothing


def _unit(depth: np.ndarray, declared: float | None) -> float:
    whole = depth.dtype.kind != "f"
    # No sensor counts whole metres, so that unit is of the same frames as floats.
    if whole and declared == 1:
        declared = None
    if whole and declared:
        return declared
    sample = depth.reshape(-1)[:: max(1, depth.size // 2000) | 1]
    if (seen := sample[(sample > 0) & (sample < 65535)]).size < 8:
        sample = depth
        seen = depth[(depth > 0) & (depth < 65535)]
    if not seen.size:
        return declared or (0.001 if whole else 1.0)
    rank = seen.size * 3 // 4
    typical = float(np.partition(seen, rank)[rank])
    # A camera's unit describes its own integers; the same frames as floats have often been put into metres.
    if not whole and 0.05 <= typical < 20 and (declared or 0) * typical < 0.2:
        return 1.0
    if declared:
        return declared
    # A few specks in an empty frame may lie at any depth, and must not stop a stream.
    if 500 <= typical <= 15000 or seen.size < sample.size // 200:
        return 0.001
    raise DataError(
        f"the depth unit is unclear: {depth.dtype} values around {typical:g} fit neither millimetres nor metres;"
        ' set the camera\'s depth_unit ("mm", "cm", "m" or the metres in one step)'
    )


def to_millimetres(depth: np.ndarray, unit: float | None = None) -> np.ndarray:
    """Any shape of depth to contiguous uint16 millimetres. Zero, negative, NaN and infinite values are holes.

    `unit` is the metres in one step. The result may be `depth` itself.
    """
    depth = np.ascontiguousarray(depth)
    if depth.dtype.kind not in "uif" or (depth.dtype.itemsize == 1 and not unit):
        raise DataError(
            f"depth must be 16-bit or wider numbers, got {depth.dtype}: is it a picture of the depth?"
        )
    if depth.dtype == np.float16:
        depth = depth.astype(np.float32)
    unit = _unit(depth, unit)
    if depth.dtype == np.uint16:
        if depth.size and depth.max() > FARTHEST:
            depth = depth * (depth <= FARTHEST)
        if unit == 0.001:
            return depth
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.multiply(depth, unit * 1000, dtype=np.float32)
        scaled += 0.5
        whole = scaled.astype(np.uint16)
    whole *= (scaled >= 1) & (scaled < FARTHEST + 1)
    return whole


def check_millimetres(frame: np.ndarray) -> None:
    """What the kernels rely on."""
    if frame.dtype != np.uint16 or frame.ndim != 2 or not frame.flags.c_contiguous:
        raise ValueError(f"frame must be a contiguous uint16 (H, W) array, got {frame.dtype} {frame.shape}")


def resample(
    frame: np.ndarray,
    grid: tuple[float, float, float, float],
    out: np.ndarray,
    near: float,
    far: float,
    *,
    least_cover: float,
    origin: float,
    gain: float,
) -> None:
    """Fills contiguous float32 `out` with `gain * (origin - depth)`, averaged over the depths from `near` to `far`.

    `grid` is its left, top, cell width and cell height in pixels. A cell is 0 unless they fill `least_cover` of it.
    """
    check_millimetres(frame)
    values = near, far, least_cover, origin, gain
    cpu.kernels().resample_depth(frame.ctypes.data, *frame.shape, *grid, *values, out.ctypes.data, *out.shape)


def shrink(frame: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """(H, W) millimetres at another size. Holes stay out of the averages; a pixel made only of holes is one."""
    out = np.empty(shape, np.float32)
    grid = (0, 0, frame.shape[1] / shape[1], frame.shape[0] / shape[0])
    resample(frame, grid, out, 0, FARTHEST, least_cover=1e-6, origin=0, gain=-1)
    return np.rint(out).astype(np.uint16)
