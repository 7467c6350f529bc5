import pytest

import fastpose
from fastpose.data.rendering import CAMERA, render

TINY = {"batch": 4, "window": 6, "window_batch": 2, "progress": False, "device": "cpu"}


@pytest.fixture(scope="session")
def people(tmp_path_factory):
    """Four people with two takes of 18 frames each; s4 is the test subject."""
    folder = tmp_path_factory.mktemp("people")
    return render(["wave", "squat"], folder, subjects=4, frames=144, camera=CAMERA.resized(128, 106))


@pytest.fixture(scope="session")
def frames(people):
    return people.split(["s4"])[1].recordings[0].frames.read(0, 18)


@pytest.fixture(scope="session")
def trained(people, tmp_path_factory):
    """A deep BiLSTM that has been through all three stages."""
    out = tmp_path_factory.mktemp("runs") / "deep-bilstm"
    steps = {"cnn_steps": 120, "recurrent_steps": 20, "joint_steps": 2}
    return fastpose.train(people, "deep-bilstm", out, **steps, **{**TINY, "batch": 8})


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail, and gives its one line."""
    from fastpose.cli import main

    def run(*words):
        capsys.readouterr()
        assert main(words) == 1
        lines = capsys.readouterr().err.strip().splitlines()
        assert len(lines) == 1, lines
        return lines[0]

    return run
