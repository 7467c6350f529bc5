"""spatial-bilstm and spatial-lstm."""

import json
import shutil

import numpy as np
import pytest
import torch

import fastpose
from fastpose.data import Crop
from fastpose.data.skeleton import THESIS
from fastpose.models.depth import Architecture, DepthNetwork
from fastpose.models.heads import POSE_SCALE
from fastpose.models.lifting import MAP_SHAPE, LiftingTrunk
from fastpose.models.mirrored import Mirrored
from tests.pose.conftest import TINY

CROP = Crop(size=(2.4, 1.5), reach=0.8)
BOX = torch.tensor([1.5, 2.4, 0.8])


def test_a_heat_map_peak_is_lifted_onto_the_surface():
    trunk, offset = LiftingTrunk(1).eval(), torch.tensor([[[0.3, -0.44, 0.2]]])
    trunk.box.copy_(BOX)
    column, row = np.round(CROP.pixels(offset.numpy())[0, 0] / 4 - 0.375).astype(int)
    assert trunk.targets(offset, torch.ones(1, 1))[0, 0, row, column] == pytest.approx(1)

    crop, maps = torch.zeros(1, *CROP.shape), torch.zeros(1, 4, *MAP_SHAPE)
    crop[0, 4 * row, 4 * column : 4 * column + 3] = (
        1 - 0.2 / CROP.reach
    )  # the rest of this map pixel is holes
    maps[0, 0, row, column] = 50
    trunk.maps.register_forward_hook(lambda *_: maps)
    torch.testing.assert_close(POSE_SCALE * trunk(crop)[:, None, :3], offset)


@pytest.mark.parametrize("mixtures", [0, 3])
def test_a_fresh_network_answers_with_the_lifted_pose(mixtures):
    network, pose = DepthNetwork(Architecture("spatial-lstm", 5, mixtures)).eval(), torch.randn(1, 2, 15)
    estimate, _ = network.estimate(torch.nn.functional.pad(pose, (0, network.trunk.width - 15)))
    torch.testing.assert_close(estimate.offsets.flatten(2), POSE_SCALE * pose, rtol=0, atol=5e-3)


def test_the_pose_loss_reaches_every_weight():
    network = DepthNetwork(Architecture("spatial-bilstm", 5))
    estimate, _ = network.estimate(network.features(torch.rand(3, *CROP.shape))[None])
    estimate.offsets.square().sum().backward()
    assert [name for name, weight in network.named_parameters() if not weight.grad.any()] == []


@pytest.fixture(scope="module")
def lifted(people, tmp_path_factory):
    steps = {"cnn_steps": 60, "recurrent_steps": 5, "joint_steps": 2}
    return fastpose.train(people, "spatial-lstm", tmp_path_factory.mktemp("runs") / "lifted", **steps, **TINY)


def test_it_learns(lifted, people, frames):
    estimator = fastpose.load(lifted.folder)
    joints = estimator.predict(frames).joints
    labels = people.split(["s4"])[1].recordings[0].joints
    assert np.linalg.norm(joints - labels, axis=-1).mean() < 0.15


@pytest.mark.parametrize("mixtures", [0, 2])
def test_the_mirror_image_gives_the_mirrored_pose_with_state_carried(mixtures):
    network = DepthNetwork(Architecture("spatial-lstm", 14, mixtures)).eval()
    torch.nn.init.normal_(network.temporal_output.weight)
    model, crops, order = Mirrored(network, THESIS.mirror), torch.rand(3, 2, *CROP.shape), list(THESIS.mirror)

    def estimate(model, crops, state=None):
        return model.estimate(model.features(crops.flatten(0, 1)).unflatten(0, (3, -1)), state)

    with torch.no_grad():
        (plain, _), (mirrored, _) = estimate(network, crops), estimate(network, crops.flip(3))
        found, _ = estimate(model, crops[:, 1:], estimate(model, crops[:, :1])[1])
    expected = (plain.offsets + mirrored.offsets[:, :, order] * torch.tensor([-1, 1, 1])) / 2
    torch.testing.assert_close(found.offsets, expected[:, 1:])
    if mixtures:
        torch.testing.assert_close(found.spread, (plain.spread + mirrored.spread[:, :, order])[:, 1:] / 2)


def test_a_run_of_version_1_keeps_its_single_view(lifted, frames, tmp_path):
    description = json.loads((lifted.folder / "run.json").read_text())
    assert description["model"].pop("flip") and description["training"]["recipe"].pop("warp") == 1
    del description["training"]["recipe"]["single_view"]
    (tmp_path / "run.json").write_text(json.dumps(description | {"version": 1}))
    shutil.copy(lifted.folder / "weights.safetensors", tmp_path)
    crops, centres = lifted.crop(frames, lifted.camera)
    with torch.no_grad():
        network = lifted.model()
        offsets = network.estimate(network.features(torch.from_numpy(crops))[None])[0].offsets[0].numpy()
    expected = lifted.crop.decode(offsets, centres, lifted.camera)
    np.testing.assert_allclose(fastpose.load(tmp_path, "cpu").predict(frames).joints, expected, atol=1e-5)


def test_init_stays_within_the_family(lifted, people, tmp_path):
    run = fastpose.train(
        people,
        "spatial-bilstm",
        tmp_path / "twin",
        init=lifted.folder,
        cnn_steps=0,
        strategy="separate",
        recurrent_steps=1,
        **TINY,
    )
    assert torch.equal(run.weights()["trunk.spatial.weight"], lifted.weights()["trunk.spatial.weight"])
    with pytest.raises(ValueError, match="shares no layers"):
        fastpose.train(people, "deep-lstm", tmp_path / "other", init=lifted.folder, **TINY)
