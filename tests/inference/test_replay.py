"""`freeze`'s replay. Without a GPU, tapes stand in for CUDA graphs behind the real capturing code."""

import copy
import pickle
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import fastpose
from fastpose.nn.replay import MOST_RECORDINGS, RECORD_AT
from fastpose.runtime import cpu, graph, replay
from fastpose.runtime.tape import Tape
from tests.inference.conftest import REPLAYED

pytestmark = REPLAYED


class StandInGraph(Tape):
    def replay(self):
        assert self.play()


@contextmanager
def stand_in_capture(graph, stream, capture_error_mode):
    with graph, cpu.noting(graph.steps, graph.held):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    """A device whose frozen layers replay graphs, with a count of the replays."""
    monkeypatch.setattr(graph, "_idle", defaultdict(list))
    if request.param == "cpu":
        monkeypatch.setattr("fastpose.nn.freeze._LAYER_DEVICES", ("cpu",))
        monkeypatch.setitem(replay.RECORDERS, "cpu", replay.RECORDERS["cuda"])
        monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
        monkeypatch.setattr(torch.cuda, "graph", stand_in_capture)
        monkeypatch.setattr(graph, "_new_stream", object)
        for name in ("stream", "device"):
            monkeypatch.setattr(torch.cuda, name, nullcontext)
    else:
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    card, play = SimpleNamespace(device=request.param, replays=0), torch.cuda.CUDAGraph.replay

    def counted(graph):
        card.replays += 1
        play(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    return card


def replays_in(card, layer, *args, **kwargs):
    """Of the call that follows enough calls like it."""
    for _ in range(RECORD_AT + 1):
        layer(*args, **kwargs)
    before = card.replays
    layer(*args, **kwargs)
    return card.replays - before


def assert_near(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_a_stack_replays_and_its_results_are_the_callers(card, cell):
    layer = cell(5, 7, 2).to(card.device)
    frozen, x = fastpose.freeze(layer), torch.randn(9, 1, 3, 5, device=card.device)
    outputs, state = [], None
    for index, step in enumerate(x):
        with torch.inference_mode(index < 6):
            y, state = frozen(step, state)
        outputs.append(y)
    assert_near((torch.cat(outputs), state), layer(x[:, 0]))
    # The first step has no state, and so a shape of its own. One more replay checks the graph.
    assert card.replays == len(x) - RECORD_AT + 1


def test_a_spatial_model_replays(card):
    layer = fastpose.nn.SpatialModel(3, 21).to(card.device)
    layer.weight.data.normal_(-5)
    frozen = fastpose.freeze(layer)
    maps = torch.rand(5, 2, 3, 12, 14, device=card.device)
    assert_near(torch.cat([frozen(batch) for batch in maps]), layer(maps.flatten(0, 1)))
    assert replays_in(card, frozen, maps[0]) == 1
    frozen.weight.add_(1), layer.weight.data.add_(1)
    assert_near(frozen(maps[0]), layer(maps[0]))


def test_options_are_part_of_the_shape(card):
    layer = fastpose.nn.LSTM(5, 7, peephole=True).to(card.device)
    frozen = fastpose.freeze(layer)
    for _ in range(RECORD_AT + 1):
        x, reset = torch.randn(4, 3, 5, device=card.device), torch.rand(4, 3, device=card.device) < 0.4
        options = [{}, {"reset": reset}, {"return_cells": True}]
        if card.device == "cuda":  # On the CPU, lengths are read by the host.
            options.append({"lengths": torch.randint(5, (3,), device="cuda")})
        for option in options:
            assert_near(frozen(x, **option), layer(x, **option))
        with torch.autocast(card.device, torch.bfloat16):
            assert_close(frozen(x), layer(x), rtol=0, atol=2e-2)
    assert card.replays == 3 * (len(options) + 1)


def test_what_is_not_replayed(card, monkeypatch):
    layer = nn.GRU(5, 7).to(card.device)
    frozen, x = fastpose.freeze(layer), torch.randn(4, 3, 5, device=card.device)
    assert replays_in(card, frozen, x) == 1
    assert replays_in(card, fastpose.freeze(layer, replay="never"), x) == 0
    assert replays_in(card, frozen, pack_sequence(list(x))) == 0
    assert replays_in(card, frozen, x, lengths=[1, 2, 4]) == 0
    assert replays_in(card, frozen, x[:, :0]) == 0
    x.requires_grad_()
    assert replays_in(card, frozen, x) == 0
    assert_near(*[torch.autograd.grad(model(x)[0].sum(), x) for model in (frozen, layer)])
    monkeypatch.setattr("fastpose.nn.freeze._LAYER_NUMBERS", x.numel() - 1)
    assert replays_in(card, fastpose.freeze(layer), x.detach()) == 0


def test_the_number_of_graphs_is_bounded(card):
    frozen = fastpose.freeze(nn.RNN(2, 3).to(card.device))
    inputs = [torch.randn(steps, 1, 2, device=card.device) for steps in range(1, MOST_RECORDINGS + 3)]
    assert [replays_in(card, frozen, x) for x in inputs] == [1] * MOST_RECORDINGS + [0, 0]


def test_no_two_living_graphs_share_a_stream(card, monkeypatch):
    """They would share a cuBLAS workspace, and lose it with whichever goes first."""
    streams, capture = [], torch.cuda.graph

    def noted(graph, stream, **options):
        streams.append(stream)
        return capture(graph, stream=stream, **options)

    monkeypatch.setattr(torch.cuda, "graph", noted)
    layer, x = nn.Linear(300, 9).to(card.device), torch.randn(8, 300, device=card.device)
    models = [fastpose.freeze(layer, replay="model") for _ in range(40)]  # more than torch's pool holds
    assert all(replays_in(card, model, x) == 1 for model in models)
    assert len(set(streams)) == len(models)
    del models[0]
    assert replays_in(card, fastpose.freeze(layer, replay="model"), x) == 1
    assert streams[-1] is streams[0]
    assert_near([model(x) for model in models], [layer(x)] * len(models))


def test_a_model_that_reads_values_is_never_captured(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", mock.Mock(side_effect=AssertionError("captured")))
    frozen = fastpose.freeze(Function(lambda x: x * x.sum().item()), replay="model")
    with pytest.warns(RuntimeWarning, match="depends on the values"):
        assert replays_in(card, frozen, torch.randn(5, device=card.device)) == 0


def test_only_scattered_frozen_weights_are_flattened():
    live, scattered, flat = fastpose.nn.GRU(2, 3), *(fastpose.freeze(nn.GRU(2, 3)) for _ in range(2))
    for layer in live, flat:
        nn.utils.vector_to_parameters(torch.zeros(63), layer._flat_weights)
    with mock.patch.object(nn.RNNBase, "flatten_parameters", autospec=True) as flatten:
        for layer in live, scattered, flat:
            layer.flatten_parameters()
    assert flatten.call_args_list == [mock.call(live), mock.call(scattered)]


def test_bad_arguments_still_raise(card):
    frozen = fastpose.freeze(nn.GRU(5, 7).to(card.device))
    for _ in range(RECORD_AT + 2):
        with pytest.raises(RuntimeError, match="input_size"):
            frozen(torch.randn(4, 3, 6, device=card.device))
    with pytest.raises(ValueError, match="replay must be one of"):
        fastpose.freeze(frozen, replay=True)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.stage, self.lstm, self.head = fastpose.nn.ConvReluPool(1, 4, 3), nn.LSTM(16, 7), nn.Linear(7, 2)

    def forward(self, images, state=None, *, gain=1.0):
        self.lstm.flatten_parameters()
        y, state = self.lstm(self.stage(images).flatten(1)[None], state)
        return {"answer": gain * self.head(y).softmax(-1), "state": state}


@pytest.mark.parametrize("mode", ["layers", "model"])
def test_new_weights_and_copies_start_afresh(card, mode):
    first, second = Reader().to(card.device), Reader().to(card.device)
    frozen, images = fastpose.freeze(first, replay=mode), torch.randn(2, 1, 6, 6, device=card.device)
    assert replays_in(card, frozen, images) == 1
    copies = [copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))]
    getattr(frozen, "model", frozen).load_state_dict(second.state_dict())
    for model, original in [(frozen, second), *[(twin, first) for twin in copies]]:
        assert_close(model(images), original(images), rtol=0, atol=1e-3)
        assert replays_in(card, model, images) == 1
        assert_close(model(images), original(images), rtol=0, atol=1e-3)
    assert_near(frozen.double()(images.double()), second.double()(images.double()))


def test_threads_share_a_graph(card):
    layer = nn.LSTM(5, 7).to(card.device)
    frozen, inputs = fastpose.freeze(layer), torch.randn(40, 4, 3, 5, device=card.device)
    replays_in(card, frozen, inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_near(list(pool.map(frozen, inputs)), list(map(layer, inputs)))


def test_a_whole_model_replays_on_the_cpu(isa):
    model, calls, state = Reader(), [], None
    frozen = fastpose.freeze(model, replay="model")
    frozen.model.register_forward_hook(lambda *_: calls.append(1))
    for step, images in enumerate(torch.randn(12, 2, 1, 6, 6)):
        calls.clear()
        found = frozen(images, state, gain=1.0 + step % 2)
        assert_near(found, model(images, state, gain=1.0 + step % 2))
        state = found["state"]
    assert not calls
    # The convolution leaves infinities to torch's op, which a tape must not skip.
    images[0, 0, 2, 2] = torch.inf
    assert_close(frozen(images, state, gain=1.0), model(images, state), equal_nan=True)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def changes_in_place(x):
    y = x.new_zeros(4, 6)
    y[:, ::2] = x
    y.t_().add_(1)
    return y.relu_().max(0), torch.cat([y, y.flip(0)])[torch.arange(3)].clone().to(torch.float64), x


def test_a_tape_follows_views_and_changes_in_place():
    frozen = fastpose.freeze(Function(changes_in_place), replay="model")
    inputs = torch.randn(RECORD_AT + 2, 4, 3)
    assert_close([frozen(x) for x in inputs], [changes_in_place(x) for x in inputs], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x + 1 if x.sum() > 0 else x - 1, "depends on the values"),
        (lambda x: x[x > 0], "depends on the values"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "other results"),
        (lambda x: SimpleNamespace(y=x + 1), "an object other than"),
    ],
)
def test_what_cannot_be_recorded_warns_once_and_stays_right(function, cause):
    frozen, inputs = fastpose.freeze(Function(function), replay="model"), torch.randn(RECORD_AT + 3, 5)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        results = [frozen(x) for x in inputs]
    assert len(caught) == 1
    for found, expected in zip(results, map(function, inputs), strict=True):
        assert_close(getattr(found, "y", found), getattr(expected, "y", expected))


@pytest.mark.gpu
def test_a_frozen_layer_goes_into_the_users_own_graph():
    layer = nn.LSTM(5, 7, 2).cuda()
    frozen, x = fastpose.freeze(layer), torch.randn(4, 3, 5, device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(RECORD_AT + 1):
            frozen(x)
    with torch.cuda.graph(graph, stream=side):
        y, _ = frozen(x)
    x.normal_()
    graph.replay()
    assert_close(y, layer(x)[0], rtol=0, atol=2e-3)
