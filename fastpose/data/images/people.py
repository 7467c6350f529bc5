"""Labelled people in pictures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastpose.data.errors import DataError, naming
from fastpose.data.images.pictures import Size
from fastpose.data.skeleton import Skeleton

TORSO = ("left_shoulder", "right_shoulder", "left_hip", "right_hip")
_BEYOND_JOINTS = 1.1  # a person's outline against their joints' extent


class Box(NamedTuple):
    """Tight around a person, in pixels, as COCO gives it."""

    x: float
    y: float
    width: float
    height: float

    @classmethod
    def of(cls, numbers: Any) -> "Box":
        try:
            box = cls(*map(float, numbers.split(",") if isinstance(numbers, str) else numbers))
        except (TypeError, ValueError):
            raise DataError(f"a box is four numbers, x, y, width and height; got {numbers!r}") from None
        if not np.isfinite(box).all() or min(box.width, box.height) <= 0:
            raise DataError(f"a box needs finite numbers and a positive width and height, got {tuple(box)}")
        return box


@dataclass(frozen=True, eq=False)
class Person:
    picture: Path
    joints: np.ndarray  # (J, 2) x, y in pixels; NaN where there is no label
    test: bool = False  # in the makers' test split
    box: Box | None = None
    torso: tuple[float, float] | None = None  # its centre, where the data set gives it
    picture_size: Size | None = None  # as the labels state it

    def labelled_box(self) -> Box:
        """The data set's own, or else one around the joints."""
        if self.box:
            return self.box
        low, high = np.nanmin(self.joints, 0), np.nanmax(self.joints, 0)
        size = np.maximum(_BEYOND_JOINTS * (high - low), 16)
        return Box.of([*(low + high + 1 - size) / 2, *size])


@dataclass(frozen=True, eq=False)
class ImageSet:
    """People with at least one labelled joint. Their pictures stay on disk."""

    root: Path
    format: str
    skeleton: Skeleton
    people: tuple[Person, ...]

    def __len__(self) -> int:
        return len(self.people)

    def __iter__(self) -> Iterator[Person]:
        return iter(self.people)

    def where(self, keep: Callable[[Person], object]) -> "ImageSet":
        return replace(self, people=tuple(filter(keep, self.people)))

    def with_skeleton(self, skeleton: Skeleton) -> "ImageSet":
        """Selects and orders the joints by name."""
        with naming(self.root):
            order = self.skeleton.indices(skeleton.names)
        people = (replace(person, joints=person.joints[order]) for person in self)
        return replace(
            self, skeleton=skeleton, people=tuple(p for p in people if np.isfinite(p.joints).any())
        )

    @property
    def joints(self) -> np.ndarray:
        """(N, J, 2)."""
        return np.array([person.joints for person in self], np.float32).reshape(-1, len(self.skeleton), 2)

    @property
    def torsos(self) -> np.ndarray:
        """(N, 2) centres: the data set's own, or the mean of shoulders and hips; NaN where neither is known."""
        found = np.full((len(self), 2), np.nan, np.float32)
        if set(TORSO) <= set(self.skeleton.names):
            found = self.joints[:, self.skeleton.indices(TORSO)].mean(1)
        return np.array([p.torso or mean for p, mean in zip(self, found, strict=True)], np.float32).reshape(
            -1, 2
        )

    def boxes(self, source: str) -> list[Box | None]:
        """From "labels"; or "image", for which each is None."""
        return [person.labelled_box() if source == "labels" else None for person in self]

    @property
    def default_boxes(self) -> str:
        return "labels" if any(person.box for person in self) else "image"

    def check_pictures(self) -> None:
        if missing := sorted(path for path in {person.picture for person in self} if not path.is_file()):
            others = f", and {len(missing) - 1} more of the labelled pictures are missing" * (
                len(missing) > 1
            )
            raise DataError(f"{missing[0]}: no such file{others}")
