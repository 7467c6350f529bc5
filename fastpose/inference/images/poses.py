"""Poses in pictures and video, and the files that hold them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from fastpose.inference.poses import Poses


@dataclass(frozen=True, eq=False, kw_only=True)
class ImagePoses(Poses):
    """One row per person. `joints` is (N, J, 2): x, y in pixels of the upright picture."""

    image_ids: np.ndarray  # (N,): a frame's number, or a picture's id
    boxes: np.ndarray  # (N, 4) x, y, width, height; the whole picture where none was given
    files: Sequence[str] | None = None  # of pictures
    seconds: np.ndarray | None = None  # of a video's frames
    axes: str = "right down"

    def _keys(self) -> dict[str, Sequence[Any]]:
        ids = self.image_ids.tolist()
        keys: dict[str, Sequence[Any]] = {"frame": ids} if self.files is None else {"file": self.files}
        if self.seconds is not None:
            keys["seconds"] = self.seconds.round(4).tolist()
        return keys | {"person": [at for _, rows in groupby(self.files or ids) for at, _ in enumerate(rows)]}

    def _write_json(self, path: Path) -> None:
        """COCO's results format, with each joint's score where its annotations have the visibility."""
        _, table = self._table()
        keys = self._keys()
        with path.open("w", encoding="utf-8") as file:
            file.write("[")
            for at, row in enumerate(table):
                entry = {
                    "image_id": int(self.image_ids[at]),
                    "category_id": 1,
                    "keypoints": row.ravel().tolist(),
                    "score": round(float(row[:, 2].mean()), 5),
                    **{name: values[at] for name, values in keys.items()},
                }
                file.write("," * bool(at) + "\n" + json.dumps(entry))
            file.write("\n]\n")
