import csv
import json

import numpy as np
import pytest
from PIL import Image

import fastpose
from fastpose.cli import main
from fastpose.data.images.video import video_frames
from tests.images.test_data import write_video


def assert_near(joints, expected, pixels=4):
    assert np.median(np.linalg.norm(joints - expected, axis=-1)) < pixels


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_frames_give_named_pixels_and_scores(estimator, person):
    picture, joints = person
    frames = np.stack([np.asarray(picture)] * 2)
    poses = estimator.predict(frames)
    assert poses.joints.shape == (2, 14, 2) and poses.names[0] == "right_ankle"
    assert ((poses.scores > 0.5) & (poses.scores <= 1)).all()
    assert_near(poses.joints[0], joints)
    assert_near(estimator.predict([picture.resize((600, 800))]).joints[0], 10 * joints + 4.5, 40)
    assert_near(
        fastpose.load(estimator.run.folder, precision="bf16").predict(frames).joints, poses.joints, 0.3
    )
    assert_near(estimator.predict(frames, torso=joints[[2, 3, 8, 9]].mean(0)).joints[1], joints)
    assert estimator.predict(frames[:0]).joints.shape == (0, 14, 2)


def test_a_box_picks_one_person(estimator, person):
    picture, joints = person
    scene = Image.new("RGB", (300, 200), (70, 70, 70))
    corners = np.array([(10, 20), (200, 100)])
    for corner in corners.tolist():
        scene.paste(picture, corner)
    poses = estimator.predict([scene, scene], np.c_[corners + np.array([5, 7]), [(50, 66)] * 2])
    assert_near(poses.joints, joints + corners[:, None])


@pytest.mark.parametrize(
    ("frames", "boxes", "complaint"),
    [
        (np.zeros((9, 9, 3), np.uint8), None, r"frame\[None\]"),
        (np.zeros((1, 9, 9), np.uint16), None, r"\(T, H, W, 3\) RGB"),
        (np.zeros((1, 9, 9, 3), np.float32), None, "uint8"),
        (np.zeros((1, 9, 9, 3), np.uint8), [20, 0, 5, 5], "outside its 9 x 9 picture"),
        (np.zeros((1, 9, 9, 3), np.uint8), [0, 0, -5, 5], "positive width"),
        (np.zeros((1, 9, 9, 3), np.uint8), [[0, 0, 5, 5]] * 2, "boxes must have the shape"),
    ],
)
def test_bad_frames(estimator, frames, boxes, complaint):
    with pytest.raises(ValueError, match=complaint):
        estimator.predict(frames, boxes)


def test_a_folder_to_csv_coco_and_overlays(trained, person, tmp_path, refused):
    (picture, joints), folder, exif = person, tmp_path / "in", Image.Exif()
    folder.mkdir()
    exif[0x112] = 6
    picture.save(folder / "=a.png")
    picture.rotate(90, expand=True).save(folder / "b.png", exif=exif)
    assert (
        main(
            ["predict", trained.folder, folder, "--out", tmp_path / "a.csv", "--overlay", tmp_path / "drawn"]
        )
        == 0
    )
    first, second = rows_of(tmp_path / "a.csv")
    assert (first.pop("file"), second.pop("file")) == ("'=a.png", "b.png") and first == second
    assert list(first)[:4] == ["person", "right_ankle_x", "right_ankle_y", "right_ankle_score"]
    with Image.open(tmp_path / "drawn" / "b.png.jpg") as drawn:
        assert drawn.size == (360, 480) and 0x112 not in drawn.getexif()

    assert main(["predict", trained.folder, folder, "--out", tmp_path / "a.json"]) == 0
    results = json.loads((tmp_path / "a.json").read_text())
    assert [(entry["image_id"], entry["category_id"]) for entry in results] == [(0, 1), (1, 1)]
    assert_near(np.reshape(results[1]["keypoints"], (14, 3))[:, :2], joints)
    assert main(["predict", trained.folder, folder / "b.png", "--out", tmp_path / "a.npz"]) == 0
    with np.load(tmp_path / "a.npz") as arrays:
        assert arrays["files"].tolist() == ["b.png"] and arrays["boxes"].tolist() == [[0, 0, 60, 80]]

    assert "--overwrite" in refused("predict", trained.folder, folder, "--out", tmp_path / "drawn")
    assert "another folder" in refused("predict", trained.folder, folder, "--out", folder)
    assert "is the input" in refused(
        "predict", trained.folder, folder / "b.png", "--out", folder / "b.png", "--overwrite"
    )
    (folder / "c.jpg").write_bytes(b"")
    assert "c.jpg: truncated" in refused("predict", trained.folder, folder, "--out", tmp_path / "b.csv")
    assert not (tmp_path / "b.csv").exists()


def test_several_boxes_in_a_picture(trained, person, tmp_path):
    (picture, joints), scene = person, Image.new("RGB", (260, 80), (70, 70, 70))
    for left in (0, 200):
        scene.paste(picture, (left, 0))
    scene.save(tmp_path / "a.png")
    boxes = ["--box", "5,7,50,66", "--box", "205,7,50,66"]
    assert main(["predict", trained.folder, tmp_path / "a.png", *boxes, "--out", tmp_path / "a.csv"]) == 0
    rows = rows_of(tmp_path / "a.csv")
    assert [row["person"] for row in rows] == ["0", "1"]
    assert [float(row["neck_x"]) for row in rows] == pytest.approx(joints[12, 0] + np.array([0, 200]), abs=6)


def test_a_phone_s_video(trained, person, tmp_path):
    picture, joints = person
    video = write_video(tmp_path / "IMG_1.MOV", [picture.rotate(90, expand=True)] * 3, -90)
    assert (
        main(["predict", trained.folder, video, "--out", tmp_path / "a.csv", "--overlay", tmp_path / "a.mp4"])
        == 0
    )
    table = np.array([list(row.values()) for row in rows_of(tmp_path / "a.csv")], float)
    assert table[:, :3].tolist() == [[0, 0, 0], [1, 0.1, 0], [2, 0.2, 0]]
    assert_near(table[:, 3:].reshape(3, 14, 3)[..., :2], joints)
    assert [frame.size for _, frame in video_frames(tmp_path / "a.mp4")] == [(360, 480)] * 3


def test_evaluate_agrees_with_predict_and_draws(estimator, lsp, tmp_path, capsys):
    from scipy.io import loadmat

    assert main(["evaluate", estimator.run.folder, lsp, "--json", "--plots", tmp_path]) == 0
    labels = loadmat(lsp / "joints.mat")["joints"].T[24:, :, :2]
    errors = np.linalg.norm(estimator.predict_files(lsp / "images").joints[24:] - labels, axis=-1)
    errors /= np.linalg.norm(labels[:, 3] - labels[:, 8], axis=-1)[:, None]
    scores = json.loads(capsys.readouterr().out)
    assert [scores["pck"], scores["curve"][5]] == pytest.approx(
        [100 * (errors <= t).mean() for t in (0.2, 0.05)]
    )
    assert {file.stem for file in tmp_path.iterdir()} == {"pck", "per-joint", "priors", "heatmaps"}


def test_inspect(lsp, tmp_path, capsys):
    assert main(["inspect", lsp, "--out", tmp_path / "a.png", "--samples", 2]) == 0
    assert "48 in 48 pictures; 24 are for testing" in capsys.readouterr().out
