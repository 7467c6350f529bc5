"""Options that several commands share."""

import argparse
from collections.abc import Container
from dataclasses import fields
from typing import Any

from fastpose.training.recipe import Recipe


def add_room(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--region", help="where the person is: NEAR,FAR in metres, or LEFT,TOP,RIGHT,BOTTOM[,NEAR,FAR]"
    )
    parser.add_argument("--background", metavar="FRAMES", help="one or more frames of the empty scene")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")


def add_recipe(parser: argparse.ArgumentParser, without: Container[str] = ()) -> None:
    """One option per field of `Recipe`. Those not given stay out of the namespace, which resuming relies on."""
    group = parser.add_argument_group("recipe")
    for option in fields(Recipe):
        if option.name in without:
            continue
        settings = {
            name: option.metadata[name] for name in ("help", "type", "choices") if name in option.metadata
        }
        if option.name.endswith("subjects"):
            settings |= {"nargs": "+", "metavar": "SUBJECT"}
        elif isinstance(option.default, bool):
            settings["action"] = "store_true"
        elif option.default is not None:
            settings["help"] += f" (default: {option.default})"
        if "type" in settings:
            settings["metavar"] = "N" if settings["type"] is int else "X"
        group.add_argument(f"--{option.name.replace('_', '-')}", default=argparse.SUPPRESS, **settings)


def recipe_options(args: argparse.Namespace) -> dict[str, Any]:
    """Checked here, so that a bad value is refused before torch has loaded."""
    options = {option.name: getattr(args, option.name) for option in fields(Recipe) if option.name in args}
    Recipe(**options)
    return options
