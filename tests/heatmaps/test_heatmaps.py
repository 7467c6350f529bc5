"""Targets, loss and decoding."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpose.functional import decode_heatmaps, heatmap_loss, heatmap_targets, spatial_softmax

KINDS = ["softmax", "mse"]


def test_encode_then_decode_plain_and_mirrored():
    maps = heatmap_targets([10.3, 7.8], (6, 8), stride=4)
    assert decode_heatmaps(maps, stride=4)[0].tolist() == pytest.approx([10.3, 7.8], abs=1e-4)
    assert decode_heatmaps(maps.flip(-1), stride=4)[0].tolist() == pytest.approx([31 - 10.3, 7.8], abs=1e-4)
    torch.testing.assert_close(maps.flip(-1), heatmap_targets([31 - 10.3, 7.8], (6, 8), stride=4))


@given(
    size=st.tuples(st.integers(3, 20), st.integers(3, 20)),
    stride=st.sampled_from([1, 2.5, 4]),
    sigma=st.floats(0.7, 3),
    log=st.booleans(),
)
def test_decoding_inverts_targets_up_to_the_border(size, stride, sigma, log):
    xy = torch.rand(2, 5, 2) * torch.tensor(size[::-1]) * stride - 0.5
    maps = heatmap_targets(xy, size, stride=stride, sigma=sigma)
    maps = maps.log() - 50 if log else maps
    decoded, scores = decode_heatmaps(maps, stride=stride, log=log)
    torch.testing.assert_close(decoded, xy, atol=2e-3, rtol=0)
    assert torch.equal(scores, maps.amax((2, 3)))


def test_decoding_maps_that_are_no_gaussians():
    maps = torch.zeros(5, 4, 6)
    maps[1, 2, 3] = 1
    maps[2, 1, 2:4] = 1
    maps[3] = -(torch.arange(6) - 2.25).square() - (torch.arange(4)[:, None] - 1).square()
    maps[4, 1, 1] = math.nan
    expected = torch.tensor([[0, 0], [3, 2], [2.5, 1], [2.25, 1], [math.nan, math.nan]])
    torch.testing.assert_close(decode_heatmaps(maps)[0], expected, equal_nan=True)


def test_decoding_small_empty_and_half_precision_maps():
    assert decode_heatmaps(torch.tensor([[0.0, 1.0]]))[0].tolist() == [1, 0]
    assert decode_heatmaps(torch.zeros(0, 3, 5, 5))[0].shape == (0, 3, 2)
    maps = heatmap_targets([400.3, 7.8], (12, 500)).bfloat16()
    assert decode_heatmaps(maps)[0].tolist() == pytest.approx([400.3, 7.8], abs=0.03)


def test_losses_match_torchs():
    predicted, targets = torch.randn(2, 3, 6, 7), heatmap_targets(5 * torch.rand(2, 3, 2), (6, 7))
    torch.testing.assert_close(
        heatmap_loss(predicted, targets, kind="mse"), (predicted - targets).square().mean()
    )
    wanted = (targets / targets.sum((2, 3), keepdim=True)).view(6, -1)
    divergence = torch.nn.functional.kl_div(
        spatial_softmax(predicted).log().view(6, -1), wanted, reduction="batchmean"
    )
    torch.testing.assert_close(heatmap_loss(predicted, targets), divergence)


def loss_and_gradient(predicted, *arguments, **options):
    loss = heatmap_loss(predicted.requires_grad_(), *arguments, **options)
    return loss, *torch.autograd.grad(loss, predicted)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("junk", [0, math.nan, math.inf])
def test_a_masked_joint_changes_nothing(kind, junk):
    predicted, xy, visible = torch.randn(3, 6, 7), 5 * torch.rand(3, 2), torch.tensor([True, False, True])
    expected = loss_and_gradient(predicted.clone(), heatmap_targets(xy, (6, 7)), visible, kind=kind)
    assert not expected[1][1].any()
    xy[1] = predicted[1] = junk
    spoilt = heatmap_targets(xy, (6, 7))
    spoilt[1] = junk
    for arguments in ([heatmap_targets(xy, (6, 7), visible=visible)], [spoilt, visible]):
        assert all(map(torch.equal, loss_and_gradient(predicted, *arguments, kind=kind), expected))


@pytest.mark.parametrize("kind", KINDS)
def test_joints_outside_or_masked_have_no_target_and_no_loss(kind):
    targets = heatmap_targets(
        [[-0.6, 3], [3, 24], [1e30, 0], [math.nan, 1], [5, 5]], (6, 7), stride=4, visible=[1, 1, 2, 1, 0]
    )
    assert not targets.any()
    loss, gradient = loss_and_gradient(torch.randn(5, 6, 7), targets, kind=kind)
    assert loss == 0
    assert not gradient.any()


def test_half_precision_is_widened():
    logits, targets = torch.randn(2, 60, 90).half(), heatmap_targets([[5, 5], [70, 50]], (60, 90))
    assert torch.equal(heatmap_loss(logits, targets), heatmap_loss(logits.float(), targets))
    assert torch.equal(spatial_softmax(logits), spatial_softmax(logits.float()))


def test_compiles_to_one_graph():
    def run(logits, xy):
        return heatmap_loss(logits, heatmap_targets(xy, logits.shape[-2:])), decode_heatmaps(
            spatial_softmax(logits)
        )

    arguments = torch.randn(2, 3, 6, 7), 5 * torch.rand(2, 3, 2)
    torch.testing.assert_close(
        torch.compile(run, fullgraph=True, backend="eager")(*arguments), run(*arguments)
    )


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("xy", lambda maps: heatmap_targets(torch.zeros(2, 3), (5, 5))),
        ("size", lambda maps: heatmap_targets([0, 0], 5)),
        ("sigma", lambda maps: heatmap_targets([0, 0], (5, 5), sigma=0)),
        ("visible", lambda maps: heatmap_loss(maps, maps, [1, 1, 1])),
        ("targets", lambda maps: heatmap_loss(maps, maps[0])),
        ("kind", lambda maps: heatmap_loss(maps, maps, kind="l1")),
        ("heatmaps", lambda maps: decode_heatmaps(maps.long())),
        ("heatmaps", lambda maps: decode_heatmaps(maps[..., :0])),
        ("stride", lambda maps: decode_heatmaps(maps, stride=0)),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call(torch.ones(2, 5, 5))
