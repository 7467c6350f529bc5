import csv
import json
import shutil
from dataclasses import replace

import av
import numpy as np
import pytest
import torch

import fastpose
from fastpose.cli import main
from fastpose.data.rendering import CAMERA, Scene, render
from fastpose.inference.poses import Poses
from tests.pose.conftest import TINY


@pytest.fixture(scope="module")
def estimator(trained):
    return fastpose.load(trained.folder, "cpu")


@pytest.fixture(scope="module")
def poses(estimator, frames):
    return estimator.predict(frames)


def apart(first, second):
    return np.linalg.norm(first.joints - second.joints, axis=-1).mean()


def test_poses_have_names_and_scores(poses, people, estimator, frames):
    assert poses.joints.shape == (18, 14, 3) and poses.names == people.skeleton.names
    assert (poses.scores == 1).all() and poses.uncertainty is None
    assert estimator.predict(frames[:0]).joints.shape == (0, 14, 3)
    assert np.isfinite(estimator.predict(frames[:1]).joints).all()


def test_loading_leaves_the_random_numbers_alone(trained):
    state = torch.get_rng_state()
    fastpose.load(trained.folder)
    assert torch.equal(state, torch.get_rng_state())


def test_millimetres_and_metres_give_the_same_pose(estimator, frames, poses):
    metres = np.where(frames > 0, frames / 1000, np.nan).astype(np.float32)
    for form in (metres, frames.astype(np.int32), list(frames), frames[..., None], torch.from_numpy(metres)):
        np.testing.assert_array_equal(estimator.predict(form).joints, poses.joints)


def test_empty_frames_score_zero_and_spoil_nothing(estimator, frames, poses):
    gaps = estimator.predict(np.insert(frames, [0, 7, 7, 18], 0, axis=0))
    empty = np.isin(np.arange(22), [0, 8, 9, 21])
    assert not gaps.scores[empty].any() and np.isnan(gaps.joints[empty]).all()
    np.testing.assert_allclose(gaps.joints[~empty], poses.joints, atol=1e-5)
    assert not estimator.predict(0 * frames).scores.any()


def test_another_camera_with_a_room_behind_the_person(trained, poses, tmp_path):
    camera = CAMERA.resized(192, 159)
    data = render(["wave", "squat"], tmp_path, subjects=4, frames=144, camera=camera, scene=Scene(room=True))
    take = data.split(["s4"])[1].recordings[0]
    frames = take.frames.read(0, 18)
    with pytest.raises(ValueError, match="give the camera"):
        fastpose.load(trained.folder).predict(frames)
    with pytest.raises(ValueError, match="remove the room"):
        fastpose.load(trained.folder, camera=camera).predict(frames)
    assert (
        apart(
            fastpose.load(trained.folder, camera=camera, background=take.room.background).predict(frames),
            poses,
        )
        < 0.03
    )


def test_bfloat16_stays_close(trained, frames, poses):
    assert (
        0 < apart(fastpose.load(trained.folder, "cpu", precision="bfloat16").predict(frames), poses) < 0.005
    )


def test_mixtures_give_uncertainties(trained, people, frames, tmp_path):
    fastpose.train(people, "lstm", tmp_path, init=trained.folder, mixtures=2, steps=4, **TINY)
    poses = fastpose.load(tmp_path).predict(frames)
    assert poses.uncertainty.shape == (18, 14) and (poses.uncertainty > 0).all()
    ranked = poses.scores.ravel()[poses.uncertainty.ravel().argsort()]
    assert 0 < ranked[-1] < ranked[0] < 1
    assert fastpose.evaluate(tmp_path, people).uncertainty["expected_rms_mm"] > 0


def test_wrong_shapes_are_named(estimator, frames):
    with pytest.raises(ValueError, match=r"frame\[None\]"):
        estimator.predict(frames[0])
    with pytest.raises(ValueError, match="colour"):
        estimator.predict(np.zeros((2, 106, 128, 3), np.uint8))


