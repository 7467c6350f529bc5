"""The command as a process of its own: the `fastpose` script, and `python -m fastpose`, which torchrun uses."""

import gc
import sys

from fastpose.cli import main


def run() -> None:
    status = main()
    gc.freeze()  # Collecting torch's objects on the way out would take a quarter of a short command.
    sys.exit(status)


if __name__ == "__main__":
    run()
