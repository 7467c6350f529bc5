"""The public data sets. Only UTD-MHAD has real files here; the others are written to their descriptions."""

import re

import h5py
import numpy as np
import pytest
from cdflib.cdfwrite import CDF
from scipy.io import savemat
from scipy.spatial.transform import Rotation

from fastpose import data
from fastpose.data.inspection import survey
from fastpose.data.readers import human36m, itop
from fastpose.data.rendering import STANDING, Scene, Sensor, render
from fastpose.data.rendering.actions import perform
from fastpose.data.rendering.body import Body
from fastpose.data.rendering.filming import Studio
from fastpose.data.skeleton import HUMAN36M, ITOP, KINECT, THESIS


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array


def test_real_utd_mhad(real_data):
    opened = data.open(real_data / "utd-mhad")
    assert (len(opened), opened.subjects, opened.skeleton) == (162, list("123456"), THESIS)
    found = survey(opened.where(lambda take: take.action == "wave"))
    assert found.agreement > 0.98
    assert not found.warnings


@pytest.fixture
def utd(tmp_path):
    for name in ("Depth", "Skeleton"):
        (tmp_path / name).mkdir()
    depth = np.random.default_rng(0).integers(2000, 3000, (240, 320, 5), np.uint16)
    joints = np.random.default_rng(0).uniform(1, 2, (20, 3, 5))
    savemat(tmp_path / "Depth/a3_s7_t2_depth.mat", {"d_depth": depth}, do_compression=True)
    savemat(tmp_path / "Skeleton/a3_s7_t2_skeleton.mat", {"d_skel": joints})
    return depth.transpose(2, 0, 1), joints.transpose(2, 0, 1).astype(np.float32)


def test_utd_mhad_labels_run_two_frames_ahead(tmp_path, utd):
    depth, joints = utd
    (take,) = data.open(tmp_path)
    assert (take.subject, take.action) == ("7", "wave")
    assert np.array_equal(take.depth(), depth)
    assert np.isnan(take.joints[:2]).all()
    assert np.array_equal(take.joints[2:], joints[:3, [0, 1, 4, 5, 6, 8, 9, 10, 12, 13, 14, 16, 17, 18]])
    assert np.array_equal(data.open(tmp_path, skeleton=KINECT).recordings[0].joints[2:], joints[:3])
    footage = data.open_footage(take.frames.path)
    assert footage.camera == data.as_camera(tmp_path) == data.KINECT_CAMERA
    assert np.array_equal(footage.frames.read(1, 4), depth[1:4])
    with pytest.raises(data.DataError, match="wrong skeleton: it has no torso"):
        data.open(tmp_path, skeleton=ITOP)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("depth", truncate, "truncated"),
        ("skeleton", truncate, "truncated"),
        ("skeleton", lambda path: path.unlink(), "no such file"),
        ("depth", lambda path: path.unlink(), "no such file"),
        (
            "skeleton",
            lambda path: savemat(path, {"d_skel": np.ones((20, 3, 4))}),
            "labels for 4 frames, but .* has 5",
        ),
        ("skeleton", lambda path: savemat(path, {"d_skel": np.ones((25, 3, 5))}), "wrong skeleton"),
        ("depth", lambda path: savemat(path, {"other": 1}), "has no variable d_depth"),
    ],
)
def test_broken_utd_mhad_gives_one_line(tmp_path, utd, refusal, name, change, cause):
    change(tmp_path / name.title() / f"a3_s7_t2_{name}.mat")
    assert re.search(f"a3_s7_t2_{name}.mat: {cause}", refusal("inspect", tmp_path))


@pytest.fixture
def itop_files(tmp_path):
    options = {
        "camera": itop.CAMERA,
        "scene": Scene(room=True),
        "skeleton": KINECT,
        "subjects": 1,
        "frames": 8,
    }
    (take,) = render("wave", tmp_path / "source", **options)
    depth = (take.frames.read(0, 8) / 1000).astype(np.float16)
    joints = take.joints[:, KINECT.indices([name.replace("torso", "spine") for name in ITOP.names])]
    (root := tmp_path / "itop").mkdir()
    ids = {"train": [b"04_00000", b"04_00001", b"04_00002", b"04_00007", b"05_00008", b"05_00009"]}
    ids["test"] = [b"00_00000", b"00_00001"]
    valid = np.arange(8) != 1
    for part, rows in (("train", slice(6)), ("test", slice(6, 8))):
        write_hdf5(root / f"ITOP_side_{part}_depth_map.h5", {"data": depth[rows], "id": np.array(ids[part])})
        coordinates = np.where(valid[:, None, None], joints, 99)[rows]
        labels = {"id": np.array(ids[part]), "is_valid": valid[rows], "real_world_coordinates": coordinates}
        write_hdf5(root / f"ITOP_side_{part}_labels.h5", labels)
    return root, depth, joints


def test_itop(itop_files):
    root, depth, joints = itop_files
    opened = data.open(root)
    assert [(take.subject, len(take)) for take in opened] == [("4", 3), ("4", 1), ("5", 2), ("0", 2)]
    assert opened.test_subjects == ("0",)
    assert np.isnan(opened.recordings[0].joints[1]).all()
    assert np.array_equal(opened.recordings[2].joints, joints[4:6])
    assert np.array_equal(opened.recordings[2].frames.read(0, 2), depth[4:6])
    found = survey(opened)
    assert found.agreement > 0.98
    assert found.area < 1.5
    assert len(data.open_footage(root / "ITOP_side_train_depth_map.h5").frames) == 6


