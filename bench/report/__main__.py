"""python -m bench.report RESULTS.json... --out FOLDER"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.report import chart, results, tables

# A page keeps whatever its owner writes outside these two lines.
BEGIN, END = "<!-- python -m bench.report writes from here -->", "<!-- to here -->"
_NEW_PAGE = f"""# Performance

Times are medians of contenders that took turns. A speed-up is the fastest peer's time over ours. Recurrent cases read
(input, hidden, layers), steps x batch.

{BEGIN}
{END}
"""


def write_report(paths: Sequence[Path], folder: Path) -> Path:
    runs, page = list(map(results.read, paths)), folder / "performance.md"
    before, begun, rest = (page.read_text("utf-8") if page.exists() else _NEW_PAGE).partition(BEGIN)
    previous, ended, after = rest.partition(END)
    if not (begun and ended):
        raise ValueError(
            f"{page} is not a report: choose another folder, or add the lines {BEGIN} and {END} to it"
        )
    names = ["performance.svg", *(f"performance-{number}.svg" for number in range(2, len(runs) + 1))]
    pictures = {name: picture for name, run in zip(names, runs, strict=True) if (picture := chart.draw(run))}
    for name in pictures:
        if (folder / name).exists() and f"({name})" not in previous:
            raise ValueError(f"{folder / name} is not part of a report: move it, or choose another folder")
    sections = [
        tables.markdown(run, f"Results: {path.stem}", name if name in pictures else None)
        for path, run, name in zip(paths, runs, names, strict=True)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    partial = page.with_name(f".{page.name}.partial")
    partial.write_text("\n\n".join([before + BEGIN, *sections, END + after]), "utf-8")
    partial.replace(page)
    for name, picture in pictures.items():
        (folder / name).write_bytes(picture)
    return page


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description="Write tables and a chart.")
    parser.add_argument("results", type=Path, nargs="+", help="JSON from pytest bench or bench/gpu.sh")
    parser.add_argument(
        "--out", type=Path, required=True, help="the folder for performance.md and its charts"
    )
    args = parser.parse_args(argv)
    try:
        print(write_report(args.results, args.out))
    except (OSError, ValueError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
