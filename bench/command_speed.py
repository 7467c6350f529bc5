"""Times each command from start to exit, on a small and a large input: python -m bench.command_speed [ROUNDS]."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.data_speed import median_seconds

# In order, since later commands read what earlier ones write. {out} is removed before each run.
COMMANDS = [
    ("info", "info", None),
    ("render, 200 frames", "render builtin --subjects 2 --frames 200 --out {out}", "small"),
    ("render, 4,000 frames", "render builtin --subjects 2 --frames 4000 --out {out}", "large"),
    ("inspect, 200 frames", "inspect {small} --out {out}", "small.png"),
    ("inspect, 4,000 frames", "inspect {large} --out {out}", "large.png"),
    ("train, 10 steps", "train {small} --model deep-lstm --steps 10 --out {out}", "run"),
    ("evaluate, 200 frames", "evaluate {run} {small} --test-subjects 1 2", None),
    ("evaluate, 4,000 frames", "evaluate {run} {large} --test-subjects 1 2", None),
    ("predict, one recording", "predict {run} {recording} --out {out}", "poses.csv"),
    ("export", "export {run} --out {out}", "model.onnx"),
]


def command_seconds(arguments: list[str], rounds: int, out: Path | None = None) -> float:
    def remove() -> None:
        if out:
            shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)

    def run() -> None:
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)

    return median_seconds(run, rounds, before=remove)


def main(rounds: str = "3") -> None:
    print("| Command | Seconds |\n| --- | --: |")
    print(f"| Importing torch, for comparison | {command_seconds(['-c', 'import torch'], int(rounds)):.2f} |")
    with tempfile.TemporaryDirectory() as folder:
        paths: dict[str, Path | None] = {}
        for name, command, written in COMMANDS:
            out = paths[written or ""] = Path(folder, written) if written else None
            recording = min(Path(folder).glob("large/*/*"), default=None)
            arguments = [word.format(**paths, out=out, recording=recording) for word in command.split()]
            print(f"| {name} | {command_seconds(['-m', 'fastpose', *arguments], int(rounds), out):.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
