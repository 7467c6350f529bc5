"""torch.compile, torch.export, ONNX and TorchScript."""

import io

import onnxruntime
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import fastpose
from tests.recurrent.comparison import CELLS, assert_same, floats, make_layer, random_state, results


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, hx=None, lengths=None, reset=None):
        y, final = self.layer(x.sin(), hx, lengths=lengths, reset=reset)
        return y.cos(), final


def test_compile_is_right_by_default(native):
    model = Model(fastpose.nn.LSTM(5, 7, 2, bidirectional=True))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter)
    for steps in (4, 9):
        x = torch.randn(steps, 3, 5)
        assert_same(results(compiled, x), results(model, x))
    assert not any("fastpose" in graph.code for graph in counter.graphs)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@torch._dynamo.config.patch(allow_rnn=True, error_on_recompile=True)
def test_compile_makes_one_graph_for_every_size(native, cell):
    extras = {"peephole": True, "proj_size": 3} if cell == "lstm" else {"batch_first": True, "dropout": 0.5}
    model = Model(make_layer(cell, 5, 7, 2, bidirectional=True, **extras))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for steps, batch in [(9, 6), (40, 2), (11, 11)]:
        shape = (batch, steps) if model.layer.batch_first else (steps, batch)
        options = torch.randint(0, steps + 1, (batch,)), torch.rand(shape) < 0.2
        inputs = torch.randn(*shape, 5), random_state(model.layer, batch), *options
        assert_same(results(compiled, *inputs), results(model, *inputs))
    assert counter.graphs[-1].code.count("fastpose.recurrent") == 1


@torch._dynamo.config.patch(allow_rnn=True)
def test_inductor_with_autocast(native):
    layer, x = fastpose.nn.LSTM(5, 7, 2), torch.randn(4, 3, 5)
    with torch.autocast("cpu"):
        assert_same(results(torch.compile(layer, fullgraph=True), x), results(layer, x))


@torch._dynamo.config.patch(allow_rnn=True)
def test_a_compiled_layer_falls_back_when_it_runs(monkeypatch):
    layer, x = fastpose.nn.GRU(5, 7, 2), torch.randn(4, 3, 5)
    expected = results(layer, x)
    monkeypatch.setattr("fastpose.runtime.cpu.refusal", lambda: "not built")
    assert_same(results(torch.compile(layer, backend="aot_eager", fullgraph=True), x), expected)


def test_cells_compile_without_any_flag(native):
    cell, x, hx = fastpose.nn.LSTMCell(5, 7), torch.randn(3, 5), tuple(torch.randn(2, 3, 7))
    assert_same(
        results(torch.compile(cell, backend="aot_eager", fullgraph=True), x, hx), results(cell, x, hx)
    )


@pytest.mark.parametrize("prepare", [lambda model: model, fastpose.freeze], ids=["live", "frozen"])
def test_export_at_5_steps_runs_at_9(native, prepare):
    model = prepare(Model(fastpose.nn.LSTM(6, 7, 2, bidirectional=True, peephole=True)))
    program = torch.export.export(
        model, (torch.randn(5, 3, 6),), dynamic_shapes=({0: Dim("steps"), 1: Dim("batch")},)
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    x = torch.randn(9, 2, 6)
    assert_same(results(torch.export.load(file).module(), x)[:4], results(model, x)[:4])


def run_in_onnx_runtime(model, example, inputs, dynamic_shapes):
    proto = torch.onnx.export(
        model.eval(), example, dynamo=True, dynamic_shapes=dynamic_shapes, verbose=False
    ).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feeds = zip(session.get_inputs(), torch.utils._pytree.tree_leaves(inputs), strict=True)
    outputs = session.run(None, {entry.name: tensor.numpy() for entry, tensor in feeds})
    return [torch.from_numpy(output) for output in outputs], [node.op_type for node in proto.graph.node]


@pytest.mark.parametrize("cell", CELLS)
def test_onnx_has_standard_nodes_and_any_length(native, cell):
    """For the LSTM this also holds our peepholes to ONNX Runtime's."""
    layer = make_layer(cell, 6, 7, 2, bidirectional=True, **{"peephole": True} if cell == "lstm" else {})
    model = Model(layer)
    hx = list(random_state(layer, 3)) if cell == "lstm" else random_state(layer, 3)
    example = torch.randn(5, 3, 6), hx, torch.tensor([5, 2, 3])
    inputs = torch.randn(9, 3, 6), hx, torch.tensor([9, 0, 4])
    shapes = {0: Dim("steps")}, [None, None] if cell == "lstm" else None, None
    outputs, nodes = run_in_onnx_runtime(model, example, inputs, shapes)
    assert nodes.count(CELLS[cell][0]) == 2
    assert_same(outputs, floats(model(*inputs)))


def test_onnx_unrolls_what_its_nodes_lack(native):
    model = Model(fastpose.nn.LSTM(6, 7, proj_size=3, bias=False))
    inputs = (torch.randn(2, 3, 6),)
    assert_same(run_in_onnx_runtime(model, inputs, inputs, None)[0], floats(model(*inputs)))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = fastpose.nn.LSTM(5, 7, 2)

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript_gets_torchs_op():
    model, x = Plain(), torch.randn(9, 2, 5)
    expected = model(x)
    assert_same(torch.jit.trace(model, torch.randn(4, 3, 5))(x), expected)
    assert_same(torch.jit.script(model)(x), expected)
