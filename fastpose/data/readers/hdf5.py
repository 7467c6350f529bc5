"""What the readers of HDF5 files share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fastpose.data.errors import DataError, reading
from fastpose.runtime.extras import require


@contextmanager
def arrays(path: Path, *names: str) -> Iterator[list[Any]]:
    """The named arrays, still on disk. The file is opened for each use, so that forked processes share nothing."""
    h5py = require("h5py", "datasets")
    with reading(path, "an HDF5 file"), h5py.File(path, "r") as file:
        if missing := [name for name in names if name not in file]:
            raise DataError(f"{path}: has no array {missing[0]}")
        yield [file[name] for name in names]


def takes(people: np.ndarray, frames: np.ndarray) -> list[tuple[int, int]]:
    """(start, stop) of each run of rows with one person and consecutive frame numbers."""
    breaks = (np.flatnonzero((people[1:] != people[:-1]) | (np.diff(frames) != 1)) + 1).tolist()
    return list(zip([0, *breaks], [*breaks, len(people)], strict=True)) if len(people) else []
