import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import gammainc

import fastpose
from fastpose import data
from fastpose.inference.poses import Poses
from fastpose.inference.run import Run
from tests.inference.conftest import REPLAYED, SMALL, WINDOW, assert_same_poses, streamed

pytestmark = REPLAYED


@pytest.fixture
def estimator(estimator_of):
    return estimator_of("deep-lstm", 2)


def apart(first, second):
    return np.linalg.norm(first.joints - second.joints, axis=-1).mean()


@pytest.mark.parametrize(
    "model", [("forest",), ("cnn",), ("rnn",), ("gru",), ("deep-lstm", 2), ("spatial-lstm",)], ids=str
)
def test_causal_models_give_the_poses_of_predict(native, estimator_of, with_gaps, model):
    estimator = estimator_of(*model)
    poses = streamed(estimator.stream(), with_gaps)
    assert_same_poses(poses, estimator.predict(with_gaps))
    empty = ~with_gaps.any((1, 2))
    assert (
        np.isnan(poses.joints[empty]).all() and not poses.scores[empty].any() and poses.scores[~empty].all()
    )
    assert_same_poses(poses[~empty], estimator.predict(with_gaps[~empty]))


def test_the_estimator_is_the_trained_network(isa, run_of, frames):
    """Against the plain ops with the batch norms in place; and the stream outlives its estimator's weights."""
    run, estimator = Run.read(run_of("deep-lstm", 2)), fastpose.load(run_of("deep-lstm", 2), "cpu")
    stream = estimator.stream()
    estimator.model.to(torch.float64)
    gc.collect()
    poses = streamed(stream, frames[:3])
    network, (crops, centres) = run.model(), run.crop(frames[:3], run.camera)
    with fastpose.backend("reference"), torch.no_grad():
        offsets, spread = network.estimate(network.features(torch.from_numpy(crops))[None])[0]
    np.testing.assert_allclose(
        poses.joints, run.crop.decode(offsets[0].numpy(), centres, run.camera), atol=1e-5
    )
    np.testing.assert_allclose(poses.uncertainty, spread[0], atol=1e-5)
    np.testing.assert_allclose(poses.scores, gammainc(1.5, 1.5 * (0.1 / spread[0].numpy()) ** 2), atol=1e-5)


def test_the_past_matters_until_a_reset(estimator, frames):
    stream = estimator.stream()
    first, again = stream.step(frames[0]), stream.step(frames[0])
    assert first.joints.shape == (14, 3) and first.scores.shape == (14,) and apart(first, again) > 1e-3
    stream.reset()
    assert_same_poses(stream.step(frames[0]), first, 0)


