"""fastpose.nn.Linear against torch's."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastpose
from fastpose.nn import Linear
from tests.tolerance import assert_as_accurate


def results(layer, input, cotangent, autocast=False):
    input = input.detach().requires_grad_()
    with torch.autocast("cpu", enabled=autocast):
        out = layer(input)
    return out, *torch.autograd.grad(out, [input, *layer.parameters()], cotangent.to(out))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "bias"),
    [((1,), 1031, 1027, True), ((), 90_000, 13, True), ((3, 11), 257, 1100, False), ((261,), 601, 443, True)],
)
def test_matches_torch(isa, rows, inputs, outputs, bias, autocast):
    ours, stock = Linear(inputs, outputs, bias), nn.Linear(inputs, outputs, bias)
    stock.load_state_dict(ours.state_dict())
    input, cotangent = torch.randn(*rows, 2 * inputs)[..., ::2], torch.randn(*rows, outputs).bfloat16()
    assert fastpose.explain(ours, input) == "native: packed matrix product"
    exact = results(copy.deepcopy(stock).double(), input.double(), cotangent)
    for values in zip(
        *(results(layer, input, cotangent, autocast) for layer in (ours, stock)), exact, strict=True
    ):
        assert values[0].dtype == values[1].dtype
        assert_as_accurate(*values)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("rows", "threshold"), [(1, 0), (1, 9), (1, -9), (4, 1), (7, 0), (12, 2), (13, 0)])
def test_frozen_layer_skips_only_zeros(isa, rows, threshold, autocast):
    layer = Linear(1031, 1027)
    frozen, input = fastpose.freeze(layer), (torch.randn(rows, 1031) - threshold).relu()
    assert ("non-zero" in fastpose.explain(frozen, input)) == (rows <= 12)
    with torch.autocast("cpu", enabled=autocast):
        ours, stock = frozen(input), F.linear(input, layer.weight, layer.bias)
    assert ours.dtype == stock.dtype
    assert_as_accurate(ours, stock, layer.double()(input.double()))


def test_frozen_layer_follows_its_weight_and_keeps_nan():
    layer, input = Linear(1024, 1024), torch.randn(1, 1024).relu()
    frozen = fastpose.freeze(Linear(1024, 1024))
    frozen(input)
    with torch.no_grad():
        layer.weight[3, input.argmin()] = torch.inf
    frozen.load_state_dict(layer.state_dict())
    for copied in (frozen, pickle.loads(pickle.dumps(frozen))):
        torch.testing.assert_close(copied(input), F.linear(input, layer.weight, layer.bias), equal_nan=True)
    assert frozen(input).isnan().sum() == 1


def test_frozen_layer_never_reads_a_copy_of_another_shape():
    frozen, input = fastpose.freeze(Linear(1024, 2048, bias=False)), torch.randn(1, 1024)
    frozen(input)
    frozen.weight.data = torch.randn(1024, 1024) / 32
    torch.testing.assert_close(frozen(input), F.linear(input, frozen.weight), rtol=0, atol=1e-4)


def test_a_fixed_weight_lets_the_input_change_before_the_backward_pass():
    layer, leaf = Linear(1024, 256).requires_grad_(False), torch.randn(6, 1024, requires_grad=True)
    input = leaf.clone()
    out = layer(input)
    input.zero_()
    out.sum().backward()
    torch.testing.assert_close(leaf.grad, layer.weight.sum(0).expand(6, -1))


def test_a_weight_swapped_before_the_backward_pass_is_refused():
    layer = Linear(1024, 256)
    out = layer(torch.randn(6, 1024, requires_grad=True))
    layer.weight.data = torch.zeros(256)
    with pytest.raises(RuntimeError, match="changed shape"):
        out.sum().backward()


def test_second_derivatives_and_in_place_activation():
    layer, input = Linear(1024, 256), torch.randn(6, 1024, requires_grad=True)

    def penalty_gradient():
        (slope,) = torch.autograd.grad(layer(input).tanh_().sum(), input, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [input, *layer.parameters()])

    ours = penalty_gradient()
    with fastpose.backend("reference"):
        torch.testing.assert_close(ours, penalty_gradient(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("input", [torch.zeros(2, 1000), torch.zeros(2, 1024).double(), torch.zeros(())])
def test_bad_input_gets_torchs_error(input):
    with pytest.raises(RuntimeError):
        Linear(1024, 256)(input)
