"""The harness, and every family's contenders against their reference."""

import sys
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import pytest
import torch

import fastpose
from bench import memory, tunings
from bench.case import Case, Contender, Runner, UnavailableError
from bench.families import FAMILIES
from bench.peers import cell_loop, stock
from bench.race import race
from fastpose.models.depth import Architecture, DepthNetwork
from fastpose.runtime import backend, cpu, tuning

STACK = {"input": 5, "hidden": 6, "steps": 30, "batch": 3, "layers": 2, "bidirectional": True}
MAPS = {"joints": 2, "height": 7, "width": 6, "batch": 2}
SHAPES = [
    *[(layer, STACK | {"feed": feed}) for layer in ("LSTM", "GRU", "RNN") for feed in ("padded", "reset")],
    ("LSTM", STACK | {"feed": "packed", "batch_first": True}),
    ("LSTM", STACK | {"feed": "lengths", "proj_size": 4}),
    ("LSTM", STACK | {"feed": "lengths", "proj_size": 4, "peephole": True, "batch_first": True}),
    ("GRU", STACK | {"dtype": "bfloat16"}),
    ("GRU", STACK | {"dtype": "bfloat16", "autocast": False}),
    ("LSTM", STACK | {"dtype": "float64"}),
    *[(layer, {"input": 5, "hidden": 6}) for layer in ("LSTMCell", "GRUCell")],
    ("lstm_cell", {"hidden": 6}),
    ("lstm_scan", {"hidden": 6, "steps": 4}),
    ("converted", {"input": 5, "hidden": 6, "steps": 4}),
    ("SpatialModel", MAPS),
    ("SpatialModel", MAPS | {"precise": True}),
    ("SpatialModel", MAPS | {"dtype": "bfloat16", "kernel": 5}),
    ("decode_heatmaps", MAPS),
    ("ConvReluPool", {"input": 4, "channels": 5, "kernel": 3, "height": 8, "width": 7, "padding": 1}),
    ("depth-model", {"model": "deep-bilstm", "steps": 2, "contenders": ("fastpose", "stock layers")}),
    (
        "stream",
        {"model": "gru", "batch": 2, "width": 128, "height": 106, "contenders": ("fastpose", "eager torch")},
    ),
    ("start-up", {"command": "fastpose --help"}),
]


@dataclass(frozen=True, kw_only=True)
class Ones(Case):
    TUNED_BY = __name__

    layer: str = "ones"

    def numbers(self):
        return self.batch

    def reference(self):
        return Runner(lambda: [torch.ones(3)])


class Tuning(NamedTuple):
    team: int = 1


SWEEP = Tuning(2), Tuning(3)


@pytest.mark.parametrize(("layer", "keys"), SHAPES, ids=[layer for layer, _ in SHAPES])
def test_every_contender_agrees_with_torch(layer, keys, monkeypatch):
    monkeypatch.setattr(cell_loop, "compiled", lambda function: function)  # Inductor takes seconds a graph.
    for mode in FAMILIES[layer].MODES:
        case = FAMILIES[layer](layer=layer, mode=mode, **keys)
        entrants = [
            entrant for entrant in case.entrants() if entrant.name in (case.contenders or [entrant.name])
        ]
        for result in race(case, entrants, rounds=1, seconds=0).values():
            if result.error:
                raise result.error
            assert result.samples[0] > 0


def test_the_stock_twin_has_no_layer_of_ours_and_runs_channels_last():
    twin = stock.rebuilt(DepthNetwork(Architecture("deep-bilstm", 14)))
    assert not [module for module in twin.modules() if type(module).__module__.startswith("fastpose.nn")]
    assert twin.trunk.stages[0](torch.zeros(2, 1, 12, 12)).is_contiguous(memory_format=torch.channels_last)


def test_contenders_alternate_and_failures_stay_apart():
    calls = []

    def contender(name, value):
        return Contender(
            name, lambda: Runner(lambda: calls.append(name) or [torch.full((3,), value)], allocates=False)
        )

    values = {"a": 1.0, "wrong": 1.01, "nan": torch.nan, "b": 1.0}
    results = race(Ones(), [contender(*pair) for pair in values.items()], rounds=4, seconds=0.004)
    assert [name for name, _ in groupby(calls)] == [*values, "a", "b", "a", "b", "a"]
    assert [len(result.samples) for result in results.values()] == [4, 0, 0, 4]
    assert "the output is off by 0.01" in str(results["wrong"].error) and results["nan"].error


def test_an_absent_peer_is_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    case = FAMILIES["GRU"](layer="GRU", **STACK)
    errors = {
        name: result.error for name, result in race(case, list(case.entrants()), 0, 0).items() if result.error
    }
    assert list(errors) == ["OpenVINO"] and isinstance(errors["OpenVINO"], UnavailableError)


@pytest.mark.parametrize(
    ("keys", "reason"), [({"device": "cuda:99"}, "no device"), ({"batch": 2**50}, "GiB")]
)
def test_a_case_that_cannot_run_is_skipped_at_once(keys, reason):
    error = race(Ones(**keys), [Contender("fastpose", pytest.fail)], 1, 0)["fastpose"].error
    assert isinstance(error, UnavailableError) and reason in str(error)


def test_openvino_has_no_telemetry():
    from openvino.tools.ovc import telemetry_utils

    assert telemetry_utils.tm.__name__.endswith("telemetry_stub")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("allocate", [torch.empty, lambda count: cpu.workspace(count, torch.float32)])
def test_pooled_and_plain_scratch_are_charged_alike(allocate):
    runner = Runner(lambda: [allocate(5 << 20).fill_(1).sum()])
    runner.call()
    assert memory.peak_bytes(Ones(), runner) == pytest.approx(20 << 20, abs=2 << 20)


def test_a_sweep_applies_each_choice_and_skips_those_that_refuse():
    seen = set()

    def call():
        team = tuning.current(Tuning).team
        backend.use_native("too wide" if team == 3 else None)
        seen.add((team, backend.current()))
        return [torch.ones(3)]

    results = race(Ones(), list(tunings.swept(Ones(), [Contender("fastpose", lambda: Runner(call))])), 1, 0)
    assert {name: len(result.samples) for name, result in results.items()} == {
        "defaults": 1,
        "team=2": 1,
        "team=3": 0,
    }
    assert isinstance(results["team=3"].error, UnavailableError)
    assert seen == {(1, "native"), (2, "native")} and tuning.current(Tuning) == Tuning()


@pytest.mark.parametrize(("layer", "keys"), [("LSTM", STACK), ("SpatialModel", MAPS)])
def test_the_sweep_of_each_op_is_rehearsed(layer, keys):
    case = FAMILIES[layer](layer=layer, **keys)
    candidates = pytest.importorskip(case.TUNED_BY).SWEEP
    results = race(case, list(tunings.swept(case, list(case.entrants()))), 1, 0)
    assert len(results) == len({type(candidates[0])(), *candidates})
    assert all(result.samples for result in results.values())


@pytest.mark.gpu
def test_contenders_in_graphs_agree_with_torch():
    for mode in "infer", "train":
        case = FAMILIES["LSTM"](layer="LSTM", mode=mode, device="cuda", **STACK)
        with fastpose.backend("native"):
            results = race(case, list(case.entrants()), 1, 0)
        assert "fastpose in a graph" in results and not any(result.error for result in results.values())
