"""Named joints and the bones between them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from fastpose.data.errors import DataError

_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
# "left_wrist", "Wrist.L", "LeftWrist", "wristLeft", "LWrist" and "lWrist" all name a side; "lower_arm" does not.
_SIDE = re.compile(
    r"(?i:(?<![a-z])(?:left|right))|Left|Right|(?<![A-Za-z])[lLrR](?![A-Za-z])|^[lLrR](?=[A-Z][a-z])|(?<=[a-z])[LR]$"
)


def side_and_part(name: str) -> tuple[str, str]:
    """The word or letter for the side, in lower case ("" if there is none), and the rest of the name."""
    found = _SIDE.search(name)
    return (found[0].lower(), name[: found.start()] + "|" + name[found.end() :]) if found else ("", name)


@dataclass(frozen=True)
class Skeleton:
    """Joint names in label order, and bones as pairs of indices. Left and right are read from the names."""

    names: tuple[str, ...]
    bones: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        if not self.names or len(set(self.names)) != len(self.names):
            raise DataError(f"a skeleton needs joints with distinct names, got {list(self.names)}")

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def from_chains(cls, names: Sequence[str], chains: Sequence[Sequence[str]]) -> "Skeleton":
        """Each chain lists joints that bones join one after another."""
        if unknown := [name for chain in chains for name in chain if name not in names]:
            raise DataError(f"bones name {unknown[0]!r}, which is not among the joints")
        indices = [[names.index(name) for name in chain] for chain in chains]
        return cls(tuple(names), tuple(bone for chain in indices for bone in pairwise(chain)))

    @classmethod
    def from_names(cls, names: Sequence[str]) -> "Skeleton":
        """With the bones of the known skeleton that has most of these joints."""
        closest = max(SKELETONS.values(), key=lambda known: len(set(known.names) & set(names)))
        return cls.from_chains(
            names, [bone for bone in closest.to_dict()["bones"] if set(bone) <= set(names)]
        )

    @cached_property
    def _parts(self) -> list[tuple[str, str]]:
        parts, lowered = [side_and_part(name) for name in self.names], set(map(str.lower, self.names))
        # The "l" of "lwri" is a side only because there is an "rwri".
        for joint, name in enumerate(self.names):
            side = name[:1].lower()
            if (
                not parts[joint][0]
                and side in _OTHER_SIDE
                and _OTHER_SIDE[side] + name[1:].lower() in lowered
            ):
                parts[joint] = side, name[1:]
        return parts

    @cached_property
    def mirror(self) -> tuple[int, ...]:
        """For each joint, the one that takes its place in a mirror image."""
        index = {part: joint for joint, part in enumerate(self._parts)}
        others = ((_OTHER_SIDE.get(side, ""), part) for side, part in self._parts)
        return tuple(index.get(other, joint) for joint, other in enumerate(others))

    @cached_property
    def sides(self) -> tuple[str, ...]:
        """For each joint "l", "r" or ""."""
        return tuple(side[:1] for side, _ in self._parts)

    @property
    def symmetric(self) -> bool:
        """Whether a mirror image can be labelled: there are sides, and every left joint has its right."""
        sided = [joint for joint, side in enumerate(self.sides) if side]
        return bool(sided) and all(self.mirror[joint] != joint for joint in sided)

    def indices(self, names: Sequence[str]) -> list[int]:
        if missing := [name for name in names if name not in self.names]:
            raise DataError(
                f"wrong skeleton: it has no {', '.join(missing)}; its joints are {', '.join(self.names)}"
            )
        return [self.names.index(name) for name in names]

    def to_dict(self) -> dict[str, Any]:
        return {"joints": list(self.names), "bones": [[self.names[a], self.names[b]] for a, b in self.bones]}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Skeleton":
        return cls.from_chains(fields["joints"], fields.get("bones", ()))


def _both(*parts: str) -> list[str]:
    return [f"{side}_{part}" for side in ("left", "right") for part in parts]


def _limbs(root: str, *parts: str) -> list[list[str]]:
    return [[root, *(f"{side}_{part}" for part in parts)] for side in ("left", "right")]


_ARM, _LEG = ("shoulder", "elbow", "wrist"), ("hip", "knee", "ankle")

THESIS = Skeleton.from_chains(
    ["head", "neck", *_both(*_ARM), *_both(*_LEG)],
    [["head", "neck"], *_limbs("neck", *_ARM), *_limbs("neck", *_LEG), _both("hip")],
)
KINECT = Skeleton.from_chains(
    ["head", "neck", "spine", "pelvis", *_both(*_ARM, "hand"), *_both(*_LEG, "foot")],
    [["head", "neck", "spine", "pelvis"], *_limbs("neck", *_ARM, "hand"), *_limbs("pelvis", *_LEG, "foot")],
)
ITOP = Skeleton.from_chains(
    [
        *("head", "neck"),
        *(name for part in ("shoulder", "elbow", "hand") for name in _both(part)[::-1]),
        "torso",
        *(name for part in ("hip", "knee", "foot") for name in _both(part)[::-1]),
    ],
    [
        ["head", "neck", "torso"],
        *_limbs("neck", "shoulder", "elbow", "hand"),
        *_limbs("torso", "hip", "knee", "foot"),
    ],
)
HUMAN36M = Skeleton.from_chains(
    ["pelvis", *_both(*_LEG)[3:], *_both(*_LEG)[:3], "spine", "neck", "nose", "head", *_both(*_ARM)],
    [["head", "nose", "neck", "spine", "pelvis"], *_limbs("neck", *_ARM), *_limbs("pelvis", *_LEG)],
)
SKELETONS = {"thesis": THESIS, "kinect": KINECT, "itop": ITOP, "human3.6m": HUMAN36M}
