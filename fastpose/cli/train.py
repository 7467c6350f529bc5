"""`fastpose train`."""

import argparse
import logging
import os
import time

from fastpose.cli import arguments
from fastpose.models.names import IMAGE_MODELS, MODELS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="the data set's folder")
    parser.add_argument("--model", required=True, choices=(*MODELS, *IMAGE_MODELS))
    parser.add_argument("--out", required=True, metavar="RUN", help="a new folder for the run")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, if there is one")
    parser.add_argument("--init", metavar="RUN", help="start from this run's weights")
    parser.add_argument("--checkpoint-seconds", type=float, default=60, metavar="X", help="(default: 60)")
    parser.add_argument("--no-progress", dest="progress", action="store_false", help="show no progress bar")
    arguments.add_room(parser)
    arguments.add_device(parser)
    arguments.add_recipe(parser, kinds=tuple(arguments.RECIPES))


def run(args: argparse.Namespace) -> None:
    started, images = time.monotonic(), args.model in IMAGE_MODELS
    options = arguments.recipe_options(args, "images" if images else "depth")
    from fastpose.dispatch import train

    # Its notes on precision and processes would come before a one-line error.
    logging.getLogger("lightning_fabric.utilities.rank_zero").addFilter(
        lambda note: note.levelno > logging.INFO
    )
    settings = ("resume", "init", "region", "background", "device", "checkpoint_seconds", "progress")
    options |= {name: getattr(args, name) for name in settings}
    training = train(args.data, args.model, args.out, started=started, **options).training
    if os.environ.get("RANK", "0") == "0":
        error = training["stages"][-1]["validation"]
        unit = "% (the area above the PCK curve)" if images else " mm"
        selected = "no validation split" if error is None else f"validation error {error:.1f}{unit}"
        print(f"{args.out}: {args.model} finished after {training['seconds'] / 60:.1f} minutes, {selected}")
