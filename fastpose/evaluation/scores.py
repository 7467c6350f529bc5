"""A run's errors on labelled recordings."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch

from fastpose.data import DataError, DataSet
from fastpose.data.opening import BackgroundLike, as_data_set
from fastpose.data.recording import natural_order
from fastpose.data.room import RegionLike
from fastpose.evaluation.protocol import fingerprint, scored_recordings, seen_by
from fastpose.evaluation.subjects import Subjects
from fastpose.evaluation.summaries import accuracy_curve, two_columns
from fastpose.inference.estimator import load

VERSION = 1
THRESHOLDS_MM = tuple(range(0, 301, 10))


@dataclass(frozen=True)
class Scores:
    """Errors are Euclidean distances in the camera's frame, with no alignment, over every labelled joint.

    A labelled frame in which nobody was found has no error to average, and counts as wrong at every threshold.
    """

    model: str
    subjects: list[str]
    frames: int
    missed_frames: int
    seen_frames: int  # of recordings that the run was trained or selected on
    mpjpe_mm: float
    within_10cm: float  # per cent
    per_joint_mm: dict[str, float | None]
    per_action_mm: dict[str, float | None]
    thresholds_mm: list[int]
    accuracy: list[float]  # per cent within each threshold
    uncertainty: dict[str, float] | None  # a mixture-density head's expected error against the real one

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    def table(self) -> str:
        rows: list[tuple[str, str]] = [
            ("model", self.model),
            ("subjects", ", ".join(self.subjects)),
            ("frames", str(self.frames)),
            ("mean error", f"{self.mpjpe_mm:.1f} mm"),
            ("within 10 cm", f"{self.within_10cm:.1f}%"),
        ]
        if self.missed_frames:
            rows.append(("nobody found", f"{self.missed_frames} frames, left out of the mean"))
        if self.seen_frames:
            rows.append(("seen in training", f"{self.seen_frames} frames: this is not a test error"))
        if self.uncertainty:
            expected, real, correlation = self.uncertainty.values()
            rows.append(
                (
                    "uncertainty",
                    f"{expected:.1f} mm rms expected, {real:.1f} found, correlation {correlation:.2f}",
                )
            )
        for title, errors in (("joint", self.per_joint_mm), ("action", self.per_action_mm)):
            rows += [("", ""), (title, "error, mm")]
            rows += [
                (name, "no labels" if error is None else f"{error:9.1f}") for name, error in errors.items()
            ]
        rows += [("", ""), ("threshold", "within, %")]
        curve = zip(self.thresholds_mm, self.accuracy, strict=True)
        rows += [
            (f"{threshold} mm", f"{share:9.1f}")
            for threshold, share in curve
            if threshold and threshold % 50 == 0
        ]
        return two_columns(rows)


def _mean(errors: np.ndarray) -> float | None:
    errors = errors[np.isfinite(errors)]
    return float(errors.mean(dtype=np.float64)) if errors.size else None


def joint_errors(joints: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(T, J) millimetres: NaN where there is no label, infinite where there is a label and no estimate."""
    errors = 1000 * np.linalg.norm(joints - labels, axis=-1)
    return np.where(np.isfinite(labels).all(-1), np.where(np.isnan(errors), np.inf, errors), np.nan)


def evaluate(
    run: str | PathLike[str],
    data: str | PathLike[str] | DataSet,
    test_subjects: Subjects | None = None,
    *,
    region: RegionLike | None = None,
    background: BackgroundLike | None = None,
    device: torch.device | str | None = None,
    precision: str | None = None,
) -> Scores:
    """Score the run on `test_subjects`: by default those held out in training, or all of a data set new to it."""
    estimator = load(run, device, precision=precision)
    trained = estimator.run
    data = scored_recordings(trained, as_data_set(data, region, background, trained.skeleton), test_subjects)
    overridden = region is None and background is None and any(trained.training["room_option"].values())
    by_action: dict[str, list[np.ndarray]] = defaultdict(list)
    in_order, expected, seen, seen_frames = [np.empty((0, len(trained.skeleton)))], [], seen_by(trained), 0
    own = {*trained.training["split"]["seen"], *trained.training["split"]["held_out"]}
    for recording in data:
        if not np.isfinite(recording.joints).any():
            continue
        # The data set that the run was trained on needs no --region or --background a second time.
        bare = recording.room.region is None and recording.room.background is None
        same_room = (
            (bare or overridden) and fingerprint(recording) in own and recording.camera == trained.camera
        )
        poses = estimator.track(recording.frames, None if same_room else recording.room)
        errors = joint_errors(poses.joints, recording.joints)
        by_action[recording.action].append(errors)
        in_order.append(errors)
        seen_frames += int((~np.isnan(errors)).any(1).sum()) * (fingerprint(recording) in seen)
        if poses.uncertainty is not None:
            expected.append(1000 * poses.uncertainty)
    errors = np.concatenate(in_order)
    if (mean := _mean(errors)) is None:
        raise DataError(
            f"{data.root}: no frame of subjects {', '.join(data.subjects)} has both a person and labels"
        )
    accuracy = accuracy_curve(errors, THRESHOLDS_MM)
    return Scores(
        model=trained.architecture.name,
        subjects=data.subjects,
        frames=int((~np.isnan(errors)).any(1).sum()),
        missed_frames=int(np.isinf(errors).any(1).sum()),
        seen_frames=seen_frames,
        mpjpe_mm=mean,
        within_10cm=accuracy[THRESHOLDS_MM.index(100)],
        per_joint_mm=dict(zip(trained.skeleton.names, map(_mean, errors.T), strict=True)),
        per_action_mm={
            name: _mean(np.concatenate(by_action[name])) for name in sorted(by_action, key=natural_order)
        },
        thresholds_mm=list(THRESHOLDS_MM),
        accuracy=accuracy,
        uncertainty=_calibration(np.concatenate(expected), errors) if expected else None,
    )


def _calibration(expected: np.ndarray, errors: np.ndarray) -> dict[str, float]:
    scored = np.isfinite(errors)
    expected, errors = expected[scored], errors[scored]
    spread = expected.std() * errors.std()
    return {
        "expected_rms_mm": float(np.sqrt(np.mean(expected**2))),
        "error_rms_mm": float(np.sqrt(np.mean(errors**2))),
        "correlation": float(np.mean((expected - expected.mean()) * errors) / spread) if spread else 0.0,
    }
