"""Video of depth frames with the estimated skeleton drawn on them."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image

from fastpose import data
from fastpose.inference.poses import Poses
from fastpose.runtime.atomic import atomic
from fastpose.runtime.extras import require

CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".webm": "libvpx-vp9"}
_LEAST_HEIGHT = 480


def check_video(path: Path) -> ModuleType:
    """Raise now, not after the poses have been computed, if `path` cannot be encoded. Gives PyAV."""
    if path.suffix.lower() not in CODECS:
        raise ValueError(f"{path}: overlays are written as {', '.join(CODECS)}")
    return require("av", "video")


def write_overlay(
    path: Path,
    depth: Iterable[np.ndarray],
    poses: Poses,
    skeleton: data.Skeleton,
    camera: data.Camera,
    fps: float,
) -> None:
    """`depth` gives one (H, W) frame of millimetres for each pose."""
    zoom = -(-_LEAST_HEIGHT // camera.height)
    distances = 1000 * (poses.joints @ camera.basis)[..., 2]
    distances = distances[np.isfinite(distances)]
    # One grey scale for the whole video, or it would flicker.
    span = (distances.min() - 150, distances.max() + 150) if distances.size else None
    pairs = zip(depth, camera.project(poses.joints), strict=True)
    write_video(
        path,
        (data.draw_skeleton(data.draw_depth(frame, zoom, span), xy, skeleton, zoom) for frame, xy in pairs),
        fps,
    )


def write_video(path: Path, pictures: Iterable[Image.Image], fps: float) -> None:
    av = check_video(path)
    with atomic(path) as draft, draft.open("wb") as file, av.open(file, "w") as video:
        stream = video.add_stream(CODECS[path.suffix.lower()], Fraction(fps).limit_denominator(1001))
        stream.pix_fmt = "yuv420p"
        stream.options = {"preset": "veryfast", "deadline": "realtime", "crf": "20"}
        for at, picture in enumerate(pictures):
            if not at:
                stream.width, stream.height = (side // 2 * 2 for side in picture.size)
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())
