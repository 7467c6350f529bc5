"""SpatialModel and spatial_messages as users meet them."""

import math

import pytest
import torch
from torch.nn.utils import prune

import fastpose
from fastpose.functional import (
    decode_heatmaps,
    heatmap_loss,
    heatmap_targets,
    spatial_messages,
    spatial_softmax,
)
from fastpose.nn import SpatialModel
from fastpose.ops.spatial import reference
from fastpose.ops.spatial.plan import make_plan
from tests.spatial.definition import by_definition, random_inputs, results


@pytest.mark.parametrize("convolve", [reference.by_fft, reference.by_matrices])
@pytest.mark.parametrize(("size", "kernel"), [((7, 9), (4, 5)), ((5, 4), (12, 11)), ((1, 6), (3, 2))])
def test_reference_matches_the_definition(convolve, size, kernel):
    inputs = random_inputs(2, 2, 3, size, kernel, torch.float64)
    plan = make_plan(*inputs[:2], 2.0, 1e-3)
    ours = results(lambda *x: reference.log_energies(plan, *x, convolve), inputs)
    torch.testing.assert_close(ours, results(by_definition, inputs, beta=2.0, eps=1e-3), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["native", "reference"])
@pytest.mark.parametrize("kernel", [(7, 7), (8, 8), (128, 51)])
def test_a_prior_moves_the_peak_by_its_offset(name, kernel):
    maps, weight = torch.zeros(1, 1, 20, 30), torch.full((1, 1, *kernel), -30.0)
    maps[0, 0, 10, 10] = 1
    weight[0, 0, kernel[0] // 2 - 2, kernel[1] // 2 + 3] = 1
    with fastpose.backend(name):
        out = spatial_messages(maps, weight, torch.zeros(1, 1))
    assert divmod(out.argmax().item(), 30) == (8, 13)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_maps_give_float32(native, dtype, autocast):
    layer = SpatialModel(3, 128).to(torch.float32 if autocast else dtype)
    maps = spatial_softmax(3 * torch.randn(2, 3, 60, 90)).to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype, enabled=autocast):
        out = layer(maps)
    out.mean().backward()
    assert torch.equal(out, spatial_messages(maps.float(), layer.weight.float(), layer.bias.float()))
    assert out.dtype == torch.float32
    assert maps.grad.dtype == dtype
    assert layer.weight.grad.isfinite().all()


def test_strided_arguments(native):
    maps, weight, bias = random_inputs(2, 3, 3, (9, 22), (7, 7))
    strided = maps.contiguous(memory_format=torch.channels_last)[..., ::2], weight.mT, bias[:1].expand(3, 3)
    assert all(
        map(
            torch.equal, *(results(spatial_messages, x) for x in (strided, [x.contiguous() for x in strided]))
        )
    )


def test_empty_batch(native):
    layer = SpatialModel(2, 5, sources=3)
    out = layer(torch.zeros(0, 3, 6, 7))
    out.sum().backward()
    assert out.shape == (0, 2, 6, 7)
    assert not layer.weight.grad.any()


def test_meta_tensors_give_the_shape():
    assert SpatialModel(2, 5, sources=3, device="meta")(torch.empty(4, 3, 6, 7, device="meta")).shape == (
        4,
        2,
        6,
        7,
    )


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("heatmaps", lambda x: x[0], ValueError),
        ("heatmaps", lambda x: x[:, :2], ValueError),
        ("heatmaps", lambda x: x[:, :, :0], ValueError),
        ("heatmaps", lambda x: x.long(), TypeError),
        ("heatmaps", lambda x: x.double(), TypeError),
        ("heatmaps", lambda x: x.numpy(), TypeError),
        ("heatmaps", lambda x: x.to_sparse(), TypeError),
        ("weight", lambda x: x[0], ValueError),
        ("weight", lambda x: x[..., :0], ValueError),
        ("weight", lambda x: x.to("meta"), ValueError),
        ("bias", lambda x: x.T, ValueError),
        ("bias", lambda x: None, TypeError),
        ("beta", lambda x: 0, ValueError),
        ("beta", lambda x: torch.ones(()), TypeError),
        ("eps", lambda x: math.nan, ValueError),
    ],
)
def test_bad_arguments_are_named(name, spoil, error):
    arguments = dict(zip(("heatmaps", "weight", "bias"), random_inputs(2, 2, 3, (5, 5), (3, 3)), strict=True))
    with pytest.raises(error, match=name):
        spatial_messages(**arguments | {name: spoil(arguments.get(name))})