@pytest.mark.parametrize("lookahead", [0, 1, WINDOW + 1])
def test_a_bidirectional_model_answers_late(native, estimator_of, frames, with_gaps, lookahead):
    estimator = estimator_of("deep-bilstm")
    stream, window = estimator.stream(lookahead=lookahead), max(WINDOW // 2, lookahead + 1)
    poses = Poses.stack([stream.step(frame) for frame in frames])
    assert stream.lookahead == lookahead and not poses.scores[:lookahead].any()

    crops, centres = estimator.run.crop(frames, estimator.camera)
    features, states = estimator.model.features(torch.from_numpy(crops)), {}
    for now in range(len(frames)):
        seen = features[torch.arange(now + 1 - window, now + 1).clamp(min=0)]
        estimate, states[now] = estimator.model.estimate(seen[None], states.get(now - window))
        if now >= lookahead:
            offsets = estimate.offsets[0, -1 - lookahead].numpy()
            expected = estimator.run.crop.decode(offsets, centres[now - lookahead], estimator.camera)
            np.testing.assert_allclose(poses.joints[now], expected, atol=1e-5)

    assert stream.flush().joints.shape == (lookahead, 14, 3)
    np.testing.assert_array_equal(streamed(stream, with_gaps).scores.any(1), with_gaps.any((1, 2)))


def test_a_gap_delays_a_bidirectional_model_no_further(estimator_of, frames):
    stream = estimator_of("deep-bilstm").stream(lookahead=2)
    clean = streamed(stream, frames[:8])
    gaps = streamed(stream, [*frames[:4], None, 0 * frames[0], *frames[4:8]])
    # Only the two frames before the gap have less to look ahead to.
    assert_same_poses(gaps[[0, 1, 6, 7, 8, 9]], clean[[0, 1, 4, 5, 6, 7]])
    assert_same_poses(gaps[2:4], streamed(stream, frames[:4])[2:])


@pytest.mark.parametrize("model", [("deep-lstm", 2), ("spatial-bilstm",)], ids=str)
def test_cameras_step_together_and_reset_separately(estimator_of, frames, model):
    estimator = estimator_of(*model)
    lookahead = 2 * estimator.model.bidirectional
    together, alone = estimator.stream(3, lookahead), [estimator.stream(1, lookahead) for _ in range(3)]
    shots = st.sampled_from([*frames[::3], None, 0 * frames[0]])

    @settings(max_examples=6)
    @given(st.lists(st.tuples(shots, shots, shots) | st.integers(0, 2), min_size=6, max_size=10))
    def check(events):
        for event in events:
            if isinstance(event, int):
                together.reset(event)
                alone[event].reset()
            else:
                expected = [stream.step(frame) for stream, frame in zip(alone, event, strict=True)]
                assert_same_poses(together.step(event), Poses.stack(expected))
        assert_same_poses(together.flush(), Poses.stack([stream.flush() for stream in alone], 1))

    check()
    assert together.step(frames[:3]).joints.shape == (3, 14, 3)
    assert alone[0].step(frames[:1]).joints.shape == (1, 14, 3)


def test_other_cameras_and_rooms(estimator, run_of, frames):
    """One person through three lenses, the last with a wall behind and a floor that comes nearer than the person."""
    usual = SMALL.resized(256, 212)
    longer = {"width": 256, "height": 318, "fx": 3 * SMALL.fx, "cx": 191.5 - 70}
    indoors = SMALL.resized(512, 212)
    room = np.linspace(4500, 3500, 212).repeat(512).reshape(212, 512).astype(np.uint16)
    room[-3:] = 1500
    wide = frames.repeat(2, 1).repeat(4, 2)
    shots = [
        frames.repeat(2, 1).repeat(2, 2),
        frames.repeat(3, 1).repeat(3, 2)[..., 70:326],
        np.where(wide, wide, room),
    ]
    stream = estimator.stream([usual, longer, data.Room(indoors, background=room)])
    poses = streamed(stream, zip(*shots, strict=True))
    for camera in (1, 2):
        assert_same_poses(poses[:, camera], poses[:, 0], 1e-3)

    for removal in ({"background": room}, {"region": "1.6,3"}):
        stream = fastpose.load(run_of("deep-lstm", 2), "cpu", camera=indoors, **removal).stream()
        assert not stream.step(room).scores.any()
        assert_same_poses(streamed(stream, shots[2]), poses[:, 2], 1e-3)
    with pytest.raises(ValueError, match="remove the room"):
        estimator.stream([indoors]).step(shots[2][0])


def test_every_form_of_a_frame_gives_the_same_pose(estimator, frames):
    stream, frame = estimator.stream(), frames[3]
    metres = np.where(frame > 0, frame / 1000, np.nan)
    forms = (
        metres,
        torch.from_numpy(metres).float(),
        frame[..., None],
        np.asfortranarray(frame),
        frame.astype(">u2"),
    )
    expected = streamed(stream, [frame])
    for form in (*forms, frame.tolist(), np.where(frame > 0, frame, 65535)):
        assert_same_poses(streamed(stream, [form]), expected, 0)
    for nobody in (np.full(frame.shape, np.nan), np.full_like(frame, 65535), None):
        assert not stream.step(nobody).scores.any()


def test_a_refused_frame_changes_nothing(estimator, frames):
    stream, expected = estimator.stream(2), estimator.predict(frames[:2])
    stream.step([frames[0], frames[0]])
    for bad, cause in [
        ([frames[5], frames[5, :50]], "camera 1: .* give the camera"),
        ([frames[5], np.zeros((106, 128, 3), np.uint8)], "camera 1: .* colour"),
        (frames[:3], "2 cameras"),
        (frames[0], "2 cameras"),
        (None, "2 cameras"),
    ]:
        with pytest.raises(ValueError, match=cause):
            stream.step(bad)
    assert_same_poses(stream.step([frames[1], frames[1]]), expected[[1, 1]])
    with pytest.raises(ValueError, match="camera must be a whole number from 0 to 1"):
        stream.reset(2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cameras": 0}, "cameras must be"),
        ({"cameras": 10**9}, "from 1 to 256"),
        ({"cameras": []}, "number of cameras"),
        ({"cameras": [SMALL, {"axes": "left down back"}]}, "same axes"),
        ({"lookahead": -1}, "lookahead must be"),
        ({"lookahead": 1.5}, "whole number"),
        ({"lookahead": 3}, "only bidirectional"),
    ],
)
def test_bad_arguments_are_named(estimator, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        estimator.stream(**arguments)


def test_bfloat16_is_close_and_never_implicit(estimator, run_of, frames):
    exact = estimator.predict(frames)
    with torch.autocast("cpu"), torch.inference_mode():
        assert_same_poses(estimator.predict(frames), exact, 0)
        stream = estimator.stream()
        assert_same_poses(streamed(stream, frames), exact)
    assert_same_poses(streamed(stream, frames), exact)
    halved = fastpose.load(run_of("deep-lstm", 2), "cpu", precision="bfloat16")
    for poses in (streamed(halved.stream(), frames), halved.predict(frames)):
        assert 1e-5 < apart(poses, exact) < 0.003


def test_a_stream_goes_on_under_other_settings(estimator, frames):
    stream, threads = estimator.stream(), torch.get_num_threads()
    poses = [stream.step(frames[0])]
    with fastpose.backend("reference"):
        poses.append(stream.step(frames[1]))
    torch.set_num_threads(threads + 1)
    try:
        poses.append(stream.step(frames[2]))
    finally:
        torch.set_num_threads(threads)
    assert_same_poses(Poses.stack(poses), estimator.predict(frames[:3]))


def test_threads_stream_side_by_side(estimator, frames):
    clips = [frames, frames[::-1], frames[::2]]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda clip: streamed(estimator.stream(), clip), clips))
    for poses, clip in zip(found, clips, strict=True):
        assert_same_poses(poses, estimator.predict(clip))


