"""Rendering a whole data set into a folder."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from fastpose.data import labels, settings
from fastpose.data.camera import Camera, is_number
from fastpose.data.errors import DataError
from fastpose.data.files import listing
from fastpose.data.opening import open_data_set
from fastpose.data.recording import DataSet, natural_order
from fastpose.data.rendering.actions import IN_BED, STANDING, Action, perform
from fastpose.data.rendering.body import Body
from fastpose.data.rendering.capture import read_bvh
from fastpose.data.rendering.filming import Sensor, Studio
from fastpose.data.rendering.motion import Motion
from fastpose.data.rendering.scene import Scene
from fastpose.data.skeleton import KINECT, THESIS, Skeleton
from fastpose.data.workers import in_threads

# A Kinect v2, which the thesis used, at half resolution.
CAMERA = Camera(256, 212, 182.5, 182.5, 127.5, 105.5)
SUBJECTS, FRAMES = 6, 4800
MAX_SUBJECTS, MAX_TAKE, MAX_PIXELS = 1000, 200_000, 10_000_000
_ALL_ACTIONS = "builtin", "built-in"


@dataclass(frozen=True, eq=False)
class _Take:
    subject: int
    name: str
    source: Action | Motion
    frames: int


def _sources(
    motion: Sequence[str | PathLike[str]], scene: Scene, fps: float, up: str | None
) -> dict[str, Action | Motion]:
    actions = IN_BED if scene.bed else STANDING
    sources: dict[str, Action | Motion] = {}
    wanted = [name for name in actions if {name, *_ALL_ACTIONS} & set(motion)]
    for given in motion:
        path = Path(given)
        if given in _ALL_ACTIONS or given in actions:
            sources |= {name: actions[name] for name in wanted if given in (name, *_ALL_ACTIONS)}
            continue
        if not path.exists():
            raise DataError(
                f"{path}: no such BVH file or folder; built-in motion is builtin, or any of {', '.join(actions)}"
            )
        found = (file for file in path.rglob("[!.]*") if file.suffix.lower() == ".bvh")
        if not (files := sorted(found, key=natural_order) if path.is_dir() else [path]):
            raise DataError(f"{path}: no .bvh files in this folder")
        for file in files:
            name = file.stem.lstrip(".") or "take"
            while name.lower() in (*map(str.lower, sources), *wanted, "depth"):
                name += "_"
            sources[name] = read_bvh(file, fps, up)
    return sources


def _cast(
    sources: dict[str, Action | Motion], subjects: int | None, frames: int | None, every_body: bool
) -> list[_Take]:
    """Everyone performs each action in a way of their own. Captured clips are dealt out, so that none is shared."""
    actions = {name: source for name, source in sources.items() if isinstance(source, Action)}
    clips = [(name, source) for name, source in sources.items() if isinstance(source, Motion)]
    if subjects is None:
        subjects = SUBJECTS if actions or every_body else min(SUBJECTS, len(clips))
    if not 1 <= subjects <= MAX_SUBJECTS:
        raise DataError(f"subjects must be from 1 to {MAX_SUBJECTS}, got {subjects}")
    if frames is not None and not actions:
        raise DataError("frames sets the length of built-in motion; a BVH clip has its own")
    if subjects > len(clips) and not (actions or every_body):
        raise DataError(
            f"{subjects} subjects would share {len(clips)} clips: pass --every-body to allow that"
        )
    takes, parts = [], [(subject, name) for name in actions for subject in range(subjects)]
    total = max(FRAMES, 100 * len(parts)) if frames is None else frames
    if parts and not len(parts) <= total <= MAX_TAKE * len(parts):
        raise DataError(
            f"frames must be from {len(parts)} to {MAX_TAKE * len(parts)} for {len(parts)} takes, got {total}"
        )
    for at, (subject, name) in enumerate(parts):
        takes.append(_Take(subject, name, actions[name], total // len(parts) + (at < total % len(parts))))
    for at, (name, clip) in enumerate(clips):
        takes += [
            _Take(subject, name, clip, len(clip))
            for subject in (range(subjects) if every_body else [at % subjects])
        ]
    return takes


@contextmanager
def _fresh_folder(out: Path, needed: int) -> Iterator[None]:
    """Refuse a folder that holds anything, and leave it empty again if rendering fails."""
    if out.exists() and (not out.is_dir() or listing(out)):
        raise DataError(f"{out}: already exists and is not an empty folder; nothing was changed")
    if needed > (free := shutil.disk_usage(next(filter(Path.exists, (out, *out.absolute().parents)))).free):
        raise DataError(f"{out}: the frames need {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free")
    out.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        for subject in out.glob("s[0-9]*"):
            shutil.rmtree(subject, ignore_errors=True)
        raise


def _save(
    folder: Path, frames: Iterable[np.ndarray], shape: tuple[int, int, int], png: bool
) -> Iterator[int]:
    if png:
        (folder / "depth").mkdir()
        for at, frame in enumerate(frames):
            Image.fromarray(frame).save(folder / "depth" / f"{at:06}.png", compress_level=1)
            yield 1
        return
    with (folder / "depth.npy").open("wb") as file:
        header = {"descr": np.dtype(np.uint16).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for frame in frames:
            file.write(frame.data)
            yield 1


def render(
    motion: str | PathLike[str] | Sequence[str | PathLike[str]],
    out: str | PathLike[str],
    *,
    scene: Scene = Scene(),  # noqa: B008
    camera: Camera = CAMERA,
    sensor: Sensor = Sensor(),  # noqa: B008
    skeleton: Skeleton = THESIS,
    subjects: int | None = None,
    frames: int | None = None,
    every_body: bool = False,
    fps: float = 30.0,
    up: str | None = None,
    png: bool = False,
    seed: int = 0,
    progress: Callable[[int, int], object] | None = None,
) -> DataSet:
    """Write depth video with exact labels to the new folder `out`, and open it.

    `motion` is "builtin", names of built-in actions, or BVH files and folders. `frames` is the total for built-in
    motion. `progress` gets the frames of each finished recording, and the total. The same seed gives the same
    bodies and motion with or without blanket, room or noise.
    """
    if not (is_number(fps) and 1 <= fps <= 240) or seed < 0:
        raise DataError(f"fps must be from 1 to 240 and seed at least 0, got {fps} and {seed}")
    if camera.width * camera.height > MAX_PIXELS:
        raise DataError(
            f"the camera has {camera.width} x {camera.height} pixels; at most {MAX_PIXELS:,} are rendered"
        )
    out, labelled = Path(out), KINECT.indices(skeleton.names)
    sources = _sources([motion] if isinstance(motion, str | PathLike) else motion, scene, fps, up)
    takes = _cast(sources, subjects, frames, every_body)
    total = sum(take.frames for take in takes)
    studio = Studio(scene, camera, sensor, fps)

    def shoot(take: _Take) -> Iterator[int]:
        body = Body.random(np.random.default_rng([seed, take.subject]))
        rng = np.random.default_rng([seed, take.subject, *take.name.encode(errors="replace")])
        if isinstance(take.source, Action):
            moving = perform(take.source, take.frames, fps, rng, lying=scene.bed)
        else:
            moving = scene.face(take.source, rng)
        joints = scene.place(body, moving, fps, rng)
        folder = out / f"s{take.subject + 1}" / take.name
        folder.mkdir(parents=True)
        yield from _save(
            folder, studio.film(body, joints, rng), (take.frames, camera.height, camera.width), png
        )
        labels.write_labels(folder / labels.FILE_NAME, studio.labels(joints[:, labelled]), skeleton)

    with _fresh_folder(out, total * camera.height * camera.width * (1 if png else 2)):
        in_threads(shoot, takes, (lambda count: progress(count, total)) if progress else None)
        table = {"fps": fps, "joint_unit": "m", "skeleton": skeleton.to_dict()}
        table["camera"] = {**camera.to_dict(), "depth_unit": "mm"}
        if len(names := [f"s{subject + 1}" for subject in sorted({take.subject for take in takes})]) > 1:
            table["test_subjects"] = names[-max(1, len(names) // 5) :]  # the thesis holds out two of ten
        if scene.room:
            Image.fromarray(studio.empty_room()).save(out / "background.png")
            table["background"] = "background.png"
        # Written last: without it, a half-rendered folder is no data set.
        settings.write_settings(out / settings.FILE_NAME, table)
    return open_data_set(out)
