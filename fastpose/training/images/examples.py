"""A data set made ready for the image models."""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpose.data import DataError
from fastpose.data.images.augment import Augmentation
from fastpose.data.images.crop import Patch, View, read_patches
from fastpose.data.images.people import ImageSet
from fastpose.evaluation.protocol import fingerprint
from fastpose.training.images.moved_maps import UPRIGHT
from fastpose.training.images.recipe import ImageRecipe

_MOST_VALIDATION_PICTURES = 500
_LEAST_VALIDATION_PICTURES = 10  # fewer would pick the weights by chance
_REACH = 1.7  # of a patch, in crops: enough for a turned and widened view
_CACHE_BYTES = 2**31


class Step(NamedTuple):
    people: np.ndarray
    seed: int  # of their augmentation


class Batch(NamedTuple):
    crops: Tensor  # (N, 3, H, W)
    points: Tensor  # (N, J + 1, 2) in crop pixels: the joints, then the torso; NaN where unknown
    turns: Tensor  # (N,) of each crop's view


def shuffled_steps(count: int, batch: int, rng: np.random.Generator) -> list[Step]:
    """Whole batches that hold each of `count` indices at least once."""
    order = np.resize(rng.permutation(count), (-(-count // batch), batch))
    return [
        Step(row, seed)
        for row, seed in zip(order, rng.integers(2**63, size=len(order)).tolist(), strict=True)
    ]


class ImageExamples:
    """The split into training, validation and test people, and batches of the first two."""

    def __init__(self, data: ImageSet, recipe: ImageRecipe):
        rest, self.test = data.where(lambda person: not person.test), data.where(lambda person: person.test)
        if not len(rest):
            raise DataError(f"{data.root}: no labelled person is left to train on")
        rest.check_pictures()
        pictures = list(dict.fromkeys(person.picture for person in rest))
        count = min(round(recipe.validation * len(pictures)), _MOST_VALIDATION_PICTURES)
        order = np.random.default_rng(0).permutation(len(pictures))
        chosen = {pictures[at] for at in order[: count * (count >= _LEAST_VALIDATION_PICTURES)]}
        self.training = rest.where(lambda person: person.picture not in chosen)
        self.validation = rest.where(lambda person: person.picture in chosen)
        self.box_source, self.shape = recipe.boxes or data.default_boxes, (recipe.height, recipe.width)
        mirror = recipe.mirror if data.skeleton.symmetric else 0.0
        self.augmentation = Augmentation(
            mirror, recipe.scale, recipe.rotation, recipe.colour, recipe.occlusion
        )
        self.upright = replace(self.augmentation, rotation=min(recipe.rotation, UPRIGHT), any_turn=0)
        self.mirror = [*data.skeleton.mirror, len(data.skeleton)]
        self._points = _points(self.training)
        largest = 3 * (1.5 * _REACH * max(self.shape)) ** 2
        self._patch = lru_cache(int(_CACHE_BYTES / largest))(lambda at: self._read(self.training, at))

    def _read(self, data: ImageSet, at: int) -> Patch:
        person = data.people[at]
        box = person.labelled_box() if self.box_source == "labels" else None
        return read_patches(person.picture, [box], self.shape, person.picture_size, _REACH)[0]

    def split(self) -> dict[str, object]:
        return {
            "training_people": len(self.training),
            "validation_people": len(self.validation),
            "seen": sorted({fingerprint(person) for person in (*self.training, *self.validation)}),
            "held_out": sorted({fingerprint(person) for person in self.test}),
        }

    def batch(self, step: Step, upright: bool = False) -> Batch:
        rng, crops, drawn = np.random.default_rng(step.seed), [], []
        with torch.autocast("cpu", enabled=False):
            for at in step.people.tolist():
                view, xy = self._drawn(at, rng, upright)
                crops.append(self._patch(at).crop(view))
                drawn.append((view, xy))
            changed = self.augmentation.occlude(self.augmentation.recolour(torch.stack(crops), rng), rng)
        return Batch(changed, *_labels(drawn))

    def upright_points(self, people: np.ndarray, rng: np.random.Generator) -> Tensor:
        """Those of a batch, without the work of cropping it."""
        return _labels([self._drawn(at, rng, upright=True) for at in people.tolist()])[0]

    def _drawn(self, at: int, rng: np.random.Generator, upright: bool) -> tuple[View, np.ndarray]:
        view, mirrored = (self.upright if upright else self.augmentation).view(self._patch(at).view, rng)
        return view, self._points[at][self.mirror] if mirrored else self._points[at]

    @cached_property
    def checks(self) -> Batch | None:
        """The validation people, cropped as `predict` would."""
        if not len(self.validation):
            return None
        crops: list[Tensor] = []
        views: list[View] = []
        for at in range(len(self.validation)):
            patch = self._read(self.validation, at)
            crops.append(patch.crop())
            views.append(patch.view)
        return Batch(torch.stack(crops), *_labels(list(zip(views, _points(self.validation), strict=True))))


def _labels(people: list[tuple[View, np.ndarray]]) -> tuple[Tensor, Tensor]:
    """From each one's view, and points in the picture."""
    points = np.array([view.to_crop(xy) for view, xy in people], np.float32)
    return torch.from_numpy(points), torch.tensor([view.turn for view, _ in people], dtype=torch.float32)


def _points(data: ImageSet) -> np.ndarray:
    return np.concatenate([data.joints, data.torsos[:, None]], 1)