def test_files_hold_the_same_numbers(tmp_path):
    joints = np.random.default_rng(0).normal(size=(3, 2, 3)).astype(np.float32)
    joints[1] = np.nan
    poses = Poses(joints, ("=1+1", "knée"), np.ones((3, 2), np.float32), np.full((3, 2), 0.25, np.float32))
    for suffix in ("csv", "json", "npz"):
        poses.save(tmp_path / f"poses.{suffix}")
    rows = list(csv.DictReader((tmp_path / "poses.csv").read_text("utf-8").splitlines()))
    assert float(rows[2]["knée_y"]) == pytest.approx(joints[2, 1, 1], abs=1e-5)
    assert rows[1]["'=1+1_x"] == "" and rows[0]["knée_uncertainty"] == "0.25"
    listed = json.loads((tmp_path / "poses.json").read_text())["frames"]
    assert listed[2]["knée"]["y"] == float(rows[2]["knée_y"]) and listed[1]["=1+1"]["x"] is None
    with np.load(tmp_path / "poses.npz", allow_pickle=False) as arrays:
        np.testing.assert_array_equal(arrays["joints"], joints)
        assert tuple(arrays["names"]) == poses.names


def test_predict_command(trained, people, poses, tmp_path, refused):
    take = people.split(["s4"])[1].recordings[0].frames.path.parent
    command = ["predict", trained.folder, take, "--device", "cpu", "--out"]
    assert main([*command, tmp_path / "poses.npz", "--overlay", tmp_path / "poses.mp4"]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "poses.npz")["joints"], poses.joints)
    with av.open(str(tmp_path / "poses.mp4")) as video:
        pictures = [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode(video=0)]
    assert len(pictures) == 18 and all((np.ptp(picture, axis=-1) > 100).sum() > 200 for picture in pictures)
    assert "--overwrite" in refused(*command, take / "joints.csv")
    assert ".csv, .json, .npz" in refused(*command, tmp_path / "poses.xlsx")


def test_damaged_runs_give_one_line(trained, people, tmp_path, refused):
    command = "evaluate", tmp_path, people.root
    assert "no run.json" in refused(*command)
    description = json.loads(shutil.copy(trained.folder / "run.json", tmp_path / "run.json").read_text())
    (tmp_path / "weights.safetensors").write_bytes(
        (trained.folder / "weights.safetensors").read_bytes()[:99999]
    )
    assert "weights.safetensors: truncated" in refused(*command)
    (tmp_path / "run.json").write_text(json.dumps({**description, "version": 3}))
    assert "format 3 is newer" in refused(*command)
    (tmp_path / "run.json").write_text(json.dumps(description)[:100])
    assert "run.json: truncated" in refused(*command)


def test_scores_follow_their_definitions(trained, people, estimator):
    take = people.split(["s4"])[1].recordings[0]
    labels = estimator.track(take.frames).joints
    labels[:, 0, 0] += 0.25
    labels[:, 1] = np.nan
    labels[:, 2:, 2] += 0.045
    scores = fastpose.evaluate(
        trained.folder, replace(people, recordings=(replace(take, joints=labels),)), device="cpu"
    )
    assert scores.mpjpe_mm == pytest.approx((250 + 12 * 45) / 13, abs=0.01)
    assert scores.within_10cm == pytest.approx(100 * 12 / 13)
    assert scores.per_joint_mm["head"] == pytest.approx(250, abs=0.01) and scores.per_joint_mm["neck"] is None
    assert scores.per_action_mm == {take.action: scores.mpjpe_mm}
    assert scores.accuracy[4] == 0 and scores.accuracy[5] == scores.within_10cm and scores.accuracy[-1] == 100


def test_evaluate_command(trained, people, tmp_path, capsys):
    assert main(["evaluate", trained.folder, people.root, "--json", "--plots", tmp_path]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["subjects"], scores["frames"], scores["seen_frames"]) == (["s4"], 36, 0)
    assert {path.name for path in tmp_path.iterdir()} == {"accuracy.png", "per-action.png", "per-joint.png"}
    assert main(["evaluate", trained.folder, people.root, "--test-subjects", "1"]) == 0
    assert "not a test error" in capsys.readouterr().out


def test_the_wrong_skeleton_gives_one_line(trained, people, tmp_path, refused):
    data = shutil.copytree(people.root, tmp_path / "data")
    for path in [*data.rglob("*.csv"), data / "dataset.toml"]:
        path.write_text(path.read_text().replace("wrist", "hand"))
    line = refused("evaluate", trained.folder, data)
    assert str(data) in line and "wrong skeleton" in line and "left_wrist" in line
