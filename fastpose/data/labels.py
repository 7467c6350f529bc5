"""joints.csv: one row per frame, with the columns <joint>_x, <joint>_y and <joint>_z."""

import csv
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from fastpose.data.errors import DataError, reading
from fastpose.data.skeleton import SKELETONS, Skeleton

FILE_NAME = "joints.csv"
_COLUMN = re.compile(r"(.+?)_?([xyz])(?:_(m|cm|mm))?")
_FRAME = re.compile(r"frame(_?(id|idx|index|no|nr|num|number))?|file(_?name)?|image")
_BLANK = {"", "na", "n/a", "#n/a", "null", "none", "-"}
_KNOWN = {name for skeleton in SKELETONS.values() for name in skeleton.names}


def plain_name(name: str) -> str:
    """ "Left Wrist.X" and "LeftWrist_x" are "left_wrist_x"."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


@dataclass(frozen=True, eq=False)
class Labels:
    """`values` is (rows, J, 3), NaN where blank. `frames` is the frame column and `unit` the header's, if any."""

    skeleton: Skeleton
    values: np.ndarray
    frames: list[str] | None
    unit: str | None


def _header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The line number, delimiter and cells of the first row that names joints; a title may stand above it."""
    for number, line in enumerate(islice(lines, 50), 1):
        delimiter = max(",;\t|", key=line.count)
        cells = [
            plain_name(cell)
            for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        ]
        columns = {match.group(1, 2) for cell in cells if (match := _COLUMN.fullmatch(cell))}
        if any((joint, "y") in columns for joint, axis in columns if axis == "x"):
            return number, delimiter, cells
    raise DataError(f"{path}: no header row with columns such as head_x, head_y, head_z")


def _joint_columns(
    path: Path, cells: list[str], skeleton: Skeleton | None
) -> tuple[Skeleton, list[int], str | None]:
    found: dict[str, dict[str, int]] = {}
    units = set()
    for column, cell in enumerate(cells):
        if match := _COLUMN.fullmatch(cell):
            if found.setdefault(match[1], {}).setdefault(match[2], column) != column:
                raise DataError(f"{path}: the column {cell} occurs twice")
            units.add(match[3])
    if len(units := units - {None}) > 1:
        raise DataError(f"{path}: the columns mix the units {' and '.join(sorted(units))}")
    # A lone "index" or "activity" is no joint. Nor, unless it is asked for, is a quaternion or a box's corner.
    found = {name: axes for name, axes in found.items() if len(axes) > 1}
    joints = [
        name
        for name, axes in found.items()
        if name in _KNOWN or (len(axes) == 3 and not {f"{name}w", f"{name}_w"} & set(cells))
    ]
    skeleton = skeleton or Skeleton.from_names(joints or list(found))
    by_letters = {name.replace("_", ""): axes for name, axes in found.items()}
    columns = []
    for name in skeleton.names:
        axes = by_letters.get(plain_name(name).replace("_", ""), {})
        if missing := [f"{name}_{axis}" for axis in "xyz" if axis not in axes]:
            raise DataError(
                f"{path}: wrong skeleton: no column {missing[0]}; its joints are {', '.join(found)}"
            )
        columns += [axes[axis] for axis in "xyz"]
    return skeleton, columns, units.pop() if units else None


def _numbers(cells: list[str], names: Iterable[str], place: str) -> Iterator[float]:
    """The slow path, for a row with blanks, decimal commas or a mistake."""
    for cell, name in zip(cells, names, strict=True):
        text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
        try:
            yield np.nan if text in _BLANK else float(text.replace(",", "."))
        except ValueError:
            raise DataError(f"{place}: {name} is {cell[:40]!r}, not a plain number") from None


def read_labels(path: Path, skeleton: Skeleton | None = None) -> Labels:
    """The columns of `skeleton`'s joints, or of all joints in the header. Other columns are ignored."""
    values, frames, marks = array("f"), [], set[str]()
    with reading(path, "CSV in UTF-8"), path.open(encoding="utf-8-sig", newline="") as file:
        above, delimiter, header = _header(path, file)
        skeleton, columns, unit = _joint_columns(path, header, skeleton)
        frame_column = next((at for at, cell in enumerate(header) if _FRAME.fullmatch(cell)), None)
        needed = max(*columns, frame_column or 0) + 1
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        gap = 0
        for row in rows:
            place = f"{path}, line {above + rows.line_num}"
            if not "".join(row).strip() or (row[0].startswith("#") and row[0].strip().lower() not in _BLANK):
                # Without a frame column, a row of blank cells is an unlabelled frame, unless only blanks follow.
                gap += frame_column is None and len(row) >= needed and not row[0]
                continue
            if len(row) < needed or "".join(row[len(header) :]).strip():
                cause = (
                    "is the file truncated?" if len(row) < needed else "are there unquoted decimal commas?"
                )
                raise DataError(f"{place}: {len(row)} cells, but the header has {len(header)}; {cause}")
            cells = [row[column] for column in columns]
            text = "".join(cells)
            marks.update(mark for mark in ".," if mark in text)
            if len(marks) > 1:
                raise DataError(
                    f"{place}: numbers use both '.' and ','; use one decimal mark and no thousands mark"
                )
            values.extend([np.nan] * (gap * len(columns)))
            gap = 0
            try:
                values.extend(list(map(float, cells)))
            except ValueError:
                values.extend(_numbers(cells, (header[column] for column in columns), place))
            if frame_column is not None:
                frames.append(row[frame_column].strip())
    table = np.array(values, np.float32).reshape(-1, len(skeleton), 3)
    return Labels(skeleton, table, None if frame_column is None else frames, unit)


def write_labels(path: Path, joints: np.ndarray, skeleton: Skeleton) -> None:
    """(T, J, 3) metres, to a hundredth of a millimetre."""
    header = ",".join(["frame", *(f"{name}_{axis}" for name in skeleton.names for axis in "xyz")])
    table = np.column_stack([np.arange(len(joints)), joints.reshape(len(joints), -1)])
    np.savetxt(path, table, ["%d"] + ["%.5f"] * (table.shape[1] - 1), ",", header=header, comments="")
