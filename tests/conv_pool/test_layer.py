"""The layer and the function within PyTorch's machinery."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fastpose
from fastpose.functional import conv_relu_pool
from fastpose.nn import ConvReluPool
from tests.conv_pool.comparison import Case, assert_checkpointing_repeats_the_dropout, results, stock

SMALL = Case(3, 9, (11, 14), 6, (3, 2), (1, 0))


def test_has_the_parameters_of_conv2d():
    ours = ConvReluPool(3, 5, (3, 2), padding=1, dropout=0.5)
    torch.manual_seed(0)
    torch.testing.assert_close(ours.state_dict(), nn.Conv2d(3, 5, (3, 2)).state_dict(), rtol=0, atol=0)
    input = torch.randn(3, 9, 9)
    expected = stock(input, ours.weight, ours.bias, padding=1)
    assert not torch.allclose(ours(input), expected)
    torch.testing.assert_close(ours.eval()(input), expected)


def test_explains_its_choice():
    layer, input = ConvReluPool(1, 4, 3), torch.zeros(1, 1, 8, 8)
    assert fastpose.explain(layer, input).startswith("native: ")
    assert "oneDNN" in fastpose.explain(ConvReluPool(512, 256, 3), torch.zeros(512, 4, 4))
    assert "float64" in fastpose.explain(layer.double(), input.double())
    with fastpose.backend("native"), pytest.raises(RuntimeError, match="float64"):
        layer(input.double())


@pytest.mark.parametrize(("device", "batch"), [("cpu", 0), ("meta", 2)])
def test_inputs_without_values(device, batch):
    assert ConvReluPool(2, 4, 3, device=device)(torch.zeros(batch, 2, 9, 8, device=device)).shape == (
        batch,
        4,
        3,
        3,
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.zeros(8, 8)}, ValueError, "input must be"),
        ({"input": [1.0]}, TypeError, "input must be a tensor"),
        ({"input": torch.zeros(1, 3, 8, 8)}, ValueError, "3 channels"),
        ({"input": torch.zeros(1, 2, 3, 8)}, ValueError, "too small"),
        ({"input": torch.zeros(1, 2, 8, 8, dtype=torch.uint8)}, TypeError, "floating point"),
        ({"weight": torch.zeros(0, 2, 3, 3)}, ValueError, "weight must be"),
        ({"weight": torch.zeros(4, 2, 3, 3).double()}, TypeError, "weight is torch.float64"),
        ({"weight": torch.zeros(4, 2, 3, 3, device="meta")}, ValueError, "weight is on meta"),
        ({"bias": torch.zeros(3)}, ValueError, "bias must be"),
        ({"bias": 1.0}, TypeError, "must be tensors"),
        ({"padding": -1}, ValueError, "padding"),
        ({"padding": "same"}, ValueError, "padding"),
        ({"dropout": 1.5}, ValueError, "dropout"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        conv_relu_pool(**{"input": torch.zeros(1, 2, 8, 8), "weight": torch.zeros(4, 2, 3, 3), **change})


def test_saves_one_byte_an_output_and_lets_the_output_change(native):
    tensors, saved = [x.requires_grad_() for x in Case(4, 1, (120, 60), 64, (9, 9)).tensors()], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.contiguous(), lambda x: x):
        out = conv_relu_pool(*tensors)
    assert sum(x.nbytes for x in saved) == sum(x.nbytes for x in tensors) + out.numel()
    out.mul_(2).sum().backward()
    assert torch.equal(tensors[2].grad, 2.0 * (out > 0).sum((0, 2, 3)))


def test_a_weight_swapped_before_the_backward_pass_is_refused(native):
    layer = ConvReluPool(1, 4, 3)
    out = layer(torch.randn(1, 1, 8, 8))
    layer.weight.data = torch.zeros(1)
    with pytest.raises(RuntimeError, match="changed shape"):
        out.sum().backward()


def test_second_derivatives_keep_the_dropped_outputs(native):
    tensors = [x.requires_grad_() for x in SMALL.tensors()]
    ours = conv_relu_pool(*tensors, dropout=0.5)

    def penalty_gradients(out):
        slopes = torch.autograd.grad(out.sin().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(slope.square().mean() for slope in slopes), tensors)

    expected = penalty_gradients(stock(*tensors) * 2 * (ours != 0))
    torch.testing.assert_close(penalty_gradients(ours), expected, rtol=1e-3, atol=1e-2)


def test_per_sample_and_batched_gradients():
    input, weight, bias = SMALL.tensors()

    def gradients(op):
        each = torch.func.vmap(torch.func.grad(lambda w, x: op(x, w, bias).sum()), (None, 0))(weight, input)
        return each, torch.autograd.functional.jacobian(lambda b: op(input, weight, b), bias, vectorize=True)

    torch.testing.assert_close(gradients(conv_relu_pool), gradients(stock))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kernel", [1, 3])
def test_checkpointing_repeats_the_dropout(reentrant, kernel):
    assert_checkpointing_repeats_the_dropout(kernel, reentrant)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_compiles_to_one_graph_that_runs_the_kernels(autocast):
    compiled = torch.compile(conv_relu_pool, backend="aot_eager", fullgraph=True, dynamic=True)
    for case in (SMALL, SMALL._replace(batch=2, size=(13, 10))):
        tensors = case.tensors()
        arguments = tensors, case.padding, torch.randn_like(stock(*tensors, padding=case.padding)), autocast
        assert all(map(torch.equal, results(compiled, *arguments), results(conv_relu_pool, *arguments)))


def test_the_operator_describes_its_results_and_takes_nan():
    tensors = [x.requires_grad_() for x in SMALL.tensors()]
    operator = torch.ops.fastpose.conv_pool_forward
    torch.library.opcheck(operator, (*tensors, [1, 0], False), test_utils=("test_schema", "test_faketensor"))
    _, clean = operator(*tensors, [1, 0], False)
    tensors[0].data[0, 0, 0, 0] = torch.nan
    out, winners = operator(*tensors, [1, 0], False)
    torch.testing.assert_close(out, stock(*tensors, padding=(1, 0)), equal_nan=True)
    assert torch.equal(winners[1:], clean[1:])


def test_exports_standard_operators():
    model, input = fastpose.freeze(ConvReluPool(1, 4, 3, dropout=0.5)), torch.randn(2, 1, 8, 9)
    program = torch.export.export(model, (input,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert not any("fastpose" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(input[:1]), model(input[:1]))


def test_frozen_layer_follows_its_own_weights(isa):
    layer, input = ConvReluPool(9, 20, 3, dropout=0.5), torch.randn(2, 9, 10, 10)
    frozen = fastpose.freeze(layer)
    for copied in (frozen, frozen, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert torch.equal(copied(input), layer.eval()(input))
    layer.reset_parameters()
    assert not torch.equal(frozen(input), layer(input))
    assert torch.equal(torch.func.functional_call(frozen, layer.state_dict(), input), layer(input))
    frozen(input)
    frozen.load_state_dict(layer.state_dict())
    assert torch.equal(frozen(input), layer(input))


def test_frozen_layer_never_reads_filters_packed_for_another_shape(native):
    frozen, input = fastpose.freeze(ConvReluPool(2, 4, 3, bias=False)), torch.randn(1, 2, 9, 9)
    frozen(input)
    frozen.weight.data = torch.randn(4, 2, 2, 2)
    torch.testing.assert_close(frozen(input), stock(input, frozen.weight))


def test_calls_from_several_threads():
    frozen, inputs = fastpose.freeze(ConvReluPool(16, 32, 3)), torch.randn(12, 2, 16, 30, 30)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(frozen, inputs), map(frozen, inputs)))
