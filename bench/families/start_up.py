"""How long a fresh process takes to answer."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import fastpose
from bench.case import OURS, Case, Contender, Runner

_AFTER_TORCH = "import time, torch; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def _python(*arguments: str) -> str:
    # From the folder that holds the package, so that the child imports the same one.
    folder = Path(fastpose.__file__).parents[1]
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


class _SelfTimed(Runner):
    """The child times itself, since importing torch varies by more than we add to it."""

    def seconds(self, synchronise: Callable[[], None]) -> float:
        return float(self.call()[0])


@dataclass(frozen=True, kw_only=True)
class StartUp(Case):
    MODES = ("infer",)
    UNIT = "starts"

    command: Literal[
        "fastpose --help", "fastpose train --help", "fastpose info", "import fastpose", "import fastpose.nn"
    ]

    def describe(self) -> str:
        return self.command + ", after torch" * self.command.startswith("import")

    def numbers(self) -> int:
        return 0

    def entrants(self) -> Iterator[Contender]:
        yield Contender(OURS, self._run)

    def reference(self) -> Runner:
        return Runner(tuple)

    def _run(self) -> Runner:
        imports = self.command.startswith("import")
        arguments = ["-c", _AFTER_TORCH.format(self.command)] if imports else ["-m", *self.command.split()]
        return (_SelfTimed if imports else Runner)(
            lambda: [_python(*arguments)], results=tuple, allocates=False
        )
