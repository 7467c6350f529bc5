"""The CPU kernels against the definition."""

import itertools
import math
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastpose
from fastpose.functional import heatmap_targets, spatial_messages
from fastpose.ops.spatial import cpu, reference
from fastpose.ops.spatial.plan import make_plan
from fastpose.runtime.cpu import kernels
from tests.spatial.definition import (
    assert_within_promise,
    by_definition,
    random_inputs,
    results,
    sharp_inputs,
)
from tests.tolerance import assert_as_accurate

NAMES = "out", "heatmaps", "weight", "bias"


@contextmanager
def threads(count):
    outer = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(outer)


def in_float32_fft(heatmaps, weight, bias, beta=1.0, eps=1e-6):
    plan = make_plan(heatmaps, weight, beta, eps)
    priors = torch.nn.functional.softplus(weight[..., plan.rows.used, plan.columns.used], beta, 40)
    messages = torch.stack(list(reference.by_fft(plan, heatmaps.clamp(min=eps), priors)), 1)
    return (messages + torch.nn.functional.softplus(bias, beta)[..., None, None]).log().sum(2)


def exact_results(inputs, **options):
    with fastpose.backend("reference"):
        return results(spatial_messages, inputs, torch.float64, **options)


def methods_used(heatmaps, weight, bias):
    return cpu.forward(make_plan(heatmaps, weight, 1.0, 1e-6), heatmaps, weight, bias)[1]


def assert_close(ours, exact, tolerance):
    for name, value, expected in zip(NAMES, ours, exact, strict=True):
        assert value.shape == expected.shape
        assert (value - expected).abs().max() <= tolerance * max(1, expected.abs().max()), name


@settings(max_examples=60)
@given(
    counts=st.tuples(st.integers(1, 6), st.integers(1, 5), st.integers(1, 4)),
    size=st.tuples(st.integers(1, 21), st.integers(1, 37)),
    kernel=st.tuples(*[st.integers(1, 4) | st.integers(5, 24)] * 2),
    beta=st.sampled_from([0.5, 1.0, 2.0]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    team=st.integers(1, 3),
)
def test_any_size_matches_the_definition(isa, counts, size, kernel, beta, dtype, team):
    inputs = random_inputs(*counts, size, kernel, dtype)
    with threads(team):
        ours = results(spatial_messages, inputs, beta=beta, eps=1e-3)
    exact = results(by_definition, inputs, torch.float64, beta=beta, eps=1e-3)
    assert_close(ours, exact, 1e-4 if dtype == torch.float32 else 1e-11)


@pytest.mark.parametrize(
    ("size", "kernel"),
    [
        ((60, 90), (128, 128)),
        ((33, 47), (66, 94)),
        ((17, 150), (9, 301)),
        ((290, 7), (600, 6)),
        ((40, 40), (3, 3)),
    ],
)
def test_is_as_accurate_as_torch(isa, size, kernel):
    inputs = random_inputs(2, 3, 4, size, kernel)
    columns = results(spatial_messages, inputs), results(in_float32_fft, inputs), exact_results(inputs)
    for name, ours, stock, exact in zip(NAMES, *columns, strict=True):
        assert_as_accurate(ours, stock, exact, name)


@pytest.mark.parametrize("radix", cpu._STAGE_COSTS)
def test_every_butterfly_in_every_stage(isa, radix, monkeypatch):
    forced = cpu.Schedule((cpu.Method(True, False), cpu.Method(False, True)), (radix, 3), (2, 3, radix))
    monkeypatch.setattr(cpu, "schedule", lambda *_: forced)
    monkeypatch.setattr(cpu, "_build", cpu._build.__wrapped__)
    inputs = random_inputs(2, 2, 2, (4 * radix, 5 * radix), (4 * radix + 1, 2 * radix))
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.float64, 1e-11)):
        assert_close(results(spatial_messages, inputs, dtype), exact_results(inputs), tolerance)


@pytest.mark.parametrize("peak", [1, 100])
@pytest.mark.parametrize("bias", [1e-2, 1e-4, 1e-6, 1e-8])
def test_round_off_stays_within_the_promise_at_the_papers_size(native, peak, bias):
    inputs = sharp_inputs(1, 14, (60, 90), (128, 128), peak, bias)
    assert_within_promise(results(spatial_messages, inputs), exact_results(inputs))


