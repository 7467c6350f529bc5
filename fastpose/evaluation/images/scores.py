"""An image model's PCK on labelled pictures."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from os import PathLike
from typing import Any

import numpy as np
import torch

from fastpose.data import DataError
from fastpose.data.images.crop import Patch, read_patches
from fastpose.data.images.people import ImageSet
from fastpose.data.images.readers import open_image_set
from fastpose.evaluation.images.pck import (
    HEADLINE,
    THRESHOLDS,
    curve,
    has_torso,
    relative_errors,
    torso_sizes,
)
from fastpose.evaluation.protocol import fingerprint, seen_by
from fastpose.evaluation.summaries import two_columns
from fastpose.inference.images.estimator import ImageEstimator, in_crops, in_pictures
from fastpose.inference.images.run import BEFORE_JOINT

VERSION = 1
DETECTOR, SPATIAL, JOINT = "detector alone", "with spatial model", "jointly trained"
JOINT_DETECTOR = "jointly trained, its detector alone"
TORSO = ", torso from the labels"


@dataclass(frozen=True)
class Accuracy:
    """Per cent of labelled joints, hidden ones and those outside the picture included."""

    pck: float  # within 0.2
    per_joint: dict[str, float | None]
    curve: list[float]  # within each threshold

    @classmethod
    def of(cls, errors: np.ndarray, names: tuple[str, ...]) -> "Accuracy":
        per_joint = [None if np.isnan(column).all() else curve(column)[HEADLINE] for column in errors.T]
        return cls(curve(errors)[HEADLINE], dict(zip(names, per_joint, strict=True)), curve(errors))


@dataclass(frozen=True)
class ImageScores(Accuracy):
    """The finished model's accuracy with no torso hint. `stages` has that of its parts, and that with the hint."""

    model: str
    people: int
    unscored_people: int  # with too few labels to measure the torso
    seen_people: int  # that the run was trained or selected on
    boxes: str
    reference: str  # what the thresholds are parts of
    backbone: str | None
    thresholds: list[float]
    stages: dict[str, Accuracy]

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    def table(self) -> str:
        rows = [
            ("model", self.model + (f" on the pretrained {self.backbone}" if self.backbone else "")),
            (
                "people",
                f"{self.people}, "
                + ("cropped by their labels" if self.boxes == "labels" else "in whole images"),
            ),
            ("PCK@0.2", f"{self.pck:.1f}% within 0.2 of the {self.reference}"),
        ]
        if self.unscored_people:
            rows.append(("left out", f"{self.unscored_people} more, whose labels give no {self.reference}"))
        if self.seen_people:
            rows.append(("seen in training", f"{self.seen_people} people: this is not a test score"))
        parts: dict[str, dict[str, float | None]] = {
            "stage": {name: stage.pck for name, stage in self.stages.items()},
            "joint": self.per_joint,
            "threshold": {f"{self.thresholds[at]:.2f}": self.curve[at] for at in (5, 10, 15, 20, 30, 40, 50)},
        }
        for title, values in parts.items():
            rows += [("", ""), (title, "PCK, %")]
            rows += [
                (name, "no labels" if value is None else f"{value:6.1f}") for name, value in values.items()
            ]
        return two_columns(rows)


def scored_people(estimator: ImageEstimator, data: str | PathLike[str] | ImageSet) -> ImageSet:
    """The data set's test split, or all of it if it has none."""
    data = (data if isinstance(data, ImageSet) else open_image_set(data)).with_skeleton(
        estimator.run.skeleton
    )
    return data.where(lambda person: person.test) or data


def _box_source(data: ImageSet, asked: str | None) -> str:
    if asked not in (None, "labels", "image"):
        raise ValueError(f'boxes must be "labels" or "image", got {asked!r}')
    return asked or data.default_boxes


def patches(data: ImageSet, boxes: str, shape: tuple[int, int]) -> Iterator[Patch]:
    pairs = zip(data, data.boxes(boxes), strict=True)
    for (picture, size), group in groupby(pairs, lambda pair: (pair[0].picture, pair[0].picture_size)):
        yield from read_patches(picture, [box for _, box in group], shape, size)


def _joints(
    estimator: ImageEstimator, data: ImageSet, boxes: str, before: str, after: str
) -> dict[str, np.ndarray]:
    """The estimates `before` and `after` the spatial model, under those names, from one pass of the detector."""
    model, found, torsos, done = estimator.model, defaultdict(list), data.torsos, 0
    for crops, views in estimator.batches(patches(data, boxes, estimator.shape)):
        hints = {after: None} if model.spatial is not None else {}
        if hints and model.architecture.torso:
            hints[after + TORSO] = in_crops(views, torsos[done : done + len(views)]).to(crops.device)  # type: ignore[assignment]
        with torch.inference_mode(), estimator.autocast():
            detected = model.detect(crops)
            found[before].append(in_pictures(views, model.detector_peaks(detected)[0]))
            for name, hint in hints.items():
                found[name].append(
                    in_pictures(views, model.peaks(model.refine(model.heat(detected), hint))[0])
                )
        done += len(views)
    return {name: np.concatenate(parts) for name, parts in found.items()}


def evaluate_images(
    estimator: ImageEstimator, data: str | PathLike[str] | ImageSet, boxes: str | None = None
) -> ImageScores:
    """`boxes` is "labels" or "image"; by default COCO's boxes, and whole images where a data set has none."""
    run, labelled = estimator.run, scored_people(estimator, data)
    boxes, reference = (
        _box_source(labelled, boxes),
        "torso diagonal" if has_torso(run.skeleton) else "third of the extent",
    )
    measurable = dict(zip(labelled, torso_sizes(labelled.joints, run.skeleton) > 0, strict=True))
    if not (data := labelled.where(measurable.get)):
        raise DataError(f"{labelled.root}: no person's labels give the {reference}, which PCK is measured by")
    data.check_pictures()
    if run.training["finished"] and (run.folder / BEFORE_JOINT).exists():
        earlier = ImageEstimator(run, estimator.device, estimator.dtype, BEFORE_JOINT)
        found, final = _joints(earlier, data, boxes, DETECTOR, SPATIAL), JOINT
        found |= reversed(_joints(estimator, data, boxes, JOINT_DETECTOR, JOINT).items())
    else:
        found = _joints(estimator, data, boxes, DETECTOR, SPATIAL)
        final = SPATIAL if SPATIAL in found else DETECTOR
    labels, seen = data.joints, seen_by(run)
    stages = {
        name: Accuracy.of(relative_errors(xy, labels, run.skeleton), run.skeleton.names)
        for name, xy in found.items()
    }
    return ImageScores(
        **vars(stages[final]),
        model=run.architecture.name,
        people=len(data),
        unscored_people=len(labelled) - len(data),
        seen_people=sum(fingerprint(person) in seen for person in data),
        boxes=boxes,
        reference=reference,
        backbone=run.architecture.backbone["source"] if run.architecture.backbone else None,
        thresholds=list(THRESHOLDS),
        stages=stages,
    )
