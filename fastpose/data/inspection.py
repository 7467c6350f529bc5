"""Checking that a data set's labels and frames agree, in numbers and in pictures."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from PIL import Image

from fastpose.data.camera import Camera
from fastpose.data.crop import ROOM_AREA, Crop
from fastpose.data.depth import shrink, to_millimetres
from fastpose.data.drawing import contact_sheet, draw_depth, draw_skeleton
from fastpose.data.recording import DataSet, Recording
from fastpose.data.room import Region
from fastpose.data.skeleton import Skeleton

# Metres beside a joint at which to look for skin.
_AROUND = np.array(list(product((-0.04, 0, 0.04), repeat=2)))
_AGREEING = 0.8
_HEIGHT = 360


def on_person(depth: np.ndarray, joints: np.ndarray, camera: Camera) -> np.ndarray:
    """(T, J): whether a surface lies at the joint or up to 0.6 m in front of it, hiding it."""
    distance = (joints @ camera.basis)[..., 2:]
    with np.errstate(divide="ignore", invalid="ignore"):
        probes = camera.project(joints)[:, :, None] + _AROUND * (camera.fx, camera.fy) / distance[..., None]
    inside = ((probes > -0.5) & (probes < (camera.width - 0.5, camera.height - 0.5))).all(-1)
    columns, rows = np.moveaxis(np.rint(np.where(inside[..., None], probes, 0)).astype(int), -1, 0)
    surface = depth[np.arange(len(depth))[:, None, None], rows, columns] / 1000
    return (inside & (surface > 0) & (surface < distance + 0.15) & (surface > distance - 0.6)).any(-1)


@dataclass(frozen=True)
class Survey:
    """Shares are of all joints (`labelled`) or of the labelled ones; `area` is the median surface in square metres."""

    labelled: float
    agreement: float
    outside: float
    empty_frames: int
    area: float
    warnings: tuple[str, ...]


def _other_axes(camera: Camera) -> list[Camera]:
    axes = ("right down forward", "right up forward", "left up forward", "left down forward")
    return [replace(camera, axes=words) for words in axes if words != camera.axes]


def survey(data: DataSet, progress: Callable[[int], object] | None = None) -> Survey:
    """Reads every frame, so that a damaged file raises now and not during training."""
    crop, cameras = Crop(), [data.camera, *_other_axes(data.camera)]
    areas, hits, shares = [], np.zeros(len(cameras)), {}
    for recording in data:
        start, before = 0, hits[0]
        for depth in recording.chunks():
            joints = recording.joints[start : start + len(depth)]
            areas += [crop.measure(frame, data.camera)[1] for frame in depth]
            hits += [on_person(depth, joints, camera).sum() for camera in cameras]
            start += len(depth)
            if progress:
                progress(len(depth))
        if count := np.isfinite(recording.joints[..., 0]).sum():
            shares[recording.name] = (hits[0] - before) / count
    joints = np.concatenate([recording.joints for recording in data])
    known, pixels = np.isfinite(joints[..., 0]), data.camera.project(joints)
    inside = ((pixels > -0.5) & (pixels < (data.camera.width - 0.5, data.camera.height - 0.5))).all(-1)
    agreement, area = hits / max(known.sum(), 1), float(np.median(areas))
    empty = sum(value < crop.min_area for value in areas)

    warnings = []
    if not known.any():
        warnings.append("no joint is labelled")
    elif agreement.max() > agreement[0] + 0.05:
        best = cameras[int(agreement.argmax())].axes
        warnings.append(
            f'with the camera\'s axes = "{best}", {agreement.max():.0%} of the joints would lie on the person'
        )
    elif agreement[0] < _AGREEING:
        warnings.append(
            "many joints miss the person: check the intrinsics, both units and the order of the frames"
        )
    elif astray := [name for name, share in shares.items() if share < _AGREEING]:
        warnings.append(
            f"many joints miss the person in {len(astray)} of the recordings: {', '.join(astray[:5])}"
        )
    if area > ROOM_AREA and known.any():
        region = Region.around(joints, data.camera)
        warnings.append(
            f"the frames seem to show the room: give an empty-scene frame, or a region such as {region}"
        )
    if empty > len(areas) / 2:
        warnings.append("most frames show nobody: check the region, the background and the depth unit")
    outside = (known & ~inside).sum() / max(known.sum(), 1)
    return Survey(float(known.mean()), float(agreement[0]), float(outside), empty, area, tuple(warnings))


def draw_frame(recording: Recording, at: int, skeleton: Skeleton, crop: Crop) -> Image.Image:
    """The frame with its labels, what was removed as room in red, and beside it the crop that a network sees."""
    camera, joints, depth = recording.camera, recording.joints[at], recording.depth(at, at + 1)[0]
    whole = to_millimetres(recording.frames.read(at, at + 1)[0], camera.depth_unit)
    shown = camera.resized(max(1, round(camera.width * _HEIGHT / camera.height)), _HEIGHT)
    kept, whole = (shrink(frame, (shown.height, shown.width)) for frame in (depth, whole))
    room = np.asarray(draw_depth(whole)) * np.array([0.55, 0.25, 0.25])
    view = np.where(((whole > 0) & (kept == 0))[..., None], room, np.asarray(draw_depth(kept))).astype(
        np.uint8
    )
    left = draw_skeleton(Image.fromarray(view), shown.project(joints), skeleton)
    (image,), (centre,) = crop(depth[None], camera)
    zoom = _HEIGHT // crop.shape[0]
    right = draw_depth(np.where(image > 0, 3 - image, 0), zoom)
    draw_skeleton(right, crop.pixels(crop.encode(joints, centre, camera)), skeleton, zoom)
    picture = Image.new("RGB", (left.width + right.width + 1, _HEIGHT), "grey")
    picture.paste(left)
    picture.paste(right, (left.width + 1, 0))
    return picture


def draw_samples(data: DataSet, count: int, crop: Crop) -> Image.Image:
    """A sheet of `count` labelled frames, spread evenly over the data."""
    usable = [np.flatnonzero(recording.labelled) for recording in data]
    if not any(map(len, usable)):
        usable = [np.arange(len(recording)) for recording in data]
    ends = np.cumsum(list(map(len, usable)))
    pictures, captions = [], []
    # Equal steps would show the same moment of every take where takes are equally long.
    places = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    for pick in np.unique((places * ends[-1]).astype(int)):
        index = int(np.searchsorted(ends, pick, side="right"))
        recording, at = data.recordings[index], int(usable[index][pick - ends[index]])
        pictures.append(draw_frame(recording, at, data.skeleton, crop))
        captions.append(f"{recording.name}  frame {at}")
    return contact_sheet(pictures, 3, captions)
