"""The `fastpose` command.

Each command is a module of this package with `configure(parser)` and `run(args)`. Only the chosen one is
imported, and it imports torch inside `run`, so that help and usage errors answer at once.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import fastpose
from fastpose.runtime.extras import MissingExtraError

COMMANDS = {
    "demo": "render, train, evaluate and time the kernels, with nothing to download",
    "inspect": "check a data set and draw its labels on its frames",
    "render": "render depth video with exact labels from BVH or built-in motion",
    "train": "train a model on a data set",
    "evaluate": "score a run against labels",
    "predict": "estimate the poses in a recording, pictures or a video",
    "tables": "rerun the thesis's tables 4.1 to 4.3 on a data set",
    "export": "write a run as an ONNX file",
    "info": "show versions, devices and the kernels that would run",
}
USER_ERRORS = (ValueError, OSError, MissingExtraError)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else [str(word) for word in argv]
    parser = argparse.ArgumentParser(prog="fastpose", description="Pose estimation on fused kernels.")
    parser.add_argument("--version", action="version", version=f"fastpose {fastpose.__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error was raised")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    chosen = next((word for word in argv if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == chosen:
            import_module(f"fastpose.cli.{name}").configure(command)
    args = parser.parse_args(argv)
    try:
        import_module(f"fastpose.cli.{args.command}").run(args)
    except BrokenPipeError:  # whoever was reading, such as head, has had enough
        return 141
    except USER_ERRORS as error:
        if args.traceback:
            raise
        print(f"fastpose {args.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"fastpose {args.command}: interrupted", file=sys.stderr)
        return 130
    return 0
