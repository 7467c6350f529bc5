"""The CPU scan against float64, on every build and every way of sharing the work."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence

import fastpose
from fastpose.ops.recurrent import cpu
from fastpose.ops.recurrent.plan import SLICE_GRANULE, Split, Work, split_work
from tests.recurrent.comparison import (
    CELLS,
    assert_matches_reference,
    assert_matches_torch,
    assert_same,
    make_layer,
    random_state,
    results,
)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("inputs", "hidden", "steps", "batch"),
    [(1, 1, 1, 1), (37, 19, 7, 5), (300, 67, 3, 1), (301, 23, 9, 2), (8, 32, 45, 13)],
)
def test_odd_sizes(isa, cell, inputs, hidden, steps, batch):
    layer = make_layer(cell, inputs, hidden, 2, bidirectional=True)
    assert_matches_torch(layer, torch.randn(steps, batch, inputs), random_state(layer, batch))


@pytest.mark.parametrize(
    ("sizes", "shape"), [((1024, 128, 3), (20, 50)), ((1024, 128, 3), (20, 1)), ((128, 128, 1), (500, 16))]
)
def test_headline_shapes(native, sizes, shape):
    assert_matches_torch(fastpose.nn.LSTM(*sizes, bidirectional=True), torch.randn(*shape, sizes[0]))


@st.composite
def layers(draw, peepholes=False):
    torch.manual_seed(draw(st.integers(0, 1000)))
    cell, hidden, depth = (
        draw(st.sampled_from(list(CELLS))),
        draw(st.integers(2, 70)),
        draw(st.integers(1, 3)),
    )
    options = {name: draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    if cell == "lstm":
        options["proj_size"] = draw(st.just(0) | st.integers(1, hidden - 1))
        options["peephole"] = peepholes and draw(st.booleans())
    options["dropout"] = draw(st.sampled_from([0, 0.5])) if depth > 1 else 0
    return make_layer(cell, draw(st.integers(1, 70)), hidden, depth, **options)


def sequence_for(layer, steps, batch):
    return torch.randn(*((batch, steps) if layer.batch_first else (steps, batch)), layer.input_size)


@settings(max_examples=60)
@given(
    layer=layers(),
    steps=st.integers(1, 9),
    batch=st.integers(2, 9),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    saturation=st.sampled_from([0, 30]),
    packed=st.booleans(),
    stateful=st.booleans(),
)
def test_any_layer_matches_torch(isa, layer, steps, batch, dtype, saturation, packed, stateful):
    for name, bias in layer.to(dtype).named_parameters():
        if name.startswith("bias_ih"):
            bias.data[1::3] += saturation * torch.randn_like(bias[1::3]).sign()
    x = sequence_for(layer, steps, batch).to(dtype)
    if packed:
        x = pack_padded_sequence(
            x, torch.randint(1, steps + 1, (batch,)), layer.batch_first, enforce_sorted=False
        )
    assert_matches_torch(layer, x, random_state(layer, batch) if stateful else None)


@settings(max_examples=40)
@given(layer=layers(peepholes=True), steps=st.integers(1, 9), batch=st.integers(2, 9), data=st.data())
def test_any_option_matches_the_reference(isa, layer, steps, batch, data):
    x = sequence_for(layer, steps, batch)
    options = {"lengths": torch.randint(0, steps + 1, (batch,)), "reset": torch.rand(x.shape[:2]) < 0.3}
    if layer.mode == "LSTM":
        options["return_cells"] = True
    options = {name: value for name, value in options.items() if data.draw(st.booleans())}
    assert_matches_reference(layer, x, random_state(layer, batch), **options)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("bias", [-200, -20, 20, 200])
def test_saturated_gates(isa, cell, bias):
    layer = make_layer(cell, 9, 21)
    with torch.no_grad():
        layer.bias_ih_l0[::2] += bias
    assert_matches_torch(layer, torch.randn(6, 3, 9), random_state(layer, 3))


@pytest.mark.parametrize("cell", CELLS)
def test_gates_saturated_by_the_input(isa, cell):
    """Few units stay unsaturated, and those carry all the error. In a small layer, whose is larger is mere chance."""
    layer = make_layer(cell, 40, 67, 2, bidirectional=True)
    assert_matches_torch(layer, 30 * torch.randn(20, 16, 40), random_state(layer, 16))


def test_gate_functions_are_within_a_few_units_in_the_last_place(isa):
    z = torch.cat([torch.linspace(-60, 60, 20001), torch.logspace(-30, 1, 999)])
    shut, wide = torch.full_like(z, -torch.inf), torch.full_like(z, torch.inf)
    # The new cell is sigmoid(f) c + sigmoid(i) tanh(g), which leaves either function alone.
    for gates, c, exact in (
        ([shut, z, z, z], 1, z.double().sigmoid()),
        ([wide, z, z, z], 0, z.double().tanh()),
    ):
        _, found = fastpose.functional.lstm_cell(torch.cat(gates), torch.full_like(z, c))
        torch.testing.assert_close(found.double(), exact, rtol=4e-7, atol=1e-37)


def test_small_activations_keep_their_relative_accuracy(isa):
    assert_matches_torch(fastpose.nn.LSTM(9, 21, bias=False), 1e-6 * torch.randn(6, 3, 9))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(
    "split", [Split(1, 3, 1), Split(4, 2, 1), Split(6, 1, 3), Split(8, 2, 2), Split(2, 1, 3)]
)
@pytest.mark.parametrize(("steps", "batch"), [(70, 7), (3, 420)])
def test_every_split_gives_the_same_results(native, monkeypatch, cell, split, steps, batch):
    """The last split has too few threads for its teams, as when OpenMP grants fewer than were asked for."""
    layer = make_layer(
        cell, 11, 41, 2, bidirectional=True, **{"peephole": True} if cell == "lstm" else {}
    ).double()
    inputs = torch.randn(steps, batch, 11).double(), random_state(layer, batch)
    options = {"lengths": torch.randint(0, steps + 1, (batch,)), "reset": torch.rand(steps, batch) < 0.1}
    with fastpose.backend("reference"):
        expected = results(layer, *inputs, **options)
    monkeypatch.setattr(cpu, "splits", lambda *_, **__: (split, split))
    assert_same(results(layer, *inputs, **options), expected, rtol=1e-11, atol=1e-11)


@given(
    hidden=st.integers(1, 2000),
    projected=st.booleans(),
    directions=st.integers(1, 2),
    batch=st.integers(1, 300),
    threads=st.integers(1, 64),
)
def test_a_plan_gives_every_worker_a_thread_and_some_work(hidden, projected, directions, batch, threads):
    split = split_work(Work(4, 256, hidden, hidden, projected, directions, 50, batch, False), threads)
    assert split == (1, 1, 1) or directions * split.groups * split.slices == split.threads <= threads
    assert split.groups <= batch
    assert split.slices == 1 or (not projected and (split.slices - 1) * SLICE_GRANULE < hidden)


@pytest.mark.parametrize("directions", [1, 2])
def test_lstm_scan(isa, directions):
    def scan(gates, weight_hh, peephole, hx, **options):
        return fastpose.functional.lstm_scan(gates, weight_hh, hx, peephole=peephole, **options)

    weights = 0.2 * torch.randn(directions, 4 * 19, 19), torch.randn(directions, 3, 19)
    hx = torch.randn(2, directions, 4, 19).unbind()
    gates = torch.randn(6, 4, directions * 4 * 19)
    assert_matches_reference(scan, gates, *weights, hx, lengths=[6, 0, 2, 5], return_cells=True)


def test_lstm_scan_and_cell_rebuild_torch_layers(native):
    stock, x = torch.nn.LSTM(5, 19), torch.randn(6, 4, 5)
    gates = x @ stock.weight_ih_l0.T + stock.bias_ih_l0 + stock.bias_hh_l0
    y, (_, c_last) = expected = stock(x)
    assert_same(fastpose.functional.lstm_scan(gates, stock.weight_hh_l0), expected)
    h = c = torch.zeros(4, 19)
    for step in gates:
        h, c = fastpose.functional.lstm_cell(step + h @ stock.weight_hh_l0.T, c)
    assert_same((h, c), (y[-1], c_last[0]))


@pytest.mark.parametrize("batch", [(), (7,), (400,)])
def test_lstm_cell(isa, batch):
    inputs = torch.randn(*batch, 4 * 19), torch.randn(*batch, 19), torch.randn(3, 19)
    assert_matches_reference(fastpose.functional.lstm_cell, *inputs)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
@pytest.mark.parametrize("batch", [(), (1,), (9,)])
@pytest.mark.parametrize("bias", [True, False])
def test_cells(isa, name, batch, bias):
    cell, x = getattr(fastpose.nn, name)(23, 35, bias), torch.randn(*batch, 23)
    h, c = torch.randn(2, *batch, 35)
    assert_matches_torch(cell, x)
    assert_matches_torch(cell, x, (h, c) if name == "LSTMCell" else h)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(("inputs", "hidden"), [(301, 67), (64, 210)])
def test_bfloat16_products(isa, cell, inputs, hidden):
    layer = make_layer(cell, inputs, hidden, 2, bidirectional=True, dtype=torch.bfloat16)
    assert_matches_torch(layer, torch.randn(23, 11, inputs).bfloat16(), random_state(layer, 11))
