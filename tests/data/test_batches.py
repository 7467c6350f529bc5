"""Windows, augmentation and batches."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpose import data
from fastpose.data import Augmentation, Crop, CroppedSet
from fastpose.data.warp import warp

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=7)


def frames_of(windows):
    return [(take, start + at) for take, start, length, _ in windows.tolist() for at in range(length)]


def every_frame(lengths):
    return [(take, at) for take, length in enumerate(lengths) for at in range(length)]


@pytest.fixture(scope="module")
def cropped(rendered):
    return CroppedSet(rendered, Crop().fit(rendered))


@given(LENGTHS, st.integers(1, 12), st.integers(1, 5))
def test_plain_windows_hold_each_frame_once(lengths, size, batch):
    assert frames_of(data.windows(lengths, size)) == every_frame(lengths)
    epoch = data.shuffled_batches(lengths, size, batch, np.random.default_rng(0))
    assert sorted(frames_of(np.concatenate(epoch))) == every_frame(lengths)
    assert all(len(windows) == batch for windows in epoch[:-1])


@given(LENGTHS, st.integers(2, 12), st.data())
def test_sliding_windows_are_full_and_stay_in_their_recording(lengths, size, draw):
    stride = draw.draw(st.integers(1, size - 1))
    windows = data.windows(lengths, size, stride)
    assert sorted(set(frames_of(windows))) == every_frame(lengths)
    assert (windows["length"] == np.minimum(size, np.array(lengths)[windows["recording"]])).all()
    assert (np.diff(windows["start"]) <= stride).all()


@given(LENGTHS, st.integers(1, 12), st.integers(1, 5))
def test_persistent_rows_go_on_where_they_stopped(lengths, size, batch):
    epoch = np.array(data.persistent_batches(lengths, size, batch, np.random.default_rng(0)))
    assert sorted(frames_of(epoch.ravel())) == every_frame(lengths)
    before, after = epoch[:-1], epoch[1:]
    carried = after["start"] > 0
    assert (after["start"] == before["start"] + size)[carried].all()
    assert (after["recording"] == before["recording"])[carried].all()
    assert (after["draws"] == before["draws"])[carried].all()


@pytest.mark.parametrize("plan", [data.shuffled_batches, data.persistent_batches])
def test_an_epoch_depends_on_its_seed_alone(plan):
    first, again, other = (
        np.concatenate(plan([30, 17, 25], 5, 2, np.random.default_rng(seed))) for seed in (1, 1, 2)
    )
    assert first.tobytes() == again.tobytes() != other.tobytes()


def test_training_sees_the_crops_of_inference(rendered, cropped):
    batch = cropped.batch(data.windows(cropped.lengths, 8)[2:4])
    recording = rendered.recordings[1]
    images, centres = cropped.crop(recording.depth(), recording.camera)
    assert batch.lengths.tolist() == [8, 4]
    assert batch.first.tolist() == [True, False]
    np.testing.assert_allclose(batch.images.flatten(0, 1)[:12], images, atol=1e-4)
    joints = Crop.decode(batch.targets.flatten(0, 1)[:12].numpy(), centres, recording.camera)
    np.testing.assert_allclose(joints, recording.joints, atol=1e-5)
    assert not any(part[1, 4:].any() for part in batch[:3])


def test_a_mirrored_batch_is_the_plain_one_flipped(cropped):
    windows = data.windows(cropped.lengths, 4)
    plain, mirrored = cropped.batch(windows), cropped.batch(windows, Augmentation(1, 0, 0))
    torch.testing.assert_close(mirrored.images, plain.images.flip(-1), atol=1e-4, rtol=0)
    swapped = plain.targets[:, :, cropped.data.skeleton.mirror] * torch.tensor([-1, 1, 1])
    torch.testing.assert_close(mirrored.targets, swapped)


@pytest.mark.parametrize(
    "augmentation",
    [
        Augmentation(0.5, 0.2, 0.15),
        Augmentation(0.5, 0, 0, stretch=0.3, tilt=0.5),
        Augmentation(0.5, 0, 0, warp=2),
    ],
)
def test_augmented_targets_stay_inside_the_augmented_body(cropped, augmentation):
    (windows,) = data.shuffled_batches(cropped.lengths, 1, 48, np.random.default_rng(0))
    batch, crop = cropped.batch(windows, augmentation), cropped.crop
    assert ((batch.targets - cropped.batch(windows).targets).abs().mean((0, 1, 2)) > 0.03).all()
    targets = batch.targets[:, 0].numpy()
    pixels = np.rint(crop.pixels(targets)).astype(int)
    inside = ((pixels >= 0) & (pixels < (60, 120))).all(-1)
    values = batch.images[:, 0].numpy()[np.nonzero(inside)[0], pixels[inside][:, 1], pixels[inside][:, 0]]
    under_skin = targets[inside][:, 2] - (1 - values) * crop.reach
    assert (under_skin > 0).mean() > 0.98
    assert 0.03 < np.median(under_skin) < 0.09


def test_a_warp_moves_a_label_with_its_pixel():
    crop, images = Crop(), torch.zeros(20, 2, 120, 60)
    images[:, :, 37:44, 18:25] = 1.2
    spot = torch.tensor([21.5 / 60 - 0.5, 40.5 / 120 - 0.5, -0.2]) * torch.tensor(
        [*crop.size[::-1], crop.reach]
    )
    draws = np.random.default_rng(0).random((20, 9), np.float32)
    warped, moved = warp(images, spot.expand(20, 2, 1, 3), crop, 1, draws)
    assert torch.equal(warped[:, 0], warped[:, 1]) and moved.std(0).min() > 0.015
    for image, offset in zip(warped[:, 0].numpy(), moved[:, 0, 0].numpy(), strict=True):
        np.testing.assert_allclose(np.argwhere(image).mean(0)[::-1], crop.pixels(offset), atol=0.6)
        assert (1 - image[image > 0].mean()) * crop.reach == pytest.approx(offset[2], abs=0.005)


def test_frames_without_a_person_are_masked(folder):
    path = folder / "s1" / "squat" / "depth.npy"
    np.save(path, np.load(path) * (np.arange(12) != 3)[:, None, None])
    cropped = CroppedSet(data.open(folder), Crop())
    batch = cropped.batch(data.windows(cropped.lengths, 12)[:1], Augmentation(tilt=0.2, warp=1))
    assert batch.mask[0].any(-1).tolist() == [at != 3 for at in range(12)]
    assert not batch.images[0, 3].any()
    assert batch.targets.isfinite().all()
