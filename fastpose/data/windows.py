"""Cutting recordings into windows, and ordering them into an epoch's batches.

An epoch is a pure function of its generator, augmentation included, so a resumed run can skip to any batch.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from fastpose.data.augment import DRAWS

WINDOW = np.dtype(
    [("recording", np.int64), ("start", np.int64), ("length", np.int64), ("draws", np.float32, DRAWS)]
)


def windows(lengths: Sequence[int], size: int, stride: int | None = None) -> np.ndarray:
    """Windows that cover every frame of recordings of `lengths`, in order.

    Without `stride` they abut, and a recording's last one may be short. With a smaller one they slide, and the
    last one ends with the recording.
    """
    stride = size if stride is None else stride
    if not 1 <= stride <= size:
        raise ValueError(f"windows need 1 <= stride <= size, got stride {stride} and size {size}")
    parts = [np.zeros(0, WINDOW)]
    for recording, length in enumerate(lengths):
        starts = np.arange(0, length, stride)
        if stride < size:
            starts = np.unique(np.minimum(starts, max(0, length - size)))
        part = np.zeros(len(starts), WINDOW)
        part["recording"], part["start"], part["length"] = (
            recording,
            starts,
            np.minimum(size, length - starts),
        )
        parts.append(part)
    return np.concatenate(parts)


def shuffled_batches(
    lengths: Sequence[int], size: int, batch: int, rng: np.random.Generator, stride: int | None = None
) -> list[np.ndarray]:
    """One epoch for fresh state: batches of `batch` windows in random order; the last may be smaller."""
    chosen = rng.permutation(windows(lengths, size, stride))
    chosen["draws"] = rng.random((len(chosen), DRAWS), np.float32)
    return [chosen[at : at + batch] for at in range(0, len(chosen), batch)]


def persistent_batches(
    lengths: Sequence[int], size: int, batch: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """One epoch for persistent state: row i of each batch goes on where row i of the one before stopped.

    A window with `start` 0 begins a recording, which keeps one augmentation throughout. A row that has run out
    holds windows of length 0.
    """
    pieces = windows(lengths, size)
    pieces["draws"] = rng.random((len(lengths), DRAWS), np.float32)[pieces["recording"]]
    takes = np.split(pieces, np.searchsorted(pieces["recording"], np.arange(1, len(lengths))))
    ends = [(0, row) for row in range(min(batch, len(takes)))]
    placed = []
    for recording in rng.permutation(len(takes)):
        step, row = ends[0]
        heapq.heapreplace(ends, (step + len(takes[recording]), row))
        placed.append((step, row, takes[recording]))
    epoch = np.zeros((max(ends)[0], len(ends)), WINDOW)
    for step, row, take in placed:
        epoch[step : step + len(take), row] = take
    return list(epoch)
