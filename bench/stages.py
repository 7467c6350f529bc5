"""Runs commands against a deadline, so that one which fails or hangs does not cost the others."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from bench import CHECKOUT

# After an interrupt, pytest needs this long to write what it has.
GRACE = 8.0


class Stage:
    """A command that starts at once in the checkout, with its output in `log`."""

    def __init__(self, command: Sequence[str | Path], log: Path, environment: Mapping[str, str] = {}) -> None:
        self.start, self.ended = monotonic(), False
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command,
                cwd=CHECKOUT,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def finish(self, deadline: float) -> dict[str, Any]:
        """Waits until `deadline` on the monotonic clock, then interrupts."""
        try:
            status = self.process.wait(max(0, deadline - monotonic()))
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
            # Its children too, or pytest would wait out the grace for its workers.
            os.killpg(self.process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(max(0, deadline + GRACE - monotonic()))
        self.kill()
        return {"outcome": outcome, "seconds": round(monotonic() - self.start)}

    def kill(self) -> None:
        """Ends the command and its children, which would hold the GPU."""
        if not self.ended:  # Afterwards the number may be another process's.
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.ended = True
        self.process.wait()
