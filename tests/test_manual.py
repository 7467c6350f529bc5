"""The manual's snippets run, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

import fastpose
from fastpose.data.rendering import render

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_snippets(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})


@pytest.mark.parametrize(
    "page", ["../README", "recurrent", "spatial-model", "conv-pool", "data", "rendering"]
)
def test_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_snippets(f"docs/{page}.md")


def test_inference_snippets_run_on_a_trained_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recordings = render("wave", "recordings", subjects=2, frames=16)
    fastpose.train(recordings, "lstm", "runs/mine", steps=1, batch=2, progress=False, device="cpu")
    shutil.copy("recordings/s1/wave/depth.npy", ".")
    run_snippets("docs/inference.md")
    assert len(Path("poses.csv").read_text().splitlines()) == 1 + 8


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)
