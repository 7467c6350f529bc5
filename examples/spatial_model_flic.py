"""Fit the spatial model to FLIC's labels at the paper's size, and watch it reject planted false peaks.

    python examples/spatial_model_flic.py path/to/flic/examples.mat --picture flic.png

FLIC is by Sapp and Taskar (MODEC, CVPR 2013). No images are needed: the "detector" here draws each labelled
joint, and for some joints adds a higher peak where that joint is in another frame.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from scipy.io import loadmat

from fastpose.functional import decode_heatmaps, heatmap_loss, heatmap_targets, spatial_softmax
from fastpose.nn import SpatialModel

# FLIC's column for each joint, and its colour in the picture.
JOINTS = {
    "nose": (16, (255, 255, 255)),
    "left shoulder": (0, (255, 230, 0)),
    "left elbow": (1, (255, 140, 0)),
    "left wrist": (2, (255, 30, 30)),
    "right shoulder": (3, (0, 255, 120)),
    "right elbow": (4, (0, 220, 255)),
    "right wrist": (5, (70, 100, 255)),
    "left hip": (6, (255, 130, 200)),
    "right hip": (9, (170, 90, 255)),
}
SIZE, STRIDE = (60, 90), 8  # of maps for 480 x 720 frames
FOOLED_SHARE = 0.3


def read_poses(path):
    """The training and the test poses, (N, joints, 2) in pixels."""
    examples = loadmat(path, simplify_cells=True)["examples"]
    columns = [column for column, _ in JOINTS.values()]
    poses = torch.stack([torch.as_tensor(example["coords"][:, columns].T) for example in examples]).float()
    training = torch.tensor([bool(example["istrain"]) for example in examples])
    return poses[training], poses[~training]


def detect(poses, others):
    """Heat maps that sum to 1, and which of them have a false peak."""
    fooled = torch.rand(poses.shape[:2]) < FOOLED_SHARE
    decoys = others[torch.randint(len(others), (len(poses),))]
    maps = heatmap_targets(poses, SIZE, stride=STRIDE) + 1e-4
    maps += 1.5 * heatmap_targets(decoys, SIZE, stride=STRIDE, visible=fooled)
    return maps / maps.sum((2, 3), keepdim=True), fooled


def is_correct(xy, poses):
    """PCK at 0.2 of the distance from left hip to right shoulder."""
    names = list(JOINTS)
    torso = (poses[:, names.index("left hip")] - poses[:, names.index("right shoulder")]).norm(dim=-1)
    return (xy - poses).norm(dim=-1) <= 0.2 * torso[:, None]


def save_picture(path, before, after):
    """One column a person: the detector's maps above, the spatial model's below."""
    maps = torch.stack([before, after])
    colours = torch.tensor([colour for _, colour in JOINTS.values()]).float()
    tiles = torch.einsum("rnjyx,jc->rnyxc", maps / maps.amax((3, 4), keepdim=True), colours)
    tiles[:, :, -1] = tiles[:, :, :, -1] = 90
    pixels = tiles.transpose(1, 2).flatten(2, 3).flatten(0, 1).clamp(0, 255).byte()
    Image.fromarray(pixels.repeat_interleave(3, 0).repeat_interleave(3, 1).numpy()).save(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("labels", type=Path, help="FLIC's examples.mat")
    parser.add_argument("--steps", type=int, default=200, help="of training after the histograms")
    parser.add_argument("--picture", type=Path, help="where to save maps before and after")
    options = parser.parse_args(arguments)
    if not options.labels.is_file():
        parser.error(f"{options.labels} is not a file")

    torch.manual_seed(0)
    training, test = read_poses(options.labels)
    maps, fooled = detect(test, test)
    scores = {}

    def report(name, heatmaps, log):
        correct = is_correct(decode_heatmaps(heatmaps, stride=STRIDE, log=log)[0], test).float() * 100
        scores[name] = correct[fooled].mean().item(), correct[~fooled].mean().item()
        print(f"{name:18}{scores[name][0]:12.1f}{scores[name][1]:12.1f}")

    print(f"{len(training)} training poses. PCK@0.2 on {len(test)} test poses, for joints with")
    print(f"{'':18}{'false peak':>12}{'none':>12}")
    report("detector alone", maps, log=False)

    model = SpatialModel(len(JOINTS), 128).init_from_keypoints(training / STRIDE)
    with torch.no_grad():
        report("histogram priors", model(maps), log=True)

    optimiser = torch.optim.Adam(model.parameters(), lr=0.05, fused=True)
    for _ in range(options.steps):
        poses = training[torch.randint(len(training), (16,))]
        loss = heatmap_loss(model(detect(poses, training)[0]), heatmap_targets(poses, SIZE, stride=STRIDE))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    with torch.no_grad():
        log_energies = model(maps)
    report("trained", log_energies, log=True)
    if options.picture:
        save_picture(options.picture, maps[:800:200], spatial_softmax(log_energies[:800:200]))
    return scores


if __name__ == "__main__":
    main()
