"""Faults that pose software is known for."""

import numpy as np
import pytest
import torch
from PIL import Image

from fastpose import data
from fastpose.data.depth import shrink
from fastpose.data.images.augment import Augmentation
from fastpose.data.images.crop import Patch, View
from fastpose.data.labels import read_labels
from fastpose.data.skeleton import THESIS
from fastpose.training.recipe import Recipe
from fastpose.training.split import Split


def test_a_mirrored_left_wrist_is_a_right_wrist():
    image, pixels = Image.fromarray(np.arange(96, dtype=np.uint8).reshape(4, 8, 3)), np.full((14, 2), 3.0)
    pixels[THESIS.names.index("left_wrist")] = 1, 2
    patch = Patch.of(image, View.of(None, image.size, (4, 8)))
    mirror, rng = Augmentation(1, 0, 0, 0, 0), np.random.default_rng(0)
    view, _ = mirror.view(patch.view, rng)
    assert view.to_crop(pixels[list(THESIS.mirror)])[THESIS.names.index("right_wrist")].tolist() == [6, 2]
    torch.testing.assert_close(patch.crop(view)[:, 2, 6], patch.crop()[:, 2, 1])
    torch.testing.assert_close(patch.crop(mirror.view(view, rng)[0]), patch.crop())
    assert np.array_equal(data.mirror_points(data.mirror_points(pixels, THESIS), THESIS), pixels)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bit_images_keep_their_values(tmp_path, suffix):
    Image.fromarray(np.array([[0, 255], [256, 40000]], np.uint16)).save(tmp_path / f"0.{suffix}")
    assert data.open_footage(tmp_path).frames.read(0, 1).tolist() == [[[0, 255], [256, 40000]]]


def test_holes_are_not_distances(isa):
    assert shrink(data.to_millimetres(np.array([[2.0, 0], [np.nan, np.inf]])), (1, 1)).tolist() == [[2000]]
    assert shrink(data.to_millimetres(np.array([[2.0, 0, np.nan, np.inf]])), (1, 1)).tolist() == [[2000]]
    assert shrink(data.to_millimetres(np.array([[-1.0, 0], [np.nan, -np.inf]])), (1, 1)).tolist() == [[0]]
    assert data.to_millimetres(np.array([2000, 65535], np.uint16)).tolist() == [2000, 0]


@pytest.mark.parametrize("declared", [None, 0.001])
@pytest.mark.parametrize(
    "stored",
    [
        lambda depth: depth / 1000,
        lambda depth: np.where(depth > 0, depth / 1000, np.nan).astype(np.float32),
        lambda depth: depth.astype(np.float32),
        lambda depth: depth.astype(np.int32),
        lambda depth: depth.astype(">u2"),
        np.asfortranarray,
    ],
)
def test_millimetres_and_metres_give_the_same_frame(rendered, stored, declared):
    depth = rendered.recordings[0].depth(0, 2)
    assert np.array_equal(data.to_millimetres(stored(depth), declared), depth)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_an_unclear_unit_is_asked_for(rendered, dtype):
    centimetres = (rendered.recordings[0].depth(0, 1) // 10).astype(dtype)
    with pytest.raises(data.DataError, match=r"unit is unclear.*depth_unit"):
        data.to_millimetres(centimetres)
    assert np.array_equal(data.to_millimetres(centimetres, 0.01), 10 * centimetres)


def test_an_eight_bit_preview_is_no_depth():
    with pytest.raises(data.DataError, match="picture of the depth"):
        data.to_millimetres(np.full((4, 4), 200, np.uint8))


def batch_with(folder, cells):
    """The first recording, with the head's label in its first frame replaced."""
    path = folder / "s1" / "squat" / "joints.csv"
    header, first, *rest = path.read_text().splitlines()
    path.write_text("\n".join([header, ",".join(["0", cells, *first.split(",")[4:]]), *rest]))
    cropped = data.CroppedSet(data.open(folder), data.Crop())
    return cropped.batch(data.windows(cropped.lengths, 12)[:1])


def test_a_masked_label_does_not_reach_the_batch(folder):
    blank, *others = (batch_with(folder, cells) for cells in (",,", "0,0,0", "nan,nan,nan", "0.1,inf,2"))
    assert not blank.mask[0, 0, 0]
    assert blank.mask.sum() == blank.mask.numel() - 1
    assert blank.targets.isfinite().all()
    for other in others:
        assert all(map(torch.equal, blank, other))


def test_a_joint_outside_the_picture_keeps_its_label(folder):
    batch = batch_with(folder, "0,-3,2.5")
    assert batch.mask.all()
    assert batch.targets[0, 0, 0, 1] < -2


@pytest.mark.parametrize(
    "names",
    [
        ["t17.0", "t17.033333", "t17.25", "t17.5", "t18.1"],
        ["17.050", "17.100", "100.000"],
        ["take1.2", "take1.9", "take1.10", "take1.11"],
    ],
)
def test_frames_named_by_time_keep_their_order(tmp_path, names):
    for at, name in enumerate(names):
        np.save(tmp_path / f"{name}.npy", np.full((2, 2), at, np.uint16))
    assert data.open_footage(tmp_path).frames.read(0, len(names))[:, 0, 0].tolist() == [*range(len(names))]


def test_a_camera_of_float_metres_reads_integers_as_millimetres():
    assert data.to_millimetres(np.full(9, 2000, np.uint16), 1.0).tolist() == [2000] * 9


def test_test_subjects_are_matched_as_on_the_command_line(folder):
    settings = (folder / "dataset.toml").read_text().replace("test_subjects", "# ")
    for listed in ("[2]", '["S02"]'):
        (folder / "dataset.toml").write_text(f"test_subjects = {listed}\n{settings}")
        assert data.open(folder).test_subjects == ("s2",)
    assert data.open(folder / "s1").test_subjects == data.open(folder).split([2])[0].test_subjects == ()
    (folder / "dataset.toml").write_text(f'test_subjects = ["s22"]\n{settings}')
    with pytest.raises(data.DataError, match="no subject s22; there are s1, s2"):
        Split.of(data.open(folder), Recipe())


def test_boxes_and_quaternions_are_no_joints_and_an_error_cell_is_no_comment(tmp_path):
    header = "head_x,head_y,head_z,bbox_x,bbox_y,head_qx,head_qy,head_qz,head_qw"
    (tmp_path / "joints.csv").write_text(f"{header}\n#N/A{',1' * 8}\n# a note\n0{',2' * 8}\n")
    labels = read_labels(tmp_path / "joints.csv")
    assert labels.skeleton.names == ("head",)
    np.testing.assert_equal(labels.values[:, 0], [[np.nan, 1, 1], [0, 2, 2]])


def test_a_label_behind_the_camera_leaves_the_suggested_region_alone(rendered):
    joints = rendered.recordings[0].joints.reshape(-1, 3)
    with_stray = np.vstack([joints, [[0, 0, -1]]]).astype(np.float32)
    assert data.Region.around(with_stray, rendered.camera) == data.Region.around(joints, rendered.camera)
