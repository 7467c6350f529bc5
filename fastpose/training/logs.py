"""A run's learning curves, as CSV and for TensorBoard."""

import csv
from pathlib import Path

from tensorboardX import SummaryWriter

COLUMNS = ("step", "stage", "seconds", "learning_rate", "loss", "validation")


class Logs:
    """Continues after `step`, when the CSV had `size` bytes: what a killed run wrote past its checkpoint goes."""

    def __init__(self, folder: Path, step: int, size: int):
        self._file = (folder / "metrics.csv").open("a", newline="", encoding="utf-8")
        self._file.truncate(min(size, self._file.tell()))
        self._rows = csv.writer(self._file)
        if not self._file.seek(0, 2):
            self._rows.writerow(COLUMNS)
        # An absolute path, so that a folder named like "s3:..." is never taken for an address.
        self._board = SummaryWriter(
            str(folder.absolute() / "tensorboard"), purge_step=step + 1 if step else None
        )

    def write(self, step: int, stage: str, seconds: float, *values: float | None) -> int:
        """`values` are the last three columns. Gives the CSV's size."""
        self._rows.writerow(
            [step, stage, f"{seconds:.1f}", *("" if v is None else f"{v:.6g}" for v in values)]
        )
        self._file.flush()
        for name, value in zip(COLUMNS[3:], values, strict=True):
            if value is not None:
                self._board.add_scalar(f"{name}/{stage}", value, step)
        return self._file.tell()

    def close(self) -> None:
        self._file.close()
        self._board.close()
