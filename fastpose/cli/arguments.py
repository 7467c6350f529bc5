"""Options that several commands share."""

import argparse
from collections.abc import Container, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from fastpose.training.images.recipe import ImageRecipe
from fastpose.training.recipe import BaseRecipe, Recipe

RECIPES: dict[str, type[BaseRecipe]] = {"depth": Recipe, "images": ImageRecipe}


def add_room(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--region", help="where the person is: NEAR,FAR in metres, or LEFT,TOP,RIGHT,BOTTOM[,NEAR,FAR]"
    )
    parser.add_argument("--background", metavar="FRAMES", help="one or more frames of the empty scene")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")


def check_replaceable(args: argparse.Namespace, *paths: Path | None) -> None:
    for path in filter(None, paths):
        if path.exists() and not args.overwrite:
            raise FileExistsError(f"{path}: exists; give --overwrite to replace it")


def _help(option: Field) -> str:
    unsaid = option.default is None or isinstance(option.default, bool)
    return option.metadata["help"] + ("" if unsaid else f" (default: {option.default})")


def add_recipe(
    parser: argparse.ArgumentParser, without: Container[str] = (), kinds: Sequence[str] = ("depth",)
) -> None:
    """One option per field of the `RECIPES`. Those not given stay out of the namespace, which resuming relies on."""
    meanings: dict[str, dict[str, Field]] = {}
    for kind in kinds:
        for option in fields(RECIPES[kind]):
            if option.name not in without:
                meanings.setdefault(option.name, {})[kind] = option
    groups: dict[str, Any] = {}
    for name, by_kind in sorted(meanings.items(), key=lambda item: -len(item[1])):
        first, *_ = options = list(by_kind.values())
        settings: dict[str, Any] = {"help": _help(first)}
        if len(set(map(_help, options))) > 1:
            settings["help"] = ". ".join(
                f"{kind.title()}: {_help(option)}" for kind, option in by_kind.items()
            )
        if name.endswith("subjects"):
            settings |= {"nargs": "+", "metavar": "SUBJECT"}
        elif isinstance(first.default, bool):
            settings["action"] = "store_true"
        elif "choices" in first.metadata:
            settings["choices"] = list(
                dict.fromkeys(choice for option in options for choice in option.metadata["choices"])
            )
        elif "type" in first.metadata:
            settings |= {
                "type": first.metadata["type"],
                "metavar": "N" if first.metadata["type"] is int else "X",
            }
        title = "recipe" if len(by_kind) == len(kinds) else f"recipe for {' and '.join(by_kind)}"
        groups[title] = groups.get(title) or parser.add_argument_group(title)
        groups[title].add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **settings)


def recipe_options(args: argparse.Namespace, kind: str = "depth") -> dict[str, Any]:
    """Checked here, so that a bad value is refused before torch has loaded."""
    options = {
        option.name: getattr(args, option.name) for option in fields(RECIPES[kind]) if option.name in args
    }
    for other, recipe in RECIPES.items():
        if stray := [
            option.name for option in fields(recipe) if option.name in args and option.name not in options
        ]:
            raise ValueError(
                f"--{stray[0].replace('_', '-')} is for models of {other}, and this one takes {kind}"
            )
    RECIPES[kind](**options)
    return options
