import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.io import savemat

from fastpose.data import DataError
from fastpose.data.images.augment import Augmentation
from fastpose.data.images.crop import Patch, View, read_patches
from fastpose.data.images.inputs import requests
from fastpose.data.images.people import Box
from fastpose.data.images.pictures import picture_size, read_picture
from fastpose.data.images.readers import holds_images, open_image_set
from fastpose.data.images.video import video_frames
from tests.images.conftest import write_lsp


def quadrants():
    """64 wide and 32 high, and unlike each of its turns and mirror images."""
    pixels = np.array([[(220, 30, 30), (30, 220, 30)], [(30, 30, 220), (128, 128, 128)]], np.uint8)
    return Image.fromarray(pixels.repeat(16, 0).repeat(32, 1))


def assert_alike(picture, expected):
    assert (picture.mode, picture.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(picture, float) - np.asarray(expected.convert("RGB"))).mean() < 8


def write_video(path, pictures, rotation=0, hflip=False, **options):
    with av.open(str(path), "w", options=options) as video:
        stream = video.add_stream("libx264", 10, width=pictures[0].width, height=pictures[0].height)
        stream.set_display_rotation(rotation, hflip=hflip)
        for picture in pictures:
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())
    return path


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, suffix, orientation):
    stored, exif = quadrants(), Image.Exif()
    exif[0x112] = stored.getexif()[0x112] = orientation
    stored.save(path := tmp_path / f"a{suffix}", exif=exif)
    assert_alike(read_picture(path), upright := ImageOps.exif_transpose(stored))
    assert picture_size(path) == upright.size


def test_heic_from_a_phone_held_upright():
    path = Path(__file__).with_name("quadrants-turned.heic")
    assert_alike(read_picture(path), quadrants().rotate(-90, expand=True))
    assert picture_size(path) == (32, 64)


@pytest.mark.parametrize("name", ["L.jpg", "CMYK.jpg", "P.png", "LA.png", "RGBA.png", "RGB.bmp", "RGB.avif"])
def test_colour_modes(tmp_path, name):
    stored = quadrants().convert(name.split(".")[0], dither=Image.Dither.NONE, palette=Image.Palette.ADAPTIVE)
    stored.save(tmp_path / name)
    assert_alike(read_picture(tmp_path / name), stored)


def test_sixteen_bits_are_scaled_and_transparency_is_white(tmp_path):
    Image.fromarray(np.array([[0, 256 * 100, 65535]], np.uint16)).save(tmp_path / "deep.png")
    assert np.asarray(read_picture(tmp_path / "deep.png"))[0, :, 0].tolist() == [0, 100, 255]
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert np.asarray(read_picture(tmp_path / "clear.png")).min() == 255


def test_bad_pictures_are_named(tmp_path, monkeypatch):
    quadrants().save(path := tmp_path / "a.jpg")
    quadrants().save(tmp_path / "program.jpg", "EPS")
    (tmp_path / "cut.jpg").write_bytes(path.read_bytes()[:-60])
    for name in ("cut.jpg", "program.jpg"):
        with pytest.raises(DataError, match=f"{name}: truncated, or not a picture"):
            read_picture(tmp_path / name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(DataError, match="over the limit"):
        read_picture(path)


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_video_is_turned_as_a_player_would(tmp_path, rotation, hflip):
    frames = list(video_frames(write_video(tmp_path / "a.mov", [quadrants()] * 3, rotation, hflip)))
    shown = quadrants().rotate(rotation, expand=True)
    assert [seconds for seconds, _ in frames] == pytest.approx([0, 0.1, 0.2])
    assert_alike(frames[1][1], ImageOps.mirror(shown) if hflip else shown)


def test_cut_videos_and_playlists_are_refused(tmp_path):
    noise = [
        Image.fromarray(frame)
        for frame in np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype="B")
    ]
    whole = write_video(tmp_path / "whole.mp4", noise, movflags="faststart").read_bytes()
    (tmp_path / "cut.mp4").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    for name in ("cut.mp4", "list.mp4"):
        with pytest.raises(DataError, match=f"{name}: truncated"):
            list(video_frames(tmp_path / name))


