"""The speed-ups of a few sets as one picture."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator, StrMethodFormatter

from bench.report import figures
from bench.report.results import Match, Run, grouped, matches, series, speedups

HEADLINE_SETS = "grid", "spatial"
MAX_CASES = 30
_COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999", "#000000"
_STYLE: Any = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "fastpose", "text.parse_math": False}


def draw(run: Run) -> bytes | None:
    """The headline sets, or else the first one. None if nothing was timed beside a peer."""
    contested = [match for match in matches(run.timings) if match.contested]
    sets = grouped(contested, lambda match: match.ours.set)
    if not sets:
        return None
    shown = [sets[name] for name in HEADLINE_SETS if name in sets] or [next(iter(sets.values()))]
    panels = [
        _first_cases(panel)
        for members in shown
        for panel in grouped(members, lambda match: (match.ours.device, match.ours.precision)).values()
    ]
    values = speedups(match for panel in panels for match in panel)
    heights = [0.135 * len(panel) + 0.1 * len({match.ours.case for match in panel}) for panel in panels]
    with rc_context(_STYLE):
        figure = Figure(figsize=(9, sum(heights) + 0.85 * len(panels) + 0.5), layout="constrained")
        for axes, panel in zip(
            figure.subplots(len(panels), squeeze=False, height_ratios=heights).flat, panels, strict=True
        ):
            _panel(axes, panel, min(0.9, min(values) / 1.1), max(2, *values) * 1.35)
        machine = f"{run.facts.get('processor')}, {run.facts.get('threads')} threads"
        if all(panel[0].ours.device != "cpu" for panel in panels):
            machine = run.facts.get("cuda:0", machine)
        axes.set_xlabel(f"Speed-up over the fastest peer, on {machine}")
        picture = io.BytesIO()
        figure.savefig(picture, format="svg", metadata={"Date": None, "Creator": None})
    return picture.getvalue()


def _first_cases(panel: Sequence[Match]) -> list[Match]:
    return [
        match for case in list(grouped(panel, lambda m: m.ours.case).values())[:MAX_CASES] for match in case
    ]


def _panel(axes: Axes, panel: Sequence[Match], left: float, right: float) -> None:
    cases = list(dict.fromkeys(match.ours.case for match in panel))
    bars = sorted(series(panel), key=lambda shared: shared[0].ours.mode != "train")
    height = 0.8 / len(bars)
    for index, shared in enumerate(bars):
        ours, league, _ = shared[0]
        values = speedups(shared)
        rows = [cases.index(match.ours.case) - 0.4 + (index + 0.5) * height for match in shared]
        mode = "Training" if ours.mode == "train" else "Frozen" if "freeze" in ours.contender else "Inference"
        colour = _COLOURS[index % len(_COLOURS)]
        axes.barh(
            rows, [value - 1 for value in values], height, 1, color=colour, label=f"{mode} against {league}"
        )
        for row, value in zip(rows, values, strict=True):
            axes.text(max(value, 1) * 1.02, row, figures.ratio(value), va="center_baseline", size=7.5)
    ours = panel[0].ours
    axes.set_title(
        f"{ours.title or ours.set} ({ours.precision})",
        loc="left",
        weight="bold",
        pad=6 + 13 * -(-len(bars) // 2),
    )
    axes.set(xscale="log", xlim=(left, right), ylim=(len(cases) - 0.5, -0.5))
    axes.set_yticks(range(len(cases)), [textwrap.shorten(case, 60, placeholder="...") for case in cases])
    axes.xaxis.set_major_locator(
        FixedLocator([step * 10.0**power for power in range(-2, 4) for step in (1, 2, 5)])
    )
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", color="#e5e5e5")
    axes.set_axisbelow(True)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, borderaxespad=0, fontsize=8)
