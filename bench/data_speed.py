"""Times the renderer, the readers, batches and the crop: python -m bench.data_speed [UTD_MHAD_FOLDER]."""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fastpose import data
from fastpose.data.rendering import Scene, render


def median_seconds(work, rounds=3, before=lambda: None):
    def once():
        before()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(rounds))


def throughput(name, work, frames):
    rates = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        rates.append(f"{frames / median_seconds(work):,.0f}")
    print(f"| {name} | {' | '.join(rates)} |")


def time_renderer(scratch):
    def work(scene, frames):
        render("builtin", tempfile.mkdtemp(dir=scratch), scene=scene, subjects=1, frames=frames)

    for name, scene in (
        ("Standing", Scene()),
        ("Bed", Scene(bed=True)),
        ("Bed and blanket", Scene(True, True)),
    ):
        throughput(name, partial(work, scene, 800), 800)


def time_readers(data_sets):
    for name, recordings in data_sets.items():
        throughput(
            f"Decoding {name}", partial(data.CroppedSet, recordings, data.Crop()), recordings.frame_count
        )
    cropped = data.CroppedSet(recordings, data.Crop().fit(recordings))
    epoch = data.shuffled_batches(cropped.lengths, 20, 6, np.random.default_rng(0))
    work = lambda: [cropped.batch(windows, data.Augmentation()) for windows in epoch]  # noqa: E731
    throughput(f"Augmented batches of {name}", work, recordings.frame_count)


def time_crop(scratch, width):
    camera, crop = data.KINECT_CAMERA.resized(width, width * 3 // 4), data.Crop()
    (take,) = render(
        "wave", scratch / str(width), scene=Scene(room=True), camera=camera, subjects=1, frames=1
    )
    person, whole = take.depth(), take.frames.read(0, 1)
    inputs = (data.Room(camera), person), (data.Room(camera), person / np.float32(1000)), (take.room, whole)
    times = [median_seconds(lambda r=room, f=frame: crop(r.remove(f), camera), 200) for room, frame in inputs]
    print(f"| {camera.width} x {camera.height} | {' | '.join(f'{1e6 * seconds:.0f}' for seconds in times)} |")


def main(utd_mhad=None):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        print("| Frames a second | 1 thread | 2 threads |")
        time_renderer(scratch)
        data_sets = {
            kind: render("builtin", scratch / kind, subjects=1, frames=800, png=kind == "PNG")
            for kind in ("npy", "PNG")
        }
        time_readers(data_sets | ({"UTD-MHAD": data.open(utd_mhad).split([6])[1]} if utd_mhad else {}))
        print("| Raw frame to crop, microseconds | uint16 | float32 | uint16 with a background |")
        for width in (320, 640):
            time_crop(scratch, width)


if __name__ == "__main__":
    main(*sys.argv[1:])
