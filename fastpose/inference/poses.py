"""Estimated poses, and the files that hold them."""

import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fastpose.inference.atomic import atomic

VERSION = 1
SUFFIXES = (".csv", ".json", ".npz")
_DECIMALS = 5


def check_suffix(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path}: poses are written as {', '.join(SUFFIXES)}")
    return path.suffix.lower()


@dataclass(frozen=True, eq=False)
class Poses:
    """A frame with nobody in it has NaN joints and scores of 0."""

    joints: np.ndarray  # (T, J, 3) metres in the camera's frame
    names: tuple[str, ...]
    scores: np.ndarray  # (T, J) in [0, 1]
    uncertainty: np.ndarray | None = None  # (T, J) expected error in metres, from a mixture-density head
    axes: str = "right down forward"

    def __len__(self) -> int:
        return len(self.joints)

    @classmethod
    def concatenate(cls, parts: Sequence["Poses"]) -> "Poses":
        joints, scores = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("joints", "scores")
        )
        uncertain = [part.uncertainty for part in parts if part.uncertainty is not None]
        return cls(
            joints, parts[0].names, scores, np.concatenate(uncertain) if uncertain else None, parts[0].axes
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write .csv, .json or .npz, as the name says."""
        file = Path(path)
        write = {".csv": self._write_csv, ".json": self._write_json, ".npz": self._write_npz}[
            check_suffix(file)
        ]
        with atomic(file) as draft:
            write(draft)

    def _table(self) -> tuple[list[str], np.ndarray]:
        """The names of what is known of a joint, and their (T, J, fields) values."""
        extras = {"score": self.scores} | (
            {} if self.uncertainty is None else {"uncertainty": self.uncertainty}
        )
        return [*"xyz"[: self.joints.shape[-1]], *extras], np.dstack([self.joints, *extras.values()]).astype(
            np.float64
        ).round(_DECIMALS)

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
