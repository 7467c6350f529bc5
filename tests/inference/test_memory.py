"""Memory over long recordings. A miniature of the network, on the same kernels, keeps these quick."""

import ctypes
import gc
import sys
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from fastpose import data
from fastpose.data.depth import shrink
from fastpose.inference.estimator import Estimator
from fastpose.inference.run import Run
from fastpose.models.depth import DepthModel
from fastpose.models.heads import Estimate
from fastpose.nn import GRU, ConvReluPool
from tests.inference.conftest import REPLAYED

pytestmark = REPLAYED
PR_SET_THP_DISABLE = 41


class Miniature(DepthModel):
    def __init__(self, bidirectional):
        super().__init__()
        self.bidirectional = bidirectional
        self.stage, self.recurrent = ConvReluPool(1, 4, 3), GRU(8, 42, batch_first=True)

    def features(self, crops):
        return self.stage(crops[:, None]).permute(0, 2, 3, 1).flatten(1)

    def estimate(self, features, state=None):
        outputs, state = self.recurrent(features, state)
        return Estimate(outputs.unflatten(-1, (-1, 3)), None), state


@pytest.fixture
def miniature(run_of, frames, monkeypatch):
    def make(bidirectional):
        monkeypatch.setattr(Run, "model", lambda run: Miniature(bidirectional).eval())
        run = Run.read(run_of("forest"))
        run = replace(run, crop=replace(run.crop, shape=(6, 4)), camera=run.camera.resized(16, 13))
        small = np.stack([shrink(frame, (13, 16)) for frame in frames])
        return Estimator(run, data.Room(run.camera), torch.device("cpu")), small

    return make


@pytest.fixture
def small_pages():
    """Linux fills the gaps in earlier tests' memory whenever it forms huge pages, which would look like growth."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    yield
    prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)


@pytest.mark.parametrize(("bidirectional", "count"), [(False, 100_000), (True, 5_000)])
def test_a_stream_stays_flat(miniature, small_pages, bidirectional, count):
    estimator, frames = miniature(bidirectional)
    stream, feed = estimator.stream(), [*frames, None]

    def usage_after(steps):
        for index in range(steps):
            poses = stream.step(feed[index % len(feed)])
        assert poses.joints.shape == (14, 3)
        return np.array([psutil.Process().memory_info().rss, sys.getallocatedblocks()])

    before = usage_after(1000)
    resident, objects = usage_after(count) - before
    assert resident < 500_000 and objects < 200


@pytest.mark.parametrize("bidirectional", [False, True])
def test_predict_needs_no_more_for_ten_times_the_frames(miniature, bidirectional, tmp_path):
    estimator, frames = miniature(bidirectional)
    alive, most_alive = weakref.WeakValueDictionary(), []

    def note(module, inputs, outputs):
        # tracemalloc does not see torch's memory, so count the layers' results that something still holds.
        storage = (outputs if isinstance(outputs, torch.Tensor) else outputs[0]).untyped_storage()
        alive[id(storage)] = storage
        most_alive[-1] = max(most_alive[-1], len(alive))

    def working_bytes(repeats):
        np.save(tmp_path / "depth.npy", np.tile(frames, (repeats, 1, 1)))
        most_alive.append(0)
        gc.collect(0)
        tracemalloc.start()
        poses = estimator.track(data.open_footage(tmp_path / "depth.npy").frames)
        poses.save(tmp_path / "poses.csv")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert poses.scores.all() and len(poses) == repeats * len(frames)
        return peak - poses.joints.nbytes - poses.scores.nbytes

    for layer in estimator.model.children():
        layer.register_forward_hook(note)
    working_bytes(1)
    short, long = working_bytes(8), working_bytes(80)
    assert long < 1.2 * short and most_alive[2] <= most_alive[1] + 1
