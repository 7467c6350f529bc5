"""`fastpose inspect`: check a data set and draw its labels on its frames."""

import argparse
from fnmatch import fnmatchcase
from pathlib import Path

from fastpose.cli import arguments, images

MAX_SAMPLES = 300
_SIGNATURE = "fastpose inspect"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a data set's folder, or its .toml file")
    add(
        "--out",
        type=Path,
        default=Path("inspect.png"),
        metavar="PNG",
        help="the picture (default: inspect.png)",
    )
    add("--samples", type=int, default=12, metavar="N", help="frames to draw (default: 12)")
    add(
        "--recording",
        metavar="NAME",
        help='only this recording, or those that match a pattern such as "s1/*"',
    )
    arguments.add_room(parser)


def _check_destination(path: Path) -> None:
    from PIL import Image

    if path.suffix.lower() != ".png" or not path.parent.is_dir():
        raise ValueError(f"{path}: --out must be a .png file in a folder that exists")
    if path.exists():
        with Image.open(path) as existing:
            if existing.info.get("Software") != _SIGNATURE:
                raise ValueError(
                    f"{path}: exists, and is not a picture from this command; choose another --out"
                )


def run(args: argparse.Namespace) -> None:
    from PIL.PngImagePlugin import PngInfo

    from fastpose.data.images.readers import holds_images

    if not 1 <= args.samples <= MAX_SAMPLES:
        raise ValueError(f"--samples must be from 1 to {MAX_SAMPLES}, got {args.samples}")
    _check_destination(args.out)
    picture, rows = (images.inspect if holds_images(args.data) else _inspect_depth)(args)
    signature = PngInfo()
    signature.add_text("Software", _SIGNATURE)
    picture.save(args.out, pnginfo=signature, compress_level=1)
    for name, text in rows:
        print(f"{name:9} {text}")


def _inspect_depth(args: argparse.Namespace) -> images.Inspection:
    from tqdm import tqdm

    from fastpose.data import Crop, DataError, open_data_set
    from fastpose.data.inspection import draw_samples, survey

    whole = data = open_data_set(args.data, region=args.region, background=args.background)
    if args.recording:
        data = whole.where(lambda take: take.name == args.recording or fnmatchcase(take.name, args.recording))
        if not len(data):
            raise ValueError(
                f"{args.data}: no recording {args.recording}; the first is {whole.recordings[0].name}"
            )
    with tqdm(total=data.frame_count, unit=" frames", leave=False, disable=None, delay=0.5) as bar:
        found = survey(data, bar.update)
    warnings = list(found.warnings)
    try:
        crop = Crop().fit(data)
    except DataError as error:  # the picture is most needed when the data is unfit for training
        crop, warnings = Crop(), warnings or [str(error)]
    if not data.skeleton.symmetric:
        warnings.append("the joints' names do not pair left with right, so training will not mirror frames")

    camera, room = data.camera, data.recordings[0].room
    removal = [f"region {room.region}"] * bool(room.region) + ["empty-scene frame"] * (
        room.background is not None
    )
    rows = {
        "format": data.format,
        "frames": f"{data.frame_count:,} in {len(data)} recordings at {data.fps:g} fps;"
        f" {found.empty_frames:,} show nobody",
        "subjects": ", ".join(data.subjects)
        + f" (test: {', '.join(data.test_subjects)})" * bool(data.test_subjects),
        "camera": f"{camera.width} x {camera.height}, f {camera.fx:g} x {camera.fy:g},"
        f" centre {camera.cx:g}, {camera.cy:g}; axes {camera.axes}{'; mirrored' * camera.mirrored}",
        "joints": ", ".join(data.skeleton.names),
        "labels": f"{found.labelled:.1%} given; of those {found.agreement:.1%} on the person,"
        f" {found.outside:.1%} outside the picture",
        "room": f"{' and '.join(removal) or 'nothing removed'}; {found.area:.2f} square metres left in view",
        "crop": f"{crop.size[0]:g} m high, {crop.size[1]:g} m wide, {2 * crop.reach:g} m deep",
        "picture": f"{args.out} (the person's left is blue)",
    }
    return draw_samples(data, args.samples, crop), [*rows.items(), *(("warning", text) for text in warnings)]
