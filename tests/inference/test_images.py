"""Streams and exports of the image models."""

from functools import cache

import numpy as np
import pytest
import torch

import fastpose
from fastpose.data.skeleton import THESIS
from fastpose.inference.images.run import ImageRun
from fastpose.inference.poses import Poses
from fastpose.inference.run import WEIGHTS, write_tensors
from fastpose.models.tompson import ImageArchitecture, PoseNetwork
from tests.inference.conftest import REPLAYED, assert_same_poses, check_file, enliven, session_of

pytestmark = REPLAYED


@pytest.fixture(scope="module")
def image_run(tmp_path_factory):
    @cache
    def write(name):
        folder, skeleton = (
            tmp_path_factory.mktemp(name),
            THESIS.from_chains(THESIS.names[:2], [THESIS.names[:2]]),
        )
        architecture = ImageArchitecture(name, 2, shape=(48, 32), torso=name == "tompson")
        torch.manual_seed(1)
        network = enliven(PoseNetwork(architecture, skeleton.mirror))
        if name == "tompson":
            network.init_priors(24 * torch.rand(50, 3, 2))
        ImageRun(folder, architecture, skeleton, "labels", {"finished": True}).write()
        write_tensors(folder / WEIGHTS, network.state_dict())
        return folder

    return write


@pytest.fixture(scope="module")
def pictures():
    return (
        np.random.default_rng(0).integers(256, size=(3, 12, 9, 3), dtype=np.uint8).repeat(7, 1).repeat(7, 2)
    )


@pytest.mark.parametrize("name", ["detector", "tompson"])
def test_a_stream_gives_the_poses_of_predict(image_run, pictures, name):
    estimator = fastpose.load(image_run(name), "cpu")
    stream = estimator.stream()
    assert_same_poses(
        Poses.stack([stream.step(picture) for picture in pictures]), estimator.predict(pictures), 1e-3
    )
    for blank in (0 * pictures[0], np.full_like(pictures[0], (200, 30, 77)), None):
        assert not stream.step(blank).scores.any()
    assert stream.step(pictures[0]).scores.all() and stream.step(pictures[0]).joints.shape == (2, 2)

    crops = torch.stack([estimator.cut(picture)[0] for picture in pictures])
    with torch.no_grad():
        unfolded = ImageRun.read(image_run(name)).model().detect(crops)
    torch.testing.assert_close(
        estimator.model.detect(crops), unfolded, rtol=0, atol=1e-5 * unfolded.abs().max()
    )


def test_cameras_have_their_own_sizes_boxes_and_torsos(image_run, pictures):
    estimator, box, torso = fastpose.load(image_run("tompson"), "cpu"), (5, 10, 30, 50), (20, 30)
    stream, frames = estimator.stream(3), [pictures[0], pictures[1, :70, 9:], None]
    poses = stream.step(frames, box=[box, None, None], torso=[None, torso, None])
    assert_same_poses(poses[:1], estimator.predict(frames[:1], box), 1e-3)
    assert_same_poses(poses[1:2], estimator.predict(frames[1:2], torso=torso), 1e-3)
    assert np.isnan(poses.joints[2]).all() and not poses.scores[2].any()
    with pytest.raises(ValueError, match="one for each of the 3 cameras"):
        stream.step(pictures, box=box)
    with pytest.raises(ValueError, match=r"camera 0: .* uint8 RGB"):
        stream.step(pictures / 255)
    with pytest.raises(ValueError, match="each image alone"):
        estimator.stream(lookahead=2)


def test_the_export_agrees(image_run, pictures, tmp_path):
    estimator, torso = (
        fastpose.load(image_run("tompson"), "cpu"),
        np.array([[20, 30], [np.nan] * 2, [40, 50]]),
    )
    fastpose.export(image_run("tompson"), tmp_path / "tompson.onnx")
    _, about = check_file(tmp_path / "tompson.onnx")
    assert (about["model"], about["state"], about["crop"]) == ("tompson", [], {"shape": [48, 32]})
    crops, views = zip(*map(estimator.cut, pictures), strict=True)
    inputs = {"crops": np.stack(crops), "torso": views[0].to_crop(torso).astype(np.float32)}
    points, scores = session_of(tmp_path / "tompson.onnx").run(["points", "scores"], inputs)
    expected = estimator.predict(pictures, torso=torso)
    # As the metadata has it: the whole picture, 63 x 84, is widened to the crop's proportions.
    joints = (31, 41.5) + 63 / 32 * (points - (15.5, 23.5))
    np.testing.assert_allclose(joints, expected.joints, rtol=0, atol=1e-4)
    np.testing.assert_allclose(scores, expected.scores, rtol=0, atol=1e-4)


@pytest.mark.gpu
def test_on_a_gpu(image_run, pictures, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    stream = fastpose.load(image_run("tompson"), "cuda").stream(3)
    assert_same_poses(
        stream.step(pictures), fastpose.load(image_run("tompson"), "cpu").predict(pictures), 1e-2
    )
