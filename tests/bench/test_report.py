"""The report, from timings whose ratios are known."""

import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.report import tables
from bench.report.__main__ import main

NAME = r"a | <img src=x> [b](http://c) $\frac$ `d` <!-- to here -->"


def entry(case, contender, seconds, role="peer", **facts):
    facts |= {"role": role} if role == "ours" else {"role": role, "league": "torch", "rival": "fastpose"}
    setting = {"set": "mine", "mode": "train", "device": "cpu", "precision": "float32"}
    about = {"case": case, "contender": contender, "throughput": 1 / seconds, "unit": "frames"}
    return {"stats": {"median": seconds}, "extra_info": setting | about | facts}


DOCUMENT = {
    "machine_info": {"hardware": {"processor": "Abacus", "threads": 2}, "versions": {"torch": "2.11"}},
    "commit_info": {"id": "abc"},
    "datetime": "2027-01-02T03:04:05",
    "fastpose": {"format": 1, "fma_limit": 1e9, "failed": ["mine: broken"], "skipped": []},
    "benchmarks": [
        entry("won", "fastpose", 0.001, "ours", flops=900_000, series="s", batch=1, peak_bytes=11 << 20),
        entry("won", "slow", 0.016),
        entry("won", "quick", 0.008),
        entry("won", "shown", 0.0001, "listed"),
        entry(NAME, "fastpose", 0.004, "ours", flops=400_000, series="s", batch=10, peak_bytes=20 << 20),
        entry(NAME, "slow", 0.002),
    ],
}


@pytest.fixture
def report(tmp_path):
    def report(document=DOCUMENT):
        (tmp_path / "run.json").write_text(document if isinstance(document, str) else json.dumps(document))
        return main([str(tmp_path / "run.json"), "--out", str(tmp_path / "out")])

    return report


def test_figures_losses_and_names(report, tmp_path):
    assert report() == 0
    page, name = (tmp_path / "out" / "performance.md").read_text(), tables.text(NAME)
    assert "| Processor | Abacus |" in page and "torch 2.11" in page and "- mine: broken" in page
    assert "| fastpose against torch | 2 | 2.00x | 0.50x | 8.00x | 1 | 0.50x |" in page
    assert "| won | 1.00 | 16.0 | 8.00 | 0.100 | 8.00x | 1,000 frames/s | 90% | 11.0 |" in page
    assert (
        "faster in 1 of 2" in page
        and f"| {name} | training, cpu, float32 | fastpose | slow | 0.50x |" in page
    )
    assert "| 10.0x | 4.00x | 1.82x | 10.0 |" in page
    assert NAME in ElementTree.parse(tmp_path / "out" / "performance.svg").getroot().itertext()


@given(st.text(st.sampled_from(list("\\|<>[]()*_`&$ \n\ra"))))
def test_no_name_becomes_markup(name):
    escaped = tables.text(name)
    assert re.sub(r"\\(.)", r"\1", escaped) == " ".join(name.split())
    assert not set(re.sub(r"\\.", "", escaped)) & set("\\|<>[]*_`&$\n\r")


def test_a_page_keeps_its_owners_text(report, tmp_path, capsys):
    report()
    page = tmp_path / "out" / "performance.md"
    page.write_text(mine := f"Before.\n{page.read_text()}After.\n")
    assert report() == 0 and page.read_text() == mine
    page.write_text("My own page.")
    assert report() == 1 and page.read_text() == "My own page."
    assert "is not a report" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ('{"benchmarks": [', "is not JSON"),
        ({"benchmarks": []}, "not written by `pytest bench`"),
        (DOCUMENT | {"benchmarks": [entry(3, "fastpose", 1, "ours")]}, "case has the wrong type"),
        (DOCUMENT | {"fastpose": {"format": 2}}, "format 2 is newer"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(report, tmp_path, capsys, document, message):
    assert report(document) == 1 and not (tmp_path / "out").exists()
    assert re.search(f"run.json.*{message}", capsys.readouterr().err)
