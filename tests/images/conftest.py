import colorsys

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.io import savemat

import fastpose
from fastpose.data.images.readers import LSP
from tests.pose.conftest import refused  # noqa: F401

SIZE = 60, 80
TINY = {"height": 32, "batch": 4, "progress": False, "device": "cpu"}
_ACROSS = [-13, -11, -8, 8, 11, 13, -23, -20, -11, 11, 20, 23, 0, 0]
_DOWN = [32, 20, 7, 7, 20, 32, 4, -8, -19, -19, -8, 4, -22, -32]


def figure(rng):
    """Coloured dots in the shape of a person who faces the camera, and where they are."""
    joints = np.c_[_ACROSS, _DOWN] * rng.uniform(0.85, 1.05) + rng.uniform(-2, 2, (14, 2))
    joints += np.array(SIZE) / 2 + rng.uniform(-3, 3, 2)
    picture = Image.new("RGB", SIZE, (70, 70, 70))
    for joint, (x, y) in enumerate(joints):
        colour = colorsys.hsv_to_rgb(min(joint, LSP.mirror[joint]) * 0.382 % 1, 1, 255)
        ImageDraw.Draw(picture).ellipse((x - 4, y - 4, x + 4, y + 4), tuple(map(int, colour)))
    return picture, joints


def write_lsp(folder, count, seed=0):
    rng, labels = np.random.default_rng(seed), np.zeros((count, 14, 3))
    (folder / "images").mkdir(parents=True)
    for at in range(count):
        picture, labels[at, :, :2] = figure(rng)
        picture.save(folder / "images" / f"im{at + 1:04}.jpg", quality=95)
    savemat(folder / "joints.mat", {"joints": labels.T})
    return folder


@pytest.fixture(scope="session")
def lsp(tmp_path_factory):
    return write_lsp(tmp_path_factory.mktemp("lsp"), 48)


@pytest.fixture(scope="session")
def trained(lsp, tmp_path_factory):
    """Through all three stages, with a torso source."""
    steps = {"detector_steps": 70, "spatial_steps": 20, "joint_steps": 10}
    mild = {"rotation": 0, "occlusion": 0, "colour": 0.2, "scale": 0.1, "validation": 0.4, "torso": True}
    return fastpose.train(lsp, "tompson", tmp_path_factory.mktemp("runs") / "run", **steps, **mild, **TINY)


@pytest.fixture(scope="session")
def estimator(trained):
    return fastpose.load(trained.folder, "cpu")


@pytest.fixture
def person():
    return figure(np.random.default_rng(100))
