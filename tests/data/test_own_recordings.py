"""The documented layout, as people save it and as they break it."""

import re
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from fastpose import data
from fastpose.cli import main
from fastpose.data.skeleton import THESIS

LABELS, DEPTH, SETTINGS = "s1/squat/joints.csv", "s1/squat/depth.npy", "dataset.toml"


def rewrite(path, change):
    path.write_bytes(change(path.read_text()).encode())


def by_row(change):
    return lambda text: "\n".join(change(text.splitlines())) + "\n"


def unpack(folder, name, first=0):
    """Turn the first recording into one file per frame."""
    for at, frame in enumerate(np.load(folder / DEPTH), first):
        path = (folder / DEPTH).parent / name.format(at)
        path.parent.mkdir(exist_ok=True)
        np.save(path, frame / 1000) if path.suffix == ".npy" else Image.fromarray(frame).save(path)
    (folder / DEPTH).unlink()


SAVED_AS = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "quoted and spaced": lambda text: re.sub(r"[^,\n]+", r' "\g<0>"', text),
    "title and blank rows": lambda text: "Take 1, index, activity\n\n" + text.replace("\n", "\n\n") + ",,,\n",
    "spelt out": by_row(lambda rows: [rows[0].replace("_", " ").title(), *rows[1:]]),
    "rows reversed": by_row(lambda rows: [rows[0], *rows[:0:-1]]),
    "columns reversed": by_row(lambda rows: [",".join(row.split(",")[::-1]) for row in rows]),
    "other columns": by_row(
        lambda rows: ["index,head_score," + rows[0], *(f"7,high,{row}" for row in rows[1:])]
    ),
    "no frame column": by_row(lambda rows: [row.partition(",")[2] for row in rows]),
    "counted from one": lambda text: re.sub(r"(?m)^\d+", lambda frame: f"{int(frame[0]) + 1}.0", text),
}


@pytest.mark.parametrize("change", SAVED_AS.values(), ids=SAVED_AS)
def test_labels_as_people_save_them(rendered, folder, change):
    rewrite(folder / LABELS, change)
    assert np.array_equal(data.open(folder).recordings[0].joints, rendered.recordings[0].joints)


@pytest.mark.parametrize(
    ("name", "first"), [("depth/{}.png", 0), ("frame-{:04}.PNG", 1), ("depth/d{}.npy", 95)]
)
def test_one_file_per_frame(rendered, folder, name, first):
    unpack(folder, name, first)
    (folder / "s1" / "squat" / "._0.png").write_text("left by an archiver")
    recording, original = data.open(folder).recordings[0], rendered.recordings[0]
    assert np.array_equal(np.concatenate(list(recording.chunks(5))), original.depth())
    assert np.array_equal(recording.joints, original.joints)


@pytest.mark.parametrize("key", ["{}", "d{}.png"])
def test_a_few_labels_find_their_frames(rendered, folder, key):
    unpack(folder, "d{}.png", first=100)
    rewrite(folder / SETTINGS, lambda text: "sparse_labels = true\n" + text)
    rewrite(
        folder / LABELS,
        by_row(lambda rows: [rows[0], key.format(107) + rows[8][1:], key.format(102) + rows[3][1:]]),
    )
    joints = data.open(folder).recordings[0].joints
    assert np.flatnonzero(np.isfinite(joints).any((1, 2))).tolist() == [2, 7]
    assert np.array_equal(joints[[2, 7]], rendered.recordings[0].joints[[2, 7]])


def test_the_smallest_settings(rendered, folder):
    (folder / SETTINGS).write_text("[camera]\nwidth = 256\nheight = 212\nfx = 182.5\n")
    opened = data.open(folder)
    assert opened.skeleton == THESIS
    assert [(take.name, take.subject, take.action) for take in opened][1] == ("s1/wave", "s1", "wave")
    assert np.array_equal(opened.recordings[1].depth(), rendered.recordings[1].depth())


def test_settings_name_subjects_and_units(rendered, folder, tmp_path):
    text = (folder / SETTINGS).read_text().replace('joint_unit = "m"', 'joint_unit = 0.5\nfolder = "data"')
    (tmp_path / "mine.toml").write_text(text + '[subjects]\nanna = ["*/squat", "s1/wave"]\nben = "s2/wave"\n')
    opened = data.open(tmp_path / "mine.toml")
    assert [len(part) for part in opened.split(["ben"])] == [3, 1]
    np.testing.assert_allclose(2 * opened.recordings[0].joints, rendered.recordings[0].joints)


def test_part_of_a_data_set_opens_with_the_settings_above_it(rendered):
    part = data.open(rendered.root / "s1")
    assert ([take.name for take in part], part.test_subjects) == (["s1/squat", "s1/wave"], ())
    assert data.as_camera(rendered.root / "s1") == rendered.camera
    for path in ("s2/wave", "s2/wave/depth.npy"):
        footage = data.open_footage(rendered.root / path)
        assert (len(footage.frames), footage.camera, footage.fps) == (12, rendered.camera, 30)


def test_subjects_are_found_by_number(rendered):
    assert [part.subjects for part in rendered.split([2])] == [["s1"], ["s2"]]
    with pytest.raises(data.DataError, match="no subject 3; there are s1, s2"):
        rendered.split([3])


def test_a_long_recording_streams_from_disk(folder):
    np.save(folder / DEPTH, np.tile(np.load(folder / DEPTH), (100, 1, 1)))
    rewrite(folder / SETTINGS, lambda text: "sparse_labels = true\n" + text)
    opened = data.open(folder)
    tracemalloc.start()
    cropped = data.CroppedSet(opened, data.Crop())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cropped.lengths[0] == 1200
    assert peak < (folder / DEPTH).stat().st_size / 2


