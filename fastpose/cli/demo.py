"""`fastpose demo`: the whole main job on rendered data, with nothing to download."""

import argparse
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fastpose.cli import arguments

if TYPE_CHECKING:
    from fastpose.data import DataSet
    from fastpose.inference.estimator import Estimator

_ACTIONS = ["wave", "reach", "squat", "walk"]


class _Size(NamedTuple):
    subjects: int
    frames: int
    minutes: float
    timing_rounds: int


_FULL, _QUICK = _Size(10, 4000, 0.7, 7), _Size(2, 160, 0.02, 1)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder (default: fastpose-demo, numbered if taken)"
    )
    parser.add_argument(
        "--quick", action="store_true", help="a few seconds of each part, to check an install"
    )
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> None:
    started, size = time.monotonic(), _QUICK if args.quick else _FULL
    import numpy as np

    import fastpose
    from fastpose.data.rendering import render
    from fastpose.evaluation.speed import compare
    from fastpose.runtime.devices import choose_device
    from fastpose.training.lifecycle import check_unused

    names = (Path("fastpose-demo" + f"-{number}" * (number > 1)) for number in count(1))
    out, device = args.out or next(name for name in names if not name.exists()), choose_device(args.device)
    check_unused(out)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
        print(
            f"Rendering {size.frames} depth frames of {size.subjects} people, who each move in a way of their own"
        )
        data = render(_ACTIONS, scratch, subjects=size.subjects, frames=size.frames)
        known, unseen = data.split(data.test_subjects)
        print(
            f"Training CNN + deep BiLSTM on {len(known.subjects)} of them for {60 * size.minutes:.0f} s",
            flush=True,
        )
        fastpose.train(data, "deep-bilstm", out / "run", minutes=size.minutes, batch=32, device=device)
        scores = fastpose.evaluate(out / "run", data, device=device)
        labels = [np.concatenate([recording.joints for recording in part]) for part in (known, unseen)]
        guess = 1000 * np.linalg.norm(labels[1] - labels[0].mean(0), axis=-1).mean()
        print(
            f"\nOn unseen people and motion: mean error {scores.mpjpe_mm:.1f} mm,"
            f" {scores.within_10cm:.0f}% of joints within 10 cm (always guessing the mean pose: {guess:.0f} mm)"
        )
        _draw(fastpose.load(out / "run", device), unseen, out / "poses.png")
        print(f"Picture: {out / 'poses.png'} (estimates in colour, labels in white)")
    print(f"\n{f'Milliseconds on {device}, float32':<36}{'fastpose':>9}{'torch':>9}{'speed-up':>10}")
    for case, ours, stock in compare(device, size.timing_rounds):
        print(f"{case:<36}{ours:9.2f}{stock:9.2f}{stock / ours:9.1f}x")
    print(f"\nDone in {time.monotonic() - started:.0f} s. The run is in {out / 'run'}.")


def _draw(estimator: "Estimator", unseen: "DataSet", path: Path) -> None:
    """Evenly spaced frames, one row per action of the first person."""
    from fastpose import data

    pictures, captions, columns, zoom = [], [], 5, 2
    for recording in unseen.split(unseen.subjects[:1])[1]:
        joints, camera = estimator.track(recording.frames).joints, recording.camera
        for column in range(columns):
            at = (2 * column + 1) * len(recording) // (2 * columns)
            picture = data.draw_depth(recording.depth(at, at + 1)[0], zoom)
            data.draw_skeleton(
                picture, camera.project(recording.joints[at]), unseen.skeleton, zoom, (255, 255, 255)
            )
            data.draw_skeleton(picture, camera.project(joints[at]), unseen.skeleton, zoom)
            pictures.append(picture.crop((picture.width // 5, 0, 4 * picture.width // 5, picture.height)))
            captions.append(f"{recording.action}, frame {at}")
    data.contact_sheet(pictures, columns, captions).save(path)
