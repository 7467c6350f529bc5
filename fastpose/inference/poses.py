"""Estimated poses, and the files that hold them."""

import csv
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from fastpose.runtime.atomic import atomic

VERSION = 1
SUFFIXES = (".csv", ".json", ".npz")
_DECIMALS = 5


def check_suffix(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path}: poses are written as {', '.join(SUFFIXES)}")
    return path.suffix.lower()


@dataclass(frozen=True, eq=False)
class Poses:
    """A frame with nobody in it has NaN joints and scores of 0. A stream's poses have no T axis."""

    joints: np.ndarray  # (T, J, 3) metres in the camera's frame
    names: tuple[str, ...]
    scores: np.ndarray  # (T, J) in [0, 1]
    uncertainty: np.ndarray | None = None  # (T, J) expected error in metres, from a mixture-density head
    axes: str = "right down forward"

    def __len__(self) -> int:
        return len(self.joints)

    def _per_pose(self) -> dict[str, Any]:
        fields = vars(self).items()
        return {name: value for name, value in fields if value is not None and name not in ("names", "axes")}

    def __getitem__(self, index: Any) -> Self:
        """Some of the poses, chosen as in NumPy along the axes before the joints'."""
        if self.joints.ndim < 3:
            raise TypeError("this is a single pose: index its joints or its scores")
        fields = {
            name: value[index] if isinstance(value, np.ndarray) else np.asarray(value)[index].tolist()
            for name, value in self._per_pose().items()
        }
        return replace(self, **fields)

    @staticmethod
    def stack(parts: Sequence["Poses"], axis: int = 0) -> "Poses":
        """Along a new axis, as for the poses of a stream's steps."""
        fields: dict[str, Any] = {
            name: np.stack([getattr(part, name) for part in parts], axis) for name in parts[0]._per_pose()
        }
        return replace(parts[0], **fields)

    def save(self, path: str | PathLike[str]) -> None:
        """Write .csv, .json or .npz, as the name says."""
        file, poses = Path(path), Poses.stack([self]) if self.joints.ndim == 2 else self
        if poses.joints.ndim != 3:
            raise ValueError(f"{file}: a file holds the poses of one camera, such as poses[:, 0]")
        writers = {".csv": poses._write_csv, ".json": poses._write_json, ".npz": poses._write_npz}
        write = writers[check_suffix(file)]
        with atomic(file) as draft:
            write(draft)

    def _table(self) -> tuple[list[str], Iterator[np.ndarray]]:
        """The names of what is known of a joint, and each pose's (J, fields) values."""
        extras = {"score": self.scores} | (
            {} if self.uncertainty is None else {"uncertainty": self.uncertainty}
        )
        poses = zip(self.joints, *extras.values(), strict=True)
        rows = (np.column_stack(pose).astype(np.float64).round(_DECIMALS) for pose in poses)
        return [*"xyz"[: self.joints.shape[-1]], *extras], rows

    def _keys(self) -> dict[str, Sequence[Any]]:
        """The columns that say which pose a row holds."""
        return {"frame": range(len(self))}

    def _write_csv(self, path: Path) -> None:
        fields, table = self._table()
        names, keys = map(_as_text, self.names), self._keys()
        with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
            writer = csv.writer(file)
            writer.writerow([*keys, *(f"{name}_{field}" for name in names for field in fields)])
            for row, *key in zip(table, *keys.values(), strict=True):
                writer.writerow([*map(_as_text, key), *_with_gaps(row.ravel())])

    def _write_json(self, path: Path) -> None:
        fields, table = self._table()
        header = json.dumps({"version": VERSION, "unit": "m", "axes": self.axes, "names": self.names})
        with path.open("w", encoding="utf-8") as file:
            file.write(f'{header[:-1]}, "frames": [')
            for frame, row in enumerate(table):
                joints = [dict(zip(fields, values, strict=True)) for values in _with_gaps(row)]
                file.write("," * bool(frame) + "\n" + json.dumps(dict(zip(self.names, joints, strict=True))))
            file.write("\n]}\n")

    def _write_npz(self, path: Path) -> None:
        arrays = {name: value for name, value in vars(self).items() if value is not None}
        with path.open("wb") as file:
            np.savez(file, version=VERSION, **arrays)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


def _with_gaps(values: np.ndarray) -> list:
    """NaN becomes an empty cell in CSV and null in JSON."""
    return np.where(np.isnan(values), None, values).tolist()  # type: ignore[call-overload]
