"""The room that a run was trained in stays with it."""

import numpy as np
import pytest

import fastpose
from fastpose.cli import main
from fastpose.data.rendering import CAMERA, Scene, render
from tests.pose.conftest import TINY


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Its own settings hold a background."""
    folder, camera = tmp_path_factory.mktemp("room"), CAMERA.resized(128, 106)
    return render(["wave"], folder, subjects=2, frames=16, camera=camera, scene=Scene(room=True))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """Its region cuts off the person's legs, so that losing it would show."""
    out = tmp_path_factory.mktemp("runs") / "cnn"
    return fastpose.train(data.root, "cnn", out, region="0,0,128,70", steps=2, **TINY)


def test_evaluate_and_predict_keep_an_option_of_training(data, run, tmp_path):
    given = fastpose.evaluate(run.folder, data.root, region="0,0,128,70")
    assert fastpose.evaluate(run.folder, data.root) == given
    assert fastpose.evaluate(run.folder, data.root, region="0,9") != given
    assert main(["predict", run.folder, data.root / "s2" / "wave", "--out", tmp_path / "a.npz"]) == 0
    expected = fastpose.load(run.folder).track(data.recordings[1].frames)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["joints"], expected.joints)


def test_another_depth_unit_keeps_the_room(data, run):
    frames = data.recordings[1].frames.read(0, 8)
    quarters = fastpose.load(run.folder, camera={"depth_unit": 0.00025}).predict(4 * frames.astype(np.int32))
    np.testing.assert_array_equal(quarters.joints, fastpose.load(run.folder).predict(frames).joints)


def test_an_open_data_set_takes_no_second_room(data, run):
    with pytest.raises(ValueError, match="has its room already"):
        fastpose.evaluate(run.folder, data, region="0,9")


def test_resuming_in_another_room_is_refused(data, run, tmp_path):
    description = (run.folder / "run.json").read_text().replace('"finished": true', '"finished": false')
    (tmp_path / "run.json").write_text(description)
    (tmp_path / "background.npy").write_bytes((run.folder / "background.npy").read_bytes())
    with pytest.raises(ValueError, match="began with another region"):
        fastpose.train(data.root, "cnn", tmp_path, region="0,9", resume=True)
