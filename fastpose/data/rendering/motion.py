"""Motion apart from any body: which way each bone points.

The world's y is up. At rest a person faces +z, with their left towards +x.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from fastpose.data.skeleton import KINECT

JOINT = {name: index for index, name in enumerate(KINECT.names)}
SIDES = {"left": 1, "right": -1}
_CHAINS: list[tuple[str, ...]] = [("pelvis", "spine", "neck", "head")]
_CHAINS += [
    ("neck", *(f"{side}_{part}" for part in ("shoulder", "elbow", "wrist", "hand"))) for side in SIDES
]
_CHAINS += [("pelvis", *(f"{side}_{part}" for part in ("hip", "knee", "ankle", "foot"))) for side in SIDES]
PARENT = {chain[at]: chain[at - 1] for chain in _CHAINS for at in range(1, len(chain))}  # parents come first
LIE_DOWN = Rotation.from_euler("x", -90, degrees=True)  # onto the back, with the head towards -z


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


@dataclass(frozen=True, eq=False)
class Motion:
    """`directions` (T, 20, 3) are unit vectors to each Kinect joint from its parent.

    `travel` (T, 3) is the pelvis's path in leg lengths. Without it the body rests on the ground in every frame.
    """

    directions: np.ndarray
    travel: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.directions)

    @property
    def trunk(self) -> np.ndarray:
        """(T, 3) from pelvis to neck."""
        return unit(self.directions[:, JOINT["spine"]] + self.directions[:, JOINT["neck"]])

    @property
    def across(self) -> np.ndarray:
        """(T, 3) from the right hip to the left."""
        return unit(self.directions[:, JOINT["left_hip"]] - self.directions[:, JOINT["right_hip"]])

    def rotated(self, rotation: Rotation) -> "Motion":
        matrix = rotation.as_matrix().T
        return replace(
            self,
            directions=self.directions @ matrix,
            travel=None if self.travel is None else self.travel @ matrix,
        )

    def turned(self, source: np.ndarray, degrees: float) -> "Motion":
        """Turned about the vertical until the mean of (T, 3) `source` points `degrees` from +z towards +x."""
        x, _, z = source.mean(0)
        return self.rotated(Rotation.from_euler("y", np.radians(degrees) - np.arctan2(x, z)))
