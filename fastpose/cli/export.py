"""`fastpose export`."""

import argparse
from pathlib import Path

from fastpose.cli import arguments


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the .onnx file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    group = parser.add_argument_group("bidirectional models").add_mutually_exclusive_group()
    group.add_argument("--lookahead", type=int, metavar="N", help="answer N frames late (default: 5)")
    group.add_argument(
        "--clips", action="store_true", help="take whole windows of frames, not one frame a call"
    )


def run(args: argparse.Namespace) -> None:
    arguments.check_replaceable(args, args.out)
    from fastpose.inference.export import export

    export(args.run, args.out, lookahead=args.lookahead, clips=args.clips)
    print(f"{args.out}: {args.out.stat().st_size / 1e6:.1f} MB; its metadata says how to prepare the crops")