@settings(max_examples=40)
@given(
    joints=st.integers(1, 4),
    kernel=st.sampled_from([(3, 3), (6, 7), (15, 15), (40, 50)]),
    peak=st.sampled_from([0.01, 1, 100]),
    digits=st.floats(1, 8),
    sigma=st.sampled_from([0.3, 1.5, 4]),
)
def test_round_off_stays_within_the_promise(isa, joints, kernel, peak, digits, sigma):
    inputs = sharp_inputs(2, joints, (21, 26), kernel, peak, 10**-digits, sigma)
    assert_within_promise(results(spatial_messages, inputs), exact_results(inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bias", [1e-8, 1e-25])
def test_one_hot_map_with_narrow_prior_and_tiny_bias(isa, bias, dtype):
    maps = torch.zeros(1, 2, 20, 24)
    maps[0, 0, 3, 4] = maps[0, 1, 15, 9] = 100
    weight = torch.full((2, 2, 21, 21), -50.0)
    weight[..., 12, 7] = 1
    inputs = maps, weight, torch.full((2, 2), math.log(bias))
    assert_within_promise(
        results(spatial_messages, inputs, dtype), results(by_definition, inputs, torch.float64)
    )


@pytest.mark.parametrize("batch", [2, 7])
@pytest.mark.parametrize("team", [1, 2, 5])
def test_every_method_in_one_call(isa, batch, team):
    maps, weight, bias = sharp_inputs(batch, 3, (20, 24), (31, 33), 1, 1e-2)
    maps[1] *= 1e4
    bias[2] = weight[2][weight[2] < -20] = -60
    assert methods_used(maps, weight, bias).unique().tolist() == [0, 1, 2]
    with threads(team):
        ours = results(spatial_messages, (maps, weight, bias))
    assert_within_promise(ours, results(by_definition, (maps, weight, bias), torch.float64))


@pytest.mark.parametrize("peak", [0.01, 100])
@pytest.mark.parametrize("bias", [1e-3, 1e-5, 1e-6])
def test_a_message_that_falls_off_the_map(isa, peak, bias):
    """Its round-off lands on the map all the same, and its gradients are far smaller than that."""
    maps = peak * heatmap_targets([[[20.0, 10.0]]], (20, 24), sigma=0.5)
    prior = heatmap_targets([[[38.0, 20.0]]], (41, 49), sigma=0.5).clamp(min=1e-12)
    inputs = maps, prior.log(), torch.full((1, 1), math.log(bias * peak))
    assert_within_promise(results(spatial_messages, inputs), results(by_definition, inputs, torch.float64))


def test_softmax_maps_stay_in_float32(native):
    maps, weight, bias = sharp_inputs(2, 14, (60, 90), (128, 128), 1, 1e-4)
    assert not methods_used(maps / maps.sum((2, 3), keepdim=True), weight, bias).any()


@pytest.mark.parametrize("kernel", [(3, 3), (19, 19)])
def test_values_beyond_float32s_products(isa, kernel):
    maps, weight, bias = random_inputs(2, 2, 2, (12, 12), kernel)
    maps[0] *= 1e37
    expected = by_definition(maps.double(), weight.double(), bias.double())
    torch.testing.assert_close(spatial_messages(maps, weight, bias), expected.float())


@pytest.mark.parametrize("kernel", [(3, 3), (19, 19)])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_spoils_only_what_depends_on_it(isa, kernel, poison):
    inputs = random_inputs(3, 3, 2, (12, 17), kernel)
    clean = results(spatial_messages, inputs)
    for argument, spoilt in enumerate([(1,), (slice(None), 1), (slice(None), 1)]):
        dirty = [x.clone() for x in inputs]
        dirty[argument][1].view(-1)[dirty[argument][1].numel() // 4] = poison
        out, dmaps, dweight, _ = results(spatial_messages, dirty)
        assert out[spoilt].isnan().all()
        out[spoilt] = clean[0][spoilt]
        assert torch.equal(out, clean[0])
        if argument == 0:
            assert torch.equal(dmaps[::2], clean[1][::2])
            assert dweight.isnan().any()


def test_blank_maps_and_vanishing_biases_stay_finite(isa):
    inputs = torch.zeros(1, 2, 12, 12), torch.randn(2, 2, 15, 15), torch.full((2, 2), -1e4)
    assert all(value.isfinite().all() for value in results(spatial_messages, inputs, eps=0))


def test_pixels_at_the_clamp_get_a_gradient(native):
    maps, weight, bias = random_inputs(1, 2, 2, (9, 9), (5, 5))
    inputs = maps.relu(), weight, bias
    ours = results(spatial_messages, inputs, eps=0)
    assert ours[1].all()
    assert_close(ours, exact_results(inputs, eps=0), 1e-4)


def test_clamp_edge_lies_where_float64_puts_it(native):
    maps, weight, bias = random_inputs(1, 2, 2, (9, 9), (5, 5))
    inputs = maps.clamp(min=1e-6), weight, bias
    assert_close(results(spatial_messages, inputs), results(by_definition, inputs, torch.float64), 1e-4)


@pytest.mark.parametrize("kernel", [(2, 3), (30, 30)])
def test_each_subset_of_gradients(isa, kernel):
    inputs = random_inputs(2, 3, 3, (11, 13), kernel)
    every = torch.autograd.grad(spatial_messages(*(x.requires_grad_() for x in inputs)).sum(), inputs)
    for wanted in list(itertools.product([False, True], repeat=3))[1:]:
        leaves = [x.detach().requires_grad_(want) for x, want in zip(inputs, wanted, strict=True)]
        spatial_messages(*leaves).sum().backward()
        for leaf, gradient in itertools.compress(zip(leaves, every, strict=True), wanted):
            assert torch.equal(leaf.grad, gradient)


def test_results_repeat_bit_for_bit(native):
    inputs = random_inputs(5, 7, 7, (20, 30), (25, 25))
    with threads(3):
        first, second = results(spatial_messages, inputs), results(spatial_messages, inputs)
    assert all(map(torch.equal, first, second))
    with threads(1):
        assert torch.equal(spatial_messages(inputs[0][2:3], *inputs[1:]), first[0][2:3])


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("kernel", [(3, 3), (25, 25)])
def test_kept_spectra_give_the_same_bits(isa, batch, kernel):
    maps, weight, bias = sharp_inputs(batch, 3, (20, 24), kernel, 1, 1e-2)
    bias[1] = -18
    plan = make_plan(maps, weight, 1.0, 1e-6)
    kept = cpu.forward(plan, maps, weight, bias, cpu.spectra(plan, weight))[0]
    assert torch.equal(kept, spatial_messages(maps, weight, bias))
    with pytest.raises(ValueError, match="spectra"):
        cpu.forward(plan, maps, weight, bias, cpu.spectra(plan, weight[:2]))


@patch("fastpose.runtime.cpu._POOLED_ELEMENTS", math.inf)  # Keeps the results out of the count.
def activation_bytes(batch, joints):
    """The kernels' peak workspace in a training step, and what autograd keeps beyond the inputs."""
    inputs = [x.requires_grad_() for x in random_inputs(batch, joints, joints, (16, 16), (31, 31))]
    saved, own = [], {x.data_ptr() for x in inputs}
    kernels().Workspace.release_idle()
    before = (kernels().Workspace.take_peak(), kernels().Workspace.take_peak())[1]
    with threads(1), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        spatial_messages(*inputs).sum().backward()
    return kernels().Workspace.take_peak() - before + sum(x.nbytes for x in saved if x.data_ptr() not in own)


def test_activation_memory_grows_with_joints_not_their_square(native):
    few, some, many = (activation_bytes(4, joints) for joints in (4, 14, 28))
    assert some <= 14 / 4 * few
    assert many <= 28 / 4 * few


def test_workspace_stops_growing_with_the_batch(native):
    assert activation_bytes(160, 4) <= 10 * activation_bytes(16, 4)
    assert activation_bytes(5000, 4) < 9 << 20


def test_a_batch_too_large_for_one_block(isa):
    maps, weight, bias = random_inputs(27, 5, 1, (128, 129), (2, 2))
    with threads(1):
        torch.testing.assert_close(spatial_messages(maps, weight, bias), by_definition(maps, weight, bias))


@pytest.mark.parametrize("kernel", [(3, 3), (15, 15)])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_energies_beyond_the_floating_point_range(isa, kernel, scale):
    maps, weight, bias = random_inputs(1, 2, 40, (8, 9), kernel)
    inputs = scale * maps, weight, bias - 40
    exact = results(by_definition, inputs, torch.float64, eps=1e-20)
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.float64, 1e-11)):
        assert_close(results(spatial_messages, inputs, dtype, eps=1e-20), exact, tolerance)
