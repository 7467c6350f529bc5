"""Lengths, resets and cells, against their definitions in terms of stock layers."""

import copy
from itertools import pairwise

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import fastpose
from tests.recurrent.comparison import CELLS, assert_same, make_layer, random_state, results


@pytest.fixture(params=["native", "reference"], autouse=True)
def back_end(request):
    with fastpose.backend(request.param):
        yield


def entry(state, b):
    return tree_map(lambda tensor: tensor[:, b], state)


@pytest.mark.parametrize("cell", CELLS)
def test_lengths_equal_running_each_entry_alone(cell):
    layer, x = make_layer(cell, 5, 7, 2, bidirectional=True), torch.randn(4, 3, 5)
    stock, hx = fastpose.revert(copy.deepcopy(layer)), random_state(layer, 3)
    y, final = layer(x, hx, lengths=torch.tensor([0, 3, 2], dtype=torch.int32))
    assert not y[:, 0].any()
    assert_same(entry(final, 0), entry(hx, 0), rtol=0, atol=0)
    for b, length in [(1, 3), (2, 2)]:
        assert_same((y[:length, b], entry(final, b)), stock(x[:length, b], entry(hx, b)))
        assert not y[length:, b].any()


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("starts", [[], [0], [2, 3], [0, 5]])
def test_resets_equal_running_each_segment_alone(cell, starts):
    layer, x = make_layer(cell, 5, 7, 2, bidirectional=True), torch.randn(6, 5)
    stock, hx = fastpose.revert(copy.deepcopy(layer)), random_state(layer)
    reset = torch.zeros(6, dtype=torch.bool)
    reset[starts] = True
    segments = []
    for start, end in pairwise(sorted({0, *starts, 6})):
        fed = torch.tensor([start == 0 and 0 not in starts, end == 6] * 2)[:, None]
        segments.append(stock(x[start:end], tree_map(fed.mul, hx)))
    y, final = layer(x, hx, reset=reset)
    assert_same(y, torch.cat([segment[0] for segment in segments]))
    for ours, first, last in zip(*map(tree_leaves, (final, segments[0][1], segments[-1][1])), strict=True):
        assert_same((ours[0::2], ours[1::2]), (last[0::2], first[1::2]))


def test_cells_are_the_final_cells_of_every_prefix():
    layer, x = fastpose.nn.LSTM(5, 7, 2, batch_first=True, proj_size=3), torch.randn(3, 4, 5)
    expected = torch.stack([layer(x[:, :steps])[1][1][-1] for steps in range(1, 5)], 1)
    assert_same(layer(x, return_cells=True)[2], expected)


def test_packed_options_equal_padded_ones():
    layer, x = fastpose.nn.LSTM(5, 7, 2, bidirectional=True), torch.randn(5, 3, 5)
    lengths, reset = torch.tensor([2, 5, 4]), torch.rand(5, 3) < 0.4
    packed, flags = (pack_padded_sequence(tensor, lengths, enforce_sorted=False) for tensor in (x, reset))
    y, final, cells = layer(packed, reset=flags, return_cells=True)
    unpacked = pad_packed_sequence(y)[0], final, pad_packed_sequence(cells)[0]
    assert_same(unpacked, layer(x, lengths=lengths, reset=reset, return_cells=True))
    with pytest.raises(ValueError, match="lengths cannot be given"):
        layer(packed, lengths=lengths)
    for unlike in (reset, pack_padded_sequence(reset, [5, 4, 2])):
        with pytest.raises(ValueError, match="reset must be a PackedSequence"):
            layer(packed, reset=unlike)


@pytest.mark.parametrize("cell", CELLS)
def test_nan_in_padding_or_a_reset_state_changes_nothing(cell):
    layer, x = make_layer(cell, 5, 7, 2, bidirectional=True), torch.randn(4, 3, 5)
    hx, reset = random_state(layer, 3), torch.zeros(4, 3, dtype=torch.bool)
    reset[0, 1] = True
    clean = results(layer, x, hx, lengths=[0, 4, 2], reset=reset)
    x[:, 0] = x[2:, 2] = torch.nan
    for state in tree_leaves(hx):
        state[0::2, 1] = torch.nan
    assert_same(results(layer, x, hx, lengths=[0, 4, 2], reset=reset), clean, rtol=0, atol=0)


@pytest.mark.parametrize("cell", CELLS)
def test_nan_in_live_input_reaches_its_own_segment_only(cell):
    x, reset = torch.randn(5, 2, 5), torch.zeros(5, 2, dtype=torch.bool)
    x[1, 0, 0], reset[3] = torch.nan, True
    y, _ = make_layer(cell, 5, 7)(x, reset=reset)
    assert y[1:3, 0].isnan().all()
    assert y.isnan().sum() == 2 * 7
