"""What `predict` and `inspect` do with pictures and video."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from fastpose.cli import arguments

if TYPE_CHECKING:
    from PIL.Image import Image

Inspection = tuple["Image", list[tuple[str, str]]]


def add_prediction(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("images")
    boxes = group.add_mutually_exclusive_group()
    boxes.add_argument(
        "--box",
        action="append",
        metavar="X,Y,W,H",
        help="tight around a person; repeat it for several (default: the whole picture)",
    )
    boxes.add_argument(
        "--boxes",
        type=Path,
        metavar="FILE",
        help="each picture's own: COCO JSON, or CSV with file,x,y,width,height",
    )
    group.add_argument(
        "--torso", nargs=2, type=float, metavar=("X", "Y"), help="its middle, for a run trained with --torso"
    )


def predict(args: argparse.Namespace) -> None:
    from fastpose.dispatch import load
    from fastpose.inference.images.overlay import overlay_paths, write_overlays
    from fastpose.inference.poses import SUFFIXES, check_suffix

    if args.overlay:
        check_suffix(args.out)
    table, overlay = (args.out, args.overlay) if args.out.suffix.lower() in SUFFIXES else (None, args.out)
    try:
        drawn = overlay_paths(args.input, overlay) if overlay else []
    except ValueError as error:
        raise ValueError(
            f"{error}; poses are written as {', '.join(SUFFIXES)}" if not table else error
        ) from None
    arguments.check_replaceable(args, table, *drawn)
    settings = {name: getattr(args, name) for name in ("camera", "region", "background", "precision")}
    estimator = load(args.run, args.device, **settings)
    poses = estimator.predict_files(args.input, args.boxes or args.box, args.torso)
    if table:
        poses.save(table)
    if overlay:
        write_overlays(args.input, overlay, poses, estimator.run.skeleton)
    count, unit = (
        (len(set(poses.files)), "pictures") if poses.files else (len(set(poses.image_ids)), "frames")
    )
    print(
        f"{' and '.join(str(path) for path in (table, overlay) if path)}: {len(poses)} poses in {count} {unit}"
    )


def inspect(args: argparse.Namespace) -> Inspection:
    """A sheet of labelled people as training would crop them, and what to print of the data set."""
    from dataclasses import replace

    import numpy as np
    from PIL import Image

    from fastpose.data import contact_sheet, draw_skeleton
    from fastpose.data.images.readers import open_image_set
    from fastpose.evaluation.images.scores import patches

    if args.recording or args.region or args.background:
        raise ValueError(f"{args.data}: holds images; --recording, --region and --background are for depth")
    data = open_image_set(args.data)
    data.check_pictures()
    some = replace(data, people=data.people[:: max(1, len(data) // args.samples)][: args.samples])
    tiles = []
    for person, patch in zip(some, patches(some, data.default_boxes, (320, 320)), strict=True):
        tile = Image.fromarray((255 * patch.crop()).byte().permute(1, 2, 0).numpy())
        tiles.append(draw_skeleton(tile, patch.view.to_crop(person.joints), data.skeleton))
    rows = {
        "format": data.format,
        "people": f"{len(data):,} in {len({person.picture for person in data}):,} pictures;"
        f" {sum(person.test for person in data):,} are for testing",
        "joints": ", ".join(data.skeleton.names),
        "labels": f"{np.isfinite(data.joints).mean():.1%} given",
        "crop": "around the labelled boxes" if data.default_boxes == "labels" else "whole pictures",
        "picture": f"{args.out} (the person's left is blue)",
    }
    return contact_sheet(tiles, 4, [ascii(person.picture.name)[1:-1] for person in some]), list(rows.items())
