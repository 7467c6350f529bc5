"""The Triton kernels: on a card, under the interpreter, and compiled for each architecture."""

from math import prod

import pytest
import torch

import fastpose
from fastpose.functional import conv_relu_pool
from fastpose.nn import ConvReluPool
from fastpose.ops.conv_pool import gpu, interface
from fastpose.ops.conv_pool.plan import Plan, Shape
from fastpose.runtime import self_check, tuning
from tests.conv_pool.comparison import (
    THESIS,
    Case,
    assert_checkpointing_repeats_the_dropout,
    assert_dropout_is_fair_and_reaches_the_gradients,
    assert_matches_torch,
    results,
    stock,
)
from tests.triton_checks import ARCHITECTURES, DEVICES, assert_fit, compiled_for, run_interpreted


@pytest.fixture
def cudnn():
    flags = torch.backends.cudnn.conv
    before = flags.fp32_precision
    yield flags
    flags.fp32_precision = before


@pytest.fixture(params=DEVICES)
def device(request, native, cudnn, monkeypatch):
    monkeypatch.setitem(interface.KERNELS, "cpu", gpu)
    cudnn.fp32_precision = "ieee"
    # The interpreter's time goes by the number of programs.
    with tuning.use(
        gpu.Tuning(pixels=256, forward_taps=32, summing_programs=2)
        if request.param == "cpu"
        else gpu.Tuning()
    ):
        yield request.param


@pytest.mark.parametrize(
    "case",
    [
        Case(2, 1, (21, 24), 20, (6, 6)),
        Case(3, 3, (9, 8), 70, (2, 3), (1, 2)),
        Case(1, 67, (5, 4), 3, (1, 1)),
    ],
    ids=str,
)
def test_matches_torch(device, case):
    assert_matches_torch(case.tensors(device), case.padding)


def test_float16_without_bias(device):
    tensors = Case(2, 2, (12, 11), 9, (3, 3)).tensors(device)[:2]
    assert_matches_torch([tensor.half() for tensor in tensors], (1, 1))


def test_tf32_rounds_to_nearest(device, cudnn):
    cudnn.fp32_precision = "tf32"
    input = torch.tensor([1 + 3 * 2**-12, 1 + 2**-12], device=device).view(2, 1, 1, 1).expand(2, 1, 2, 2)
    out = conv_relu_pool(input, torch.ones(1, 1, 1, 1, device=device))
    assert out.flatten().tolist() == [1 + 2**-10, 1]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_reach_the_output_as_in_torch(device, value):
    tensors = Case(1, 1, (12, 12), 5, (3, 3)).tensors()
    tensors[0][0, 0, 5, 6] = value
    ours = conv_relu_pool(*(tensor.to(device) for tensor in tensors))
    torch.testing.assert_close(ours.cpu(), stock(*tensors), equal_nan=True)


def test_dropout(device):
    assert_dropout_is_fair_and_reaches_the_gradients(Case(2, 1, (22, 22), 32, (3, 3)).tensors(device))


def test_checkpointing_repeats_the_dropout(device):
    assert_checkpointing_repeats_the_dropout(3, True, device)


def test_refuses_filters_with_more_blocks_than_a_grid():
    plan = Plan(Shape(1, 8192, 18, 18, 1, 17, 17, 0, 0), torch.float32, 0.0)
    input, weight = (torch.empty(size, device="meta") for size in (plan.shape.input, plan.shape.weight))
    assert "weights in each" in gpu.refusal(plan, input, weight, None)


def test_auto_leaves_wide_layers_to_cudnn(device):
    image, maps = torch.zeros(1, 1, 8, 8, device=device), torch.zeros(1, 16, 8, 8, device=device)
    with fastpose.backend("auto"):
        assert "Triton" in fastpose.explain(ConvReluPool(1, 4, 3, device=device), image)
        assert "cuDNN" in fastpose.explain(ConvReluPool(16, 4, 3, device=device), maps)


def test_a_wrong_kernel_is_caught(device, monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(gpu, "_input_gradient", lambda plan, input, *_: torch.zeros_like(input))
    input, weight, _ = Case(1, 1, (4, 4), 2, (2, 2)).tensors(device)
    with pytest.raises(RuntimeError, match="is off by"):
        conv_relu_pool(input.requires_grad_(), weight)


def test_under_interpreter():
    run_interpreted(__file__)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", [*THESIS, Case(2, 3, (64, 90), 32, (5, 5), (2, 2))], ids=str)
def test_real_layers_on_a_side_stream(native, cudnn, case, autocast):
    cudnn.fp32_precision = "ieee"
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors = case.tensors("cuda")
        assert_matches_torch(tensors, case.padding, autocast)
        cotangent = torch.randn_like(stock(*tensors, padding=case.padding))
        first, second = (
            results(conv_relu_pool, tensors, case.padding, cotangent, autocast) for _ in range(2)
        )
        assert all(map(torch.equal, first, second))


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_other_outputs(native):
    tensors, graph = THESIS[0].tensors("cuda"), torch.cuda.CUDAGraph()
    whole = conv_relu_pool(*tensors)
    conv_relu_pool(*tensors, dropout=0.5)
    with torch.cuda.graph(graph):
        out = conv_relu_pool(*tensors, dropout=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)
    torch.testing.assert_close(out, 2 * whole * (out != 0))


@pytest.mark.parametrize(
    ("architecture", "dtype", "precision"),
    [
        *((architecture, torch.float32, "tf32") for architecture in ARCHITECTURES),
        (90, torch.bfloat16, "ieee"),
        (89, torch.float32, "ieee"),
    ],
)
def test_the_first_layer_compiles_once_without_spills(cudnn, architecture, dtype, precision):
    cudnn.fp32_precision = precision
    with compiled_for(architecture) as kernels:
        # Neither another size nor a slice that starts off a 16-byte boundary compiles anything new.
        for batch, height, offset in ((32, 120, 0), (1, 21, 1)):
            plan = Plan(Shape(batch, 1, height, 60, 64, 9, 9, 0, 0), dtype, 0.5)
            input, weight, bias = (
                torch.empty(offset + prod(size))[offset:].view(size)
                for size in (plan.shape.input, plan.shape.weight, (64,))
            )
            out, winners = gpu.forward(plan, input, weight, bias, True)
            gpu.backward(plan, input, weight, winners, out, (True, True, True))
    assert len(kernels) == 3
    assert_fit(kernels, architecture)
