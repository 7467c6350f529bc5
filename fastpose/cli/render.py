"""`fastpose render`: synthetic depth video with exact labels."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "motion",
        nargs="+",
        metavar="MOTION",
        help='"builtin", built-in actions by name, or BVH files and folders',
    )
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--scene", choices=("standing", "bed"), help="default: standing, or bed with --blanket")
    add("--blanket", action="store_true", help="drape a simulated blanket over the body")
    add("--room", action="store_true", help="add a floor and a wall, and save an empty-scene frame")
    add("--subjects", type=int, metavar="N", help="bodies of different shapes (default: 6)")
    add("--frames", type=int, metavar="N", help="frames of built-in motion in all (default: 4800)")
    add("--every-body", action="store_true", help="render each BVH clip on every body, not on one")
    add(
        "--up",
        choices=("y", "z"),
        help="the vertical axis of the BVH files (default: from the figure's stance)",
    )
    add(
        "--camera",
        type=Path,
        metavar="FILE",
        help="intrinsics in TOML or JSON, or a data set's folder",
    )
    add(
        "--distance",
        type=float,
        metavar="M",
        help="of the camera (default: 2 for the bed, else to fit the person)",
    )
    add("--elevation", type=float, metavar="DEGREES", help="of the camera (default: 70 for the bed, else 0)")
    add("--skeleton", choices=("thesis", "kinect"), default="thesis", help="label 14 joints (default) or 20")
    add("--fps", type=float, default=30.0, help="default: 30")
    add("--noise", type=float, default=1.0, metavar="X", help="factor on the sensor's noise (default: 1)")
    add("--holes", type=float, default=1.0, metavar="X", help="factor on the sensor's holes (default: 1)")
    add("--png", action="store_true", help="write a 16-bit PNG per frame, not a .npy per recording")
    add("--seed", type=int, default=0, help="default: 0")


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from fastpose.data import SKELETONS, as_camera
    from fastpose.data.rendering import CAMERA, Scene, Sensor, render

    bed = args.scene == "bed" or (args.blanket and not args.scene)
    with tqdm(unit=" frames", leave=False, disable=None, delay=0.5) as bar:

        def progress(frames: int, total: int) -> None:
            bar.total = total
            bar.update(frames)

        data = render(
            args.motion,
            args.out,
            scene=Scene(bed, args.blanket, args.room, args.distance, args.elevation),
            camera=as_camera(args.camera) if args.camera else CAMERA,
            sensor=Sensor(args.noise, args.holes),
            skeleton=SKELETONS[args.skeleton],
            progress=progress,
            **{
                name: getattr(args, name)
                for name in ("subjects", "frames", "every_body", "fps", "up", "png", "seed")
            },
        )
    print(
        f"{args.out}: {data.frame_count:,} frames in {len(data)} recordings; subjects {', '.join(data.subjects)}"
    )
