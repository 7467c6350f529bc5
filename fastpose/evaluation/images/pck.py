"""The percentage of correct keypoints."""

import numpy as np

from fastpose.data import Skeleton
from fastpose.evaluation.summaries import accuracy_curve

THRESHOLDS = tuple(step / 100 for step in range(51))
HEADLINE = THRESHOLDS.index(0.2)
_DIAGONALS = (("left_hip", "right_shoulder"), ("right_hip", "left_shoulder"))
_TORSO_OF_EXTENT = 1 / 3


def has_torso(skeleton: Skeleton) -> bool:
    return set(_DIAGONALS[0]) <= set(skeleton.names)


def torso_sizes(labels: np.ndarray, skeleton: Skeleton) -> np.ndarray:
    """(N,) from left hip to right shoulder, or the other diagonal where those lack labels; NaN if both do.

    A skeleton that has no such joints takes a third of the diagonal of the box around its labels.
    """
    sizes = np.full(len(labels), np.nan)
    if not has_torso(skeleton):
        sizes = _TORSO_OF_EXTENT * np.linalg.norm(
            np.fmax.reduce(labels, 1) - np.fmin.reduce(labels, 1), axis=1
        )
    for ends in _DIAGONALS:
        if set(ends) <= set(skeleton.names):
            hip, shoulder = skeleton.indices(ends)
            sizes = np.where(sizes > 0, sizes, np.linalg.norm(labels[:, hip] - labels[:, shoulder], axis=1))
    return np.where(sizes > 0, sizes, np.nan)


def relative_errors(joints: np.ndarray, labels: np.ndarray, skeleton: Skeleton) -> np.ndarray:
    """(N, J) distances in torso sizes: NaN where there is nothing to compare with, infinite without an estimate."""
    distances = np.linalg.norm(np.nan_to_num(joints, nan=np.inf) - labels, axis=-1)
    return distances / torso_sizes(labels, skeleton)[:, None]


def curve(errors: np.ndarray) -> list[float]:
    return accuracy_curve(errors, THRESHOLDS)
