import shutil

import pytest

from fastpose.cli import main
from fastpose.data.rendering import render


@pytest.fixture(scope="session")
def rendered(tmp_path_factory):
    """Two subjects with two recordings of 12 frames each. Not to be changed."""
    return render(["wave", "squat"], tmp_path_factory.mktemp("rendered"), subjects=2, frames=48)


@pytest.fixture
def folder(rendered, tmp_path):
    return shutil.copytree(rendered.root, tmp_path / "data")


@pytest.fixture
def refusal(capsys, tmp_path):
    """Run a command that must fail, and return its one line."""

    def run(*words):
        out = ("--out", tmp_path / "inspect.png") if "--out" not in words else ()
        assert main([*words, *out]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run
