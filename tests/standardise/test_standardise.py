"""The thesis CNN's batch normalisation against torch's."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastpose.nn.standardise import Standardise
from tests.tolerance import assert_as_accurate


def results(layer, input, cotangent):
    input = input.detach().requires_grad_()
    out = layer(input)
    return out, *torch.autograd.grad(out, input, cotangent.to(out)), layer.running_mean, layer.running_var


def assert_matches_torch(input):
    ours, stock = Standardise(input.shape[1]), nn.BatchNorm2d(input.shape[1], affine=False)
    cotangent = torch.randn(input.shape).bfloat16()
    exact = results(copy.deepcopy(stock).double(), input.double(), cotangent)
    found = results(ours, input, cotangent)
    assert "Standardise" in found[0].grad_fn.name()
    for values in zip(found, results(stock, input, cotangent), exact, strict=True):
        assert values[0].dtype == values[1].dtype
        assert_as_accurate(*values)
    assert ours.num_batches_tracked == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(7, 64, 23, 11), (3, 37, 41, 19), (1, 1, 3, 3)])
def test_matches_torch(isa, shape, dtype):
    assert_matches_torch(torch.randn(shape).relu().to(dtype, memory_format=torch.channels_last))


@settings(max_examples=25)
@given(st.integers(2, 5), st.integers(1, 40), st.integers(2, 9), st.integers(2, 9))
def test_any_shape_in_the_other_layout(batch, channels, height, width):
    torch.manual_seed(0)
    assert_matches_torch(torch.randn(batch, channels, height, width))


def test_a_large_mean_and_a_flat_channel(isa):
    input = 1000 + torch.randn(4, 3, 50, 50)
    assert_matches_torch(input)
    input[:, 1] = 0.1
    assert not Standardise(3)(input)[:, 1].any()


def test_nan_spoils_only_its_channel(isa):
    input = torch.randn(4, 3, 5, 5)
    input[2, 1, 3, 3] = torch.nan
    assert Standardise(3)(input).isnan().sum((0, 2, 3)).tolist() == [0, 100, 0]


def test_second_derivatives():
    input, found = torch.randn(3, 5, 4, 4, requires_grad=True), []
    for layer in (Standardise(5), nn.BatchNorm2d(5, affine=False)):
        (gradient,) = torch.autograd.grad(layer(input).sin().sum(), input, create_graph=True)
        found.append(torch.autograd.grad(gradient.square().sum(), input))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("shape", [(1, 5, 1, 1), (2, 4, 3, 3), (2, 5, 3)])
def test_bad_input_raises_as_in_torch(shape):
    with pytest.raises((ValueError, RuntimeError)) as expected:
        nn.BatchNorm2d(5, affine=False)(torch.ones(shape))
    with pytest.raises(expected.type) as found:
        Standardise(5)(torch.ones(shape))
    assert str(found.value) == str(expected.value)
