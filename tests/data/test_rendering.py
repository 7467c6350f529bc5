"""The renderer: its geometry, its cloth, motion from BVH, and the command."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from fastpose import data
from fastpose.cli import main
from fastpose.data.inspection import survey
from fastpose.data.rendering import CAMERA, IN_BED, STANDING, Scene, Sensor, render
from fastpose.data.rendering.actions import perform
from fastpose.data.rendering.body import HEAD_CONES, Body
from fastpose.data.rendering.capture import read_bvh
from fastpose.data.rendering.filming import Blanket, Studio
from fastpose.data.rendering.motion import JOINT, PARENT
from fastpose.data.skeleton import THESIS

PERFECT = Sensor(0, 0)


def staged(scene, action, frames, seed=0):
    rng = np.random.default_rng(seed)
    body = Body.random(rng)
    return body, scene.place(body, perform(action, frames, 30, rng, scene.bed), 30, rng), rng


def distance_to(cones, points):
    """Signed, by brute force over the spheres that each cone sweeps."""
    share = np.linspace(0, 1, 60)[:, None, None]
    spheres = (cones[:, 0] * (1 - share) + cones[:, 1] * share).reshape(-1, 4)
    return (np.linalg.norm(points[:, None] - spheres[:, :3], axis=-1) - spheres[:, 3]).min(1)


def test_pixels_lie_on_the_skin_and_labels_beneath_it(isa):
    scene, camera = (
        Scene(elevation=25),
        data.Camera(150, 110, 90, 100, 70, 60, "forward left up", mirrored=True),
    )
    body, joints, rng = staged(scene, STANDING["dance"], 1)
    studio = Studio(scene, camera, PERFECT, 30)
    (frame,), (cones,) = studio.film(body, joints, rng), body.cones(joints)
    cones[..., :3] = studio.labels(cones[..., :3])
    rows, columns = np.nonzero(frame)
    surface = camera.lift(np.column_stack([columns, rows]), frame[rows, columns] / 1000)
    assert np.abs(distance_to(cones, surface)).max() < 0.001
    pixels = np.rint(camera.project(studio.labels(joints[0]))).astype(int)
    seen = frame[pixels[:, 1], pixels[:, 0]] / 1000
    assert ((seen > 0) & (seen < studio.labels(joints[0])[:, 0])).all()


def test_the_bed_is_two_metres_away_at_seventy_degrees():
    camera = data.Camera(101, 101, 80, 80, 50, 50)
    mattress = Scene(bed=True).backdrop(camera)
    assert mattress[50, 50] == pytest.approx(2)
    ends = camera.lift(np.array([[50, 40], [50, 60]]), mattress[[40, 60], 50])
    _, along, away = ends[1] - ends[0]
    assert np.degrees(np.arctan2(along, -away)) == pytest.approx(70, abs=0.01)


@pytest.mark.parametrize(
    ("bed", "action"), [(False, each) for each in STANDING] + [(True, each) for each in IN_BED]
)
def test_built_in_motion_is_smooth_rigid_and_above_ground(bed, action):
    body, joints, _ = staged(Scene(bed), (IN_BED if bed else STANDING)[action], 200)
    for joint, parent in PARENT.items():
        lengths = np.linalg.norm(joints[:, JOINT[joint]] - joints[:, JOINT[parent]], axis=-1)
        np.testing.assert_allclose(lengths, body.length(joint), atol=1e-6)
    assert np.ptp(joints - joints[:, :1], axis=0).max() > 0.15
    assert np.linalg.norm(np.diff(joints, axis=0), axis=-1).max() < 0.25
    assert np.abs(body.lowest(joints, list(JOINT))).max() < 0.02


def test_people_face_the_camera_with_their_left_on_its_right(rendered):
    joints, names = np.concatenate([take.joints for take in rendered]), rendered.skeleton.names
    assert (joints[:, names.index("left_hip"), 0] > joints[:, names.index("right_hip"), 0]).all()
    assert (joints[:, names.index("head"), 1] < joints[:, names.index("left_ankle"), 1]).all()


def test_the_sensor_is_noisy_by_the_square_of_distance_and_leaves_holes(isa):
    rng = np.random.default_rng(0)
    for metres in (2, 4):
        frame = Sensor(1, 0).sense(np.full((212, 256), metres), CAMERA, rng)
        assert frame.mean() == pytest.approx(1000 * metres, abs=0.3)
        assert frame.std() == pytest.approx(1.2 * metres**2, rel=0.03)
    step = np.where(np.arange(256) < 100, 2.0, 3.0) * np.ones((212, 1))
    lost = np.array([Sensor(0, 1).sense(step, CAMERA, rng) == 0 for _ in range(10)])
    assert lost[..., 99].mean() == pytest.approx(0.25, abs=0.03)
    assert 0 < lost[..., 100:].mean() < 0.005


def test_the_blanket_drapes_and_stays_on_a_restless_sleeper(isa):
    body, joints, rng = staged(Scene(bed=True), IN_BED["roll_over"], 300)
    cones = body.cones(joints)[:, HEAD_CONES:]
    blanket, covered = (
        Blanket(cones[0], -0.5, rng),
        [JOINT[name] for name in ("pelvis", "left_knee", "right_ankle")],
    )
    for at in range(300):
        blanket.follow(cones[at], 1 / 30)
        if at % 60 == 59:
            points = blanket.points.reshape(-1, 3)
            assert (
                -0.01 < distance_to(cones[at], points[::3]).min() < 0.03
            )  # it touches the body, and does not enter
            assert points[:, 1].min() < 0.02
            assert np.median(np.linalg.norm(np.diff(blanket.points, axis=1), axis=-1)) == pytest.approx(
                0.035, rel=0.1
            )
            for joint in joints[at, covered]:
                above = points[points[:, 1] > joint[1]]
                assert np.linalg.norm((above - joint)[:, ::2], axis=1).min() < 0.06


def test_the_blanket_hides_the_same_motion_and_moves_with_it(tmp_path):
    options = {"sensor": PERFECT, "subjects": 1, "frames": 40}
    (bare,), (covered,) = (
        render("toss", tmp_path / str(on), scene=Scene(True, on), **options) for on in (False, True)
    )
    assert np.array_equal(bare.joints, covered.joints)
    below, above = (take.depth()[:, 110:180, 100:156].astype(float) for take in (bare, covered))
    assert (above < below - 3).mean() > 0.98
    assert np.corrcoef((below[-1] - below[0]).ravel(), (above[-1] - above[0]).ravel())[0, 1] > 0.3


def test_a_seed_fixes_everything_and_subjects_share_nothing(rendered, tmp_path):
    again = render(["squat", "wave"], tmp_path, subjects=2, frames=48, png=True)
    for take, repeat in zip(rendered, again, strict=True):
        assert np.array_equal(take.joints, repeat.joints)
        assert np.array_equal(take.depth(), repeat.depth())
    first, second = (np.diff(take.joints[:, 2:5], axis=1) for take in rendered if take.action == "wave")
    lengths = [np.linalg.norm(bones, axis=-1, keepdims=True) for bones in (first, second)]
    assert np.abs(lengths[0] - lengths[1]).min() > 1e-4
    assert np.abs(first / lengths[0] - second / lengths[1]).max() > 0.1


def figure(unit=1.0, order="ZXY", placed=False, z_up=False, t_pose=False):
    """BVH of someone who steps forwards and lowers the left arm from level to 60 degrees down in one second."""
    upright = Rotation.from_euler("x", 90 * z_up, degrees=True)
    channels = []

    def joint(name, offset, *children, root=False):
        offset = unit * upright.apply(offset)
        names = [f"{axis}position" for axis in "XYZ" * (root or placed)] + [
            f"{axis}rotation" for axis in order
        ]
        channels.append((name, offset if root or placed else None))
        tip = f"End Site\n{{\nOFFSET {' '.join(map(str, offset / 8))}\n}}\n"
        head = f"{'ROOT' if root else 'JOINT'} rig:{name}\n{{\nOFFSET {' '.join(map(str, offset))}\n"
        body = "".join(joint(*child) for child in children) or tip
        return f"{head}CHANNELS {len(names)} {' '.join(names)}\n{body}}}\n"

    def limbs(side, x):
        arm = (
            f"{side}Arm",
            (0.1 * x, 0, 0),
            (f"{side}ForeArm", (0.3 * x, 0, 0), (f"{side}Hand", (0.25 * x, 0, 0))),
        )
        leg = (f"{side}UpLeg", (0.1 * x, 0, 0), (f"{side}Leg", (0, -0.45, 0), (f"{side}Foot", (0, -0.45, 0))))
        return (f"{side}Shoulder", (0.08 * x, 0.25, 0), arm), leg

    arms, legs = zip(limbs("Left", 1), limbs("Right", -1), strict=True)
    text = joint("Hips", (0, 1, 0), ("Spine", (0, 0.25, 0), ("Head", (0, 0.4, 0)), *arms), *legs, root=True)
    rows = []
    for time in [-3] * t_pose + list(np.linspace(0, 1, 61)):
        turn = upright * Rotation.from_euler("z", -60 * time, degrees=True) * upright.inv()
        step, row = unit * upright.apply((0, 0, 0.45 * time)), []
        for name, offset in channels:
            row += [] if offset is None else list(offset + step * (name == "Hips"))
            row += list(turn.as_euler(order, degrees=True)) if name == "LeftArm" else [0, 0, 0]
        rows.append(" ".join(f"{value:.6f}" for value in row))
    return f"HIERARCHY\n{text}MOTION\nFrames: {len(rows)}\nFrame Time: 0.0166667\n" + "\n".join(rows)


@pytest.mark.parametrize(
    "style", [{}, {"unit": 39.4, "order": "XYZ"}, {"placed": True}, {"z_up": True}, {"t_pose": True}]
)
def test_bvh_in_any_style_gives_the_same_motion(tmp_path, style):
    (path := tmp_path / "arm.bvh").write_bytes(figure(**style).replace("\n", "\r\n").encode())
    motion, angles = read_bvh(path, 30), np.radians(np.linspace(0, 60, 31))
    expected = np.column_stack([np.cos(angles), -np.sin(angles), 0 * angles])
    np.testing.assert_allclose(motion.directions[:, JOINT["left_wrist"]], expected, atol=1e-4)
    np.testing.assert_allclose(motion.directions[:, JOINT["right_knee"]], [[0, -1, 0]] * 31, atol=1e-4)
    np.testing.assert_allclose(motion.travel[-1] - motion.travel[0], (0, 0, 0.5), atol=1e-4)


@pytest.mark.parametrize("scene", [Scene(), Scene(bed=True)])
def test_real_bvh_stays_in_view(real_data, tmp_path, scene):
    names = ["cmu/09_05.bvh", "cmu/02_04.bvh", "accad/Male1_A9_LieDown.bvh"]
    rendered = render([real_data / "bvh" / name for name in names], tmp_path, scene=scene, fps=10)
    assert [take.subject for take in rendered] == ["s1", "s2", "s3"]
    assert survey(rendered).agreement > 0.98
    for take in rendered:
        assert np.linalg.norm(np.diff(take.joints, axis=0), axis=-1).max() < 0.7


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:300], "truncated"),
        (lambda text: text.partition("Frame Time")[0], "truncated"),
        (lambda text: text[:-30], "truncated"),
        (lambda text: text.rpartition("\n")[0], "truncated or altered: it declares 61 frames"),
        (lambda text: text.replace("LeftForeArm", "Wing"), "wrong skeleton: no left joint called elbow"),
        (lambda text: "", "truncated, or not a BVH file"),
    ],
)
def test_broken_bvh_gives_one_line_and_writes_nothing(tmp_path, refusal, change, cause):
    (path := tmp_path / "arm.bvh").write_text(change(figure()))
    assert f"{path}: {cause}" in refusal("render", path, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_renders_for_a_users_camera(tmp_path):
    (tmp_path / "camera.json").write_text('{"width": 90, "height": 120, "fx": 110, "axes": "right up back"}')
    (tmp_path / "arm.bvh").write_text(figure())
    words = [
        "render",
        tmp_path / "arm.bvh",
        "--camera",
        tmp_path / "camera.json",
        "--subjects",
        "2",
        "--every-body",
    ]
    assert main([*words, "--room", "--skeleton", "kinect", "--out", tmp_path / "out"]) == 0
    rendered = data.open(tmp_path / "out")
    assert rendered.recordings[1].depth().shape == (31, 120, 90)
    assert rendered.recordings[1].joints.shape == (31, 20, 3)
    assert (rendered.recordings[1].joints[..., 2] < 0).all()
    assert survey(rendered.with_skeleton(THESIS)).agreement > 0.95  # toes go with the floor


def test_the_command_refuses_what_would_lose_or_leak(rendered, tmp_path, refusal):
    (tmp_path / "arm.bvh").write_text(figure())
    out = "--out", tmp_path / "out"
    assert "already exists" in refusal("render", "builtin", "--out", rendered.root)
    assert "would share 1 clips" in refusal("render", tmp_path / "arm.bvh", "--subjects", "2", *out)
    assert "built-in motion is builtin, or any of" in refusal("render", "somersault", *out)
    assert "frames must be from" in refusal("render", "builtin", "--frames", str(10**12), *out)
    assert "needs the bed" in refusal("render", "builtin", "--scene", "standing", "--blanket", *out)


def test_an_interrupted_render_leaves_the_folder_empty(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        render("builtin", tmp_path, frames=96, progress=interrupt)
    assert not any(tmp_path.iterdir())
