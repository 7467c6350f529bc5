"""Faults that pose software is known for."""

import numpy as np
import pytest
import torch
from PIL import Image

from fastpose import data
from fastpose.data.skeleton import THESIS


def test_a_mirrored_left_wrist_is_a_right_wrist():
    image, pixels = np.arange(32).reshape(4, 8), np.full((14, 2), 3.0)
    pixels[THESIS.names.index("left_wrist")] = 1, 2
    flipped, moved = data.mirror_image(image, pixels, THESIS)
    assert moved[THESIS.names.index("right_wrist")].tolist() == [6, 2]
    assert flipped[2, 6] == image[2, 1]
    again = data.mirror_image(flipped, moved, THESIS)
    assert np.array_equal(again[0], image)
    assert np.array_equal(again[1], pixels)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bit_images_keep_their_values(tmp_path, suffix):
    Image.fromarray(np.array([[0, 255], [256, 40000]], np.uint16)).save(tmp_path / f"0.{suffix}")
    assert data.open_footage(tmp_path).frames.read(0, 1).tolist() == [[[0, 255], [256, 40000]]]


def test_holes_are_not_distances(isa):
    assert data.resize_depth(np.array([[2.0, 0], [np.nan, np.inf]]), (1, 1)).tolist() == [[2.0]]
    assert data.resize_depth(np.array([[2.0, 0, np.nan, np.inf]]), (1, 1)).tolist() == [[2.0]]
    assert data.resize_depth(np.array([[-1.0, 0], [np.nan, -np.inf]]), (1, 1)).tolist() == [[0]]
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
