"""The thesis's tables 4.1 to 4.3, rerun on a data set."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastpose.data import Crop, DataError, DataSet
from fastpose.evaluation.scores import evaluate
from fastpose.inference.run import DESCRIPTION, Run
from fastpose.models.cnn import CROP_SHAPE
from fastpose.runtime.atomic import atomic
from fastpose.runtime.extras import require
from fastpose.training.examples import Examples
from fastpose.training.lifecycle import check_unused, resumed_recipe
from fastpose.training.recipe import Recipe
from fastpose.training.split import Split
from fastpose.training.train import train

VERSION = 1


class Row(NamedTuple):
    run: str
    label: str
    thesis_mm: float | None  # on Patient MoCap


TABLES = {
    "Table 4.1: models": [
        Row("forest", "Regression forest", 280.0),
        Row("cnn", "CNN", 126.0),
        Row("rnn", "CNN + RNN", None),
        Row("lstm", "CNN + LSTM", 113.6),
        Row("gru", "CNN + GRU", 114.6),
        Row("bilstm", "CNN + BiLSTM", 111.2),
        Row("deep-lstm", "CNN + deep LSTM", 100.8),
        Row("deep-bilstm", "CNN + deep BiLSTM", 100.1),
    ],
    "Table 4.2: state of the deep BiLSTM": [
        Row("fresh", "Fresh in each window", 100.6),
        Row("deep-bilstm", "Persistent", 100.1),
    ],
    "Table 4.3: training of the deep BiLSTM": [
        Row("scratch", "Jointly, from scratch", 162.0),
        Row("separate", "Separately", 121.8),
        Row("deep-bilstm", "Jointly, from the pretrained CNN", 100.1),
    ],
}
_VARIANTS: dict[str, dict[str, Any]] = {
    "fresh": {"state": "fresh"},
    "separate": {"strategy": "separate"},
    "scratch": {"strategy": "scratch", "joint_steps": None},
}
# The CNN, which the others start from; then the rows that share its stored features; the rest last.
_ORDER = (
    "cnn",
    "deep-bilstm",
    "separate",
    "fresh",
    "deep-lstm",
    "bilstm",
    "lstm",
    "gru",
    "rnn",
    "forest",
    "scratch",
)


def rerun_tables(
    data: DataSet,
    out: Path,
    *,
    resume: bool = False,
    device: torch.device | str | None = None,
    **options: Any,
) -> str:
    """Train and score one run per row in `out`, rewriting tables.md and tables.json after each. Gives the former.

    `options` are fields of `Recipe`. Training from scratch passes as many frames through the CNN as pretraining does.
    """
    require("sklearn", "forest")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError("the tables run in one process: start them without torchrun")
    if resume and (out / "cnn" / DESCRIPTION).exists():
        options = asdict(resumed_recipe(Recipe, Run.read(out / "cnn"), "cnn", options))
    recipe = Recipe(**options)
    split = Split.of(data, recipe)
    if not len(split.test):
        raise DataError(f"{data.root}: names no test subjects; choose some with --test-subjects")
    if not resume:
        check_unused(out)
    examples = Examples(split, Crop(CROP_SHAPE).fit(split.training), out)
    results: dict[str, dict[str, Any]] = {}
    for name in _ORDER:
        row = {**options, "learning_rate": recipe.learning_rate, **_VARIANTS.get(name, {})}
        if name == "forest":
            row["mixtures"] = 0
        elif name not in ("cnn", "scratch"):
            row |= {"init": out / "cnn", "cnn_steps": 0}
        run = train(
            examples,
            "deep-bilstm" if name in _VARIANTS else name,
            out / name,
            resume=resume,
            device=device,
            **row,
        )
        results[name] = evaluate(run.folder, split.test, split.test.subjects, device=device).to_dict()
        results[name]["stages"] = run.training["stages"]
        for file, text in (
            ("json", json.dumps({"version": VERSION, "runs": results}, indent=1)),
            ("md", _markdown(results)),
        ):
            with atomic(out / f"tables.{file}") as draft:
                draft.write_text(text + "\n", encoding="utf-8")
    return _markdown(results)


def _markdown(results: dict[str, dict[str, Any]]) -> str:
    lines = []
    for title, rows in TABLES.items():
        lines += [f"## {title}", "", "| | Mean error, mm | Within 10 cm, % | Thesis (Patient MoCap), mm |"]
        lines.append("| --- | ---: | ---: | ---: |")
        for run, label, thesis in rows:
            figures = [*(results.get(run, {}).get(key) for key in ("mpjpe_mm", "within_10cm")), thesis]
            lines.append(
                f"| {label} | " + " | ".join("" if x is None else f"{x:.1f}" for x in figures) + " |"
            )
        lines.append("")
    return "\n".join(lines).rstrip()
