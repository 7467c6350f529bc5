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
from fastpose.data.settings import Settings

_DEEPEST = 4


def depth_in(folder: Path) -> Path:
    """Where a recording's folder keeps its frames."""
    return next((entry for entry in listing(folder) if entry.name.lower() in ("depth", "depth.npy")), folder)


def _label_files(folder: Path, settings: Settings, level: int = 0) -> Iterator[Path]:
    entries = listing(folder)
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


def _rows_to_frames(path: Path, found: labels.Labels, frames: Frames, sparse: bool) -> list[int]:
    """The index of the frame that each row labels."""
    rows, count = len(found.values), len(frames)
    if rows != count and not (sparse and found.frames is not None):
        advice = "; to label only some, add a frame column and set sparse_labels = true" * (rows < count)
        raise DataError(f"{path}: labels for {rows} frames, but {frames.path} has {count}{advice}")
    if found.frames is None:
        return list(range(count))
    files = frame_files(frames.path) if frames.path.is_dir() and count > 1 else []
    files = files if len(files) == count else []
    numbers = [_whole(file.stem) for file in files]
    distinct = files and None not in numbers and len(set(numbers)) == count
    by_number = {number: at for at, number in enumerate(numbers if distinct else range(count))}
    by_name = {name: at for at, file in enumerate(files) for name in (file.name, file.stem)}
    given = [_whole(cell) for cell in found.frames]
    indices = [
        by_name.get(cell, by_number.get(number)) for cell, number in zip(found.frames, given, strict=True)
    ]
    # With a row for every frame, a count from 0 or from 1 means the same.
    if None in indices and rows == count and set(given) in (set(range(count)), set(range(1, count + 1))):
        return np.argsort(np.argsort(given)).tolist()  # type: ignore[arg-type]
    seen: dict[int, None] = {}
    for cell, index in zip(found.frames, indices, strict=True):
        if index is None:
            raise DataError(
                f"{path}: {frames.path} has no frame {cell!r}; its frames are {min(by_number)} to {max(by_number)}"
            )  # type: ignore[type-var]
        if index in seen:
            raise DataError(f"{path}: two rows label frame {cell}")
        seen[index] = None
    return list(seen)


def read(root: Path, settings: Settings) -> DataSet:
    room, skeleton, recordings = Room(settings.camera()), settings.skeleton, []
    for path in _label_files(root, settings):
        frames = open_frames(depth_in(path.parent))
        found = labels.read_labels(path, skeleton)
        skeleton = found.skeleton
        unit = UNITS[found.unit] if found.unit else settings.joint_unit
        if "joint_unit" in settings.table and unit != settings.joint_unit:
            raise DataError(
                f"{path}: the header says {found.unit}, but joint_unit in {settings.path} differs"
            )
        joints = np.full((len(frames), len(skeleton), 3), np.nan, np.float32)
        joints[_rows_to_frames(path, found, frames, settings.table.get("sparse_labels", False))] = (
            unit * found.values
        )
        inside = (
            len(root.resolve().parts)
            - len(settings.root.resolve().parts)
            + len(path.relative_to(root).parts)
            - 1
        )
        parts = (*root.resolve().parts, *path.parent.relative_to(root).parts)[-max(inside, 1) :]
        name = "/".join(parts)
        subject, action = _group(settings, "subjects", name), _group(settings, "actions", name)
        joints = checked_joints(joints, room.camera, path)
        recordings.append(
            Recording(
                name, subject or parts[0], action or parts[min(1, len(parts) - 1)], frames, joints, room
            )
        )
    if not recordings or not skeleton:
        raise DataError(f"{root}: no recordings: each is a folder with depth frames and a {labels.FILE_NAME}")
    return DataSet("own recordings", root, skeleton, 30.0, tuple(recordings))
