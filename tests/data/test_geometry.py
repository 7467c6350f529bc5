"""Skeletons, cameras, crops and rooms."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastpose import data
from fastpose.data import SKELETONS, Camera, Crop, DataError, Region, Room, Skeleton
from fastpose.data.depth import shrink
from fastpose.data.rendering import CAMERA, Scene, Sensor, render

AXES = ["right down forward", "right up forward", "right up back", "forward left up"]


def through_json(value):
    return json.loads(json.dumps(value.to_dict()))


def filmed(folder, camera=CAMERA, **options):
    options = {"scene": Scene(distance=3), "sensor": Sensor(0, 0), **options}
    return render("reach", folder, camera=camera, subjects=1, frames=3, **options).recordings[0]


@pytest.mark.parametrize("skeleton", SKELETONS.values())
def test_known_skeletons_mirror_onto_themselves(skeleton):
    assert skeleton.symmetric
    bones = {frozenset(bone) for bone in skeleton.bones}
    assert {frozenset(skeleton.mirror[joint] for joint in bone) for bone in bones} == bones
    assert Skeleton.from_dict(through_json(skeleton)) == skeleton


@pytest.mark.parametrize(
    "pair",
    [
        "left_arm right_arm",
        "LeftArm RightArm",
        "arm.L arm.R",
        "lShldr rShldr",
        "LWrist RWrist",
        "HandLeft HandRight",
        "lwri rwri",
    ],
)
def test_sides_are_read_from_names(pair):
    skeleton = Skeleton(("lower_back", "root", *pair.split()))
    assert skeleton.mirror == (0, 1, 3, 2)
    assert skeleton.sides == ("", "", "l", "r")


def test_a_one_sided_skeleton_has_no_mirror_image():
    assert not Skeleton(("head", "left_wrist")).symmetric
    assert not Skeleton(("j0", "j1")).symmetric


@given(st.sampled_from(AXES), st.booleans(), st.integers(0, 99))
def test_projection_and_offsets_invert(axes, mirrored, seed):
    rng, camera = np.random.default_rng(seed), Camera(64, 48, 50, 60, 30, 20, axes, mirrored)
    pixels, depth = rng.uniform(-20, 80, (2, 5, 2)), rng.uniform(1, 4, (2, 5))
    joints, centres = camera.lift(pixels, depth), rng.uniform(1, 3, (2, 3))
    np.testing.assert_allclose(camera.project(joints), pixels, atol=1e-9)
    np.testing.assert_allclose(
        Crop.decode(Crop.encode(joints, centres, camera), centres, camera), joints, atol=1e-9
    )
    assert Camera.from_dict(through_json(camera)) == camera


def test_the_kinect_projection():
    np.testing.assert_allclose(data.KINECT_CAMERA.project(np.array([1.0, 0.5, 2.0])), [302.815, 48.5925])


def test_a_partial_camera_inherits_conventions_but_not_intrinsics():
    camera = data.as_camera({"width": 640, "height": 480, "fx": 500}, like=data.KINECT_CAMERA)
    assert camera == Camera(640, 480, 500, 500, 319.5, 239.5, "right up forward", mirrored=True)
    assert data.as_camera({"depth_unit": "cm"}, like=CAMERA) == replace(CAMERA, depth_unit=0.01)
    with pytest.raises(DataError, match="needs fx"):
        data.as_camera({"width": 640, "height": 480}, like=CAMERA)


@pytest.mark.parametrize(
    "change", [{"fx": 0}, {"width": 1.5}, {"cx": "1"}, {"axes": "right left up"}, {"depth_unit": 1000}]
)
def test_a_bad_camera_names_the_setting(change):
    with pytest.raises(DataError, match=next(iter(change))):
        replace(CAMERA, **change)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 4), st.integers(1, 4), st.integers(0, 99))
def test_shrinking_averages_what_was_measured(rows, columns, down, across, seed):
    rng, shape = np.random.default_rng(seed), (rows, down, columns, across)
    blocks = rng.integers(500, 9000, shape) * (rng.random(shape) < 0.6)
    expected = blocks.sum((1, 3)) / np.maximum(np.count_nonzero(blocks, (1, 3)), 1) / 1000
    shrunk = shrink(blocks.reshape(rows * down, -1).astype(np.uint16), (rows, columns)) / 1000
    np.testing.assert_allclose(shrunk, expected, atol=0.00051)


def test_a_plate_is_cropped_where_geometry_puts_it(isa):
    camera, crop = Camera(200, 100, 100, 100, 99.5, 49.5), Crop((40, 20), (2.0, 1.0))
    frame = np.zeros((100, 200), np.uint16)
    frame[20:70, 120:150] = 2000  # 1 m high and 0.6 m wide
    frame[0, 0] = 7000
    (image,), (centre,) = crop(frame[None], camera)
    expected = np.zeros((40, 20))
    expected[10:30, 4:16] = 1
    np.testing.assert_allclose(centre, (0.7, -0.1, 2), atol=1e-6)
    np.testing.assert_allclose(image, expected, atol=1e-5)
    assert crop.measure(frame, camera)[1] == pytest.approx(0.6)
    np.testing.assert_allclose(crop.pixels(np.array([-0.3, -0.5, 0])), (3.5, 9.5))


@pytest.mark.parametrize(
    "camera",
    [
        CAMERA.resized(640, 480),
        Camera(301, 277, 260, 250, 140, 150, "forward left up"),
        replace(CAMERA, mirrored=True, axes="right up forward"),
    ],
)
def test_the_crop_does_not_depend_on_the_camera(tmp_path, camera):
    crop, results = Crop(), []
    for name, lens in (("usual", CAMERA), ("other", camera)):
        recording = filmed(tmp_path / name, lens)
        images, centres = crop(recording.depth(), lens)
        results.append((images, crop.encode(recording.joints, centres, lens)))
    (images, offsets), (other_images, other_offsets) = results
    both = (images > 0) & (other_images > 0)
    assert both.sum() > 0.92 * ((images > 0) | (other_images > 0)).sum()
    assert np.abs(images - other_images)[both].mean() < 0.006
    np.testing.assert_allclose(other_offsets, offsets, atol=0.01)


def test_holes_leave_the_measured_depth_alone(rendered):
    frame, crop = rendered.recordings[0].depth(0, 1), Crop()
    riddled = frame * (np.random.default_rng(0).random(frame.shape) > 0.2)
    (image, centre), (holed, moved) = crop(frame, CAMERA), crop(riddled, CAMERA)
    np.testing.assert_allclose(moved, centre, atol=0.015)
    assert abs((holed - image)[(holed > 0) & (image > 0)].mean()) < 0.003


def test_an_empty_frame_has_no_centre():
    frames = np.zeros((2, 212, 256), np.float32)
    frames[1, ::40, ::40] = 130
    images, centres = Crop()(Room(CAMERA).remove(frames), CAMERA)
    assert np.isnan(centres).all()
    assert not images.any()


def test_the_kernels_get_only_what_they_expect():
    frame = np.zeros((212, 256), np.uint16)
    with pytest.raises(ValueError, match="frame must be"):
        Crop().locate(frame[:, ::2], CAMERA)
    with pytest.raises(ValueError, match="out must be"):
        Crop().cut(frame, CAMERA, (0, 0, 2), np.zeros((60, 60), np.float32))
    with pytest.raises(DataError, match="give the camera"):
        Room(CAMERA).remove(frame.T)


def test_a_fitted_crop_holds_the_joints(rendered):
    crop = Crop().fit(rendered)
    assert Crop.from_dict(through_json(crop)) == crop
    for recording in rendered:
        pixels = crop.pixels(crop.encode(recording.joints, crop(recording.depth(), CAMERA)[1], CAMERA))
        assert ((pixels > 0) & (pixels < (59, 119))).all()


def test_a_room_is_removed_by_its_empty_frame_or_by_a_region(tmp_path):
    alone = filmed(tmp_path / "alone").depth()
    in_room = filmed(tmp_path / "room", scene=Scene(room=True, distance=3), sensor=Sensor())
    raw, crop = in_room.frames.read(0, 3), Crop(max_area=3)
    with pytest.raises(DataError, match="remove the room"):
        crop(raw, CAMERA)
    assert np.count_nonzero(in_room.depth()[alone == 0]) < 0.005 * np.count_nonzero(alone)
    np.testing.assert_allclose(crop(in_room.depth(), CAMERA)[1], crop(alone, CAMERA)[1], atol=0.025)
    above_floor = Room(CAMERA, "0,0,256,156,1,3.6").remove(raw)
    assert not above_floor[alone == 0].any()
    assert np.count_nonzero(above_floor) > 0.8 * np.count_nonzero(alone)


def test_a_noisy_empty_room_shows_nobody():
    rng, empty = np.random.default_rng(0), Scene(room=True).backdrop(CAMERA)
    background, *later = (Sensor().sense(empty, CAMERA, rng) for _ in range(4))
    room = Room(CAMERA, background=background / 1000)
    assert np.isnan(Crop()(room.remove(np.stack(later)), CAMERA)[1]).all()


def test_training_on_frames_with_the_room_is_refused_with_a_region_that_works(tmp_path):
    filmed(tmp_path, scene=Scene(room=True))
    settings = tmp_path / "dataset.toml"
    settings.write_text(settings.read_text().replace("background", "# background"))
    with pytest.raises(DataError, match="room is still") as raised:
        Crop().fit(data.open(tmp_path))
    assert max(Crop().fit(data.open(tmp_path, region=str(raised.value).split()[-1])).size) < 4


def test_regions_are_parsed():
    region = Region((1, 2, 30, 40), 0.5, 3)
    assert (
        Region.parse("1, 2,30,40,0.5,3")
        == Region.parse(through_json(region))
        == Region.parse(str(region))
        == region
    )
    assert Region.parse((0.5, 3)) == Region(None, 0.5, 3)
    for bad in ("1,2,3", "a,b", (500, 3000), (3, 1), (5, 5, 1, 1), {"left": 1}):
        with pytest.raises(DataError, match="region"):
            Region.parse(bad)
