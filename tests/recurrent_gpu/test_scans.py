"""Each way of running a scan, against float64. Every case has all the options at once, to spare compilations."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastpose
from tests.emulator.cards import CARDS
from tests.recurrent.comparison import assert_matches_torch, make_layer
from tests.recurrent_gpu.rig import PRECISIONS, every_option

H100, T4 = CARDS["H100"], CARDS["T4"]
# Few enough multiprocessors that a batch needs several launches of a cooperative grid.
SMALL = CARDS["A100"]._replace(multiprocessors=9)
BLOCK, STEPWISE = {"exchange": "block", "scan": "resident"}, {"scan": "stepwise"}


def cluster(team):
    return {"exchange": "cluster", "team": team, "scan": "resident"}


def grid(team):
    return {"exchange": "grid", "team": team, "scan": "resident"}


@pytest.mark.parametrize(
    ("cell", "hidden", "extras", "precision", "limits", "choices"),
    [
        ("lstm", 19, {"peephole": True}, "float32", H100, BLOCK),
        ("lstm", 1, {}, "float64", H100, BLOCK),
        ("lstm", 24, {}, "float16", H100, BLOCK),
        ("lstm", 22, {"proj_size": 5}, "bfloat16-autocast", H100, BLOCK),
        ("gru", 37, {}, "bfloat16", H100, BLOCK),
        ("tanh", 70, {"bias": False}, "tf32", H100, BLOCK),
        ("relu", 12, {}, "float64", H100, BLOCK),
        ("lstm", 20, {}, "float16-autocast", T4, BLOCK),
        ("lstm", 35, {"peephole": True}, "tf32", H100, cluster(4)),
        ("lstm", 45, {"proj_size": 13, "peephole": True}, "float32", H100, cluster(2)),
        ("gru", 50, {}, "bfloat16-autocast", H100, cluster(2)),
        ("lstm", 44, {}, "bfloat16-autocast", SMALL, grid(3)),
        ("lstm", 30, {"proj_size": 9}, "float64", SMALL, grid(4)),
        ("gru", 13, {}, "float32", SMALL, grid(2)),
        ("lstm", 19, {"peephole": True}, "float32", H100, STEPWISE),
        ("lstm", 22, {"proj_size": 5}, "bfloat16-autocast", H100, STEPWISE),
        ("lstm", 30, {"proj_size": 9, "peephole": True}, "float64", SMALL, STEPWISE),
        ("gru", 9, {}, "tf32", H100, STEPWISE),
        ("relu", 5, {}, "float32", H100, STEPWISE),
    ],
    ids=lambda value: (
        "-".join(map(str, value.values())) if isinstance(value, dict) else getattr(value, "arch", value)
    ),
)
def test_every_option(on_card, cell, hidden, extras, precision, limits, choices):
    layer = make_layer(cell, 7, hidden, 2, bidirectional=True, **extras)
    for order, packed, batch, tile_rows in ((0, False, 3, 0), (1, True, 5, 2), (2, False, 11, 11)):
        rig = on_card(limits, order, tile_rows=tile_rows, **choices)
        inputs, options = every_option(layer, 5, batch, packed)
        rig.assert_accurate(layer, *inputs, precision=precision, **options)
    plain = make_layer(cell, 16, hidden, **extras)
    rig.assert_accurate(plain, torch.randn(3, 2, 16), precision=precision)


@pytest.mark.parametrize(
    ("card", "precision"), [("H100", "tf32"), ("H100", "bfloat16-autocast"), ("RTX4090", "float32")]
)
def test_the_thesis_width_with_full_tiles(on_card, card, precision):
    """These are the plans that users get, two of them with weights in shared memory."""
    rig = on_card(CARDS[card], tile_rows=32, products="cublas")
    layer = fastpose.nn.LSTM(8, 128)
    inputs, options = every_option(layer, 3, 33)
    with PRECISIONS[precision].applied(rig.device):
        assert "resident" in fastpose.explain(rig.put(layer), rig.put(inputs[0]))
    rig.assert_accurate(layer, *inputs, precision=precision, **options)


@settings(max_examples=15)
@given(data=st.data())
def test_any_size_stepwise(emulated, data):
    """These kernels take their sizes at run time, so a new one costs no compilation."""
    inputs, hidden, steps, batch, seed = (data.draw(st.integers(2, most)) for most in (40, 40, 6, 9, 1000))
    torch.manual_seed(seed)
    options = {"proj_size": data.draw(st.integers(1, hidden - 1)), "bidirectional": data.draw(st.booleans())}
    layer = fastpose.nn.LSTM(inputs, hidden, data.draw(st.integers(1, 2)), peephole=True, **options).double()
    (x, state), options = every_option(layer, steps, batch, packed=data.draw(st.booleans()))
    emulated(SMALL, seed, **STEPWISE).assert_accurate(layer, x, state, precision="float64", **options)


def test_a_long_scan_is_as_accurate_as_torch(on_card):
    rig = on_card()
    layer = fastpose.nn.LSTM(7, 19)
    layer.bias_ih_l0.data[19:38] += 4  # A long memory compounds the gates' errors.
    assert_matches_torch(*rig.put((layer, torch.randn(400, 2, 7))))
