"""The layers behave as torch's do, and `convert` swaps them in without disturbing anything."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fastpose
from tests.recurrent.comparison import (
    CELLS,
    assert_matches_torch,
    assert_same,
    make_layer,
    random_state,
    results,
)

pytestmark = pytest.mark.usefixtures("native")
CLASSES = ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"]


@pytest.mark.parametrize("name", CLASSES)
def test_same_seed_gives_the_same_layer(name):
    made = []
    for home in (nn, fastpose.nn):
        torch.manual_seed(3)
        made.append(getattr(home, name)(5, 7, *(() if "Cell" in name else (2,))))
    stock, ours = made
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_same(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_input_forms(cell, batch_first):
    layer = make_layer(cell, 5, 7, 2, bidirectional=True, batch_first=batch_first)
    assert_matches_torch(layer, torch.randn(4, 5), random_state(layer))
    assert_matches_torch(layer, torch.randn(5, 8, 4).permute(2, 1, 0)[:, ::2], random_state(layer, 4))
    assert_matches_torch(layer, torch.randn(1, 1, 5).expand(3, 3, 5))
    assert_matches_torch(layer, pack_padded_sequence(torch.randn(4, 4, 5), [4, 4, 2, 1], batch_first))
    empty = torch.randn(0, 4, 5) if batch_first else torch.randn(4, 0, 5)
    assert_same(results(layer, empty), results(fastpose.revert(copy.deepcopy(layer)), empty))


def test_strided_states_and_weights():
    layer = fastpose.nn.LSTM(5, 7, 2)
    layer.weight_hh_l1.data = torch.randn(7, 28).t() / 3
    assert_matches_torch(
        layer, torch.randn(4, 3, 5), (torch.randn(3, 2, 7).transpose(0, 1), torch.randn(7).expand(2, 3, 7))
    )


X, H = torch.zeros(4, 3, 5), torch.zeros(1, 3, 7)
BAD_CALLS = {
    "features": ("LSTM", X[..., :4], None),
    "rank": ("GRU", X[None], None),
    "dtype": ("LSTM", X.double(), None),
    "integers": ("RNN", X.long(), None),
    "no steps": ("GRU", X[:0], None),
    "state batch": ("LSTM", X, (H[:, :2], H)),
    "cell size": ("LSTM", X, (H, H[..., :6])),
    "state rank": ("GRU", X, H[0]),
    "unbatched state rank": ("LSTM", X[:, 0], (H, H)),
    "state dtype": ("GRU", X, H.double()),
    "three states": ("LSTM", X, (H, H, H)),
    "cell features": ("LSTMCell", X[0, :, :4], None),
    "cell rank": ("GRUCell", X, None),
    "cell state rank": ("RNNCell", X[0], H),
    "cell state batch": ("LSTMCell", X[0], (H[0, :2], H[0, :2])),
    "cell dtype": ("GRUCell", X[0].double(), None),
}


@pytest.mark.parametrize(("name", "x", "hx"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_calls_raise_what_torch_raises(name, x, hx):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        getattr(nn, name)(5, 7)(x, hx)
    with pytest.raises(expected.type):
        getattr(fastpose.nn, name)(5, 7)(x, hx)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hx": (H, H.to("meta"))}, RuntimeError, r"hx\[1\] is on meta"),
        ({"hx": (H, None)}, TypeError, r"hx\[1\] must be a Tensor"),
        ({"lengths": [1, 2]}, ValueError, r"lengths of size \(3,\)"),
        ({"lengths": [1, 2, 5]}, ValueError, r"lengths must lie in \[0, 4\], got 5"),
        ({"lengths": [1, -2, 4]}, ValueError, "got -2"),
        ({"lengths": torch.ones(3)}, TypeError, "lengths must hold integers"),
        ({"reset": torch.ones(4, 3)}, TypeError, "reset must have dtype torch.bool"),
        ({"reset": torch.ones(3, 4).bool()}, ValueError, r"reset of size \(4, 3\)"),
    ],
)
def test_errors_name_the_argument(options, error, message):
    with pytest.raises(error, match=message):
        fastpose.nn.LSTM(5, 7)(X, **options)


@pytest.mark.parametrize("bad", [torch.zeros(28, 6), torch.zeros(28, 7).double()])
def test_a_replaced_weight_is_checked(bad):
    layer = fastpose.nn.LSTM(5, 7, 2)
    with torch.no_grad():
        layer(X)
        layer.weight_hh_l1.data = bad
        with pytest.raises(RuntimeError, match="weight_hh_l1"):
            layer(X)


def test_a_weight_replaced_before_backward_is_refused():
    layer = fastpose.nn.LSTM(5, 7)
    y, _ = layer(X)
    layer.weight_hh_l0.data = torch.zeros(1)
    with pytest.raises(RuntimeError, match="changed shape"):
        y.sum().backward()


@pytest.mark.parametrize("sizes", [[3, 2], [2, 4], [7, -1], [4, 4]])
def test_a_forged_packed_sequence_is_refused(sizes):
    with pytest.raises(RuntimeError, match="batch_sizes"):
        fastpose.nn.GRU(5, 7)(PackedSequence(torch.zeros(6, 5), torch.tensor(sizes)))


def test_devices_without_a_kernel_use_torch():
    layer, x = fastpose.nn.LSTM(5, 7, 2, device="meta"), X.to("meta")
    with pytest.raises(RuntimeError, match="no kernel for meta"):
        layer(x)
    with fastpose.backend("auto"):
        assert fastpose.explain(layer, x) == "torch: there is no kernel for meta tensors"
        assert layer(x)[0].shape == (4, 3, 7)
        assert layer(x, lengths=[1, 2, 3])[1][1].shape == (2, 3, 7)


@pytest.mark.parametrize("cell", CELLS)
def test_the_fallback_gives_the_same_results(cell, monkeypatch):
    layer = make_layer(cell, 5, 7, 2, bidirectional=True)
    monkeypatch.setattr("fastpose.runtime.cpu.instruction_sets", tuple)
    x = torch.randn(4, 3, 5)
    with fastpose.backend("auto"):
        assert fastpose.explain(layer, x).startswith("torch: the CPU extension is not built")
        assert_matches_torch(layer, x, random_state(layer, 3))
        assert_matches_torch(layer, pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False))


def test_explain():
    assert fastpose.explain(fastpose.nn.LSTM(5, 7), X).startswith("native: CPU SIMD scan")
    assert fastpose.explain(fastpose.nn.GRUCell(5, 7), X[0]).startswith("native: CPU SIMD scan")
    assert "not a fastpose layer" in fastpose.explain(nn.LSTM(5, 7), X)
    with fastpose.backend("reference"):
        assert fastpose.explain(fastpose.nn.LSTM(5, 7), X).startswith("reference")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 16, 2, dropout=0.2, bidirectional=True)
        self.gru = nn.GRU(32, 16)
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0])


def test_convert_keeps_parameters_hooks_and_subclasses():
    class Mine(nn.LSTM):
        pass

    model = nn.ModuleDict({"tagger": Tagger(), "cell": nn.RNNCell(5, 7), "mine": Mine(5, 7)})
    parameters, calls = list(model.parameters()), []
    model.tagger.lstm.register_forward_hook(lambda module, *_: calls.append(type(module)))
    assert fastpose.convert(model) is model
    assert [type(model.tagger.gru), type(model.cell), type(model.mine)] == [
        fastpose.nn.GRU,
        fastpose.nn.RNNCell,
        Mine,
    ]
    model.tagger(X)
    assert fastpose.revert(model) is model
    model.tagger(X)
    assert calls == [fastpose.nn.LSTM, nn.LSTM]
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))


def test_revert_refuses_to_drop_peepholes():
    model = nn.ModuleDict({"plain": fastpose.nn.GRU(5, 7), "thesis": fastpose.nn.LSTM(5, 7, peephole=True)})
    with pytest.raises(ValueError, match="thesis"):
        fastpose.revert(model)
    assert type(model.plain) is fastpose.nn.GRU


def test_loss_curves_match_for_200_steps():
    curves = []
    for prepare in (lambda model: model, fastpose.convert):
        torch.manual_seed(0)
        model = Tagger()
        optimiser = torch.optim.Adam(model.parameters(), 1e-2)
        prepare(model)
        losses = []
        for _ in range(200):
            x = torch.randn(6, 8, 5)
            loss = nn.functional.mse_loss(model(x), x.roll(1, 0))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        curves.append(torch.tensor(losses))
    assert curves[1][-10:].mean() < curves[1][0] / 2
    assert_same(*curves, rtol=1e-3, atol=0)


REWEIGHTINGS = {
    "weight_norm": lambda layer: parametrizations.weight_norm(layer, "weight_hh_l0"),
    "hooked weight_norm": lambda layer: nn.utils.weight_norm(layer, "weight_hh_l0"),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight_ih_l1", 0.5),
}


@pytest.mark.filterwarnings("error", "ignore::FutureWarning")
@pytest.mark.parametrize("reweight", REWEIGHTINGS.values(), ids=REWEIGHTINGS)
def test_reweighted_layers_train_and_freeze(reweight):
    x, outputs = torch.randn(4, 3, 5), []
    for prepare in (lambda layer: layer, fastpose.convert):
        torch.manual_seed(0)
        layer = prepare(reweight(nn.LSTM(5, 7, 2)))
        optimiser = torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(2):
            optimiser.zero_grad()
            layer(x)[0].sum().backward()
            optimiser.step()
        frozen = fastpose.freeze(layer)
        outputs.append(layer(x))
        assert_same(frozen(x), outputs[-1])
    assert isinstance(layer, fastpose.nn.LSTM)
    assert_same(*outputs)


def test_a_parametrization_can_be_removed_after_convert():
    layer = fastpose.convert(parametrizations.weight_norm(nn.GRU(5, 7), "weight_hh_l0"))
    before = layer(X)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert type(layer) is fastpose.nn.GRU
    assert_same(layer(X), before)


def test_edits_through_data_are_seen():
    layer, x = fastpose.nn.GRU(5, 7), torch.randn(4, 3, 5)
    with torch.no_grad():
        layer(x)
        layer.weight_hh_l0.data.mul_(2)
        layer.weight_ih_l0.data = torch.randn(21, 5)
        assert_same(layer(x), fastpose.revert(copy.deepcopy(layer))(x))


@pytest.mark.parametrize("prepare", [lambda layer: layer, fastpose.freeze], ids=["live", "frozen"])
def test_copies_and_pickles(prepare):
    layer, x = prepare(fastpose.nn.LSTM(5, 7, 2, bidirectional=True, peephole=True)), torch.randn(4, 3, 5)
    expected, file = layer(x), io.BytesIO()
    torch.save(layer.state_dict(), file)
    restored = prepare(fastpose.nn.LSTM(5, 7, 2, bidirectional=True, peephole=True))
    restored(x)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), restored):
        assert_same(twin(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_frozen_layer_is_a_snapshot(isa, cell, dtype):
    layer = make_layer(
        cell, 70, 67, 2, bidirectional=True, dropout=0.5, **{"proj_size": 9} if cell == "lstm" else {}
    )
    exact, frozen = copy.deepcopy(layer).eval().to(dtype).double(), fastpose.freeze(layer)
    frozen(torch.randn(2, 70))
    frozen.to(dtype).train()
    nn.init.zeros_(layer.weight_hh_l0)
    assert not list(frozen.parameters())
    for steps, batch in [(1, 1), (30, 9), (1, 1)]:
        x = torch.randn(steps, batch, 70, dtype=dtype)
        allowed = {torch.float32: 2e-6, torch.float64: 1e-14, torch.bfloat16: 2e-2}[dtype]
        assert_same(frozen(x)[0].double(), exact(x.double())[0], rtol=0, atol=allowed)


def test_a_frozen_layer_outlives_the_memory_of_its_weights(isa):
    frozen, x = fastpose.freeze(fastpose.nn.LSTM(70, 67, 2)), torch.randn(4, 3, 70)
    expected = frozen(x)
    for weight in frozen.buffers():
        weight.share_memory_()
    frozen.bias_ih_l1.data = torch.zeros(1)
    overwritten = [torch.full((4 * 67,), torch.nan) for _ in range(20)]
    assert_same(frozen(x), expected, rtol=0, atol=0)
    del overwritten


def test_a_frozen_layer_passes_gradients_to_its_input():
    layer, x = nn.GRUCell(5, 7), torch.randn(3, 5)
    assert_same(results(fastpose.freeze(layer), x), results(layer, x)[:2])
