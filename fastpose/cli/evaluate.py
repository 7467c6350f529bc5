"""`fastpose evaluate`."""

import argparse
import json
from pathlib import Path

from fastpose.cli import arguments


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("data", metavar="DATA", help="the data set's folder")
    parser.add_argument(
        "--test-subjects",
        nargs="+",
        metavar="SUBJECT",
        help="(default: those held out in training, or all if new)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--plots", type=Path, metavar="DIR", help="also draw charts and pictures into this folder"
    )
    parser.add_argument(
        "--boxes",
        choices=("labels", "image"),
        help="for images: crop around the labels, or not (default: only COCO is cropped)",
    )
    arguments.add_room(parser)
    arguments.add_device(parser)
    arguments.add_precision(parser)


def run(args: argparse.Namespace) -> None:
    from fastpose.dispatch import evaluate, load
    from fastpose.evaluation import plots
    from fastpose.inference.run import holds_image_model

    if args.plots:
        plots.figure_type()
    settings = {
        name: getattr(args, name) for name in ("region", "background", "boxes", "device", "precision")
    }
    scores = evaluate(args.run, args.data, args.test_subjects, **settings)
    print(json.dumps(scores.to_dict(), indent=2) if args.json else scores.table())
    if args.plots and holds_image_model(args.run):
        from fastpose.evaluation.images.plots import write_plots
        from fastpose.evaluation.images.scores import scored_people

        estimator = load(args.run, args.device)
        write_plots(scores, estimator, scored_people(estimator, args.data), args.plots)
    elif args.plots:
        plots.write_plots(scores, args.plots)
