"""`fastpose predict`."""

import argparse
from dataclasses import replace
from pathlib import Path

from fastpose.cli import arguments, images


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument(
        "input",
        type=Path,
        metavar="INPUT",
        help="depth: a folder of frames, .npy or .mat; or a picture, a folder of them or a video",
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help=".csv, .json or .npz; or an overlay"
    )
    parser.add_argument(
        "--overlay",
        type=Path,
        metavar="PATH",
        help="also draw the skeletons: into a video, or for pictures into a picture or a folder",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")
    parser.add_argument(
        "--camera", metavar="FILE", help="the camera's description (default: the input's, or the run's)"
    )
    arguments.add_room(parser)
    arguments.add_device(parser)
    arguments.add_precision(parser)
    images.add_prediction(parser)


def run(args: argparse.Namespace) -> None:
    from fastpose import data
    from fastpose.inference import overlay
    from fastpose.inference.estimator import load
    from fastpose.inference.poses import check_suffix
    from fastpose.inference.run import Run, holds_image_model

    if holds_image_model(args.run):
        return images.predict(args)
    if args.box or args.boxes or args.torso:
        raise ValueError("--box, --boxes and --torso are for models of images, and this one takes depth")
    table, video = (None, args.out) if args.out.suffix.lower() in overlay.CODECS else (args.out, args.overlay)
    if args.overlay and not table:
        raise ValueError("--out and --overlay both name a video")
    if table:
        check_suffix(table)
    if video:
        overlay.check_video(video)
    arguments.check_replaceable(args, table, video)
    footage = data.open_footage(args.input)
    if not (args.camera or args.region or args.background) and Run.read(args.run).confirms(footage):
        footage = replace(footage, region=None, background=None)
    estimator = load(
        args.run,
        args.device,
        camera=args.camera or footage.camera,
        region=args.region or footage.region,
        background=args.background or footage.background,
        precision=args.precision,
    )
    poses = estimator.track(footage.frames)
    if table:
        poses.save(table)
    if video:
        unit, fps = estimator.camera.depth_unit, footage.fps or estimator.run.fps
        depth = (frame for piece in footage.frames.chunks(32) for frame in data.to_millimetres(piece, unit))
        overlay.write_overlay(video, depth, poses, estimator.run.skeleton, estimator.camera, fps)
    empty = int((~poses.scores.any(1)).sum())
    written = " and ".join(str(path) for path in (table, video) if path)
    print(f"{written}: {len(poses)} frames" + (f", {empty} with nobody in them" if empty else ""))
