"""Built-in motion: key poses drawn at random for each action, joined smoothly, with a rhythm on top.

Every take draws its own poses and timing, so no two recordings share their motion.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.spatial.transform import Rotation

from fastpose.data.rendering.motion import JOINT, LIE_DOWN, SIDES, Motion, unit

Ranges = Mapping[str, tuple[float, float]]

# Degrees. "turn" is about the body's long axis; "lift" is forwards and "spread" sideways.
_TRUNK: Ranges = {
    "turn": (-30, 30),
    "bend": (-4, 10),
    "lean": (-5, 5),
    "twist": (-12, 12),
    "nod": (-8, 15),
    "tilt": (-10, 10),
}
_LIMBS: Ranges = {"arm_lift": (-8, 20), "arm_spread": (8, 22), "arm_twist": (-10, 30), "elbow": (5, 35)}
_LIMBS = {**_LIMBS, "leg_lift": (0, 8), "leg_spread": (1, 9), "leg_twist": (-20, 0), "knee": (0, 10)}
_FREE_ARMS: Ranges = {
    "arm_lift": (-10, 130),
    "arm_spread": (5, 80),
    "arm_twist": (-30, 60),
    "elbow": (0, 110),
}
_BED_ARMS: Ranges = {"arm_lift": (-8, 25), "arm_spread": (5, 35), "arm_twist": (20, 85), "elbow": (0, 110)}
_BED_LEGS: Ranges = {"fold": (0, 45), "leg_spread": (0, 14), "leg_twist": (-35, 10)}


@dataclass(frozen=True)
class Action:
    """Each angle goes to a new value in its range about every `hold` seconds.

    `swing` adds (amplitude, phase in turns) at about `rate` per second, with the right side `lag` turns behind.
    Two more angles move several joints: "fold" draws a foot up towards its hip, and "crouch" does so with both.
    """

    ranges: Ranges = field(default_factory=dict)
    hold: float = 1.2
    swing: Ranges = field(default_factory=dict)
    rate: float = 0.8
    lag: float = 0.5


STANDING = {
    "reach": Action({**_FREE_ARMS, "twist": (-25, 25)}, 0.9),
    "walk": Action(
        {"turn": (-70, 70), "leg_lift": (8, 14), "knee": (26, 32)},
        2.5,
        {"leg_lift": (24, 0), "knee": (26, 0.2), "arm_lift": (25, 0.5), "elbow": (10, 0.5)},
    ),
    "wave": Action(
        {"arm_spread": (15, 120), "arm_twist": (-90, -50), "elbow": (40, 70)}, 1.8, {"elbow": (28, 0)}, 1.4
    ),
    "squat": Action(
        {"crouch": (34, 44), "arm_lift": (30, 60)}, 1.5, {"crouch": (34, 0), "arm_lift": (35, 0)}, 0.4, 0
    ),
    "box": Action(
        {"arm_lift": (45, 65), "elbow": (60, 75), "crouch": (3, 18), "leg_spread": (5, 14)},
        1.0,
        {"arm_lift": (30, 0), "elbow": (55, 0.5), "twist": (15, 0.5)},
    ),
    "bend": Action({"bend": (-10, 70), "lean": (-25, 25), "arm_lift": (0, 80), "crouch": (0, 20)}),
    "jumping_jack": Action(
        {"arm_spread": (70, 85), "leg_spread": (10, 14)},
        2,
        {"arm_spread": (62, 0), "leg_spread": (10, 0)},
        0.7,
        0,
    ),
    "dance": Action(
        {**_FREE_ARMS, "fold": (-30, 55), "leg_spread": (0, 22), "lean": (-18, 18), "turn": (-50, 50)}, 0.7
    ),
}
IN_BED = {
    "toss": Action({**_BED_ARMS, **_BED_LEGS, "turn": (-50, 50)}, 1.0),
    "roll_over": Action(
        {**_BED_ARMS, "arm_lift": (10, 50), "turn": (-100, 100), "crouch": (0, 35), "fold": (0, 25)}, 1.5
    ),
    "draw_up_legs": Action({**_BED_ARMS, **_BED_LEGS, "fold": (-10, 65), "turn": (-15, 15)}, 0.9),
    "eat": Action(
        {
            **_BED_LEGS,
            "bend": (15, 35),
            "arm_lift": (5, 35),
            "arm_twist": (25, 55),
            "elbow": (70, 95),
            "turn": (-10, 10),
        },
        1.5,
        {"elbow": (40, 0)},
        0.4,
    ),
    "reach": Action(
        {**_FREE_ARMS, **_BED_LEGS, "arm_lift": (-10, 90), "arm_spread": (5, 55), "bend": (0, 20)}, 1.1
    ),
    "sit_up": Action(
        {**_BED_ARMS, **_BED_LEGS, "bend": (-10, 55), "lean": (-12, 12), "turn": (-15, 15)}, 1.3
    ),
    "sleep": Action({**_BED_ARMS, **_BED_LEGS, "turn": (-80, 80)}, 3.0, {"bend": (0.7, 0)}, 0.25),
    "clonic": Action(
        {**_BED_ARMS, **_BED_LEGS}, 1.5, {"elbow": (14, 0), "fold": (5, 0.1), "nod": (4, 0.2)}, 3.0, 0.05
    ),
}


def _angles(action: Action, times: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    def wander(low: float, high: float, hold: float = action.hold) -> np.ndarray:
        gaps = hold * rng.uniform(0.6, 1.4, int(times[-1] / (0.6 * hold)) + 5)
        keys = np.cumsum(gaps) - gaps[0] - rng.uniform(0, hold)
        return PchipInterpolator(keys, rng.uniform(low, high, len(keys)))(times)

    phase = action.rate * rng.uniform(0.8, 1.2) * times + wander(0, 0.4, 2) + rng.random()
    angles = {}
    for name, usual in {**_TRUNK, "crouch": (0, 0), **_LIMBS, "fold": (0, 0)}.items():
        amplitude, lead = action.swing.get(name, (0, 0))
        sided = {f"left_{name}": 0, f"right_{name}": action.lag} if name in (*_LIMBS, "fold") else {name: 0}
        for key, lag in sided.items():
            angles[key] = wander(*action.ranges.get(name, usual))
            if amplitude:
                angles[key] += amplitude * wander(0.7, 1.05) * np.sin(2 * np.pi * (phase + lead - lag))
    return angles


def _rotation(axes: str, *degrees: np.ndarray) -> np.ndarray:
    return Rotation.from_euler(axes, np.column_stack(degrees), degrees=True).as_matrix()


def perform(action: Action, frames: int, fps: float, rng: np.random.Generator, lying: bool = False) -> Motion:
    """One take of `action`."""
    angle = _angles(action, np.arange(frames) / fps, rng)
    crouch = np.maximum(angle["crouch"], 0)
    bend = angle["bend"] + (0.2 if lying else 0.5) * crouch
    pelvis = _rotation("Y", angle["turn"])
    back = pelvis @ _rotation("XZ", 0.7 * bend, 0.6 * angle["lean"])
    chest = pelvis @ _rotation("XZY", bend, angle["lean"], angle["twist"])
    bones = {"spine": back[..., 1], "neck": chest[..., 1]}
    bones["head"] = (chest @ _rotation("XZ", angle["nod"] + 8, angle["tilt"]))[..., 1]
    for side, sign in SIDES.items():
        of = {name: angle[f"{side}_{name}"] for name in (*_LIMBS, "fold")}
        fold = np.minimum(np.maximum(of["fold"], 0) + crouch, 75)
        arm = chest @ _rotation("XZY", -of["arm_lift"], sign * of["arm_spread"], -sign * of["arm_twist"])
        forearm = arm @ _rotation("X", -np.clip(of["elbow"], 0, 145))
        thigh = pelvis @ _rotation(
            "XZY", -of["leg_lift"] - fold, sign * of["leg_spread"], -sign * of["leg_twist"]
        )
        shin = thigh @ _rotation("X", np.clip(of["knee"] + 1.8 * fold, 0, 140))
        foot = shin @ _rotation("X", np.full(frames, 37) if lying else 22 - 0.7 * crouch)
        limbs = {"shoulder": chest @ (sign, -0.25, 0), "elbow": -arm[..., 1], "wrist": -forearm[..., 1]}
        limbs |= {"hand": -forearm[..., 1], "hip": pelvis @ (sign, -0.3, 0), "knee": -thigh[..., 1]}
        limbs |= {"ankle": -shin[..., 1], "foot": foot[..., 2]}
        bones |= {f"{side}_{part}": direction for part, direction in limbs.items()}
    motion = Motion(unit(np.stack([bones.get(name, np.zeros((frames, 3))) for name in JOINT], axis=1)))
    return motion.rotated(LIE_DOWN) if lying else motion
