"""`fastpose tables`."""

import argparse
from pathlib import Path

from fastpose.cli import arguments

_SET_BY_EACH_ROW = ("strategy", "state", "stride", "minutes", "cnn_steps")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="the data set's folder")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a folder for the runs and the tables"
    )
    parser.add_argument(
        "--resume", action="store_true", help="keep the rows already in --out, and finish the rest"
    )
    arguments.add_room(parser)
    arguments.add_device(parser)
    arguments.add_recipe(parser, without=_SET_BY_EACH_ROW)


def run(args: argparse.Namespace) -> None:
    options = arguments.recipe_options(args)
    from fastpose import data
    from fastpose.training.tables import rerun_tables

    recordings = data.open(args.data, region=args.region, background=args.background)
    print(rerun_tables(recordings, args.out, resume=args.resume, device=args.device, **options))
