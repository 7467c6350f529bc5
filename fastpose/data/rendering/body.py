"""Bodies of different heights and builds, made of rounded cones around the skeleton."""

from dataclasses import dataclass

import numpy as np

from fastpose.data.rendering.motion import JOINT, PARENT, SIDES, Motion, unit

# For a person 1.75 m tall, in metres: each joint's distance from its parent, and the flesh around it.
_LENGTHS = {"spine": 0.24, "neck": 0.29, "head": 0.17, "shoulder": 0.185, "elbow": 0.29, "wrist": 0.26}
_LENGTHS |= {"hand": 0.11, "hip": 0.095, "knee": 0.43, "ankle": 0.42, "foot": 0.16}
_RADII = {"pelvis": 0.105, "spine": 0.1, "neck": 0.055, "head": 0.09, "shoulder": 0.055, "elbow": 0.042}
_RADII |= {"wrist": 0.028, "hand": 0.032, "hip": 0.092, "knee": 0.056, "ankle": 0.038, "foot": 0.03}
_BONY = ("head", "wrist", "hand", "ankle", "foot")
HEAD_CONES = 3  # they come first


@dataclass(frozen=True)
class Body:
    """`height` is in metres. The rest are factors on an average adult's proportions."""

    height: float = 1.75
    girth: float = 1.0
    belly: float = 1.0
    shoulders: float = 1.0
    hips: float = 1.0
    arms: float = 1.0
    legs: float = 1.0

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Body":
        low, high = (1.55, 0.85, 0.95, 0.9, 0.9, 0.95, 0.96), (1.92, 1.25, 1.25, 1.1, 1.15, 1.05, 1.04)
        return cls(*rng.uniform(low, high).tolist())

    def length(self, joint: str) -> float:
        part = joint.rpartition("_")[2]
        factors = {"shoulder": self.shoulders, "hip": self.hips, "elbow": self.arms, "wrist": self.arms}
        factors |= {"knee": self.legs, "ankle": self.legs}
        return _LENGTHS[part] * factors.get(part, 1) * self.height / 1.75

    def radius(self, joint: str) -> float:
        part = joint.rpartition("_")[2]
        return _RADII[part] * self.girth ** (0.25 if part in _BONY else 1) * (self.height / 1.75) ** 0.5

    def pose(self, motion: Motion) -> np.ndarray:
        """(T, 20, 3) joints, with the pelvis at the origin."""
        joints = np.zeros_like(motion.directions)
        for joint, parent in PARENT.items():
            bone = self.length(joint) * motion.directions[:, JOINT[joint]]
            joints[:, JOINT[joint]] = joints[:, JOINT[parent]] + bone
        return joints

    def lowest(self, joints: np.ndarray, names: list[str]) -> np.ndarray:
        """(T,) the height of the lowest skin at the named joints."""
        return np.min([joints[:, JOINT[name], 1] - self.radius(name) for name in names], axis=0)

    def cones(self, joints: np.ndarray) -> np.ndarray:
        """(T, 20, 3) joints to (T, cones, 2, 4): centre and radius of the sphere at each end."""
        at = {name: joints[:, index] for name, index in JOINT.items()}
        scale, chest_radius = self.height / 1.75, self.radius("spine")
        shoulders, hips = at["left_shoulder"] - at["right_shoulder"], at["left_hip"] - at["right_hip"]
        up, crown = unit(at["neck"] - at["spine"]), unit(at["head"] - at["neck"])
        front, face = unit(np.cross(shoulders, up)), unit(np.cross(shoulders, crown))
        waist_across = unit(unit(shoulders) + unit(hips)) * self.length("hip")

        def sphere(centre: np.ndarray, radius: float) -> np.ndarray:
            return np.column_stack([centre, np.full(len(centre), radius)])

        def joint(name: str) -> np.ndarray:
            return sphere(at[name], self.radius(name))

        skull = self.radius("head")
        chest = at["neck"] - 0.125 * scale * up + 0.01 * front
        belly = sphere(at["spine"] - 0.06 * scale * up + 0.02 * self.belly * front, chest_radius * self.belly)
        pairs = [
            (joint("neck"), sphere(at["head"], 0.6 * skull)),
            (
                sphere(at["head"] + 0.015 * crown, skull),
                sphere(at["head"] - 0.06 * crown + 0.04 * face, 0.55 * skull),
            ),
            (sphere(at["head"] + 0.08 * face, 0.015), sphere(at["head"] + 0.1 * face - 0.025 * crown, 0.015)),
            (sphere(chest, 1.05 * chest_radius), belly),
            (belly, joint("pelvis")),
        ]
        for side, sign in SIDES.items():
            ribs = sphere(chest + sign * 0.2 * shoulders, chest_radius)
            waist = sphere(at["spine"] + sign * 0.55 * waist_across, 0.92 * chest_radius)
            pairs += [(ribs, waist), (waist, joint(f"{side}_hip")), (ribs, joint(f"{side}_shoulder"))]
            limbs = (
                f"{side}_{part}" for part in ("shoulder", "elbow", "wrist", "hand", "knee", "ankle", "foot")
            )
            pairs += [(joint(PARENT[name]), joint(name)) for name in limbs]
        return np.array(pairs, np.float32).transpose(2, 0, 1, 3).copy()