BROKEN_TEXT = [
    (LABELS, lambda text: text[:-40], "line 13: .* truncated"),
    (LABELS, by_row(lambda rows: rows[:-2]), "labels for 10 frames, but .*depth.npy has 12"),
    (LABELS, lambda text: text.replace("left_knee", "paw"), "wrong skeleton: no column left_knee_x"),
    (LABELS, lambda text: text.replace("neck_x", "head_x"), "head_x occurs twice"),
    (LABELS, lambda text: text.replace("\n3,", "\n2,"), "two rows label frame 2"),
    (LABELS, lambda text: text.replace("\n3,", "\n30,"), "no frame '30'"),
    (LABELS, lambda text: text.replace("\n3,", "\n3,?"), "line 5: head_x is .* not a plain number"),
    (LABELS, lambda text: text.replace(".", ","), "decimal commas"),
    (LABELS, lambda text: text.replace(",", ";").replace(".", ",", 5), "one decimal mark"),
    (LABELS, lambda text: text.replace(".", ""), "m in front of the camera: check joint_unit"),
    (LABELS, lambda text: text.replace("_x", "_x (mm)"), "the header says mm"),
    (LABELS, lambda text: "", "no header"),
    (SETTINGS, lambda text: text[:120], "truncated, or not valid TOML"),
    (SETTINGS, lambda text: text.replace("version = 1", "version = 2"), "version 2"),
    (SETTINGS, lambda text: text.replace("joint_unit", "joint_units"), "did you mean joint_unit"),
    (SETTINGS, lambda text: text.replace("fps = 30.0", 'fps = "fast"'), "fps cannot be"),
    (SETTINGS, lambda text: text.replace("fx =", "focal ="), "no setting 'focal'"),
    (SETTINGS, lambda text: text.partition("[camera]")[0], r"needs a \[camera\]"),
    (SETTINGS, lambda text: text + '[subjects]\nanna = ["s1"]', "must list s2/squat once"),
]


@pytest.mark.parametrize(("name", "change", "cause"), BROKEN_TEXT, ids=[case[2] for case in BROKEN_TEXT])
def test_broken_text_gives_one_line(folder, refusal, name, change, cause):
    rewrite(folder / name, change)
    assert re.search(f"{re.escape(str(folder / name))}.*{cause}", refusal("inspect", folder))


BROKEN_FRAMES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:1000]),
    "colour picture": lambda path: Image.new("RGB", (256, 212)).save(path),
    r"\(5, 5\), but 0.png is": lambda path: Image.fromarray(np.ones((5, 5), np.uint16)).save(path),
}


@pytest.mark.parametrize(("cause", "change"), BROKEN_FRAMES.items(), ids=BROKEN_FRAMES)
def test_a_broken_frame_gives_one_line(folder, refusal, cause, change):
    unpack(folder, "depth/{}.png")
    change(folder / "s1/squat/depth/7.png")
    assert re.search(f"7.png: .*{cause}", refusal("inspect", folder))


def test_broken_arrays_give_one_line(folder, refusal):
    whole = np.load(path := folder / DEPTH)
    path.write_bytes(path.read_bytes()[:-100])
    assert f"{path}: truncated" in refusal("inspect", folder)
    np.save(path, whole[:, :100])
    assert f"{path}: the depth is of shape (12, 100, 256)" in refusal("inspect", folder)
    np.save(path, np.array([{"pickled": "code"}]))
    assert f"{path}: truncated, or not a NumPy array of numbers" in refusal("inspect", folder)


def test_missing_pieces_give_one_line(folder, refusal, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    assert f"{empty}: the folder is empty" in refusal("inspect", empty)
    assert "absent: no such folder" in refusal("inspect", tmp_path / "absent")
    shutil.copy(folder / SETTINGS, empty)
    assert f"{empty}: no recordings" in refusal("inspect", empty)
    shutil.copy(folder / SETTINGS, folder / "s2")
    assert "open one at a time" in refusal("inspect", folder)
    (folder / LABELS).unlink()
    assert "squat: has depth frames but no joints.csv" in refusal("inspect", folder)
    (folder / SETTINGS).unlink()
    assert f"{folder}: no dataset.toml" in refusal("inspect", folder)


def test_inspect_draws_and_reports(rendered, tmp_path, capsys, refusal):
    out = tmp_path / "sheet.png"
    for _ in range(2):
        assert main(["inspect", rendered.root, "--out", out, "--samples", "3"]) == 0
    report = capsys.readouterr().out
    assert "48 in 4 recordings" in report
    assert "100.0% on the person" in report
    assert "warning" not in report
    with Image.open(out) as sheet:
        assert {(60, 200, 255), (255, 130, 40)} <= {colour for _, colour in sheet.getcolors(1 << 16)}
    Image.new("L", (2, 2)).save(out)
    assert "not a picture from this command" in refusal("inspect", rendered.root, "--out", out)


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("right down", "right up", 'axes = "right down forward"'),
        ("cx = 127.5", "cx = 60", "joints miss the person"),
    ],
)
def test_inspect_notices_a_wrong_camera(folder, tmp_path, capsys, old, new, advice):
    rewrite(folder / SETTINGS, lambda text: text.replace(old, new))
    assert main(["inspect", folder, "--out", tmp_path / "sheet.png", "--samples", "1"]) == 0
    assert advice in capsys.readouterr().out
