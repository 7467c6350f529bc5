import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fastpose.data import Skeleton
from fastpose.data.images.augment import Augmentation
from fastpose.data.images.crop import View
from fastpose.data.images.readers import LSP
from fastpose.evaluation.images.pck import HEADLINE, curve, relative_errors
from fastpose.functional import decode_heatmaps
from fastpose.models.detector import normalise_contrast, published_detector
from fastpose.models.tompson import ImageArchitecture, PoseNetwork
from fastpose.training.images.moved_maps import flipped_and_scaled, moved, straightening
from fastpose.training.muon import Muon, orthogonalised


def network(**options):
    return PoseNetwork(ImageArchitecture("tompson", 14, **{"shape": (48, 64), **options}), LSP.mirror).eval()


def test_contrast_normalisation_matches_its_definition():
    images, line = torch.rand(2, 3, 17, 22), torch.exp(-(torch.arange(-4, 5.0) ** 2) / 8)

    def blur(maps):
        window = torch.outer(line, line)[None, None]
        return F.conv2d(maps, window, padding=4) / F.conv2d(torch.ones_like(maps), window, padding=4)

    centred = images - blur(images.mean(1, keepdim=True))
    deviation = blur(centred.square().mean(1, keepdim=True)).sqrt()
    expected = centred / deviation.maximum(deviation.mean((2, 3), keepdim=True))
    torch.testing.assert_close(normalise_contrast(images), expected)
    torch.testing.assert_close(normalise_contrast(0.5 * images + 0.2), expected)
    assert normalise_contrast(torch.full((1, 3, 8, 8), 0.3)).abs().max() < 1e-4


def test_the_paper_s_sizes():
    bank = (75 + 1) * 128 + 2 * (25 * 128 + 1) * 128 + (81 * 128 + 1) * 512
    detector = published_detector(14)
    with torch.device("meta"):
        assert network(size="paper", shape=(240, 360)).spatial.kernel_size == (119, 128)
    assert sum(weight.numel() for weight in detector.parameters()) == 2 * bank + 513 * 512 + 513 * 14
    assert detector(torch.rand(1, 3, 16, 24)).shape == (1, 14, 4, 6)


def test_a_mirrored_crop_gives_mirrored_maps():
    model, crops = network(), torch.rand(2, 3, 48, 64)
    torch.testing.assert_close(model.detect(crops.flip(3)), model.detect(crops).flip(3)[:, LSP.mirror])


def test_stored_maps_and_their_labels_change_together():
    model, points = network(), 16 + 16 * torch.rand(2, 15, 2)
    changes = [*LSP.mirror, 14], torch.tensor([True, False]), torch.tensor([1.0, 1.15])
    heat, changed = flipped_and_scaled(model.targets(points[:, :14]), points, *changes)
    torch.testing.assert_close(decode_heatmaps(heat, stride=4)[0], changed[:, :14], atol=0.4, rtol=0)
    torch.testing.assert_close(changed[0, 0], torch.stack([63 - points[0, 5, 0], points[0, 5, 1]]))


def test_straightening_leaves_a_person_nearly_upright_in_maps_and_labels():
    rng, upright = np.random.default_rng(0), View.of(None, (64, 48), (48, 64))
    views = [Augmentation(0.5, 0.1, 180, 0, 0).view(upright, rng)[0] for _ in range(50)]
    points = torch.tensor(np.array([view.to_crop(np.array([[30, 18], [30, 30]])) for view in views])).float()
    heat, points = moved(
        network().targets(points), points, straightening(torch.tensor([view.turn for view in views]))
    )
    assert torch.atan2(*(points[:, 1] - points[:, 0]).T).rad2deg().abs().max() == pytest.approx(10, abs=1e-3)
    pixels = 1.5 + 4 * torch.stack(torch.meshgrid(torch.arange(16), torch.arange(12), indexing="xy"), -1)
    centres = (heat[..., None] * pixels).sum((2, 3)) / heat.sum((2, 3))[..., None]
    torch.testing.assert_close(centres, points, atol=0.4, rtol=0)


def test_scores_tell_one_peak_from_two_and_from_none():
    model, points = network(), torch.tensor([[[10.0, 10.0], [50.0, 38.0]]])
    one, other = model.targets(points)[0]
    scores = model.peaks((torch.stack([one, one + other, 0 * one])[None] + 1e-9).log())[1][0]
    assert scores[0] > 0.9 and 0.45 < scores[1] < 0.5 and scores[2] < 0.1


def test_the_torso_chooses_between_two_people():
    model = network(torso=True)
    pose = 10 * torch.rand(1, 15, 2)
    model.init_priors(pose)
    people = [pose + torch.tensor([left, 20.0]) for left in (6.0, 46.0)]
    heat = sum(model.targets(person[:, :14]) for person in people) / (4 * np.pi)
    for person in people:
        found = model.peaks(model.refine(heat, person[:, 14]))[0]
        torch.testing.assert_close(found, person[:, :14], atol=1, rtol=0)
    torch.testing.assert_close(model.refine(heat, torch.full((1, 2), torch.nan)), model.refine(heat))


def test_pck_counts_labelled_joints_against_the_torso():
    labels = np.zeros((3, 14, 2))
    labels[0, 3] = labels[1, 2] = 30, 40
    labels[1:, 3] = np.nan  # the second falls back on the other diagonal; the third has no size
    joints = np.nan_to_num(labels) + np.array([0, 9.9])
    joints[0, 0, 1], joints[1, 0] = 10.1, np.nan
    assert curve(relative_errors(joints, labels, LSP))[HEADLINE] == pytest.approx(100 * 25 / 27)
    fish = np.array([[[0.0, 0], [18, 24]]])
    assert relative_errors(fish + np.array([1, 0]), fish, Skeleton(("nose", "tail"))) == pytest.approx(0.1)


def test_muon_agrees_with_torch_s():
    assert torch.linalg.svdvals(orthogonalised(torch.randn(40, 12))).sub(1).abs().max() < 0.35
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for shape in ((8, 4, 3, 3), (8, 36)))
    optimizers = (
        Muon([{"params": [ours], "orthogonal": True, "lr": 0.1, "weight_decay": 0.1}], torch.bfloat16),
        torch.optim.Muon([theirs], 0.1, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(3, 8, 36):
        ours.grad, theirs.grad = gradient.view_as(ours).clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.flatten(1), theirs, atol=3e-3, rtol=0)
