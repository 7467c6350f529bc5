import re
import runpy
import sys
from functools import cache

import numpy as np
import pytest
import torch

import fastpose
from fastpose.cli import main
from fastpose.data.rendering import Scene
from fastpose.inference.poses import Poses
from fastpose.inference.sequence import estimates
from fastpose.models.depth import DepthModel
from fastpose.models.heads import Estimate
from tests.inference.conftest import SMALL, WINDOW, check_file, film, session_of

AGREEMENT = {"rtol": 0, "atol": 1e-4}


@pytest.fixture(scope="module")
def export_of(run_of, tmp_path_factory):
    @cache
    def export(name, mixtures=0, *options):
        path = tmp_path_factory.mktemp("export") / "model.onnx"
        assert main(["export", run_of(name, mixtures), "--out", path, *options]) == 0
        return path

    return export


@pytest.fixture(scope="module")
def tracker(pytestconfig):
    """The example's, which knows a model only through its file."""
    return runpy.run_path(str(pytestconfig.rootpath / "examples" / "live_loop_onnx.py"))["Tracker"]


def test_a_causal_export_takes_any_cameras_and_frames(export_of, estimator_of, frames):
    path, estimator = export_of("deep-lstm", 2), estimator_of("deep-lstm", 2)
    graph, about = check_file(path)
    constants = {tensor.name for tensor in graph.initializer}
    assert [set(node.input[1:3]) <= constants for node in graph.node if node.op_type == "LSTM"] == [True] * 3
    assert (about["version"], about["state"], about["lookahead"]) == (1, ["state"], 0)
    assert about["skeleton"]["joints"] == list(estimator.names) and about["preprocessing"]

    clips, session = frames.reshape(3, 4, *frames.shape[1:]), session_of(path)
    crops, centres = map(
        np.stack, zip(*[estimator.run.crop(clip, estimator.camera) for clip in clips], strict=True)
    )
    state, pieces = np.zeros((2, 3, 3, 128), np.float32), []
    for piece in np.split(crops, [1], axis=1):
        *outputs, state = session.run(
            ["offsets", "scores", "uncertainty", "next_state"], {"crops": piece, "state": state}
        )
        pieces.append(outputs)
    offsets, scores, uncertainty = (np.concatenate(parts, 1) for parts in zip(*pieces, strict=True))
    expected = Poses.stack([estimator.predict(clip) for clip in clips])
    joints = estimator.run.crop.decode(offsets, centres, estimator.camera)
    np.testing.assert_allclose(joints, expected.joints, **AGREEMENT)
    np.testing.assert_allclose([scores, uncertainty], [expected.scores, expected.uncertainty], **AGREEMENT)


@pytest.mark.parametrize(
    "model",
    [("forest", 0), ("deep-lstm", 2), ("spatial-bilstm", 0, "--lookahead", "2")],
    ids=lambda model: model[0],
)
def test_the_metadata_is_enough_to_follow_the_stream(
    export_of, estimator_of, tracker, frames, model, monkeypatch
):
    monkeypatch.setattr(
        "fastpose.models.forest.MAX_DEPTH", 4
    )  # that of the test's trees; each level takes time to trace
    ours, theirs = (
        estimator_of(*model[:2]).stream(lookahead=2 if model[2:] else None),
        tracker(export_of(*model), threads=1),
    )
    assert theirs.step(0 * frames[0]) is None
    for index, frame in enumerate(frames):
        expected, found = ours.step(frame).joints, theirs.step(frame)
        if index < ours.lookahead:
            assert found is None
        else:
            np.testing.assert_allclose(found, expected, **AGREEMENT)


def test_the_export_serves_another_camera_in_a_room(export_of, run_of, tracker, tmp_path):
    camera = fastpose.data.as_camera({"mirrored": True, "axes": "left up forward"}, SMALL.resized(330, 250))
    take = film(tmp_path, camera, scene=Scene(room=True))
    region, frames = fastpose.data.Region.around(take.joints, camera), take.frames.read(0, 3)
    expected = fastpose.load(run_of("deep-lstm", 2), "cpu", camera=camera, region=region).predict(frames)
    theirs = tracker(export_of("deep-lstm", 2), camera.to_dict(), region.to_dict(), 1)
    np.testing.assert_allclose([theirs.step(frame) for frame in frames], expected.joints, **AGREEMENT)


def test_clips_reproduce_predict(export_of, estimator_of, frames):
    estimator, session = estimator_of("bilstm"), session_of(export_of("bilstm", 0, "--clips"))

    class Exported(DepthModel):
        bidirectional = True

        def estimate(self, crops, state=None):
            state = np.zeros((2, 1, 1, 128), np.float32) if state is None else state
            offsets, state = session.run(None, {"crops": crops.numpy(), "state": state})
            return Estimate(torch.from_numpy(offsets), None), state

    crops, centres = estimator.run.crop(frames, estimator.camera)
    offsets = torch.cat(
        [part.offsets[0] for part in estimates(Exported(), [torch.from_numpy(crops)], WINDOW)]
    )
    joints = estimator.run.crop.decode(offsets.numpy(), centres, estimator.camera)
    np.testing.assert_allclose(joints, estimator.predict(frames).joints, **AGREEMENT)


def test_both_examples_print_their_latency_and_agree(
    export_of, run_of, take, pytestconfig, monkeypatch, capsys
):
    places = []
    for example, model, *options in [
        ("live_loop.py", run_of("deep-lstm", 2), "--device", "cpu"),
        ("live_loop_onnx.py", export_of("deep-lstm", 2), "--threads", "1"),
    ]:
        words = [example, model, take.frames.path, "--frames", "15", "--fps", "1000", *options]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        capsys.readouterr()
        runpy.run_path(str(pytestconfig.rootpath / "examples" / example), run_name="__main__")
        p50, p99, *place = map(float, re.findall(r"-?\d+\.\d+", capsys.readouterr().out))
        assert 0 < p50 <= p99 and len(place) == 3
        places.append(place)
    np.testing.assert_allclose(*places, atol=2e-4)


def test_refusals_are_one_line_and_write_nothing(run_of, tmp_path, capsys, monkeypatch):
    run, kept = run_of("deep-lstm", 2), tmp_path / "kept.onnx"
    kept.write_text("mine")

    def refusal(*words):
        assert main(["export", *words]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert "--overwrite" in refusal(run, "--out", kept)
    assert "must end in .onnx" in refusal(run, "--out", run / "run.json", "--overwrite")
    assert "only bidirectional" in refusal(run, "--out", kept, "--overwrite", "--lookahead", "3")
    assert "not a run" in refusal(tmp_path, "--out", tmp_path / "new.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert '".[onnx]"' in refusal(run, "--out", tmp_path / "new.onnx")
    assert list(tmp_path.iterdir()) == [kept] and kept.read_text() == "mine"