def centroid(crop):
    rows, columns = np.indices(crop.shape[1:])
    return np.array([(crop[0].numpy() * axis).sum() for axis in (columns, rows)]) / crop[0].sum().item()


def spot(size, x, y, sigma):
    across, down = (
        np.exp(-0.5 * ((np.arange(n) - at) / sigma) ** 2) for n, at in zip(size, (x, y), strict=True)
    )
    return Image.fromarray((255 * np.outer(down, across)).astype(np.uint8)).convert("RGB")


@settings(max_examples=30)
@given(st.integers(50, 500), st.integers(50, 500), st.integers(0, 1000), st.booleans())
def test_labels_follow_the_pixels_through_any_view(width, height, seed, boxed):
    rng, side = np.random.default_rng(seed), min(width, height)
    point = np.array([width, height]) / 2 + side * rng.uniform(-0.05, 0.05, 2)
    box = Box(0.1 * width, 0.15 * height, 0.7 * width, 0.8 * height) if boxed else None
    picture = spot((width, height), *point, min(side / 10, max(width, height) / 25))
    patch = Patch.of(picture, View.of(box, picture.size, (96, 104)), reach=1.7)
    view, _ = Augmentation(0.5, 0.2, 30, 0, 0).view(patch.view, rng)
    assert centroid(patch.crop(view)) == pytest.approx(view.to_crop(point), abs=0.15)
    assert view.to_picture(view.to_crop(point)) == pytest.approx(point)


def test_a_large_jpeg_is_shrunk_in_decoding_and_stays_in_place(tmp_path):
    spot((1601, 1203), 1300, 400, 30).save(tmp_path / "a.jpg")
    (patch,) = read_patches(tmp_path / "a.jpg", [None], (64, 64))
    assert centroid(patch.crop()) == pytest.approx(patch.view.to_crop(np.array([1300, 400])), abs=0.25)


def test_lsp_with_its_extension(tmp_path):
    write_lsp(tmp_path / "lsp", 4)
    labels = np.arange(14 * 3 * 2, dtype=float).reshape(14, 3, 2)
    labels[5, 2, 1] = 0
    (tmp_path / "lspet" / "images").mkdir(parents=True)
    savemat(tmp_path / "lspet" / "joints.mat", {"joints": labels})
    data = open_image_set(tmp_path)
    assert data.format == "LSP and LSP-extended" and holds_images(tmp_path)
    assert [person.test for person in data] == [False, False, True, True, False, False]
    assert data.people[-1].picture == tmp_path / "lspet" / "images" / "im00002.jpg"
    assert data.joints[-1, 1].tolist() == [7, 9] and np.argwhere(np.isnan(data.joints[..., 0])).tolist() == [
        [5, 5]
    ]
    with pytest.raises(DataError, match=r"im00001.jpg: no such file, and 1 more"):
        data.check_pictures()


def coco(name, size=(64, 32)):
    entry = {
        "id": 1,
        "image_id": 7,
        "category_id": 1,
        "bbox": [4, 2, 40, 20],
        "keypoints": [5, 6, 2, 0, 0, 0, 9, 8, 1],
    }
    return {
        "categories": [
            {"id": 1, "keypoints": ["nose", "left_ear", "right_ear"], "skeleton": [[1, 2], [1, 3]]}
        ],
        "images": [{"id": 7, "file_name": name, "width": size[0], "height": size[1]}],
        "annotations": [entry, entry | {"iscrowd": 1}, entry | {"keypoints": [0] * 9}],
    }