@pytest.mark.parametrize(
    "bad", [{"joints": 0}, {"kernel_size": (3, 3, 3)}, {"kernel_size": 2.5}, {"sources": 2}, {"beta": -1}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        SpatialModel(**{"joints": 3, "kernel_size": 5} | bad)


def test_changing_dtype_before_the_backward_pass_is_refused(native):
    layer = SpatialModel(2, 5)
    out = layer(torch.rand(1, 2, 6, 6))
    layer.half()
    with pytest.raises(RuntimeError, match="after the forward pass"):
        out.sum().backward()


def test_weights_edited_through_data_take_effect(native):
    layer, maps = SpatialModel(2, 9), torch.rand(1, 2, 8, 8)
    layer(maps)
    layer.weight.data.normal_()
    torch.testing.assert_close(layer(maps), by_definition(maps, layer.weight, layer.bias))


@pytest.mark.parametrize("kernel", [1, 6, (31, 17), 128])
def test_a_fresh_layer_keeps_each_peak(native, kernel):
    layer = SpatialModel(14, kernel, sources=15, beta=0.5)
    gaussians = heatmap_targets((torch.rand(2, 15, 2) * 23).round(), (24, 30))
    for maps in (gaussians, 100 * gaussians, spatial_softmax(torch.randn(2, 15, 24, 30))):
        assert torch.equal(layer(maps).flatten(2).argmax(2), maps[:, :14].flatten(2).argmax(2))


def test_a_fresh_layer_learns_one_joint_from_another(native):
    layer, size = SpatialModel(2, 11), (16, 16)
    optimiser = torch.optim.Adam(layer.parameters(), 0.1)
    for _ in range(120):
        xy = 4 + 7 * torch.rand(8, 1, 2) + torch.tensor([[0, 0], [3, -2]])
        targets = heatmap_targets(xy, size)
        maps = targets / targets.sum((2, 3), keepdim=True)
        maps[:, 1] = 1 / 256
        out = layer(maps)
        optimiser.zero_grad()
        heatmap_loss(out, targets).backward()
        optimiser.step()
    assert (decode_heatmaps(out, log=True)[0] - xy).abs().max() < 0.5


def test_energies_and_probabilities(native):
    layer, maps = SpatialModel(14, 21), 100 * torch.rand(1, 14, 12, 12)
    torch.nn.init.zeros_(layer.weight)
    energies = layer.energies(maps)
    assert energies.min() > torch.finfo(torch.float32).max
    torch.testing.assert_close(energies.log().float(), layer(maps))
    torch.testing.assert_close(
        layer.probabilities(maps), (energies / energies.sum((2, 3), keepdim=True)).float()
    )


@pytest.mark.parametrize("beta", [0.5, 1, 4])
def test_histogram_priors(beta):
    xy = 20 * torch.rand(50, 1, 2) + torch.tensor([[0, 0], [3, -2], [-1.25, 0.5]])
    priors = SpatialModel(2, (20, 25), sources=3, beta=beta).init_from_keypoints(xy.numpy()).priors().detach()
    torch.testing.assert_close(priors.sum((2, 3)), torch.ones(2, 3))
    assert priors.min().item() == pytest.approx(1e-12, rel=1e-4)
    x, y = priors.sum(2) @ (torch.arange(25.0) - 12), priors.sum(3) @ (torch.arange(20.0) - 10)
    torch.testing.assert_close(torch.stack([x, y], 2), xy[0, :2, None] - xy[0])


def test_histograms_leave_out_unknown_points():
    xy = 6 * torch.rand(30, 3, 2)
    expected = SpatialModel(3, 9).init_from_keypoints(xy[10:]).weight
    visible = torch.ones(30, 3)
    visible[:5], xy[5:10] = 0, math.nan
    torch.testing.assert_close(SpatialModel(3, 9).init_from_keypoints(xy, visible).weight, expected)


def test_pairs_beyond_the_kernel_get_flat_priors():
    priors = SpatialModel(2, 5).init_from_keypoints([[[0, 0], [1e30, 40]]], sigma=0).priors()
    torch.testing.assert_close(priors[0, 1], torch.full((5, 5), 1 / 25))
    assert priors[0, 0, 2, 2].item() == pytest.approx(1)


def test_bad_keypoints_change_nothing():
    layer = SpatialModel(2, 5)
    for arguments, cause in [
        ([torch.zeros(4, 3, 2)], "xy must be"),
        ([torch.zeros(4, 2, 2), torch.ones(4)], "visible must be"),
        ([torch.full((4, 2, 2), math.nan)], "no point"),
    ]:
        with pytest.raises(ValueError, match=cause):
            layer.init_from_keypoints(*arguments)
    assert torch.equal(layer.weight, SpatialModel(2, 5).weight)
    with pytest.raises(RuntimeError, match="before pruning"):
        prune.identity(layer, "weight").init_from_keypoints(torch.zeros(4, 2, 2))


def test_explain():
    maps = torch.rand(1, 2, 60, 90)
    assert "FFT in float32 at 120 x 160" in fastpose.explain(SpatialModel(2, 128), maps)
    assert "fused direct sum in float32" in fastpose.explain(SpatialModel(2, 3), maps)
    assert "no kernel for meta" in fastpose.explain(SpatialModel(2, 3, device="meta"), maps.to("meta"))
    with fastpose.backend("reference"):
        assert fastpose.explain(SpatialModel(2, 3), maps).startswith("reference")
