import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import fastpose
from fastpose.cli import COMMANDS, main
from fastpose.inference.run import Run


def test_help_never_imports_torch():
    program = f"""
import contextlib, sys
from fastpose.cli import main
for command in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert not {{"torch", "numpy"}} & set(sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(fastpose.__file__).parents[1], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(b"usage:") == 1 + len(COMMANDS)


def test_info_names_the_kernels(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in (fastpose.__version__, "LSTM on cpu", "SpatialModel on cpu"))


def test_demo_does_every_part(tmp_path, capsys, refused):
    assert main(["demo", "--quick", "--out", tmp_path]) == 0
    printed = capsys.readouterr().out
    assert "mean error" in printed and printed.count("x\n") == 4
    assert {path.name for path in tmp_path.iterdir()} == {"run", "poses.png"}
    assert Image.open(tmp_path / "poses.png").width > 1000
    assert "not an empty folder" in refused("demo", "--out", tmp_path)


def test_tables_have_every_row(people, tmp_path, capsys):
    sizes = "--steps 1 --batch 2 --window 4 --window-batch 1 --trees 1 --tree-frames 100"
    assert main(["tables", people.root, "--out", tmp_path, *sizes.split()]) == 0
    printed = capsys.readouterr().out
    runs = json.loads((tmp_path / "tables.json").read_text())["runs"]
    assert len(runs) == 11 and printed == (tmp_path / "tables.md").read_text()
    assert f"| Separately | {runs['separate']['mpjpe_mm']:.1f} |" in printed
    assert [stage["stage"] for stage in runs["gru"]["stages"]] == ["recurrent", "joint"]
    assert all(run["subjects"] == ["s4"] and not run["seen_frames"] for run in runs.values())
    shutil.rmtree(tmp_path / "rnn")
    assert main(["tables", people.root, "--out", tmp_path, "--resume"]) == 0
    assert [stage["steps"] for stage in Run.read(tmp_path / "rnn").training["stages"]] == [1, 1]
    shutil.rmtree(tmp_path)


def test_a_missing_extra_is_named(people, tmp_path, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert '".[forest]"' in refused("train", people.root, "--model", "forest", "--out", tmp_path)


def test_unknown_commands_get_the_usage(capsys):
    with pytest.raises(SystemExit):
        main(["fly"])
    assert "invalid choice" in capsys.readouterr().err