def test_broken_itop_gives_one_line(itop_files, refusal):
    root, _, joints = itop_files
    path = root / "ITOP_side_test_labels.h5"
    for coordinates, cause in ((joints[:3], "labels for 3 frames"), (joints[:2, :14], "wrong skeleton")):
        write_hdf5(path, {"id": [b"0_0"], "is_valid": [1], "real_world_coordinates": coordinates})
        assert f"{path}: {cause}" in refusal("inspect", root)
    truncate(path)
    assert f"{path}: truncated" in refusal("inspect", root)
    (path := root / "ITOP_side_train_depth_map.h5").rename(path.with_suffix(".h5.gz"))
    assert "gunzip" in refusal("inspect", root)


def write_cdf(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with CDF(path, {"Majority": "row_major"}, delete=True) as file:
        for name, array in arrays.items():
            shape = {"Dim_Sizes": list(array.shape), "Num_Elements": 1, "Rec_Vary": True, "Compress": 0}
            file.write_var(
                {"Variable": name, "Data_Type": CDF.CDF_FLOAT, **shape}, var_data=array[None].astype("f4")
            )


@pytest.fixture
def human36m_files(tmp_path):
    """Someone who walks about a room, labelled at twice the frame rate in a world frame of its own."""
    rng, body, scene = np.random.default_rng(0), Body(), Scene(room=True, distance=5, elevation=15)
    studio = Studio(scene, human36m.CAMERA, Sensor(0.3), 25)
    joints = scene.place(body, perform(STANDING["walk"], 40, 25, rng), 25, rng)
    joints += rng.uniform(-1, 1, (40, 1, 3)) * (1.2, 0, 1)
    depth = np.stack(list(studio.film(body, joints, rng)), -1) / 1000
    labels = studio.labels(
        joints[:, KINECT.indices([name.replace("nose", "head") for name in HUMAN36M.names])]
    )
    rotation, shift = Rotation.from_euler("xz", (100, 30), degrees=True).as_matrix(), np.array([0.2, 1, 5])
    poses = np.zeros((80, 32, 3))
    poses[::2, [0, 1, 2, 3, 6, 7, 8, 12, 13, 14, 15, 17, 18, 19, 25, 26, 27]] = (
        1000 * (labels - shift) @ rotation
    )
    for subject in ("S1", "S9"):
        write_cdf(tmp_path / subject / "TOF/Walking 1.cdf", RangeFrames=depth, Index=np.arange(80) // 2 + 1)
        for name in ("Walking 1", "Eating"):
            write_cdf(
                tmp_path / subject / f"MyPoseFeatures/D3_Positions/{name}.cdf", Pose=poses.reshape(80, 96)
            )
    return labels, np.column_stack([rotation, shift])


def test_human36m_with_an_estimated_and_a_given_calibration(tmp_path, human36m_files):
    labels, matrix = human36m_files
    opened = data.open(tmp_path)
    assert [(take.subject, take.action, len(take)) for take in opened] == [
        ("S1", "Walking", 40),
        ("S9", "Walking", 40),
    ]
    assert opened.test_subjects == ("S9",)
    assert np.linalg.norm(opened.recordings[1].joints - labels, axis=-1).mean() < 0.1
    (tmp_path / "dataset.toml").write_text(f"world_to_camera = {matrix.tolist()}")
    opened = data.open(tmp_path)
    np.testing.assert_allclose(opened.recordings[1].joints, labels, atol=1e-5)
    found = survey(opened)
    assert found.agreement > 0.95
    assert found.area < 1


def test_broken_human36m_gives_one_line(tmp_path, human36m_files, refusal):
    path = tmp_path / "S1/MyPoseFeatures/D3_Positions/Walking 1.cdf"
    for poses, cause in (
        ((80, 96), "set world_to_camera"),
        ((60, 96), "1.cdf: 60 poses"),
        ((80, 51), "1.cdf: wrong skeleton"),
    ):
        write_cdf(path, Pose=np.ones(poses))
        assert cause in refusal("inspect", tmp_path)
    truncate(path := tmp_path / "S1/TOF/Walking 1.cdf")
    assert f"{path}: truncated" in refusal("inspect", tmp_path)


@pytest.mark.parametrize("order", ["xyzxyz", "xxyyzz"])
def test_patient_mocap_asks_for_its_conventions(tmp_path, refusal, order):
    camera = data.Camera(60, 120, 100, 100, 29.5, 59.5)
    (take,) = render("toss", tmp_path / "source", scene=Scene(bed=True), camera=camera, subjects=1, frames=5)
    (root := tmp_path / "patients").mkdir()
    depth, labels = take.depth()[:, None].swapaxes(2, 3), 100 * take.joints
    if order == "xxyyzz":
        depth, labels = depth.T, labels.swapaxes(1, 2)
    arrays = {"images/data": depth, "images/labels": labels.reshape(5, 42, 1, 1)}
    arrays |= {"meta/info/actor": [[1.0, 1, 1, 2, 2]], "meta/info/frame": [[1.0, 2, 3, 1, 2]]}
    write_hdf5(root / "imdb.mat", {f"imdb/{name}": array for name, array in arrays.items()})
    assert re.search("imdb.mat: .*label_order.*joint_unit.*skeleton.*depth_unit", refusal("inspect", root))
    answers = f'label_order = "{order}"\njoint_unit = "cm"\nskeleton = "thesis"\n[camera]\nwidth = 60\nheight = 120\n'
    (root / "dataset.toml").write_text(answers + 'fx = 100\naxes = "right down forward"\ndepth_unit = "mm"\n')
    first, second = data.open(root)
    assert (first.subject, len(first), second.subject) == ("1", 3, "2")
    assert np.array_equal(second.depth(), take.depth(3))
    np.testing.assert_allclose(second.joints, take.joints[3:], atol=1e-6)
