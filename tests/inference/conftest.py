import json
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import fastpose
from bench.families.streaming import write_run
from fastpose.data import Crop
from fastpose.data.rendering import CAMERA, render
from fastpose.inference.poses import Poses
from fastpose.models.depth import Architecture, DepthNetwork
from fastpose.models.forest import Forest

SMALL, WINDOW = CAMERA.resized(128, 106), 6
# A stream that could not be recorded warns, and would pass every test on the slow path.
REPLAYED = pytest.mark.filterwarnings("error:fastpose cannot replay")


def film(folder, camera=SMALL, **options):
    """The same twelve moments, whatever the camera and the scene."""
    return render(["squat"], folder, subjects=1, frames=12, fps=8, camera=camera, **options).recordings[0]


@pytest.fixture(scope="session")
def take(tmp_path_factory):
    return film(tmp_path_factory.mktemp("take"))


@pytest.fixture(scope="session")
def frames(take):
    frames = take.frames.read(0, len(take))
    frames.flags.writeable = False
    return frames


@pytest.fixture(scope="session")
def with_gaps(frames):
    return np.insert(frames, [0, 5, 5, 11], 0, axis=0)


@torch.no_grad()
def enliven(network):
    """Untrained, a network hardly answers to its input or its past, and its batch norms do nothing."""
    for name, tensor in network.state_dict().items():
        if name.endswith("output.weight"):
            tensor.normal_(std=0.1)
        elif name.endswith("running_mean"):
            tensor.uniform_(0, 0.1)
        elif name.endswith("running_var"):
            tensor.uniform_(0.1, 0.4)
    return network.eval()


def random_forest(trees=2, leaves=16):
    inner, nodes = leaves - 1, torch.arange(2 * leaves - 1)
    branches = torch.where(nodes[:, None] < inner, 2 * nodes[:, None] + torch.tensor([1, 2]), nodes[:, None])
    tables = {
        "probes": torch.randint(-12, 13, (8, 2, 2)),
        "roots": torch.arange(trees),
        "feature": torch.randint(8, nodes.shape),
        "threshold": 0.5 * torch.randn(nodes.shape),
        "branches": branches,
        "leaf": (nodes - inner).clamp(min=0),
        "votes": (0.2 * torch.randn(leaves, 14, 2, 3)).half(),
        "weights": torch.rand(leaves, 14, 2),
    }
    return Forest(tables, Crop())


@pytest.fixture(scope="session")
def run_of(tmp_path_factory, take):
    """The folder of a run with random weights."""

    @cache
    def write(name, mixtures=0):
        architecture = Architecture(name, 14, mixtures, flip=name.startswith("spatial"))
        with torch.random.fork_rng([]):
            torch.manual_seed(1)
            model = random_forest() if name == "forest" else enliven(DepthNetwork(architecture))
        return write_run(tmp_path_factory.mktemp(name), architecture, model, take.camera, WINDOW)

    return write


@pytest.fixture(scope="session")
def estimator_of(run_of):
    return cache(lambda name, mixtures=0: fastpose.load(run_of(name, mixtures), "cpu"))


def streamed(stream, frames):
    """One pose per frame, whatever the look-ahead."""
    poses = [stream.step(frame) for frame in frames]
    return Poses.stack([*poses, *stream.flush()])[stream.lookahead :]


def assert_same_poses(found, expected, tolerance=1e-5):
    assert found.names == expected.names and found.axes == expected.axes
    for field in ("joints", "scores", "uncertainty"):
        ours, theirs = getattr(found, field), getattr(expected, field)
        assert (ours is None) == (theirs is None)
        if ours is not None:
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True, err_msg=field)


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def check_file(path, *folders):
    """Valid, in standard operators, and with no trace of this machine. Gives the operators and the metadata."""
    contents = path.read_bytes()
    model = onnx.load_from_string(contents)
    onnx.checker.check_model(model)
    assert not model.functions and {node.domain for node in model.graph.node} == {""}
    for folder in (path.parents[1], fastpose.__path__[0], torch.__path__[0], *folders):
        assert str(folder).encode() not in contents
    assert list(path.parent.iterdir()) == [path]
    (entry,) = model.metadata_props
    return model.graph, json.loads(entry.value)
