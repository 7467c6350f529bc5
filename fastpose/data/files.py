"""Depth frames in single files and in folders of frames."""

import re
import threading
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

import numpy as np

from fastpose.data.errors import DataError, reading
from fastpose.data.recording import Frames, natural_order

FRAME_SUFFIXES = (".png", ".npy", ".tif", ".tiff")
_TIMED = re.compile(r"(.*?)(\d+\.(\d+))(\D*)")


def listing(folder: Path) -> list[Path]:
    """A folder's entries in natural order, without the hidden files that archivers and file managers add."""
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return sorted(entries, key=lambda entry: natural_order(entry.name))


def frame_files(folder: Path) -> list[Path]:
    """In natural order, or by time if they are named like 17.25 and 17.5. A 17.10 among those marks a counter."""
    files = [file for file in listing(folder) if file.suffix.lower() in FRAME_SUFFIXES]
    times = {file: match for file in files if (match := _TIMED.fullmatch(file.stem))}
    if len(times) < len(files) or any(match[3].endswith("0") and match[3] != "0" for match in times.values()):
        return files
    return sorted(files, key=lambda file: (natural_order(times[file][1]), Decimal(times[file][2])))


def read_image(path: Path) -> np.ndarray:
    """A one-channel image with its values as stored."""
    from PIL import Image

    with reading(path, "a depth image"), Image.open(path) as image:
        if len(image.getbands()) > 1 or image.mode == "P":
            raise DataError(f"{path}: a colour picture, not depth; save the depth as 16-bit greyscale")
        return np.asarray(image)


def _map_npy(path: Path) -> np.ndarray:
    """(T, H, W), with nothing read yet."""
    with reading(path, "a NumPy array of numbers"):
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    if array.ndim > 2 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3):
        raise DataError(f"{path}: depth must have the shape (H, W) or (T, H, W), got {array.shape}")
    return array if array.ndim == 3 else array[None]


def _read_frame(path: Path) -> np.ndarray:
    if path.suffix.lower() != ".npy":
        return read_image(path)
    if len(frames := _map_npy(path)) != 1:
        raise DataError(f"{path}: holds {len(frames)} frames, in a folder of one file per frame")
    return np.array(frames[0])


def frames_in_files(path: Path, files: list[Path]) -> Frames:
    def read(start: int, stop: int) -> np.ndarray:
        frames = [_read_frame(file) for file in files[start:stop] or files[:1]]
        for file, frame in zip(files[start:stop], frames, strict=False):
            if (frame.shape, frame.dtype) != (frames[0].shape, frames[0].dtype):
                raise DataError(
                    f"{file}: {frame.dtype} {frame.shape}, but {files[start].name} is"
                    f" {frames[0].dtype} {frames[0].shape}"
                )
        return np.stack(frames)[: max(0, stop - start)]

    return Frames(path, len(files), read)


def frames_in_npy(path: Path) -> Frames:
    # Mapped afresh for each piece, so that pages already read do not stay resident.
    return Frames(path, len(_map_npy(path)), lambda start, stop: np.array(_map_npy(path)[start:stop]))


def read_mat(path: Path, variable: str) -> np.ndarray:
    from scipy.io import loadmat

    with reading(path, "a MATLAB file"), path.open("rb") as file:
        contents = loadmat(file, variable_names=[variable])
    if variable not in contents:
        raise DataError(f"{path}: has no variable {variable}")
    return contents[variable]


def keeping_last(load: Callable[[Path], np.ndarray]) -> Callable[[Path], np.ndarray]:
    """For files that can only be decoded whole: each thread keeps its last one for the pieces that follow."""
    last = threading.local()

    def kept(path: Path) -> np.ndarray:
        key = path, path.exists() and path.stat().st_mtime_ns
        if getattr(last, "key", None) != key:
            last.key, last.array = key, load(path)
        return last.array

    return kept


@keeping_last
def mat_depth(path: Path) -> np.ndarray:
    """(T, H, W), a view that must not be changed."""
    return np.atleast_3d(read_mat(path, "d_depth")).transpose(2, 0, 1)


def frames_in_mat(path: Path) -> Frames:
    return Frames(path, len(mat_depth(path)), lambda start, stop: mat_depth(path)[start:stop].copy())


def open_frames(path: Path) -> Frames:
    """A folder with one file per frame, a .npy or UTD-MHAD .mat of frames, or one image."""
    if not path.exists():
        raise DataError(f"{path}: no such file or folder")
    files = frame_files(path) if path.is_dir() else [path]
    if not files:
        raise DataError(f"{path}: no depth frames ({', '.join(FRAME_SUFFIXES)}) in this folder")
    suffix = files[0].suffix.lower()
    if other := next((file for file in files if file.suffix.lower() != suffix), None):
        raise DataError(
            f"{path}: holds both {files[0].name} and {other.name}; keep one kind of frame in a folder"
        )
    if suffix not in (*FRAME_SUFFIXES, ".mat"):
        raise DataError(
            f"{path}: not depth that fastpose reads: a folder of frames, .npy, .png, .tif or .mat"
        )
    if len(files) > 1 or suffix not in (".npy", ".mat"):
        return frames_in_files(path, files)
    frames = frames_in_mat(files[0]) if suffix == ".mat" else frames_in_npy(files[0])
    if not len(frames):
        raise DataError(f"{files[0]}: holds no frames")
    return frames