def test_coco_as_downloaded(tmp_path):
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations" / "instances_val2017.json").write_text("never read")
    for part in ("train2017", "val2017"):
        (tmp_path / part).mkdir()
        quadrants().save(tmp_path / part / f"{part}.jpg")
        (tmp_path / "annotations" / f"person_keypoints_{part}.json").write_text(
            json.dumps(coco(f"{part}.jpg"))
        )
    data = open_image_set(tmp_path)
    data.check_pictures()
    assert [(person.picture.parent.name, person.test) for person in data] == [
        ("train2017", False),
        ("val2017", True),
    ]
    np.testing.assert_equal(data.joints[0], [[5, 6], [np.nan, np.nan], [9, 8]])
    assert data.skeleton.bones == ((0, 1), (0, 2)) and data.boxes(data.default_boxes)[0] == (4, 2, 40, 20)


def test_labels_say_by_their_size_whether_exif_applies(tmp_path):
    exif = Image.Exif()
    exif[0x112] = 6
    quadrants().save(path := tmp_path / "a.jpg", exif=exif)
    stored, upright = (read_patches(path, [None], (64, 64), size)[0] for size in ((64, 32), (32, 64)))
    assert stored.pixels.shape == (32, 64, 3) and upright.pixels.shape == (64, 32, 3)
    with pytest.raises(DataError, match="is 32 x 64, but was labelled at 640 x 320"):
        read_patches(path, [None], (64, 64), (640, 320))


def test_bad_labels_are_named(tmp_path, lsp):
    with pytest.raises(DataError, match=r"no joints\.mat"):
        open_image_set(tmp_path)
    (tmp_path / "a.json").write_text(json.dumps(coco("a.jpg")).replace("9, 8, 1", "9, 8"))
    with pytest.raises(DataError, match=r"a\.json: annotation 1 needs"):
        open_image_set(tmp_path)
    (tmp_path / "joints.mat").write_bytes((lsp / "joints.mat").read_bytes()[:500])
    with pytest.raises(DataError, match=r"joints\.mat: truncated"):
        open_image_set(tmp_path)


def test_the_real_sets(real_data):
    lsp, flic, sample = (open_image_set(real_data / name) for name in ("lsp", "flic", "coco"))
    assert [person.test for person in lsp] == [False] * 1000 + [True] * 1000 and np.isfinite(lsp.joints).all()
    assert (len(flic), sum(person.test for person in flic)) == (5003, 1016) and np.isfinite(flic.joints).all()
    assert np.median(np.linalg.norm(flic.torsos - flic.joints[:, [0, 3, 6, 7]].mean(1), axis=1)) < 25
    assert len(sample) == 12 and all(data.skeleton.symmetric for data in (lsp, flic, sample))
    sample.check_pictures()


def test_files_of_boxes(tmp_path):
    folder = tmp_path / "pictures"
    folder.mkdir()
    quadrants().save(folder / "0012.jpg")
    for name in ("0007.JPG", "._0007.JPG", "notes.txt"):
        shutil.copy(folder / "0012.jpg", folder / name)
    assert [request.image_id for request in requests(folder, [None])] == [7, 12]
    files = {
        "excel.csv": "\ufeffBoxes\r\nFile; X; Y; Width; Height\r\n;;;;\r\npictures\\0007.JPG; 4,0; 2; 40; 20\r\n",
        "labels.json": json.dumps(coco("0007.JPG") | {"annotations": coco("")["annotations"][:2]}),
        "results.json": json.dumps(
            [{"image_id": 7, "category_id": kind, "bbox": [4, 2, 40, 20]} for kind in (1, 3)]
        ),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
        assert requests(folder, tmp_path / name) == [(folder / "0007.JPG", 7, [(4, 2, 40, 20)])]
    for row, complaint in (
        ("0007.JPG,1,2,x,4", "line 3: a box is"),
        ("9.jpg,1,2,3,4", "9.jpg, which is not in"),
    ):
        (tmp_path / "bad.csv").write_text(f"file,x,y,width,height\n0012.jpg,1,2,3,4\n{row}\n")
        with pytest.raises(DataError, match=complaint):
            requests(folder, tmp_path / "bad.csv")