def test_a_single_pose_can_be_saved(estimator, frames, tmp_path):
    pose = estimator.stream().step(frames[0])
    pose.save(tmp_path / "pose.csv")
    assert len((tmp_path / "pose.csv").read_text().splitlines()) == 2
    with pytest.raises(ValueError, match="one camera"):
        Poses.stack([Poses.stack([pose])]).save(tmp_path / "poses.csv")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "model", [("forest",), ("deep-lstm", 2), ("deep-bilstm",), ("spatial-lstm",)], ids=str
)
def test_on_a_gpu_a_step_is_one_graph(estimator_of, run_of, with_gaps, model, precision, monkeypatch):
    pairs = list(zip(with_gaps, with_gaps[::-1], strict=True))
    expected = streamed(estimator_of(*model).stream(2), pairs)
    estimator = fastpose.load(run_of(*model), "cuda", precision=precision)
    stream, replays, replay = estimator.stream(2), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    tolerance = 2e-3 if precision == "float32" else 1e-2  # cuDNN may use TF32.
    for queue in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(queue):
            assert_same_poses(streamed(stream, pairs), expected, tolerance)
    assert len(replays) == 2 * sum(first.any() or second.any() for first, second in pairs)
    assert_same_poses(estimator.predict(with_gaps), estimator_of(*model).predict(with_gaps), tolerance)
