"""Pictures and video with the estimated skeletons drawn on them."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from fastpose.data import Skeleton, draw_skeleton
from fastpose.data.images.inputs import is_video, picture_files
from fastpose.data.images.pictures import read_picture
from fastpose.data.images.video import frame_rate, video_frames
from fastpose.inference.images.poses import ImagePoses
from fastpose.inference.overlay import check_video, write_video
from fastpose.runtime.atomic import atomic

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_LEAST_SIDE = 480
_LEAST_SCORE = 0.1


def overlay_paths(source: Path, out: Path) -> list[Path]:
    """What `write_overlays` may write: a video for a video, a picture for a picture, a folder for a folder."""
    if not source.exists():
        raise FileNotFoundError(f"{source}: no such file or folder")
    if is_video(source):
        check_video(out)
    elif source.is_dir():
        if out.is_file() or (out.suffix and not out.is_dir()) or out.resolve() == source.resolve():
            raise ValueError(f"{out}: the overlays of a folder go into another folder")
        return [_in_folder(out, file.name) for file in picture_files(source)]
    elif out.suffix.lower() not in _PICTURE_SUFFIXES:
        raise ValueError(f"{out}: the overlay of a picture is written as {', '.join(_PICTURE_SUFFIXES)}")
    if out.exists() and out.samefile(source):
        raise ValueError(f"{out}: is the input")
    return [out]


def _in_folder(folder: Path, name: str) -> Path:
    """The old suffix stays in the name, since a folder may hold both a.heic and a.jpg."""
    return folder / f"{name}.jpg"


def draw_people(picture: Image.Image, people: np.ndarray, skeleton: Skeleton) -> Image.Image:
    """(N, J, 2) joints on a copy of `picture`, which is enlarged if it is small."""
    zoom = -(-_LEAST_SIDE // max(picture.size))
    picture = picture.resize((zoom * picture.width, zoom * picture.height))
    for joints in people:
        draw_skeleton(picture, joints, skeleton, zoom)
    return picture


def _sure_joints(poses: ImagePoses) -> Iterator[tuple[int, np.ndarray]]:
    """For each picture or frame, its first row and its people, without the joints that are mere guesses."""
    joints = np.where(poses.scores[..., None] < _LEAST_SCORE, np.nan, poses.joints)
    keys = poses.files or poses.image_ids.tolist()
    for _, group in groupby(range(len(poses)), keys.__getitem__):
        rows = list(group)
        yield rows[0], joints[rows]


def write_overlays(source: Path, out: Path, poses: ImagePoses, skeleton: Skeleton) -> None:
    if poses.files is None:
        pairs = zip(video_frames(source), _sure_joints(poses), strict=True)
        write_video(
            out,
            (draw_people(frame, people, skeleton) for (_, frame), (_, people) in pairs),
            frame_rate(source),
        )
        return
    for row, people in _sure_joints(poses):
        name = poses.files[row]
        file, overlay = (source / name, _in_folder(out, name)) if source.is_dir() else (source, out)
        picture = draw_people(read_picture(file), people, skeleton)
        picture.info.clear()  # the source's profile and place do not belong in it
        with atomic(overlay) as draft:
            picture.save(draft, quality=90, compress_level=1)
