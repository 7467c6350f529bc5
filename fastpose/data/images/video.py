"""Video files, frame by frame and the way a player shows them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fastpose.data.errors import DataError, reading
from fastpose.runtime.extras import require

SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".mpg", ".wmv", ".gif")
# FFmpeg goes by a file's contents, and would follow a playlist to other files and hosts.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,asf,gif"
_MISSING_SECONDS = 0.5  # a trimmed clip may end a few frames before its header says


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    av = require("av", "video")
    with (
        reading(path, "a video"),
        path.open("rb") as file,
        av.open(file, options={"format_whitelist": _CONTAINERS}, metadata_errors="replace") as container,
    ):
        if not container.streams.video:
            raise DataError(f"{path}: has no video track")
        yield container.streams.best("video")


def frame_rate(path: Path) -> float:
    with _opened(path) as stream:
        return float(stream.average_rate or stream.guessed_rate or 30)


def _as_shown(frame: Any, pixel_aspect: float) -> Image.Image:
    """Phones store the sensor's rows with a matrix that turns them, and camcorders store narrow pixels."""
    picture = frame.to_image(width=round(frame.width * pixel_aspect))
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        (across, to_down), (to_across, down) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]
        if abs(to_down) > abs(across):
            picture, across, down = picture.transpose(Image.Transpose.TRANSPOSE), to_across, to_down
        if across < 0:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if down < 0:
            picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return picture


def video_frames(path: Path) -> Iterator[tuple[float, Image.Image]]:
    """Each frame with its time in seconds: a phone's frames are not evenly spaced."""
    with _opened(path) as stream:
        stream.thread_type = "AUTO"
        aspect, interval = float(stream.sample_aspect_ratio or 1), 1 / float(stream.guessed_rate or 30)
        start, end = float((stream.start_time or 0) * stream.time_base), 0.0
        for frame in stream.container.decode(stream):
            seconds = end if frame.time is None else frame.time - start
            end = seconds + (float(frame.duration * stream.time_base) if frame.duration else interval)
            yield seconds, _as_shown(frame, aspect)
        stated = float((stream.duration or 0) * stream.time_base)
        if not end or end < stated - _MISSING_SECONDS:
            raise DataError(f"{path}: truncated: its frames end after {end:.1f} of {stated:.1f} seconds")
