import csv
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors import safe_open

import fastpose
from fastpose.data.rendering import render
from fastpose.data.skeleton import KINECT
from fastpose.inference.run import Run
from fastpose.training import depth_stages
from fastpose.training.recipe import Recipe
from fastpose.training.split import Split
from tests.pose.conftest import TINY

FLAGS = ["--batch", "4", "--window", "6", "--window-batch", "2", "--no-progress", "--device", "cpu"]
CHILD = {**os.environ, "PYTHONPATH": str(Path(fastpose.__file__).parents[1]), "OMP_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def one_thread(tmp_path):
    """As in the child processes: sums depend on the number of threads. Runs are large, so they go afterwards."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    shutil.rmtree(tmp_path)


def logged(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def same(first, second, prefix=""):
    return all(torch.equal(first[name], second[name]) for name in first if name.startswith(prefix))


def test_training_learns_and_writes_a_run(trained, people):
    known, unseen = (np.concatenate([take.joints for take in part]) for part in people.split(["s4"]))
    guess = 1000 * np.linalg.norm(unseen - known.mean(0), axis=-1).mean()
    assert fastpose.evaluate(trained.folder, people).mpjpe_mm < 0.6 * guess
    description = json.loads((trained.folder / "run.json").read_text())
    assert description["version"] == 2 and {"model", "skeleton", "camera", "preprocessing"} <= set(
        description
    )
    assert [stage["stage"] for stage in description["training"]["stages"]] == ["cnn", "recurrent", "joint"]
    files = {path.name for path in trained.folder.iterdir()} - {".lock"}
    assert files == {"run.json", "weights.safetensors", "metrics.csv", "tensorboard"}
    assert b"validation/joint" in next((trained.folder / "tensorboard").iterdir()).read_bytes()
    assert float(logged(trained.folder)[-1]["validation"]) > 0


def test_a_killed_and_resumed_run_equals_an_unbroken_one(people, tmp_path, monkeypatch):
    options = {"cnn_steps": 5, "recurrent_steps": 5, "joint_steps": 4, **TINY}
    unbroken = fastpose.train(people, "deep-bilstm", tmp_path / "unbroken", **options)
    out = tmp_path / "killed"
    steps = ["--cnn-steps", "5", "--recurrent-steps", "5", "--joint-steps", "4", "--checkpoint-seconds", "0"]
    command = [sys.executable, "-m", "fastpose", "train", people.root, "--model", "deep-bilstm", "--out", out]
    with subprocess.Popen([*command, *steps, *FLAGS], env=CHILD) as child:
        while child.poll() is None and not (out / "checkpoint.safetensors").exists():
            time.sleep(0.01)
        child.kill()
    with safe_open(out / "checkpoint.safetensors", "pt") as file:
        assert 0 < json.loads(file.metadata()["position"])["step"] < 14

    # Twice more, each time in the middle of a recording, with state being carried.
    for stage in (depth_stages.RecurrentStage, depth_stages.JointStage):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            calls, forward = iter([False, True]), stage.forward

            def interrupted(self, step, calls=calls, forward=forward):
                if next(calls):
                    raise KeyboardInterrupt
                return forward(self, step)

            patch.setattr(stage, "forward", interrupted)
            fastpose.train(
                people, "deep-bilstm", out, resume=True, checkpoint_seconds=0, progress=False, device="cpu"
            )
    resumed = fastpose.train(people, "deep-bilstm", out, resume=True, **options)
    assert same(resumed.weights(), unbroken.weights())
    assert resumed.training["stages"] == unbroken.training["stages"]
    assert logged(out)[-1]["validation"] == logged(unbroken.folder)[-1]["validation"]
    steps = [int(row["step"]) for row in logged(out)]
    assert steps == sorted(set(steps)) and not list(out.glob(".draft*"))


def test_two_processes_write_one_run(people, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = ["-m", "fastpose", "train", people.root, "--model", "bilstm", "--out", tmp_path / "run", *FLAGS]
    steps = ["--cnn-steps", "2", "--recurrent-steps", "2", "--joint-steps", "2", "--checkpoint-seconds", "0"]
    environment = {**CHILD, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [*launcher, *loopback, *command, *steps], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("finished") == 1
    run = Run.read(tmp_path / "run")
    assert run.training["finished"] and run.training["processes"] == 2
    assert [int(row["step"]) for row in logged(run.folder)] == [1, 2, 3, 4, 5, 6]
    assert len(list((run.folder / "tensorboard").iterdir())) == 1


def test_test_subjects_have_no_say_in_the_weights(people, tmp_path):
    moved = [replace(take, joints=take.joints + 0.3) if take.subject == "s4" else take for take in people]
    sets = people, replace(people, recordings=tuple(moved))
    runs = [fastpose.train(data, "cnn", tmp_path / str(at), steps=2, **TINY) for at, data in enumerate(sets)]
    assert same(*(run.weights() for run in runs)) and runs[0].crop == runs[1].crop
    assert runs[0].training["stages"] == runs[1].training["stages"]


def test_splits(people):
    split = Split.of(people, Recipe())
    assert (len(split.training), len(split.validation), split.test.subjects) == (5, 1, ["s4"])
    split = Split.of(people, Recipe(test_subjects="1,2", validation_subjects=[4]))
    assert (split.training.subjects, split.validation.subjects) == (["s3"], ["s4"])
    with pytest.raises(ValueError, match="s4 is a test subject"):
        Split.of(people, Recipe(validation_subjects=4))
    with pytest.raises(ValueError, match="no labelled recording is left"):
        Split.of(people, Recipe(test_subjects="1,2,3,4"))


@pytest.mark.parametrize(
    ("model", "options", "stages"),
    [
        ("gru", {"strategy": "scratch", "stride": 2, "loss": "l1", "l1_penalty": 1e-6}, ["scratch"]),
        ("rnn", {"strategy": "separate", "state": "fresh", "precision": "bfloat16"}, ["cnn", "recurrent"]),
        ("lstm", {"as_published": True, "loss": "l2", "l2_penalty": 1e-4}, ["cnn", "recurrent", "joint"]),
    ],
)
def test_every_strategy_trains(people, frames, tmp_path, model, options, stages):
    run = fastpose.train(people, model, tmp_path, steps=3, **options, **TINY)
    assert [stage["stage"] for stage in run.training["stages"]] == stages
    assert np.isfinite(fastpose.load(tmp_path).predict(frames).joints).all()


def test_separate_training_leaves_the_pretrained_cnn_alone(trained, people, tmp_path):
    options = {"strategy": "separate", "cnn_steps": 0, "recurrent_steps": 3}
    weights = fastpose.train(
        people, "deep-bilstm", tmp_path, init=trained.folder, **options, **TINY
    ).weights()
    assert same(weights, trained.weights(), "trunk") and not same(weights, trained.weights(), "temporal")


def test_fine_tuning_on_a_few_labels_of_another_skeleton(trained, people, tmp_path):
    other = render(
        "wave", tmp_path / "data", subjects=1, frames=20, camera=people.camera, skeleton=KINECT, seed=5
    )
    other = other.with_skeleton(replace(KINECT, names=KINECT.names[:8], bones=()))
    other.recordings[0].joints[np.arange(20) % 7 > 0] = np.nan
    run = fastpose.train(other, "cnn", tmp_path / "run", init=trained.folder, steps=2, **TINY)
    name = "trunk.stages.1.weight"
    assert 0 < (run.weights()[name] - trained.weights()[name]).abs().max() < 1e-3
    assert len(run.skeleton) == 8 and run.crop.size == trained.crop.size
    assert run.training["seen_before"] == trained.training["split"]["seen"]


def test_the_schedule_fits_a_time_budget(people, tmp_path, monkeypatch):
    clock, forward = [0.0], depth_stages._DepthStage.loss

    def one_second_each(*arguments):
        clock[0] += 1
        return forward(*arguments)

    monkeypatch.setattr(depth_stages._DepthStage, "loss", one_second_each)
    monkeypatch.setattr("fastpose.training.trainer.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(depth_stages, "_STORED_PASSES", 1)
    run = fastpose.train(people, "lstm", tmp_path, minutes=1, started=0.0, **{**TINY, "batch": 1})
    steps = [stage["steps"] for stage in run.training["stages"]]
    assert sum(steps) == 60 and steps[0] == 48 and min(steps) > 1
    rates = [float(row["learning_rate"]) for row in logged(tmp_path) if row["stage"] == "cnn"]
    assert rates == sorted(rates, reverse=True) and rates[-1] < 0.1 * rates[0]


def test_forest_beats_the_mean_pose(people, tmp_path):
    fastpose.train(people, "forest", tmp_path, trees=2, tree_frames=400, progress=False)
    known, unseen = (np.concatenate([take.joints for take in part]) for part in people.split(["s4"]))
    guess = 1000 * np.linalg.norm(unseen - known.mean(0), axis=-1).mean()
    assert fastpose.evaluate(tmp_path, people).mpjpe_mm < 0.6 * guess


def test_nothing_is_overwritten(trained, people, tmp_path, refused):
    before = {path: path.stat().st_mtime_ns for path in trained.folder.iterdir()}
    command = "train", people.root, "--model", "deep-bilstm", "--out"
    assert "--resume" in refused(*command, trained.folder)
    assert "began with loss distance, not l1" in refused(*command, trained.folder, "--resume", "--loss", "l1")
    assert fastpose.train(people, "deep-bilstm", trained.folder, resume=True).training["finished"]
    assert before == {path: path.stat().st_mtime_ns for path in trained.folder.iterdir()}
    (tmp_path / "notes.txt").write_text("mine")
    assert "not an empty folder" in refused(*command, tmp_path, "--resume")
    with FileLock(tmp_path / "busy" / ".lock"):
        assert "another process" in refused(*command, tmp_path / "busy")


def test_divergence_is_reported(people, tmp_path, monkeypatch):
    monkeypatch.setattr(depth_stages.CnnStage, "penalty", lambda self: float("nan"))
    with pytest.raises(ValueError, match="diverged"):
        fastpose.train(people, "cnn", tmp_path, steps=1, **TINY)
    assert not (tmp_path / "weights.safetensors").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--minutes nan", "minutes must be a number"),
        ("--minutes 1 --steps 5", "not both"),
        ("--batch 0", "batch must be a whole number"),
        ("--stride 5 --state persistent", "--state fresh"),
        ("--stride 50", "would skip frames"),
        ("--cnn-steps 0", "needs a pretrained CNN"),
        ("--test-subjects 9", "no subject 9"),
        ("--init nowhere", "no such run"),
        ("--device gpu", "device must be"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(people, tmp_path, refused, words, message):
    assert message in refused(
        "train", people.root, "--model", "lstm", "--out", tmp_path / "run", *words.split()
    )
    assert not (tmp_path / "run").exists()


def test_bad_data_gives_one_line(people, tmp_path, refused):
    def train(folder):
        line = refused("train", folder, "--model", "cnn", "--out", tmp_path / "run", "--steps", "1")
        assert not (tmp_path / "run" / "run.json").exists()
        return line

    (tmp_path / "empty").mkdir()
    assert "empty: the folder is empty" in train(tmp_path / "empty")
    data = shutil.copytree(people.root, tmp_path / "data")
    depth = data / "s1" / "wave" / "depth.npy"
    np.save(depth, np.load(depth)[:-3])
    assert "joints.csv: labels for 18 frames" in train(data)
    depth.write_bytes(depth.read_bytes()[:5000])
    assert f"{depth}: truncated" in train(data)
