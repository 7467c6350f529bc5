"""Runs a layer with random cotangents, and compares every output and gradient with float64."""

import copy

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map_only

import fastpose
from tests.tolerance import assert_as_accurate

CELLS = {
    "lstm": ("LSTM", {}),
    "gru": ("GRU", {}),
    "tanh": ("RNN", {"nonlinearity": "tanh"}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
}


def make_layer(cell, *sizes, home=fastpose.nn, **options):
    name, fixed = CELLS[cell]
    return getattr(home, name)(*sizes, **fixed, **options)


def random_state(layer, *batch):
    entries, dtype = layer.num_layers * (1 + layer.bidirectional), layer.weight_hh_l0.dtype
    h = torch.randn(entries, *batch, layer.proj_size or layer.hidden_size, dtype=dtype)
    return (h, torch.randn(entries, *batch, layer.hidden_size, dtype=dtype)) if layer.mode == "LSTM" else h


def floats(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def results(layer, *inputs, dtype=None, **options):
    """Every output, then the gradients of every input and parameter. Dropout and cotangents are seeded."""

    def as_leaf(tensor):
        return (
            tensor.detach().to(dtype or tensor.dtype).requires_grad_()
            if tensor.is_floating_point()
            else tensor
        )

    inputs = tree_map_only(torch.Tensor, as_leaf, inputs)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        outputs = floats(layer(*inputs, **options))
        torch.manual_seed(2)
        # Exact in every dtype, so that all contenders get the same numbers.
        cotangents = [torch.randn(output.shape).bfloat16().half().to(output) for output in outputs]
    parameters = list(layer.parameters()) if isinstance(layer, torch.nn.Module) else []
    return [*outputs, *torch.autograd.grad(outputs, floats(inputs) + parameters, cotangents)]


def _compare(ours, stock, exact):
    for index, tensors in enumerate(zip(ours, stock, exact, strict=True)):
        assert tensors[0].dtype == tensors[1].dtype
        assert_as_accurate(*tensors, f"result {index}")


def assert_matches_torch(layer, *inputs):
    stock = fastpose.revert(copy.deepcopy(layer))
    exact = results(copy.deepcopy(stock).double(), *inputs, dtype=torch.float64)
    ours = results(layer, *inputs)
    _compare(ours, results(stock, *inputs), exact)
    for _ in range(2):  # A repeated call may skip the checks.
        with torch.no_grad():
            torch.manual_seed(1)
            inferred = floats(layer(*inputs))
        assert_same(inferred, ours[: len(inferred)], rtol=0, atol=0)


def assert_matches_reference(layer, *inputs, **options):
    """For what torch lacks: the reference in the same dtype stands in for it."""
    doubled = copy.deepcopy(layer).double() if isinstance(layer, torch.nn.Module) else layer
    with fastpose.backend("reference"):
        stock, exact = (
            results(layer, *inputs, **options),
            results(doubled, *inputs, dtype=torch.float64, **options),
        )
    _compare(results(layer, *inputs, **options), stock, exact)


def assert_same(first, second, **tolerance):
    first, second = (
        tree_map_only(PackedSequence, lambda packed: packed.data, side) for side in (first, second)
    )
    torch.testing.assert_close(first, second, **tolerance)
