"""One's own recordings: a dataset.toml above folders that each hold depth frames and a joints.csv."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from fastpose.data import labels
from fastpose.data.camera import UNITS
from fastpose.data.errors import DataError
from fastpose.data.files import frame_files, listing, open_frames
from fastpose.data.recording import DataSet, Frames, Recording, checked_joints
from fastpose.data.room import Room
from fastpose.data.settings import FILE_NAME, Settings

_DEEPEST = 4


def depth_in(folder: Path) -> Path:
    """Where a recording's folder keeps its frames."""
    return next((entry for entry in listing(folder) if entry.name.lower() in ("depth", "depth.npy")), folder)


def _label_files(folder: Path, settings: Settings, level: int = 0) -> Iterator[Path]:
    entries = listing(folder)
    if level and (folder / FILE_NAME).exists():
        raise DataError(
            f"{folder / FILE_NAME}: a data set inside the one of {settings.path}; open one at a time"
        )
    if found := [entry for entry in entries if entry.name.lower() == labels.FILE_NAME]:
        yield found[0]
    elif settings.background and folder.resolve() == settings.background.resolve():
        return
    elif depth_in(folder) != folder or sum(file.stem[-1].isdigit() for file in frame_files(folder)) > 1:
        raise DataError(f"{folder}: has depth frames but no {labels.FILE_NAME}")
    elif level < _DEEPEST:
        for entry in filter(Path.is_dir, entries):
            yield from _label_files(entry, settings, level + 1)


def _group(settings: Settings, table: str, name: str) -> str | None:
    """The key in [subjects] or [actions] whose folders or patterns take in the recording `name`."""
    folders = [name, *(parent.as_posix() for parent in Path(name).parents)]
    owners = []
    for key, given in settings.table.get(table, {}).items():
        patterns = [
            str(item).replace("\\", "/").rstrip("/")
            for item in (given if isinstance(given, list) else [given])
        ]
        if any(
            folder == pattern or fnmatchcase(folder, pattern) for pattern in patterns for folder in folders
        ):
            owners.append(key)
    if table in settings.table and len(owners) != 1:
        raise DataError(
            f"{settings.path}: [{table}] must list {name} once, but has it under {owners or 'nothing'}"
        )
    return owners[0] if owners else None


def _whole(cell: str) -> int | None:
    """12 for "12", "12.0" or "depth_0012.png"."""
    match = re.fullmatch(r"(?:.*[^\d.,-]|.*[^\d]-)?(\d{1,18})(?:[.,]0*|\.[A-Za-z]+)?", cell)
    return int(match[1]) if match else None


def _frame_keys(frames: Frames) -> tuple[dict[str, int], list[int]]:
    """Each frame's index by its file's name, and its number: the one in that name, or else its index."""
    files = frame_files(frames.path) if frames.path.is_dir() else []
    files = files if len(files) == len(frames) else []
    numbers = [number for file in files if (number := _whole(file.stem)) is not None]
    names = {name: at for at, file in enumerate(files) for name in (file.name, file.stem)}
    return names, numbers if len(set(numbers)) == len(frames) else list(range(len(frames)))


def _rows_to_frames(path: Path, found: labels.Labels, frames: Frames, sparse: bool) -> list[int]:
    """The index of the frame that each row labels."""
    rows, count = len(found.values), len(frames)
    if rows != count and not (sparse and found.frames is not None):
        advice = "; to label only some, add a frame column and set sparse_labels = true" * (rows < count)
        raise DataError(f"{path}: labels for {rows} frames, but {frames.path} has {count}{advice}")
    if found.frames is None:
        return list(range(count))
    by_name, numbers = _frame_keys(frames)
    given = [_whole(cell) for cell in found.frames]
    # With a row for every frame, it is plain whether the rows count from 0 or from 1.
    for counted in (range(count), range(1, count + 1)):
        if set(given) == set(counted):
            by_name, numbers = {}, list(counted)
    by_number: dict[int | None, int] = {number: at for at, number in enumerate(numbers)}
    indices: dict[int, None] = {}
    for cell, number in zip(found.frames, given, strict=True):
        if (index := by_name.get(cell, by_number.get(number))) is None:
            raise DataError(
                f"{path}: no frame {cell!r} in {frames.path}, which has {numbers[0]} to {numbers[-1]}"
            )
        if index in indices:
            raise DataError(f"{path}: two rows label frame {cell}")
        indices[index] = None
    return list(indices)


def _joints(path: Path, found: labels.Labels, frames: Frames, settings: Settings) -> np.ndarray:
    unit = UNITS[found.unit] if found.unit else settings.joint_unit
    if "joint_unit" in settings.table and unit != settings.joint_unit:
        raise DataError(f"{path}: the header says {found.unit}, but joint_unit in {settings.path} differs")
    labelled = _rows_to_frames(path, found, frames, settings.table.get("sparse_labels", False))
    joints = np.full((len(frames), len(found.skeleton), 3), np.nan, np.float32)
    joints[labelled] = unit * found.values
    return joints


def read(root: Path, settings: Settings) -> DataSet:
    room, skeleton, recordings = Room(settings.camera()), settings.skeleton, []
    above = root.resolve().relative_to(settings.root.resolve())  # `root` may be one subject's folder
    for path in _label_files(root, settings):
        frames = open_frames(depth_in(path.parent))
        found = labels.read_labels(path, skeleton)
        skeleton = found.skeleton
        joints = checked_joints(_joints(path, found, frames, settings), room.camera, path)
        parts = (above / path.parent.relative_to(root)).parts or (root.resolve().name,)
        name = "/".join(parts)
        subject = _group(settings, "subjects", name) or parts[0]
        action = _group(settings, "actions", name) or parts[:2][-1]
        recordings.append(Recording(name, subject, action, frames, joints, room))
    if not recordings or not skeleton:
        raise DataError(f"{root}: no recordings: each is a folder with depth frames and a {labels.FILE_NAME}")
    return DataSet("own recordings", root, skeleton, 30.0, tuple(recordings))
