"""Charts of a run's errors."""

from pathlib import Path
from typing import Any

from fastpose.evaluation.scores import Scores
from fastpose.runtime.atomic import atomic
from fastpose.runtime.extras import require

_MOST_BARS = 60


def figure_type() -> Any:
    return require("matplotlib.figure", "plot").Figure


def write_plots(scores: Scores, folder: Path) -> None:
    """per-joint.png, per-action.png and accuracy.png."""
    for title, errors in (("joint", scores.per_joint_mm), ("action", scores.per_action_mm)):
        known = {name: error for name, error in errors.items() if error is not None}
        worst = set(sorted(known, key=known.__getitem__)[-_MOST_BARS:])
        names = [name for name in known if name in worst]
        axes = bar_chart(
            {name: known[name] for name in names}, f"{scores.model}: mean {scores.mpjpe_mm:.1f} mm"
        )
        axes.axvline(scores.mpjpe_mm, color="grey", linestyle=":", zorder=0)
        part = f" (the worst {len(names)} of {len(known)})" if len(names) < len(known) else ""
        axes.set(xlabel=f"mean error per {title}, mm{part}")
        save_chart(axes, folder / f"per-{title}.png")
    axes = chart(4, f"{scores.model}: {scores.within_10cm:.1f}% within 10 cm")
    axes.plot(scores.thresholds_mm, scores.accuracy, clip_on=False)
    axes.set(
        xlabel="threshold, mm",
        ylabel="joints within it, %",
        xlim=(0, scores.thresholds_mm[-1]),
        ylim=(0, 100),
    )
    axes.grid(alpha=0.3)
    save_chart(axes, folder / "accuracy.png")


def chart(height: float, title: str) -> Any:
    axes = figure_type()(figsize=(6.4, height), layout="constrained").subplots()
    axes.set_title(title)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def bar_chart(values: dict[str, float], title: str) -> Any:
    axes = chart(1.4 + 0.24 * len(values), title)
    axes.bar_label(axes.barh(range(len(values)), list(values.values())), fmt="%.0f", padding=2)
    axes.set_yticks(range(len(values)), list(values), parse_math=False)
    axes.set_ylim(len(values) - 0.4, -0.6)
    return axes


def save_chart(axes: Any, path: Path) -> None:
    with atomic(path) as draft:
        axes.figure.savefig(draft, dpi=120)
